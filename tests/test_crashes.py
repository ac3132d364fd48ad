"""A run that is cut short. benchmarks/crashes.py does it at random moments."""

import errno
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from conftest import Cli, add_images, are_gone, background, family, shell, until

from cbmflow import files
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.llm.questions import Reply, questions
from cbmflow.stores import git
from cbmflow.stores.duckdb import Database
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.workspace import Workspace

EASY = "--set=promotion.min_images=5", "--set=promotion.margin=0.25"


def flow_runs(env, subflows=False):
    auth, url = tuple(env["PREFECT_API_AUTH_STRING"].split(":")), env["PREFECT_API_URL"]
    begun = {"flow_runs": {"state": {"type": {"not_any_": ["SCHEDULED", "CANCELLED"]}}}, "sort": "START_TIME_DESC"}
    runs = httpx.post(f"{url}/flow_runs/filter", json=begun, auth=auth).json()
    return [run for run in runs if subflows or not run["parent_task_run_id"]]


@pytest.mark.long
def test_a_killed_run_is_finished_by_the_next(trained, tmp_path):
    add_images(trained.photos, 4)
    undisturbed = Cli(shutil.copytree(trained.root, tmp_path / "undisturbed"), trained.env).run()
    with background("cbmflow", "run", "-w", trained.root, env=trained.env) as process:
        until(lambda: len(list(trained.root.glob(".cbmflow/cache/results/embed-*"))) > 1)
        processes = family(process)
        os.killpg(process.pid, signal.SIGKILL)
    until(lambda: are_gone(processes))
    (trained.root / "snapshot" / f".half{files.PARTIAL}").touch()
    (trained.root / f".half{files.PARTIAL}").touch()
    outcome = trained.run()
    assert (outcome["embedded"], outcome["version"]) == (0, 2) and not list(trained.root.rglob(f"*{files.PARTIAL}"))
    assert all(outcome[key] == undisturbed[key] for key in ("model_id", "data_version"))
    assert [run["state_name"] for run in flow_runs(trained.env)[:2]] == ["Held", "Crashed"]
    killed = flow_runs(trained.env)[1]
    later = [run for run in flow_runs(trained.env, subflows=True) if run["start_time"] > killed["start_time"]]
    assert later and "Running" not in {run["state_name"] for run in later}


def test_each_step_of_recording_can_be_cut_short(trained, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def die_in_git(root, *_):
        (root / ".git" / "index.lock").touch()
        fail()

    add_images(trained.photos, 1)
    cuts = [
        ("cbmflow.stores.duckdb.shutil.copy", fail),
        ("dvc.stage.serialize.to_lockfile", fail),
        ("cbmflow.stores.mlflow.registry.Registry._log", fail),
        ("cbmflow.stores.mlflow.registry.Registry.set_alias", fail),
        ("cbmflow.stores.promotions.Promotions.announced", fail),
        ("cbmflow.stores.git.commit", die_in_git),
    ]
    for target, replacement in cuts:
        with monkeypatch.context() as patch:
            patch.setattr(target, replacement)
            result = trained.invoke("run", *EASY)
        assert result.exit_code == 1 and "The disk is full" in result.stderr, target
        assert trained("concepts", "--model", "champion")
    assert flow_runs(trained.env)[0]["state_name"] == "Failed"
    assert not [
        path for path in trained.root.glob(".cbmflow/cache/results/*") if not path.read_bytes().startswith(b"{")
    ]
    assert (trained.run()["champion"], shell("git", "status", "-suno", cwd=trained.root)) == (2, "")
    assert [len(row["promotions"]) for row in trained("history")] == [1, 1]


def test_a_half_made_registry_or_repository_is_made_again(tmp_path, monkeypatch):
    workspace = Workspace.at(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", lambda *_: signal.raise_signal(signal.SIGINT))
        workspace.create()
    workspace.create()
    assert git.covers(tmp_path)
    (folder := workspace.private / "mlflow").mkdir()
    (folder / "making").touch()
    with closing(sqlite3.connect(folder / "mlflow.db")) as connection:
        connection.execute("CREATE TABLE runs (half TEXT)")
    assert Registry(workspace, "cbmflow").listed() == []


def test_an_interrupted_llm_gets_the_batches_that_it_would_have_got(tmp_path):
    class Llm:
        key, batch = "model", 4

    workspace, asked = Workspace.at(tmp_path), questions(["cat", "dog"], 2, None, 0)
    workspace.private.mkdir()
    for question in asked[:4] + asked[5:7]:
        Database(workspace).add_answer(question.key(Llm.key), Reply("fur"))
    replies, left = Answers(Database(workspace), tmp_path / "absent")._progress(Llm, asked)
    assert len(replies) == 6 and left == asked[4:]
