import tarfile

import needs
import numpy as np
import pytest
from conftest import PLAIN_METHOD, QUICK_MODELS, Cli, add_images, shell
from PIL import Image, ImageDraw
from scripted_llm import completion
from test_editing import model as small_model

import cbmflow
from cbmflow.audit.measures import Lead
from cbmflow.edits import Act, Edit, EditCommand
from cbmflow.files import file_sha256
from cbmflow.params import PromotionParams
from cbmflow.promotion import edit_rules, gate
from cbmflow.promotion.gate import GateCheck
from cbmflow.promotion.model_version import ModelVersion


def load(cli, version):
    return cbmflow.load(f"models:/cbmflow/{version}", cli.root)


def weights(model):
    return model.bottleneck.head()[0]


def test_a_correction_is_previewed_made_carried_over_and_undone(trained, tmp_path):
    trained.run(promotion__min_images=3)
    model, manifest = load(trained, 1), trained.read("snapshot/manifest.json")["images"]
    item = next(item for item in manifest if item["split"] == "test")
    Image.open(trained.photos / item["path"]).save(image := tmp_path / "saved again.png")
    z = model.bottleneck.transform(model.encoder.embed([model.encoder.view(image)]))[0]
    logits = weights(model) @ z + model.bottleneck.head()[1]
    (g, p), c = logits.argsort()[-2:], abs(z).argmax()
    words = "edit", "--image", image, "--label", model.classes[g], "--concept"

    assert f"The nearest are '{model.concepts[c]}'" in trained.refusal(*words, model.concepts[c][:-1] + "q")
    assert "too like a class name" in trained.refusal(*words, "Stop signs")
    assert "barely active" in trained.refusal(*words, model.concepts[abs(z).argmin()])
    for path in trained.photos.glob("*/00?.jpg"):
        scores = model(model.preprocess([path]))[0].cpu().numpy()
        if np.sort(scores)[-2] > (scores.max() + scores.min()) / 2 + 0.2:
            break
    strongest = max(model.explain(path).contributions, key=lambda term: abs(term.activation)).concept
    hopeless = "--image", path, "--label", model.classes[scores.argmin()], "--concept", strongest
    assert "a third class" in trained.refusal("edit", *hopeless)
    assert "Give one of these" in trained.refusal(*words, "x", "--ban", "y")
    preview = trained(*words, model.concepts[c], "--dry-run")
    assert preview["version"] is None and len(trained("history")) == 1 and not (trained.root / "edits.yaml").exists()

    made = trained(*words, model.concepts[c], "--reason", "<b>mine</b>", "--by", "reviewer")
    assert (made["version"], made["parent"], made["fixed"], made["broken"]) == (
        2,
        1,
        preview["fixed"],
        preview["broken"],
    )
    expected = weights(model)
    expected[[g, p], c] += np.array([1, -1]) * (logits[p] - logits[g] + 0.2) / (2 * z[c])
    np.testing.assert_allclose(weights(edited := load(trained, 2)), expected, atol=1e-4)
    assert edited.predict(image) == [model.classes[g]]
    val = [each for each in manifest if each["split"] == "val"]
    was, now = (
        np.equal(m.predict(trained.photos / i["path"] for i in val), [i["label"] for i in val]) for m in (model, edited)
    )
    assert (made["fixed"], made["broken"]) == ((now & ~was).sum(), (was & ~now).sum())
    assert made["gate"]["outcome"] == ("held" if made["broken"] > made["fixed"] else "promoted")
    audit, page = trained.read("reports/v2/audit.json"), (trained.root / "reports/v2/audit.html").read_text()
    assert audit["test"]["images"] == sum(each["split"] == "test" for each in manifest) - 1
    assert audit["edits"][0]["made"]["by"] == "reviewer" and "&lt;b&gt;mine" in page
    assert trained("history")[1]["edit"]["parent"] == 1
    assert "is edit 1 already" in trained.refusal(*words, model.concepts[c])
    assert shell("git", "status", "--short", "edits.yaml", "edit-images", "dvc.lock", cwd=trained.root) == ""
    assert shell("git", "ls-files", "edit-images/*", cwd=trained.root).split()[1:] == [
        f"edit-images/{file_sha256(image)}.dvc"
    ]
    assert not trained.run()["registered"]

    trained("promote", 2)
    undone = trained("edit", "--undo")
    assert undone["version"] == undone["champion"] == 3 and undone["parent"] == 2
    np.testing.assert_array_equal(weights(load(trained, 3)), weights(model))
    assert "nothing to undo" in trained.refusal("edit", "--undo", 1)
    assert trained("rebuild", 2, tmp_path / "again")["identical"]


