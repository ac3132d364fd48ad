"""The page of a model with 100 classes and 700 concepts, in headless Chromium."""

import json
from collections import Counter

import numpy as np
import pytest
from browser import chromium, cut_off, smallest_text
from evidence import audit_of
from PIL import Image
from playwright.sync_api import expect

import cbmflow
from cbmflow.audit.baselines import Linear
from cbmflow.audit.checks import copies, labels, shortcuts
from cbmflow.audit.checks.base import CheckResult
from cbmflow.audit.record import Lineage
from cbmflow.audit.reliance import Reliance
from cbmflow.concepts.filters import Fate
from cbmflow.data.dataset import Dataset, Item, SkippedFile
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import json_bytes, sha256
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.curve import CurvePoint
from cbmflow.promotion.changes import compare
from cbmflow.promotion.model_version import ModelVersion
from cbmflow.report.pages import audit_page, changes_page

NASTY = """</script><img src=x onerror="alert(1)"> 'é $\\frac"""
LONG = "Potato___Early_blight_on_the_underside_of_a_young_leaf"
CLASSES = [NASTY, "lemon", "orange", *(f"class_{k}" for k in range(96)), LONG]
CONCEPTS = [NASTY, "like an orange", *(f"concept {j}" for j in range(698))]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    spec = EncoderSpec("backbone", "timm", "net", "repo", "0", "file", "0", {})
    items = [
        Item(path=f"{label}/{n}.jpg", label=label, sha256=digest, split=split, group=digest)
        for label in CLASSES
        for n, split in enumerate(["train"] * 44 + ["val"] * 3 + ["test"] * 3)
        for digest in [sha256(f"{label}{n}".encode())]
    ]
    dataset = Dataset(images=items, skipped=[SkippedFile(path=NASTY, reason="empty")])
    ordered = [item for split in ("train", "val", "test") for item in dataset.split(split)]
    truth = np.array([CLASSES.index(item.label) for item in ordered])
    coef = np.zeros((100, 700))
    for row in coef:
        row[rng.choice(650, 30, replace=False)] = rng.normal(size=30)
    coef[1, :2] = 9
    features = (rng.normal(size=(5000, 700)) + 0.5 * coef[truth]).astype("f4")
    arrays = {"centre": np.zeros(700), "projection": np.eye(700), "coef": coef, "intercept": np.zeros(100)}
    bottleneck, curve = (
        Bottleneck(CLASSES, CONCEPTS, arrays, False, ["supported"] * 700),
        [CurvePoint(5, 0.4), CurvePoint(30, 0.6)],
    )
    fates = [Fate(name, ["file"], [], True, None, 0.6, None, None, "supported", 0.7) for name in CONCEPTS]
    fates += [Fate(f"no {why}", ["file"], [], False, why, 0.2, 0.3, None) for why in ("length", "presence")]
    shortcut = shortcuts.Shortcut(
        NASTY, "border", "a border", 0.9, 0.0, 40, items[:6], Reliance(32, flipped=20, raised=3, favoured=2), "critical"
    )
    found = shortcuts.ShortcutSearch([shortcut], [], [])
    suspects = labels.LabelSearch(5000, 0.03, [labels.Suspect(item, "lemon", 0.9) for item in items[:60]])
    pairs = copies.CopySearch([copies.Pair(items[49], items[0], "near")], [copies.Pair(items[1], items[60], "exact")])
    done = {
        "shortcuts:ShortcutCheck": CheckResult(shortcuts.findings(found, False), data={"shortcuts": found}),
        "copies:CopyCheck": CheckResult(copies.findings(pairs, 300, 300, False), data={"copies": pairs}),
        "labels:LabelCheck": CheckResult(labels.findings(suspects, Counter(CLASSES * 50)), data={"labels": suspects}),
    }
    rows = {item.sha256: row for item, row in zip(ordered, features, strict=True)}
    rivals = {
        "random": Linear(coef, np.zeros(100), np.array([[5, 0.4], [30, 0.6]])),
        "dense": Linear(coef, -(coef**2).sum(axis=1) / 4),
    }
    audit = audit_of(bottleneck, fates, dataset, rows, rivals, done, [CONCEPTS[:3]], curve)
    lineage = Lineage(backbone=spec, teacher=spec, intended_use=NASTY, audit_seed=0, audited_with={})
    scene = np.asarray(draw_scene(SIGNS["stop sign"], rng).resize((80, 60)))
    # With this grain, a thumbnail takes as many bytes as a real photo's.
    Image.fromarray((scene + rng.normal(0, 14, scene.shape)).clip(0, 255).astype("u1")).save(folder / "photo.bmp")
    data = audit.document | {"lineage": lineage.model_dump()}
    later = Bottleneck(CLASSES, CONCEPTS, arrays | {"coef": np.roll(coef, 1, axis=0)})
    changes = compare(
        ModelVersion("", 1, (spec, bottleneck), Dataset(images=items[20:], skipped=[]), {"concepts.domain": None}, []),
        ModelVersion("", 2, (spec, later), dataset, {"concepts.domain": NASTY}, []),
        lambda _, hashes: [(hashes, np.stack([rows[digest] for digest in hashes]))],
    )
    data["changes"] = json.loads(json_bytes(changes))
    (folder / "diff.html").write_bytes(changes_page(data["changes"], lambda _: folder / "photo.bmp"))
    (folder / "audit.html").write_bytes(audit_page(data, [], lambda _: folder / "photo.bmp"))
    return folder / "audit.html"


