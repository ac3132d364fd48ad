"""Commands that start together in a folder that is not yet a workspace."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import shell

from cbmflow import files
from cbmflow.app import run
from cbmflow.data.sample import draw_sample
from cbmflow.errors import CbmflowError
from cbmflow.runtime import inputs
from cbmflow.stores.workspace import Workspace

SETTINGS = {"seed": 7, "head.nec": 3, "layer.steps": 9, "audit.examples": 1}


@pytest.mark.parametrize("own_data", [False, True])
def test_inits_at_once_leave_a_whole_workspace(tmp_path, monkeypatch, own_data):
    monkeypatch.setattr(inputs, "draw_sample", lambda folder: draw_sample(folder, per_class=3))
    draw_sample(tmp_path / "photos", per_class=3)
    data, start = str(tmp_path / "photos") if own_data else None, threading.Barrier(len(SETTINGS))

    def init(workspace, key):
        start.wait()
        try:
            run.init(workspace, data, [f"{key}={SETTINGS[key]}"])
        except CbmflowError as error:
            assert "Another run" in str(error)
            return None
        return key

    for attempt in range(5):
        workspace = Workspace.at(tmp_path / str(attempt))
        with ThreadPoolExecutor(len(SETTINGS)) as pool:
            ended_well = list(filter(None, pool.map(init, [workspace] * len(SETTINGS), SETTINGS)))
        params, root = workspace.params_file().params(), workspace.root
        assert ended_well and all(params.flat()[key] == SETTINGS[key] for key in ended_well)
        assert json.loads((root / "cbmflow.json").read_bytes())["commits"]
        assert shell("git", "status", "--short", cwd=root) == "" and not list(root.rglob(f"*{files.PARTIAL}"))
        assert (root / ".gitignore").read_text().count("/snapshot") == 1
        assert len(inputs.check(workspace, params).listing.files) == 15


def test_the_later_init_keeps_what_the_earlier_one_saved(tmp_path, monkeypatch):
    draw_sample(tmp_path / "photos", per_class=3)
    workspace, data = Workspace.at(tmp_path / "workspace"), str(tmp_path / "photos")

    def overtaken(*arguments):
        monkeypatch.undo()
        run.init(workspace, data, ["seed=7"])
        return inputs.check(*arguments)

    monkeypatch.setattr(run, "check", overtaken)
    run.init(workspace, data, ["head.nec=3"])
    params = workspace.params_file().params()
    assert (params.seed, params.head.nec) == (7, 3)