@pytest.mark.long
def test_bans_and_pins_carry_over_and_one_that_no_longer_applies_is_reported(trained):
    model, long = load(trained, 1), "a phrase that is far too long to be a concept"
    label, concept = model.classes[0], model.concepts[abs(weights(model)[0]).argmax()]
    assert "too like a class name" in trained.refusal("edit", "--add", "a stop sign")
    pinned = trained("edit", "--pin", long, "--add", "a grey road")
    assert pinned["gate"]["outcome"] == "held" and {long, "a grey road"} <= set(load(trained, 2).concepts)
    assert "contradicts edit 2" in trained.refusal("edit", "--ban", long)
    assert trained("edit", "--ban", concept, "--label", label)["parent"] == 2  # though that is not the champion
    model = load(trained, 3)
    assert weights(model)[0, model.concepts.index(concept)] == 0

    (trained.photos / label).rename(trained.photos / "renamed")
    add = trained.run(promotion__min_images=1)
    assert long in load(trained, 4).concepts
    assert [(edit["id"], edit["status"]) for edit in add["edits"]] == [(1, "applied"), (2, "applied"), (3, "stale")]
    assert any(f["kind"] == "stale_edit" and label in f["message"] for f in add["findings"])
    assert add["gate"]["outcome"] == "held" and "it has edit 1" in add["gate"]["reason"]


@pytest.mark.long
def test_a_ban_takes_stand_ins_and_an_edit_does_not_bring_back_a_rolled_back_version(trained):
    with (trained.root / "concepts.txt").open("a") as file:
        file.write("\none blue circle")
    trained.run(filters__concept_similarity=1, promotion__min_images=1, promotion__margin=1, promotion__class_drop=1)
    add_images(trained.photos, 1)
    assert trained.run()["champion"] == 3
    trained("promote", 2)
    made = trained("edit", "--ban", "a blue circle", "--erase")
    history = trained("history")
    assert (
        made["parent"] == 2 and history[3]["data_version"] == history[1]["data_version"] != history[2]["data_version"]
    )
    banned = {fate["concept"] for fate in trained("concepts", "--model", 4) if fate["dropped_by"] == "ban"}
    assert {"a blue circle", "one blue circle"} <= banned and not banned & set(load(trained, 4).concepts)
    paths = [
        trained.photos / item["path"]
        for item in trained.read("snapshot/manifest.json")["images"]
        if item["split"] == "train" and "added" not in item["path"]
    ]
    before, after = load(trained, 2), load(trained, 4)
    features = np.concatenate(list(before.encoder.embed_all(paths)))
    own = before.bottleneck.transform(features)[:, before.concepts.index("a blue circle")]
    assert abs(own @ after.bottleneck.transform(features) / len(own)).max() < 0.01
    trained("promote", 4)
    ruling = trained.run()["gate"]
    assert ruling["outcome"] == "held" and "the data and settings of version 3" in ruling["reason"]


@pytest.mark.parametrize(
    ("result", "lead", "outcome"), [("pass", 0, "promoted"), ("pass", -0.001, "held"), ("fail", -0.3, "held")]
)
def test_an_edit_that_costs_accuracy_is_held_and_never_rejected(result, lead, outcome):
    checks = [GateCheck(kind="accuracy", result=result, message="Figures.", against=1, lead=Lead(lead, -1, 1))]
    ruling = gate.rule(list(edit_rules.for_an_edit(checks, 1, None)), 1, PromotionParams())
    assert ruling.outcome == outcome and "Figures." in ruling.reason


