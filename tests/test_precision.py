"""The fidelity check, what it freezes, and how many images the teacher sees."""

import json
import shutil
from dataclasses import replace

import duckdb
import numpy as np
import pytest
import torch
from conftest import CLIP

import cbmflow
from cbmflow import devices
from cbmflow.audit import fidelity
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders import cpu, image
from cbmflow.encoders.spec import resolve
from cbmflow.encoders.text import unit
from cbmflow.flows import embed
from cbmflow.runtime import precision


def test_the_cosine_sees_damage_that_a_large_mean_hides():
    rng = np.random.default_rng(0)
    exact = 20 + rng.normal(size=(200, 50))
    reduced = exact + rng.normal(size=exact.shape)
    assert (unit(exact) * unit(reduced)).sum(axis=1).mean() > 0.99
    assert fidelity.centred_cosine(reduced, exact) == pytest.approx(0.5**0.5, abs=0.03)
    assert fidelity.centred_cosine(exact * np.nan, exact) == 0


def test_the_same_noise_changes_more_decisions_on_a_hard_task():
    rng = np.random.default_rng(0)
    y, errors = np.arange(300) % 5, rng.normal(size=(50, 40)) / 10
    easy, hard = (rng.normal(size=(300, 40)) + signal * np.eye(5, 40)[y] for signal in (8, 1))
    assert fidelity.same_pilot_decisions(easy, y, errors) > 0.99 > fidelity.same_pilot_decisions(hard, y, errors)
    assert fidelity.same_decisions(np.array([[1, 0], [3, 0]]), np.array([[0, 2], [0, 0]])) == 0.75


def test_a_noisy_teacher_loses_agreement():
    rng = np.random.default_rng(0)
    exact, texts, noise = rng.normal(size=(192, 16)), unit(rng.normal(size=(30, 16))), rng.normal(size=(192, 16))
    features = exact @ rng.normal(size=(16, 32)) + rng.normal(size=(192, 32))
    slight, heavy = (fidelity.agreement_lost(features, exact + scale * noise, exact, texts) for scale in (0.01, 0.4))
    assert slight < fidelity.MOST_AGREEMENT_LOST < heavy


@pytest.fixture
def undecided(trained, monkeypatch):
    """A workspace that has yet to choose a precision, with the check scaled down to its few images."""
    (trained.root / "cbmflow.json").write_text('{"format": 1, "commits": true}')
    monkeypatch.setattr(precision, "LEAST_IMAGES", 10)
    return trained


@pytest.fixture
def bf16(monkeypatch):
    """On a CPU without it, OpenVINO computes in fp32, and only the features are rounded."""
    if devices.best_device() != "cpu":
        pytest.skip("a GPU does not use bfloat16")
    monkeypatch.setattr(cpu, "has_int8", lambda: False)
    if not cpu.has_bf16():
        exact = cpu.CpuRuntime.__call__

        def rounded(runtime, views):
            features = exact(runtime, views)
            return torch.tensor(features).bfloat16().float().numpy() if runtime.precision == "bf16" else features

        monkeypatch.setattr(cpu, "has_bf16", lambda: True)
        monkeypatch.setattr(cpu.CpuRuntime, "__call__", rounded)


def frozen(cli):
    return {key.partition("-")[0]: entry for key, entry in cli.read("cbmflow.json")["encoders"].items()}


@pytest.mark.usefixtures("bf16")
@pytest.mark.long
def test_a_precision_that_passes_is_frozen_and_serves_elsewhere(undecided, monkeypatch):
    outcome = undecided.run()
    entry = frozen(undecided)["backbone"]
    assert (
        entry["precision"] == "bf16" and entry["check"]["cosine"] >= 0.99 and entry["check"]["same_decisions"] >= 0.99
    )
    scenes = [draw_scene(sign, np.random.default_rng(n)) for sign in SIGNS.values() for n in (100, 101)]
    address = f"models:/cbmflow/{outcome['version']}"
    model = cbmflow.load(address, undecided.root)
    with duckdb.connect(undecided.root / ".cbmflow" / "store.duckdb", read_only=True) as connection:
        rows = connection.execute("SELECT path, probability FROM predictions WHERE version = 2").fetchall()
    served = model.decide([undecided.photos / path for path, _ in rows])
    assert [d.probability for d in served] == pytest.approx([probability for _, probability in rows], abs=1e-6)
    here, exact = model.decide(scenes), model(model.preprocess(scenes)).max(dim=1).values.tolist()
    assert [d.logit for d in here] != pytest.approx(exact, abs=1e-3)

    monkeypatch.setattr(cpu, "has_bf16", lambda: False)
    monkeypatch.setattr(image, "_encoders", {})
    monkeypatch.setattr("conftest.LOADED_ENCODERS", {})
    assert [d.logit for d in cbmflow.load(address, undecided.root).decide(scenes)] == pytest.approx(exact, abs=1e-3)
    assert not undecided.run()["registered"]  # all that it needs is stored
    scenes[-1].save(undecided.photos / list(SIGNS)[-1] / "new.png")
    assert undecided("audit", undecided.photos, "--model", outcome["version"])["accuracy"] > 0.6
    assert frozen(undecided)["backbone"] == entry
    assert undecided.run()["embedded"] == 0 and frozen(undecided)["backbone"]["precision"] == "fp32"
    with duckdb.connect(undecided.root / ".cbmflow" / "store.duckdb", read_only=True) as connection:
        counts = dict(connection.execute("SELECT encoder, count(*) FROM embeddings GROUP BY encoder").fetchall())
    assert counts == {model.encoder.spec.fingerprint: 50, replace(model.encoder.spec, precision="fp32").fingerprint: 51}