def test_a_large_report_is_small_and_works_offline(report):
    assert 3e6 < report.stat().st_size < 15e6
    with chromium() as browser:
        page, problems, requests = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())

        expect(page.locator(".verdict")).to_contain_text("Do not rely")
        expect(page.locator(".findings td").nth(1)).to_contain_text(NASTY)
        expect(page.locator(".findings td").nth(2)).to_be_in_viewport()
        expect(page.locator("#controls")).to_contain_text("The concepts do no better than random directions")
        assert page.evaluate("[...document.links].every((link) => document.querySelector(link.hash))")
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        search_and_filter(page)

        for place, label in enumerate(("orange", "lemon")):
            page.locator("#flow select").nth(place).select_option(label)
        expect(page.locator("#flow .name")).to_have_text(["orange", "lemon"])
        expect(page.locator("#flow ol")).to_contain_text(NASTY)
        assert page.locator("#flow path").count() >= 24

        follow_links_and_come_back(page, report)

        page.locator("#flow select").first.select_option(LONG)
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390 and cut_off(page) == []
        page.set_viewport_size({"width": 703, "height": 1000})  # A4, within its margins
        page.emulate_media(media="print")
        assert cut_off(page) == [] and smallest_text(page) >= 9
        expect(page.locator("#rule-list .entry:visible")).to_have_count(100)
        expect(page.locator("input:visible")).to_have_count(0)

        page.emulate_media(media="screen")
        page.goto(diff := report.with_name("diff.html").as_uri())
        expect(page.locator("#flips .photo:visible")).to_have_count(12)
        expect(page.locator("#updates .entry:visible").first).to_contain_text(NASTY)
    assert problems == [] and {url for url in requests if not url.startswith("data:")} == {report.as_uri(), diff}


