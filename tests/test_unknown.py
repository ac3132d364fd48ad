"""An image unlike the training images gets no label."""

import base64
import csv
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest
from conftest import saved
from PIL import Image
from starlette.testclient import TestClient

import cbmflow
from cbmflow.method import familiarity
from cbmflow.serving import application
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.workspace import Workspace

MIXING = np.random.default_rng(0).normal(size=(12, 96))
EMPTY = np.random.default_rng(1).normal(size=(2, 96))


def images(count, rng, mixing=MIXING):
    labels = np.arange(count) % 3
    hidden = rng.normal(size=(count, 12)) + 3 * np.eye(3, 12)[labels] + 2
    return (hidden @ mixing + rng.lognormal(0, 0.3, (count, 1)) * rng.normal(size=(count, 96))).astype("f4"), labels


def declined(fitted, features):
    return float((fitted.excess(features) > 0).mean())


@pytest.mark.parametrize(("count", "share"), [(75, 0.01), (75, 0.1), (1500, 0.01)])
def test_the_share_holds_and_foreign_images_are_declined(count, share):
    own, foreign = [], []
    for rng in map(np.random.default_rng, range(40)):
        x, labels = images(count, rng)
        fitted = familiarity.fit(x, labels, np.arange(count), x[:, :4], None, EMPTY, share)
        own.append(declined(fitted, images(2000, rng)[0]))
        foreign.append(declined(fitted, images(200, rng, rng.normal(size=MIXING.shape))[0]))
    assert share / 20 < np.mean(own) <= share and np.mean(foreign) > 0.95


def test_copies_do_not_make_the_limit_too_tight():
    rng = np.random.default_rng(0)
    x, labels = (np.repeat(part, 6, axis=0) for part in images(60, rng))
    fitted = familiarity.fit(x, labels, np.arange(360) // 6, x[:, :4], None, EMPTY, 0.01)
    assert declined(fitted, images(2000, rng)[0]) < 0.02


def test_an_empty_picture_is_declined_though_it_lies_among_the_training_images():
    x, labels = images(600, np.random.default_rng(0))
    middle = (x / np.linalg.norm(x, axis=1, keepdims=True)).mean(axis=0, keepdims=True)
    blank = middle / np.linalg.norm(middle) - 0.01 * MIXING[5]
    fitted = [familiarity.fit(x, labels, np.arange(600), x[:, :4], None, empty, 0.01) for empty in (EMPTY, blank)]
    assert [declined(each, blank) for each in fitted] == [0, 1]


@pytest.mark.long(seconds=90)
def test_every_way_of_predicting_declines_a_foreign_image(trained, first, tmp_path):
    (new := tmp_path / "new").mkdir()
    sign, foreign = trained.photos / "stop sign" / "000.jpg", new / "fractal.png"
    Image.effect_mandelbrot((300, 300), (-2, -1.5, 1, 1.5), 60).save(foreign)
    (new / "sign.jpg").write_bytes(sign.read_bytes())
    assert [(row["unknown"], row["label"] == row["nearest"]) for row in trained("predict", foreign)] == [(False, True)]
    result = trained.run(unknown__share=0.01, audit__lime_samples=64)
    assert result["accuracy"] == first.outcome["accuracy"]
    trained("promote", result["version"])
    expected = [(None, True), ("stop sign", False)]

    def answers(rows):
        assert all(row["nearest"] in result["classes"] for row in rows)
        return [(row["label"], row["unknown"]) for row in rows]

    assert answers(trained("predict", new, "--output", tmp_path / "out.csv")) == expected
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["", "stop sign"]
    assert "fractal.png: unknown, nearest to " in trained.invoke("predict", new).stdout

    trained("export", tmp_path / "model", "--onnx")
    model = cbmflow.load(tmp_path / "model")
    assert model.predict([foreign, sign]) == [None, "stop sign"]
    session = onnxruntime.InferenceSession(tmp_path / "model" / "model.onnx")
    assert session.run(["unknown"], {"pixels": model.preprocess([foreign, sign]).numpy()})[0].tolist() == [True, False]
    encoded = [base64.b64encode(path.read_bytes()).decode() for path in (foreign, sign)]
    client = TestClient(application(lambda: (2, model)), "http://localhost")
    assert answers(client.post("/invocations", json={"inputs": encoded}).json()["predictions"]) == expected
    with Registry.of(Workspace.at(trained.root))._current():
        registered = mlflow.pyfunc.load_model("models:/cbmflow@champion")
    table = registered.predict(pd.DataFrame([saved(Image.open(foreign)), sign.read_bytes()]))
    assert answers(table.to_dict("records")) == expected

    case = trained("explain", foreign)
    page = Path(case["report"]).read_text()
    assert case["label"] is None and "It gives no answer" in page and case["unusual"][0]["concept"] in page
    changed = trained.invoke("explain", foreign, "--concept", f"{model.concepts[0]}=0").stdout
    assert "own answer is unknown, nearest to" in changed
    trained("predict", foreign, "--output", tmp_path / "out.parquet")
    assert pq.read_schema(tmp_path / "out.parquet").field("label").type == "string"
    audit = trained("audit", new)
    assert audit["declined"] == 0.5 and "unknown_images" in [finding["kind"] for finding in audit["findings"]]
    assert "fractal.png" in Path(audit["report"]).read_text().partition("Declined images")[2]
