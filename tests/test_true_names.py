"""The default models and method, through the whole pipeline. It is one story, as each step takes real models."""

import shutil

import numpy as np
import onnxruntime
import pytest
from conftest import Cli, add_images, shell
from PIL import Image

import cbmflow
from cbmflow.data.sample import SIGNS
from cbmflow.params import SIGLIP

TRUE_OF = {
    "a red octagon": {"stop sign"},
    "a red circle with a white bar": {"no entry sign"},
    "a blue circle": {"turn right sign"},
    "a yellow diamond": {"warning sign"},
    "an upside-down triangle": {"give way sign"},
    "a white arrow": {"turn right sign"},
    "an exclamation mark": {"warning sign"},
    "white capital letters": {"stop sign"},
}


def findings(outcome, kind):
    return [finding for finding in outcome["findings"] if finding["kind"] == kind]


def check_rules_and_shares(cli):
    listed, outcome = {row["concept"]: row for row in cli("concepts")}, cli.outcome
    assert not any(listed[name]["kept"] for name in ("a plate of spaghetti", "a sleeping cat", "a tranquil pond"))
    (losses,) = findings(outcome, "dropped_concepts")
    assert all(f"'{name}'" in losses["message"] for name, row in listed.items() if not row["kept"])
    (controls,) = findings(outcome, "unverified_concepts")
    assert "audit.controls" in controls["next_step"] and outcome["verdict"]["level"] == "warning"

    rows, sizes, false = cli("predict", cli.photos), dict.fromkeys(outcome["evidence_share"], 0), 0
    for row in rows:
        assert row["bias"] + sum(term["contribution"] for term in row["contributions"]) == pytest.approx(row["logit"])
        for term in row["contributions"]:
            assert term["activation"] > 0 < term["weight"] and term["evidence"] == listed[term["concept"]]["evidence"]
            sizes[term["evidence"]] += term["contribution"]
            if row["label"] not in TRUE_OF.get(term["concept"], SIGNS):
                false += term["contribution"]
    total = sum(sizes.values())
    assert outcome["evidence_share"] == pytest.approx({key: size / total for key, size in sizes.items()}, abs=1e-3)
    assert outcome["metrics"]["evidence_supported"] == outcome["evidence_share"]["supported"] > 0.5
    assert false / total <= 0.1 and outcome["nec"] <= 2 and outcome["accuracy"] >= 0.9
    return rows


def check_the_model_in_python_and_onnx(cli, rows, folder):
    shell("cbmflow", "export", folder, "--onnx", cwd=cli.root)  # in a process of its own, which gives its memory back
    model, paths = cbmflow.load(folder), [row["path"] for row in rows[::20]]
    activations = model.activations(paths)
    assert activations.shape == (len(paths), len(model.concepts)) and activations.min() < 0
    term = rows[0]["contributions"][0]
    assert activations[0, model.concepts.index(term["concept"])] == pytest.approx(term["activation"], abs=1e-2)
    assert term["concept"] not in [
        t.concept for t in model.explain(paths[0], concepts={term["concept"]: -1}).contributions
    ]

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    logits, concepts = session.run(["logits", "concepts"], {"pixels": model.preprocess(paths).numpy()})
    np.testing.assert_allclose(logits.max(axis=1), [row["logit"] for row in rows[::20]], atol=2e-2)
    np.testing.assert_allclose(concepts, activations, atol=1e-2)

    tall = Image.new("RGB", (100, 400), "white")
    tall.paste("red", (0, 0, 100, 40))
    assert model.encoder.view(tall)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.long(seconds=1)  # last, so that it does not need its memory while the embedded LLM does
def test_the_explanations_are_true_and_say_so(sensible, tmp_path):
    check_the_model_in_python_and_onnx(sensible, check_rules_and_shares(sensible), tmp_path / "exported")

    cli = Cli(shutil.copytree(sensible.root, tmp_path / "copy"), sensible.env)
    assert list(cli.run()["computed"]) == ["ingest"]
    assert "could test nothing" in cli.refusal("run", f"--set=teacher.second={SIGLIP}")
    assert "not borne out" in cli.refusal("edit", "--add", "a grocery store")

    untested = cli.run(teacher__second="none", audit__controls="true")
    (finding,) = findings(untested, "unverified_concepts")
    assert "teacher.second" in finding["next_step"] and untested["verdict"]["level"] != "clear"
    assert untested["evidence_share"]["supported"] == 0 and untested["gate"]["outcome"] == "held"
    assert [check["result"] for check in untested["gate"]["checks"] if check["kind"] == "evidence"] == ["hold"]
    assert "(unsupported)" in cli.invoke("predict", cli.photos / "stop sign" / "000.jpg", "--model=2").stdout

    (cli.root / "concepts.txt").write_text("a plate of spaghetti\na sleeping cat\na tranquil pond")
    nameless = cli.run(teacher__second="auto", audit__controls="false")
    assert nameless["evidence_share"]["unnamed"] == 1 and findings(nameless, "unnamed_patterns")
    assert nameless["accuracy"] >= 0.7 and "loses 3 concepts" in findings(nameless, "dropped_concepts")[0]["message"]

    pinned = cli("edit", "--model=3", "--pin", "a plate of spaghetti")
    (row,) = [row for row in cli("concepts", "--model=4") if row["concept"] == "a plate of spaghetti"]
    assert (row["kept"], row["evidence"]) == (True, "unsupported") and row["doubt"]
    assert "<h4>a plate of spaghetti (unsupported)</h4>" in (cli.root / pinned["report"]).read_text()
    used = next(row["concept"] for row in cli("concepts", "--model=4") if row["evidence"] == "unnamed")
    cli("edit", "--model=4", "--ban", used)
    assert [row["dropped_by"] for row in cli("concepts", "--model=5") if row["concept"] == used] == ["ban"]

    patterns = cli.read("concepts/raw.json")["patterns"]
    add_images(cli.photos, 1)
    updated = cli.run()
    assert cli.read("concepts/raw.json")["patterns"][: len(patterns)] == patterns and cli.run()["computed"] == {}
    assert cli("rebuild", updated["version"], tmp_path / "rebuilt")["model_id"] == updated["model_id"]
