"""The pipeline from Python, and in a notebook."""

import asyncio
import pkgutil
import sys
from importlib import import_module

import pytest
from conftest import shell
from prefect import Flow

import cbmflow
from cbmflow import flows
from cbmflow.errors import UserError
from cbmflow.files import as_json
from cbmflow.method.bottleneck import Contribution, Decision
from cbmflow.runtime import inputs


def test_a_run_and_an_audit_work_inside_an_event_loop(trained, first, monkeypatch):
    """Each starts a Prefect server of its own, as for a user who has none."""
    listed, list_data = [], inputs.list_data
    monkeypatch.setattr(inputs, "list_data", lambda *arguments: listed.append(1) or list_data(*arguments))

    async def cell():
        loop = asyncio.get_running_loop()
        result = cbmflow.run(trained.photos, trained.root, {"head.nec": 2, "audit.photos": False, "head.lam": None})
        audit = cbmflow.audit_model(trained.photos / "stop sign", trained.root, model=2)
        assert asyncio.get_running_loop() is loop
        await asyncio.sleep(0)
        return result, audit

    result, audit = asyncio.run(cell())
    assert listed == [1] and vars(result).keys() == first.outcome.keys()
    assert (result.version, result.nec, result.gate.outcome, result.report.is_file()) == (2, 2, "held", True)
    assert (audit.version, audit.images, audit.accuracy, audit.new_data) == (2, 10, None, True)
    assert "photos: false" in (trained.root / "params.yaml").read_text()
    assert as_json(result)["model_id"] == trained.run()["model_id"]
    for shown in (result, audit):
        assert shown.verdict.headline in shown._repr_html_() and "<b>broken" not in shown._repr_html_()
    assert "&lt;b&gt;broken" in result._repr_html_() and f"{result.accuracy:.1%}" in result._repr_html_()


def test_a_mistake_raises_and_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match=r"Did you mean 'head\.nec'"):
        cbmflow.run(workspace=tmp_path, settings={"nec": 5})
    with pytest.raises(UserError, match="is not a workspace"):
        cbmflow.audit_model(workspace=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_decision_shows_itself_with_its_text_as_text():
    terms = [Contribution("<i>petals", 2, 1.5, 3, "supported"), Contribution("a stem", -1, 1, -1)]
    shown = Decision("<rose>", 0.9, 2.5, 0.25, 0.25, terms, False, "<rose>")._repr_html_()
    for text in (
        "&lt;rose&gt;</b> (90.0%)",
        "&lt;i&gt;petals</td><td>+3.00",
        "NOT a stem (unsupported)</td><td>-1.00",
        "+0.50",
    ):
        assert text in shown


def test_every_module_of_flows_holds_a_flow():
    for module in pkgutil.iter_modules(flows.__path__):
        members = vars(imported := import_module(f"cbmflow.flows.{module.name}")).values()
        assert any(isinstance(each, Flow) and each.fn.__module__ == imported.__name__ for each in members), module.name


def test_the_webhooks_address_stays_out_of_a_programs_log(tmp_path, webhook, caplog):
    caplog.set_level("DEBUG")
    with pytest.raises(UserError):
        cbmflow.run(tmp_path / "absent", tmp_path / "workspace")
    assert webhook.messages and webhook.secret not in caplog.text


IN_A_KERNEL = """
import sys, types
shell = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["IPython"] = ipython = types.ModuleType("IPython")
ipython.get_ipython, sys.modules["ipywidgets"] = lambda: shell, None

from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace
(workspace := Workspace.at(".")).private.mkdir()
with Database(workspace)._open() as connection:
    print(connection.sql("SELECT current_setting('enable_progress_bar')").fetchall())
"""


def test_the_store_opens_in_a_notebook_that_has_no_widgets(tmp_path):
    """DuckDB looks for Jupyter's kernel in IPython's settings."""
    assert shell(sys.executable, "-c", IN_A_KERNEL, cwd=tmp_path) == "[(False,)]\n"
