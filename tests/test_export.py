"""A user's network from the command line to a folder that stands alone."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import BIN, LOADED_ENCODERS, shell
from test_backbones import NET

import cbmflow
from cbmflow.encoders import factories, image
from cbmflow.errors import UserError

ALONE = """
import json, sys, cbmflow
decisions = cbmflow.load("out").decide(sys.argv[1:])
imported = {"prefect", "dvc", "mlflow", "duckdb", "own_net"} & set(sys.modules)
print(json.dumps([[decision.logit for decision in decisions], sorted(imported)]))
"""


def forget_backbones(monkeypatch):
    """As in a new process."""
    for name in ("_encoders", "_parts"):
        kept = {key: value for key, value in getattr(image, name).items() if "Graph" not in repr(value)}
        monkeypatch.setattr(image, name, kept)
    LOADED_ENCODERS.clear()


@pytest.mark.long
def test_an_own_network_is_trained_on_versioned_and_exported(trained, tmp_path, monkeypatch):
    (trained.root / "own_net.py").write_text(NET)
    factories.allowed["python:own_net:build"] = trained.root
    network = factories.build("python:own_net:build")[0]
    torch.save(network.state_dict(), checkpoint := trained.root / "best.pt")
    before = (trained.root / "params.yaml").read_bytes()
    assert "no layer 'nope'" in trained.refusal(
        "run", "--set=backbone.model=python:own_net:build", "--set=backbone.layer=nope"
    )
    assert (trained.root / "params.yaml").read_bytes() == before
    first = trained.run(backbone__model="python:own_net:build", backbone__checkpoint=checkpoint, filters__agreement=-1)
    own = trained.read("reports/v2/audit.json")["own_classifier"]
    assert own["agreement"]["images"] == first["images"]["test"] and own["outputs"] == 5
    assert "The backbone's own classifier" in (trained.root / "reports/v2/audit.html").read_text()
    paths = sorted(map(str, trained.photos.glob("*/00[01].jpg")))
    registered = [row["logit"] for row in trained("predict", *paths, "--model", 2)]

    with torch.no_grad():
        network.mix.weight.neg_()
    torch.save(network.state_dict(), checkpoint)
    assert trained.run()["embedded"] == sum(first["images"][split] for split in ("train", "val", "test"))

    # The earlier version needs neither the code nor the weights that have gone.
    for path in (checkpoint, trained.root / "own_net.py"):
        path.unlink()
    forget_backbones(monkeypatch)
    assert trained("rebuild", 2, tmp_path / "again")["identical"]
    assert "is in use" in trained.refusal("export", trained.photos, "--model", 2)
    exported = trained("export", tmp_path / "out", "--model", 2, "--onnx")
    paths = [shutil.copy(path, tmp_path / f"{n}.jpg") for n, path in enumerate(paths)]
    shutil.rmtree(trained.root)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    logits, imported = json.loads(shell(BIN / "python", "-c", ALONE, *paths, cwd=tmp_path, env=offline))
    assert logits == pytest.approx(registered, abs=1e-4) and imported == []

    model, session = cbmflow.load(tmp_path / "out"), onnxruntime.InferenceSession(exported["onnx"])
    for count in (1, len(paths)):
        logits, concepts = session.run(
            ["logits", "concepts"], {"pixels": model.preprocess(paths[:count]).cpu().numpy()}
        )
        np.testing.assert_allclose(logits.max(axis=1), registered[:count], atol=1e-3)
    term = model.explain(paths[-1]).contributions[0]
    assert concepts[-1, model.concepts.index(term.concept)] == pytest.approx(term.activation, abs=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert b"site-packages" not in (tmp_path / "out" / "model.onnx").read_bytes()

    (tmp_path / "out" / "backbone.safetensors").write_bytes(b"other")
    forget_backbones(monkeypatch)
    with pytest.raises(UserError, match="is not the one that it was trained with"):
        cbmflow.load(tmp_path / "out")


def test_a_hubs_backbone_is_exported_with_the_model(first, tmp_path):
    paths = sorted(first.photos.glob("*/000.jpg"))
    written = first("export", tmp_path / "out")["files"]
    assert {name.rpartition(".")[2] for name in written} == {"json", "safetensors"}
    model = cbmflow.load(tmp_path / "out")
    assert model.encoder.spec.is_packed
    logits = model(model.preprocess(paths)).max(dim=1).values.tolist()
    assert logits == pytest.approx([row["logit"] for row in first("predict", *paths)], abs=2e-3)
