import json
import sys

import duckdb
import mlflow
import pytest
from conftest import Cli, shell

from cbmflow.data.sample import draw_sample

PYFUNC = """
import json, pathlib, sys, mlflow, pandas
mlflow.set_tracking_uri("sqlite:///.cbmflow/mlflow/mlflow.db")
model = mlflow.pyfunc.load_model("models:/cbmflow@champion")
images = [pathlib.Path("photos", path).read_bytes() for path in sys.argv[1:]]
table = model.predict(pandas.DataFrame({"image": images}))
assert table.equals(model.predict(images))
print(json.dumps(table.values.tolist()))
"""


def client(cli):
    uri = f"sqlite:///{cli.root}/.cbmflow/mlflow/mlflow.db"
    return mlflow.MlflowClient(uri, uri)


def test_the_registered_model_predicts_what_training_evaluated(first):
    with duckdb.connect(first.root / ".cbmflow" / "store.duckdb", read_only=True) as connection:
        rows = connection.sql("SELECT path, label, predicted, probability FROM predictions").fetchall()
    assert sum(label == predicted for _, label, predicted, _ in rows) / len(rows) == first.outcome["accuracy"]
    served = json.loads(shell(sys.executable, "-c", PYFUNC, *(row[0] for row in rows), cwd=first.root))
    assert served == [[row[2], pytest.approx(row[3], abs=1e-5), False, row[2]] for row in rows]


def test_mlflow_holds_the_run_and_no_pickle(first):
    registry = client(first)
    version = registry.get_model_version_by_alias("cbmflow", "champion")
    run = registry.get_run(version.run_id)
    assert (run.data.params["head.nec"], run.data.metrics["accuracy"]) == ("3.0", first.outcome["accuracy"])
    assert {"dense_accuracy", "agreement", "val_accuracy", "head_gap"} <= set(run.data.metrics)
    lock = (first.root / "dvc.lock").read_text()
    assert all(version.tags[tag] in lock for tag in ("data_version", "concept_version", "raw_concept_version"))
    assert [file.path for file in registry.list_artifacts(run.info.run_id, "audit")] == [
        "audit/audit.html",
        "audit/audit.json",
    ]
    assert not [path for path in first.root.rglob("*") if path.suffix in (".pkl", ".pickle", ".pt", ".pth")]


def test_init_makes_a_repository_only_where_git_would_not_track_it(tmp_path):
    draw_sample(tmp_path / "photos", per_class=3)
    shell("git", "init", cwd=tmp_path)
    (tmp_path / ".gitignore").write_text("ignored/\n.*\n*.json")
    (tmp_path / "dvc.yaml").write_text("# mine\nstages:\n  other:\n    cmd: echo\n")
    no_identity = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_SYSTEM": "/dev/null"}
    Cli(tmp_path / "ignored" / "inner", no_identity)("init", tmp_path / "photos")
    assert shell("git", "log", "--format=%an", cwd=tmp_path / "ignored" / "inner") == "cbmflow\n"

    Cli(tmp_path, {})("init", tmp_path / "photos")
    assert shell("git", "ls-files", cwd=tmp_path) == ""
    assert shell("dvc", "stage", "list", "--name-only", cwd=tmp_path).split() == ["other", "cbmflow"]
    assert (tmp_path / ".gitignore").read_text().startswith("ignored/\n")
    assert "path: photos" in (tmp_path / "params.yaml").read_text()