@pytest.mark.parametrize("rules", ["free", "sensible"])
def test_an_intervention_and_the_sliders_give_the_models_own_figures(trained, rules):
    if rules == "sensible":
        trained("promote", trained.run(head__rules=rules)["version"])
    params, image = trained.root / "params.yaml", trained.photos / "stop sign" / "000.jpg"
    params.write_text(params.read_text().replace("lime_samples: 256", "lime_samples: 64"))
    model = cbmflow.load("models:/cbmflow@champion", trained.root)
    assert "needs a name and a number" in trained.refusal("explain", image, "--concept", "a hat")
    # With every concept fixed, the image has no say, and the maps have nothing to fit.
    fixed = dict.fromkeys(model.concepts, 0.0) | {model.concepts[0]: 1.5}
    case = trained("explain", image, *(f"--concept={name}={value}" for name, value in fixed.items()))
    coef, intercept = model.bottleneck.head()
    assert case["logits"] == pytest.approx(intercept + 1.5 * coef[:, 0])
    assert case["intervention"]["label_before"] == model.predict(image)[0]
    with chromium() as browser:
        page = browser.new_page(offline=True)
        page.goto((trained.root / case["report"]).as_uri())
        answer, moved = page.locator(".what-if output"), case["contributions"][0]["concept"]
        page.locator(".sliders label", has=page.get_by_text(f"{moved} (unsupported)", exact=True)).locator(
            "input"
        ).fill("-2")
        expected = model.explain(image, concepts=fixed | {moved: -2})
        expect(page.locator(".ranking tr").first).to_have_text(f"{expected.label}{expected.probability:.1%}")
        for name, flip in case["flips"].items():
            page.locator(f"button[value={name}]").click()
            expect(answer).to_have_text(flip["label"])
        one = case["flips"]["one_concept"]
        at_printed = model.predict(image, concepts=fixed | {one["changes"][0]["concept"]: float(one["printed"])})
        assert at_printed == [one["label"]] and one["printed"].replace("-", "\N{MINUS SIGN}") in page.content()
        expect(page.locator(".reason")).to_contain_text(case["label"])
        expect(page.get_by_text("LIME over the image")).to_be_hidden()
        page.get_by_text("Reset").click()
        expect(answer).to_have_text(case["label"])


def follow_links_and_come_back(page, report):
    page.locator("#rule-list input").fill("lemon")
    link = page.locator("#rule-list .entry:visible .term a").last
    concept = link.inner_text()
    link.click()
    card = page.locator(".entry:target")
    expect(card.locator("h4")).to_have_text(concept)
    expect(card).to_be_in_viewport()
    assert card.locator(".photo").first.bounding_box()["width"] >= 170
    assert any(label in card.locator("figcaption").first.inner_text() for label in CLASSES)
    card.locator(".photo").first.click()
    assert page.locator("#enlarged .photo").bounding_box()["width"] > 500
    page.keyboard.press("Escape")
    card.get_by_role("link", name="lemon", exact=True).click()
    expect(page.locator(".entry:target h3")).to_have_text("lemon")

    page.goto(report.with_name("diff.html").as_uri())
    page.go_back()
    assert page.locator("#flow .name").all_inner_texts() == [
        s.input_value() for s in page.locator("#flow select").all()
    ]
    shown = page.locator("#rule-list .entry:visible")
    expect(shown.filter(has_text=page.locator("#rule-list input").input_value())).to_have_count(shown.count())


def search_and_filter(page):
    rules = page.locator("#rule-list .entry:visible")
    expect(rules).to_have_count(6)
    page.locator("#rule-list input").fill("Orange")
    assert (
        min(rules.all(), key=lambda rule: (rule.bounding_box()["y"], rule.bounding_box()["x"]))
        .inner_text()
        .startswith("orange")
    )
    expect(rules.filter(has_text="lemon").locator(".match")).to_contain_text("like an orange")
    page.locator("#rule-list input").fill("class 95")
    expect(rules.locator("h3")).to_have_text(["class_95"])
    page.locator("#rule-list input").fill("potato early blight")
    expect(rules.locator("h3")).to_have_text([LONG])
    page.locator("#rule-list input").fill("zebra")
    expect(page.locator("#rule-list output")).to_have_text("No match")

    concepts = page.locator("#concept-list .entry:visible")
    page.locator("#concept-list [data-key=classes]").select_option(NASTY)
    page.locator("#concept-list .controls button").click()
    expect(concepts).to_have_count(30)
    page.locator("#concept-list [data-key=classes]").select_option("")
    page.locator("#concept-list [data-key=state]").select_option("in a group")
    assert set(concepts.locator("h4").all_inner_texts()) == set(CONCEPTS[:3])
    page.locator("#dropped-list select").select_option("too long")
    expect(page.locator("#dropped-list .entry:visible")).to_contain_text(["no length"])