@pytest.mark.usefixtures("bf16")
@pytest.mark.parametrize("failing", ["centred_cosine", "same_pilot_decisions", "the trained model"])
def test_a_precision_that_fails_leaves_the_fp32_model(undecided, monkeypatch, failing):
    target = f"cbmflow.audit.fidelity.{failing}" if "_" in failing else "cbmflow.tasks.head.same_decisions"
    monkeypatch.setattr(target, lambda *_: 0.98)
    assert undecided.run()["version"] == 1
    entry = frozen(undecided)["backbone"]
    assert entry["precision"] == "fp32" and 0.98 in entry["check"].values()


@pytest.mark.usefixtures("bf16")
@pytest.mark.parametrize(
    ("pilot", "trained_model", "chosen"), [(1, [1], "int8"), (0.995, [1], "bf16"), (1, [0.98, 1], "bf16")]
)
def test_int8_is_tried_first_and_gives_way_to_bf16(undecided, monkeypatch, pilot, trained_model, chosen):
    monkeypatch.setattr(cpu, "has_int8", lambda: True)
    monkeypatch.setattr(precision, "INT8_FROM_IMAGES", 10)
    monkeypatch.setattr(fidelity, "MOST_AGREEMENT_LOST", 1)
    monkeypatch.setattr(fidelity, "LEAST_COSINE", 0.97)  # these drawings are much alike
    monkeypatch.setattr(fidelity, "same_pilot_decisions", lambda *_: pilot)
    outcomes = iter(trained_model)
    monkeypatch.setattr("cbmflow.tasks.head.same_decisions", lambda *_: next(outcomes))
    outcome = undecided.run()
    entry = frozen(undecided)["backbone"]
    assert (entry["precision"], entry["on_trial"]) == (chosen, False) and "next_to_try" not in entry
    with duckdb.connect(undecided.root / ".cbmflow" / "store.duckdb", read_only=True) as connection:
        rows = connection.execute("SELECT path, probability FROM predictions WHERE version = 2").fetchall()
    served = undecided("predict", *(undecided.photos / path for path, _ in rows), "--model", outcome["version"])
    assert [row["probability"] for row in served] == pytest.approx([probability for _, probability in rows], abs=1e-6)


def test_what_format_1_stored_is_used_as_it_is(undecided, tmp_path):
    released = "5949896468a03023"
    assert resolve(CLIP, "backbone.model").fingerprint == released
    with duckdb.connect(undecided.root / ".cbmflow" / "store.duckdb") as connection:
        connection.execute("UPDATE embeddings SET encoder = ?", [released])
    folder = shutil.copytree(next(undecided.root.glob(".cbmflow/cache/files/*-model")), tmp_path / "model")
    card = json.loads((folder / "model.json").read_text()) | {"format": 1}
    del card["backbone"]["jpeg_headroom"]
    (folder / "model.json").write_text(json.dumps(card))
    model = cbmflow.load(folder)
    assert model.encoder.spec.fingerprint == released
    assert model.predict(undecided.photos / "stop sign" / "001.jpg") == ["stop sign"]
    assert undecided.run()["embedded"] == 0


def test_the_teacher_stops_when_agreement_no_longer_gains(trained, monkeypatch):
    monkeypatch.setattr(embed, "FIRST_TEACHER_IMAGES", 8)
    monkeypatch.setattr(precision, "LEAST_IMAGES", 10)
    monkeypatch.setattr(precision, "_TEACHER_COMPARED", 15)
    settings = {"backbone__model": "timm:resnet18.a1_in1k", "backbone__precision": "fp32", "filters__agreement": -1}
    outcome = trained.run(**settings, teacher__min_gain=0.3, layer__enough_agreement=1)
    assert outcome["teacher_images"] == 16 < outcome["images"]["train"]
    if image.reduced_precisions():
        entry = frozen(trained)["teacher"]
        assert (entry["precision"] != "fp32") == (entry["check"]["agreement_lost"] <= 0.01)
    assert trained.run(teacher__min_gain=0)["teacher_images"] == outcome["images"]["train"]


def test_the_papers_recipe_can_be_selected(trained):
    outcome = trained.run(layer__recipe="adam", head__refit="false", head__lam=0.05, filters__agreement=-1)
    assert outcome["metrics"]["head_lambda"] == 0.05 and outcome["metrics"]["head_gap"] < 1e-6
    assert outcome["accuracy"] > 0.6 and "refit: false" in (trained.root / "params.yaml").read_text()