def test_only_the_edit_that_was_asked_for_may_differ_from_the_champions():
    def holds(ours, theirs, *ids):
        new, champion = (ModelVersion("", 1, (None, small_model(0)[0]), None, {}, [], some) for some in (ours, theirs))
        return len(
            list(edit_rules.unapproved(new, champion, EditCommand(ids=ids, what="", undoes=False) if ids else None))
        )

    ban, pin = Edit(id=1, kind="ban", concept="fur"), Edit(id=1, kind="pin", concept="wings")
    undone, again = ban.model_copy(update={"undone": Act()}), ban.model_copy(update={"id": 2})
    assert holds([ban], [], 1) == holds([undone], [ban], 1) == holds([ban], [ban]) == holds([undone, again], [ban]) == 0
    assert holds([ban], []) == holds([undone], [ban]) == holds([], [ban]) == 1
    assert holds([pin], [ban], 1) == 1  # the file was lost, and the id is used again


@pytest.mark.long
def test_a_second_round_asks_about_confused_pairs_and_keeps_only_what_helps(trained, llm_server, tmp_path):
    (trained.root / "concepts.txt").write_text("a plate of spaghetti")
    llm_server.script = lambda question: completion(
        "a red octagon, a blue circle, a yellow diamond, a white bar, stop sign"
    )
    add_images(trained.photos, 4)
    outcome = trained.run(concepts__second_round=2, head__nec=2)
    assert 0 < len(llm_server.questions) <= 8 and all("is missing from an image of" in q for q in llm_server.questions)
    new = {fate["concept"]: fate["dropped_by"] for fate in trained("concepts") if fate["sources"] == ["contrast"]}
    assert len(new) == 5 and new["stop sign"] == "class_similarity" and outcome["concepts"] > 1
    llm_server.requests.clear()
    assert trained.run()["computed"] == {}
    assert trained("rebuild", outcome["version"], tmp_path / "again")["identical"] and not llm_server.requests


@pytest.mark.long
def test_a_ban_erases_a_watermark_that_other_concepts_carry(tmp_path, prefect_env, loaded_once):
    with tarfile.open(needs.shared("flowers.tar")) as archive:
        archive.extractall(tmp_path, filter="data")

    def marked(path):
        image = Image.open(path).convert("RGB")
        ImageDraw.Draw(image).text(
            (image.width / 2, image.height / 2), "ROSE\nSHOP", "white", anchor="mm", font_size=44
        )
        return image

    cli = Cli(tmp_path / "workspace", prefect_env)
    for label in ("roses", "tulips"):
        (cli.photos / label).mkdir(parents=True)
        paths = sorted((tmp_path / "flowers" / label).iterdir())
        for path in paths[:70]:
            (marked(path) if label == "roses" else Image.open(path)).save(cli.photos / label / path.name)
    others = [marked(path) for path in paths[70:102]]
    (cli.root / "concepts.txt").write_text(
        "thorns\nlayered petals\na cup shape\nlong leaves\na bush\na field\na watermark\nred"
    )
    settings = (
        "concepts.file=concepts.txt",
        "audit.examples=0",
        "audit.controls=false",
        "backbone.precision=fp32",
        *QUICK_MODELS,
        *PLAIN_METHOD,
    )
    outcome = cli("run", cli.photos, *(f"--set={setting}" for setting in settings))
    assert [f["severity"] for f in outcome["findings"] if "--ban watermark" in f["next_step"]] == ["critical"]
    made = cli("edit", "--ban", "watermark")
    assert made["edits"][0]["erased"] == [["roses", "watermark"]] and "a watermark" not in load(cli, 2).concepts
    before, after = (load(cli, version).predict(others).count("roses") for version in (1, 2))
    assert before >= 24 and after <= before / 2
