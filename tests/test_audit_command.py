"""`cbmflow audit`, and the audit that a run makes."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import Cli, shell
from PIL import Image, ImageDraw

from cbmflow.data.intake import with_classes
from cbmflow.data.readers.registry import list_incoming
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.params import DataParams


def data_of(outcome):
    return json.loads(Path(outcome["report"]).with_suffix(".json").read_bytes())


def severities(outcome):
    return {(finding["kind"], finding["severity"]) for finding in outcome["findings"]}


def draw(folder, label, count, seed, change=lambda image, rng: None):
    folder.mkdir(parents=True, exist_ok=True)
    rng, exif = np.random.default_rng(seed), Image.Exif()
    exif[0x010F] = "Secret Camera Co"
    for n in range(count):
        change(image := draw_scene(SIGNS[label], rng), rng)
        image.save(folder / f"new-{seed}-{n}.jpg", exif=exif, comment="Secret Camera Co")


def test_new_images_labelled_or_not(trained, tmp_path):
    new = tmp_path / "new"
    draw(new / "Stop_Sign" / "june", "stop sign", 5, 101)
    draw(new / "warning sign", "warning sign", 5, 102)
    draw(new / "warning sign", "turn right sign", 1, 103)
    draw(new / "warnng signs", "warning sign", 1, 104)
    before = shell("git", "status", "--porcelain", cwd=trained.root), trained.read("ledger.json")
    outcome = trained("audit", new)
    answers = [row["label"] for row in trained("predict", new / "Stop_Sign", new / "warning sign")]
    right = np.array(answers) == ["stop sign"] * 5 + ["warning sign"] * 6
    assert (outcome["version"], outcome["images"], outcome["accuracy"]) == (1, 12, right.mean())
    assert any("Did you mean 'warning sign'" in finding["message"] for finding in outcome["findings"])
    assert sum(pair["images"] for pair in data_of(outcome)["confusions"]) == (~right).sum() > 0
    assert (shell("git", "status", "--porcelain", cwd=trained.root), trained.read("ledger.json")) == before
    (logged,) = trained.root.glob(".cbmflow/mlflow/artifacts/*/artifacts/audits/new-*/audit.json")
    assert json.loads(logged.read_bytes()) == data_of(outcome)

    photos = re.findall(r"data:image/(?:webp|jpeg);base64,([^\"]+)", Path(outcome["report"]).read_text())
    assert len(photos) >= 8
    for photo in map(base64.b64decode, photos):
        assert b"Secret" not in photo and not Image.open(io.BytesIO(photo)).getexif()

    draw(flat := tmp_path / "flat", "turn right sign", 12, 109)
    unlabelled = trained("audit", flat, "--no-photos")
    assert unlabelled["accuracy"] is None and ("drift", "warning") in severities(unlabelled)  # one class of five
    assert not re.search("data:image/(webp|jpeg)", Path(unlabelled["report"]).read_text())

    used = next(item for item in trained.read("snapshot/manifest.json")["images"] if item["split"] == "train")
    Image.open(trained.photos / used["path"]).resize((150, 150)).save(flat / "smaller.png")
    strict = trained.invoke("audit", flat, "--strict", "--json")
    assert strict.exit_code == 3 and ("split_leak", "critical") in severities(json.loads(strict.stdout))
    assert trained.invoke("audit", flat).exit_code == 0


def test_an_earlier_version_is_audited_on_its_own_test_split(trained, first):
    shutil.rmtree(trained.photos / "warning sign")
    assert trained.run(audit__intended_use="Sorting <drawings>")["version"] == 2
    outcome = trained("audit", "--model", "1", "--strict")
    again, original = data_of(outcome), first.read("reports/v1/audit.json")
    assert again.pop("lineage")["versions"] == original.pop("lineage")["versions"]
    assert again | {"gate": original["gate"], "changes": None} == original and len(again["rules"]) == 5
    assert "Sorting &lt;drawings&gt;" in Path(outcome["report"]).read_text()

    shutil.rmtree(trained.root / ".dvc" / "cache")
    assert "dvc fetch" in trained.refusal("audit", "--model", "1")


def test_a_version_with_a_format_1_audit_can_be_audited(trained):
    run = next(trained.root.glob(".cbmflow/mlflow/artifacts/*/artifacts/audit")).parent
    audit = json.loads((run / "audit" / "audit.json").read_bytes())
    kept = {name: audit[name] for name in ("model_id", "backbone", "teacher", "accuracy", "test", "rules")}
    findings = [{"kind": "skipped_files", "severity": "warning", "message": "1 file(s) were skipped"}]
    (run / "audit" / "audit.json").write_text(json.dumps({"format": 1, "findings": findings, **kept}))
    shutil.rmtree(run / "baselines")
    next(trained.root.glob(".cbmflow/mlflow/artifacts/models/*/artifacts/artifacts/model/groups.json")).unlink()
    again = data_of(trained("audit"))
    assert again["test"] == audit["test"] and [baseline["name"] for baseline in again["baselines"]] == ["zero_shot"]


def test_a_model_folder_needs_images_but_no_workspace(first, tmp_path):
    folder = next(first.root.glob(".cbmflow/mlflow/artifacts/models/*/artifacts/artifacts/model"))
    elsewhere = Cli(tmp_path, first.env)
    assert "no test split" in elsewhere.refusal("audit", "--model", folder)
    Image.open(first.photos / "stop sign" / "000.jpg").resize((400, 2)).save(strip := tmp_path / "strip.png")
    (tmp_path / "params.yaml").write_text("audit:\n  examples: 0\n")
    outcome = elsewhere("audit", strip, "--model", folder)
    assert (outcome["images"], outcome["version"]) == (1, None) and len(list(tmp_path.iterdir())) == 2
    assert data_of(outcome)["examples"] == [] and "data:image/webp" in Path(outcome["report"]).read_text()
    scratch = Path(outcome["report"]).parents[2]
    assert sorted(path.name for path in scratch.iterdir()) == ["params.yaml", "reports"]
    shutil.rmtree(scratch)


def test_a_run_finds_a_planted_watermark_and_later_audits_remember_it(trained, tmp_path):
    def watermark(image, rng):
        ImageDraw.Draw(image).text((112, 112), "© shutterpix", "white", anchor="mm", font_size=30, stroke_width=1)

    shutil.rmtree(trained.photos)
    draw(trained.photos / "turn right sign", "turn right sign", 28, 105, watermark)
    draw(trained.photos / "warning sign", "warning sign", 28, 106)
    outcome = trained.run(audit__controls="true")
    (shortcut,) = (finding for finding in outcome["findings"] if finding["kind"] == "shortcut")
    assert (shortcut["severity"], shortcut["classes"]) == ("critical", ["turn right sign"])
    assert outcome["verdict"]["level"] == "critical" and "watermark" in shortcut["message"]

    audit = data_of(outcome)
    curves = {baseline["name"]: baseline["curve"] for baseline in audit["baselines"]}
    assert set(curves) == {"dense", "sparse", "zero_shot", "random", "words"}
    assert all(audit["nec"] in [point["nec"] for point in curves[name]] for name in ("sparse", "random", "words"))

    draw(tmp_path / "clean" / "turn right sign", "turn right sign", 2, 107)
    later = trained.invoke("audit", tmp_path / "clean", "--model", "2", "--strict")
    assert later.exit_code == 3 and "trained on: 100% of the images of 'turn right sign'" in later.stdout


def test_a_useless_model_does_not_pass_for_want_of_labels(trained, tmp_path):
    assert ("low_accuracy", "critical") in severities(trained.run(head__lam=100))
    draw(tmp_path / "new", "stop sign", 1, 108)
    assert trained.invoke("audit", tmp_path / "new", "--model", "2", "--strict").exit_code == 3


def test_mistakes(first, tmp_path):
    assert "does not exist" in first.refusal("audit", tmp_path / "nowhere")
    assert "no image" in first.refusal("audit", tmp_path)
    assert "not a workspace" in Cli(tmp_path, first.env).refusal("audit")
    assert "no model '9'" in first.refusal("audit", "--model", "9")


@pytest.mark.parametrize(
    ("paths", "labels", "unknown"),
    [
        (["a.jpg", "notes.txt"], [""], {}),
        (["cat/1.jpg", "loose.jpg", "train/old/2.jpg"], ["cat", "", "train"], {}),
        (["test/train/1.jpg", "train/CAT/2.jpg", "train/dog/3.jpg"], ["train", "cat", ""], {"dog": 1}),
        (["2026/cat/1.jpg", "2027/2.jpg"], ["cat", ""], {"2027": 1}),
    ],
)
def test_folders_name_the_classes(tmp_path, paths, labels, unknown):
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    files, found = with_classes(list_incoming(tmp_path, DataParams()), ["cat", "train"], {})
    assert ([file.label for file in files], found) == (labels, unknown)


def test_parquet_needs_no_labels_and_no_train_split(tmp_path):
    images = [{"bytes": b"x", "path": "a.jpg"}] * 2
    pq.write_table(pa.table({"image": images}), tmp_path / "test-0.parquet")
    pq.write_table(pa.table({"image": images, "label": ["cat", None]}), tmp_path / "test-1.parquet")
    files, _ = with_classes(list_incoming(tmp_path, DataParams()), ["cat"], {})
    assert [(file.path, file.label) for file in files] == [
        ("a.jpg", ""),
        ("a.jpg#2", ""),
        ("cat/a.jpg", "cat"),
        ("a.jpg#3", ""),
    ]
