"""The audit's checks, each on data with a known fault and on data without."""

import io
import tarfile
from collections import Counter
from itertools import combinations

import needs
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.linear_model import Ridge

from cbmflow.audit import measures
from cbmflow.audit.baselines import blind_layer
from cbmflow.audit.cases import choose_examples
from cbmflow.audit.checks import concepts, controls, copies, drift, groups, labels, performance, shortcuts
from cbmflow.data.dataset import Item
from cbmflow.data.overlap import share_pixels
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.explain import permutation_importance
from cbmflow.method.bottleneck import Bottleneck


def item(n, label, split="train", group=None):
    return Item(path=f"{label}/{n}.jpg", label=label, sha256=str(n), split=split, group=group or str(n))


def stamped(image):
    image = image.copy()
    ImageDraw.Draw(image).text(
        (image.width - 8, image.height - 8), "sample.example", "white", anchor="rd", font_size=20
    )
    return image


FAULTS = {
    "mark": stamped,
    "border": lambda image: ImageOps.expand(ImageOps.crop(image, 9), 9, "#802020"),
    "cast": lambda image: Image.blend(image, Image.new("RGB", image.size, "blue"), 0.25),
    "dark": lambda image: image.point(lambda level: level // 3),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "size": lambda image: image.reduce(3),
}


@pytest.fixture(scope="module", params=["drawings", "flowers"])
def photos(request):
    """40 images of each of three classes."""
    if request.param == "drawings":
        rng = np.random.default_rng(0)
        return {label: [draw_scene(SIGNS[label], rng) for _ in range(40)] for label in sorted(SIGNS)[:3]}
    with tarfile.open(needs.shared("flowers.tar")) as archive:
        return {
            label: [
                Image.open(io.BytesIO(archive.extractfile(name).read())).convert("RGB")
                for name in [name for name in archive.getnames() if f"/{label}/" in name][::11][:40]
            ]
            for label in ("daisy", "roses", "sunflowers")
        }


def red_frame_is_class_1(images):
    return np.array([[0, 5.0 * (image.getpixel((2, 2)) == (128, 32, 32)) - 2, -1] for image in images])


def find(photos, scores=None, new=False, logits=red_frame_is_class_1):
    pairs = [(label, images[n]) for n in range(40) for label, images in photos.items() if n < len(images)]
    items = [item(n, label) for n, (label, _) in enumerate(pairs)]
    scores = {found.sha256: scores(found) for found in items} if scores else {}
    return shortcuts.find_shortcuts(items, lambda found: pairs[int(found.sha256)][1], scores, list(photos), logits, new)


def test_untouched_images_have_no_shortcut(photos):
    rng = np.random.default_rng(0)
    assert find(photos, lambda _: rng.normal()) == shortcuts.ShortcutSearch([], [], [])


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_shortcut_is_found_with_its_class(photos, kind):
    label = list(photos)[1]
    check = find(photos | {label: list(map(FAULTS[kind], photos[label]))})
    assert [(found.label, found.kind) for found in check.found] == [(label, kind)]
    (finding,) = shortcuts.findings(check, new=False)
    assert f"'{label}'" in finding.message and finding.classes == [label]
    reliance = check.found[0].reliance
    assert bool(check.found[0].outlines) == (kind in ("mark", "border"))
    assert (reliance.flipped, finding.severity) == ((32, "critical") if kind == "border" else (0, "info"))


def test_what_all_classes_share_is_no_shortcut(photos):
    marked = {label: [FAULTS["border"](stamped(image)) for image in images] for label, images in photos.items()}
    assert find(marked).found == []


def test_a_watermark_that_only_clip_sees_is_critical_only_for_a_model_that_text_sways(photos):
    rng, label = np.random.default_rng(0), next(iter(photos))
    plain = {id(image) for images in photos.values() for image in images}

    def swayed(images):
        return np.array([[-3.0 if id(image) in plain else -2, 0, -1] for image in images])

    cases = (False, swayed, "critical"), (True, swayed, "warning"), (False, red_frame_is_class_1, "info")
    for new, logits, severity in cases:
        (found,) = find(photos, lambda image: rng.normal() + 4 * (image.label == label), new, logits).found
        assert (found.label, found.kind, found.copied, found.severity) == (label, "watermark", False, severity)


def test_a_near_duplicate_is_confirmed_on_the_pixels(photos):
    images = next(iter(photos.values()))[:6]
    for image in images:
        cropped = ImageOps.crop(image, min(image.size) // 25)
        assert share_pixels(image, ImageOps.mirror(image)) and share_pixels(cropped.point(lambda v: 0.7 * v), image)
    grains = [Image.effect_noise((200, 200), 40).filter(ImageFilter.GaussianBlur(2)) for _ in range(4)]
    assert not any(share_pixels(*pair) for pair in combinations(grains, 2))


@pytest.mark.parametrize("is_weak", [True, False])
def test_a_weak_group_is_found_only_where_errors_gather(is_weak):
    rng, kinds = np.random.default_rng(0), np.arange(600) % 6
    features = (4 * np.eye(6, 40)[kinds] + rng.normal(size=(600, 40))).astype("f4")
    right = rng.random(600) < np.where(kinds == 2, 0.35 if is_weak else 0.9, 0.9)
    found = groups.weak_clusters(features, rng.integers(3, size=600), right, np.arange(600) < 300, 0)
    assert {kinds[rows[0]] for rows, _ in found} == ({2} if is_weak else set())


def test_importance_equals_shuffling_the_whole_model():
    rng = np.random.default_rng(0)
    coef = rng.normal(size=(7, 5)) * (rng.random((7, 5)) < 0.5)
    arrays = {"centre": np.zeros(5), "projection": np.eye(5), "coef": 3 * coef, "intercept": rng.normal(size=7)}
    model, z = Bottleneck(list("abcdefg"), list("vwxyz"), arrays, True), rng.normal(size=(80, 5)).astype("f4")
    targets = model.logits(z).argmax(axis=1)
    for weight in concepts.influence(model, [["v", "x"]], z, targets, 1)[0]:
        group = [list(map(model.concepts.index, weight.concepts))]
        (whole,) = permutation_importance(lambda x: softmax(model.logits(x), 1)[range(80), targets], z, group, 3, 1)
        assert (weight.drop, weight.low) == pytest.approx((whole.drop, whole.low), abs=1e-5)


def test_small_classes_are_reported_as_unchecked(photos):
    small = next(iter(photos))
    assert find(photos | {small: list(map(stamped, photos[small][:9]))}) == shortcuts.ShortcutSearch(
        [], [small], list(photos)[1:]
    )


def blobs(count, seed=0, width=24):
    truth = np.arange(count) % 4
    return (4 * np.eye(width)[truth] + np.random.default_rng(seed).normal(size=(count, width))).astype("f4"), truth


def test_leaving_one_out_equals_refitting(monkeypatch):
    monkeypatch.setattr(labels, "_RIDGES", (0.3,))
    x, truth = blobs(60)
    refit = Ridge(0.3 * 60 * x.var(axis=0).mean()).fit(x[1:], np.eye(4)[truth[1:]])
    np.testing.assert_allclose(labels.leave_one_out(x, truth, 4)(np.array([0])), refit.predict(x[:1]), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_are_found_with_their_class(seed):
    x, truth = blobs(800, seed)

    def check(given):
        items = [item(n, "abcd"[k]) for n, k in enumerate(given)]
        found = labels.check_labels(items, "abcd", given, labels.leave_one_out(x, given, 4))
        return found, list(labels.findings(found, Counter(image.label for image in items)))

    assert all(finding.severity == "info" for finding in check(truth)[1])
    wrong = np.flatnonzero(truth == 0)[:40]
    found, (finding,) = check(np.where(np.isin(range(800), wrong), 2, truth))
    listed = {int(suspect.image.sha256) for suspect in found.suspects}
    assert len(listed & set(wrong)) >= 28 and len(listed - set(wrong)) <= 4
    assert finding.severity == "warning" and "labelled 'c' look like 'a'" in finding.message


def test_duplicates_are_found_across_splits_only():
    x = np.random.default_rng(0).normal(5, 1, (9000, 32)).astype("f4")
    items = [item(n, "a", "train" if n < 8900 else "val" if n < 8980 else "test") for n in range(9000)]
    x[[1, 8990, 8900]] = x[[0, 8000, 3]] + 0.01
    items[8991] = item(8991, "b", "test", group="7")
    items[8992] = item(9, "a", "test")
    check = copies.check_copies(items, x, ["test", "val"])
    found = [(pair.image.sha256, pair.other.sha256, pair.likeness) for pair in check.leaks]
    assert found == [("8990", "8000", "near"), ("8991", "7", "copy"), ("9", "9", "exact"), ("8900", "3", "near")]
    leak, clash = copies.findings(check, 20, 20, new=False)
    assert (leak.severity, leak.classes) == ("critical", ["a", "b"]) and "15.0%" in leak.message
    assert (clash.kind, clash.classes) == ("label_error", ["a", "b"])


def identity_model(width=24):
    arrays = {
        "centre": np.zeros(width),
        "projection": np.eye(width),
        "coef": np.eye(4, width),
        "intercept": np.zeros(4),
    }
    return Bottleneck(list("abcd"), [f"concept {j}" for j in range(width)], arrays)


def test_drift_is_told_in_concepts_and_a_fresh_sample_has_none():
    model, rng = identity_model(), np.random.default_rng(0)
    for count in [10, 30, 100, 3000] * 5:
        fresh = rng.normal(size=(count, 24)).astype("f4")
        assert not list(drift.findings(drift.shifts(model, fresh, 1000), None, None))
    fresh[:, 5] += 1.2
    (finding,) = drift.findings(drift.shifts(model, fresh, 1000), None, None)
    assert "'concept 5' (unsupported) rose by 1.2" in finding.message
    hard, easy = (measures.accuracy(np.arange(200) < right) for right in (120, 190))
    for sizes, severities in [({"easy": 200}, ["critical"]), ({"hard": 200, "": 50}, [])]:
        before = drift.expected({"hard": hard, "easy": easy}, sizes)
        assert [finding.severity for finding in drift.findings([], hard, before)] == severities


def test_the_paired_interval_covers_the_true_lead():
    draws = np.random.default_rng(0).random((500, 150))
    leads = [measures.lead(row < 0.85, (row > 0.08) & (row < 0.88)) for row in draws]
    assert 0.93 < np.mean([lead.low < 0.05 < lead.high for lead in leads]) < 0.98


def test_calibration_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.3, 1, 2000)
    found = measures.calibration(confidence, right := rng.random(2000) < confidence - 0.2, np.arange(2000))
    ours = [[b.accuracy.value for b in found.bins], [b.confidence for b in found.bins]]
    np.testing.assert_allclose(ours, calibration_curve(right, confidence, n_bins=10))
    assert found.error == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("answers", "kinds"),
    [
        ("a" * 170 + "bcd" * 10, []),
        ("a" * 200, ["low_accuracy", "weak_class", "overconfident"]),
        ("a" * 130 + "b" * 40 + "bcd" * 10, ["overconfident"]),  # below the commonest class's share, but it finds all
    ],
)
def test_findings_about_accuracy(answers, kinds):
    truth = list("a" * 170 + "bcd" * 10)
    right = np.array(truth) == list(answers)
    rules = performance.rules(identity_model(), truth, list(answers), units := np.arange(200))
    found = performance.findings(
        measures.accuracy(right), rules, measures.calibration(np.full(200, 0.99), right, units)
    )
    assert [finding.kind for finding in found] == kinds


@pytest.mark.parametrize(("control_right", "severities"), [(140, []), (177, ["info"]), (181, ["warning"])])
def test_concepts_that_do_no_better_than_a_control_are_said_to(control_right, severities):
    ours, theirs = np.arange(200) < 180, np.arange(200) < control_right
    found = list(
        controls.findings([controls.Baseline("words", measures.accuracy(theirs), measures.lead(ours, theirs), [])])
    )
    assert [finding.severity for finding in found] == severities
    assert all("no better" in finding.message and "irrelevant words" in finding.message for finding in found)


def test_a_blind_layer_is_standardised():
    x = np.column_stack([blobs(300)[0] * 7 + 3, np.full(300, 2, "f4")])
    z = blind_layer(x, 9, 0).transform(x)
    np.testing.assert_allclose([z.mean(axis=0), z.std(axis=0)], [[0] * 9, [1] * 9], atol=1e-4)
    np.testing.assert_allclose(blind_layer(x, None, 0).transform(x).std(axis=0), [1] * 24 + [0], atol=1e-4)


def test_examples_are_of_every_kind():
    truth, predicted, margins = list("aaaaaaabbb"), list("bbbaaaabbb"), np.array([0.1, 5, 9, 1, 4, 6, 8, 0.2, 3, 7])
    assert choose_examples(truth, predicted, margins, 6, 0) == {
        **dict.fromkeys([2, 1], "confident error"),
        **dict.fromkeys([0, 7], "near miss"),
        **dict.fromkeys([4, 8], "typical"),
    }
    assert sorted(choose_examples(truth, predicted, margins, 99, 0)) == list(range(10))
    assert set(choose_examples([""] * 10, predicted, margins, 4, 0).values()) == {"typical", "near miss"}
