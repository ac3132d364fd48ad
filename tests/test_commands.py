import csv
import io
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from conftest import CONCEPTS, shell
from PIL import Image

import cbmflow
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.report.tables import PredictionRows, write_predictions

# Of the sample's true concepts, those that the teacher itself sees. It takes the red triangle for the best octagon.
TRUE_CONCEPTS = {
    "an upside-down triangle": "give way sign",
    "white capital letters": "stop sign",
    "a blue circle": "turn right sign",
    "an exclamation mark": "warning sign",
}


def test_a_first_run_makes_the_champion(first):
    outcome = first.outcome
    assert (outcome["version"], outcome["promoted"], outcome["nec"], outcome["embedded"]) == (1, True, 3, 50)
    assert outcome["accuracy"] >= 0.9
    assert outcome["images"] == {"train": 30, "val": 10, "test": 10, "skipped": 1}
    assert outcome["skipped"][0]["path"] == "stop sign/<b>broken.jpg"
    page = (first.root / outcome["report"]).read_text()
    assert "&lt;b&gt;broken.jpg" in page and "<b>broken" not in page


def test_true_concepts_are_most_active_on_their_class_in_new_drawings(first):
    model = cbmflow.load("models:/cbmflow/1", first.root)
    means = []
    for label in model.classes:
        scenes = [draw_scene(SIGNS[label], np.random.default_rng(n)) for n in range(8)]
        means.append(model.top(model.encoder(model.preprocess(scenes)))[1].mean(0))
    peaks = dict(zip(model.concepts, (model.classes[k] for k in torch.stack(means).argmax(0)), strict=True))
    kept = {concept: peaks[concept] for concept in TRUE_CONCEPTS if concept in peaks}
    assert len(kept) >= 3 and kept.items() <= TRUE_CONCEPTS.items()  # ten validation images leave filter 5 some luck


def test_concepts_lists_every_fate(first):
    fates = {row["concept"]: row for row in first("concepts")}
    assert set(fates) == set(CONCEPTS)
    assert sum(row["kept"] for row in fates.values()) == first.outcome["concepts"]
    assert [fates[concept]["dropped_by"] for concept in CONCEPTS[-3:]] == [
        "presence",
        "presence",
        "class_similarity",
    ]
    assert fates["a sleeping cat"]["score"] < fates["a sleeping cat"]["threshold"]
    assert "dropped by class_similarity: too like a class name (threshold 0.85)" in first.invoke("concepts").stdout


def test_contributions_add_up_to_the_logit(first, tmp_path):
    folder = first.photos / "stop sign"
    rows, cut = first("predict", folder), first("predict", folder, "--top", "1", "--output", tmp_path / "out.parquet")
    assert [row["label"] for row in rows] == ["stop sign"] * 10
    for row in rows + cut:
        terms = [term["contribution"] for term in row["contributions"]]
        assert row["bias"] + row["rest"] + sum(terms) == pytest.approx(row["logit"], abs=1e-9)
        assert terms == sorted(terms, key=abs, reverse=True)
    assert {row["rest"] for row in rows} == {0}
    assert {len(row["contributions"]) for row in cut} == {1}
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == cut


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    term = {"concept": "@sum", "activation": -1.0, "contribution": 2.0, "evidence": "supported"}
    (rows := PredictionRows(io.StringIO())).add({"path": "=1+1", "label": 'é,"', "contributions": [term]})
    write_predictions(tmp_path / "out.csv", rows)
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert list(row.values()) == ["'=1+1", 'é,"', "'@sum", "-1.0", "2.0", "supported"]


def test_a_parquet_file_has_its_types_although_the_first_rows_show_none(tmp_path, monkeypatch):
    monkeypatch.setattr("cbmflow.report.tables._ROW_GROUP_BYTES", 1)
    term = {"concept": "a hat", "activation": 1.0, "weight": 2.0, "contribution": 2.0, "evidence": "supported"}
    written = [{"path": "a", "label": None, "contributions": []}, {"path": "b", "label": "x", "contributions": [term]}]
    rows = PredictionRows(io.StringIO())
    for row in written:
        rows.add(row)
    write_predictions(tmp_path / "out.parquet", rows)
    assert pq.ParquetFile(tmp_path / "out.parquet").num_row_groups == 2
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == written


def test_explain_writes_a_page(trained):
    params = trained.root / "params.yaml"
    params.write_text(params.read_text().replace("lime_samples: 256", "lime_samples: 64"))
    result = trained("explain", trained.photos / "turn right sign" / "000.jpg")
    assert result["label"] == "turn right sign" and result["contributions"]
    assert result["lime"]["samples"] == 64 and max(region["weight"] for region in result["lime"]["regions"]) > 0
    assert len(result["occlusion"]["drops"]) == 6
    assert not result["lime"]["settled"] and result["curves"]["deletion_gain"] > 0
    leading = [term["concept"] for term in result["contributions"][:3]]
    assert [found["concept"] for found in result["concept_maps"]] == leading
    assert set(leading) <= {term["concept"] for term in result["concept_lime"]["terms"]}
    page = (trained.root / result["report"]).read_text()
    assert page.count("data:image/jpeg") == 3 + len(leading) and "had not settled after 64 samples" in page


def test_the_python_api(first):
    model = cbmflow.load("models:/cbmflow@champion", first.root)
    path = first.photos / "warning sign" / "000.jpg"
    assert isinstance(model, torch.nn.Module)
    assert model.predict([path, str(path), Image.open(path), path.read_bytes()]) == ["warning sign"] * 4
    assert model(model.preprocess([path])).max().item() == pytest.approx(model.explain(path).logit, abs=1e-4)


def test_help_and_loading_a_folder_import_none_of_the_tools(first):
    folder = next(first.root.glob(".cbmflow/mlflow/artifacts/models/*/artifacts/artifacts/model"))
    script = """
import sys, cbmflow.cli
cbmflow.cli.main(["--help"], standalone_mode=False)
assert "torch" not in sys.modules
labels = cbmflow.load(sys.argv[1]).predict("photos/stop sign/000.jpg")
print(labels, {"prefect", "duckdb", "dvc", "mlflow"} & set(sys.modules))
"""
    assert shell(sys.executable, "-c", script, folder, cwd=first.root).endswith("['stop sign'] set()\n")


def test_a_timm_backbone_is_taught_by_clip(trained):
    outcome = trained.run(backbone__model="timm:resnet18.a1_in1k")
    assert outcome["embedded"] == 50 and outcome["accuracy"] >= 0.7
    rows = trained("predict", trained.photos / "warning sign", "--model", "2")
    assert sum(row["label"] == "warning sign" for row in rows) >= 8
    assert trained("audit", "--model", "2")["metrics"].items() <= outcome["metrics"].items()
