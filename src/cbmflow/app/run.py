"""Make a workspace, and train. Settings are saved only once they have passed the quick checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cbmflow.app.launch import call
from cbmflow.app.settings import assigned_keys, settings
from cbmflow.concepts.labels import judge
from cbmflow.concepts.llm import remote
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.sources.llm import LlmSource
from cbmflow.encoders.spec import SAME_TEACHERS, resolve
from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.params import Params
from cbmflow.runtime import prefect_server, webhook
from cbmflow.runtime.inputs import Inputs, Source, check, check_names, lacking, source_for
from cbmflow.runtime.last_run import LastRun
from cbmflow.stores.layout import RAW_CONCEPTS
from cbmflow.stores.workspace import Workspace

if TYPE_CHECKING:
    from cbmflow.results import RunResult


def init(workspace: Workspace, data: str | None, assignments: Sequence[str]) -> None:
    prefect_server.check_system()
    check(workspace, settings(workspace, data, assignments).params()).announce()
    with workspace.locked():
        workspace.save(settings(workspace, data, assignments))  # another command may have saved others meanwhile
        workspace.commit("Set up the cbmflow workspace")


def run(
    workspace: Workspace, data: str | None = None, assignments: Sequence[str] = (), snapshot: bool = False
) -> RunResult:
    with webhook.posting_failure(workspace, "run"):
        prefect_server.check()
        file, assigned = settings(workspace, data, assignments), assigned_keys(assignments)
        source = _source(workspace, file.params(), assigned | ({"data.path"} if data else set()), snapshot)
        inputs = check(workspace, file.params(), source)
        inputs.announce()
        check_names(workspace, inputs)
        with workspace.locked():
            if result := (last := LastRun(workspace, inputs)).if_nothing_is_new():
                return result
            with prefect_server.started(workspace) as embedded:
                _try_models(workspace, inputs, assigned)
                if data or assignments or not file.path.exists():
                    workspace.save(settings(workspace, data, assignments))
                from cbmflow.flows.train import train

                result = call(workspace, embedded, train, source, inputs)
            last.keep(result)
            return result


def _source(workspace: Workspace, params: Params, assigned: set[str], snapshot: bool) -> Source:
    if snapshot:
        if ignored := sorted(key for key in assigned if key.startswith(("data.", "concepts.", "llm."))):
            raise UserError(f"--snapshot takes the data and concepts as recorded, so leave out {ignored[0]}.")
        return "snapshot"
    source = "live" if "data.path" in assigned else source_for(workspace, params)
    if source == "clone":
        log.info("This clone lacks %s, so it trains on the snapshot.", lacking(params.data.path))
    return source


def _try_models(workspace: Workspace, inputs: Inputs, assigned: set[str]) -> None:
    """A rejected key must be known before any other work, and a name that is not a model must not be saved."""
    params, llm = inputs.params, next((source for source in inputs.sources if isinstance(source, LlmSource)), None)
    if llm and remote.configured():
        from cbmflow.stores.duckdb import Database

        llm.ask_first(inputs.classes, Answers(Database(workspace), workspace.root / RAW_CONCEPTS))
    elif llm and "llm.model" in assigned:
        from cbmflow.concepts.llm.embedded import EmbeddedLlm

        EmbeddedLlm(params.llm.model).tokenizer()
    if "concepts.judge" in assigned and params.concepts.judge:
        judge.check_server(params.concepts.judge)
    if "teacher.model" in assigned:
        resolve(params.teacher.model, "teacher.model")
    if "teacher.second" in assigned and (second := params.teacher.second_model):
        weights = {
            resolve(name, key).sha256
            for name, key in ((second, "teacher.second"), (params.teacher.model, "teacher.model"))
        }
        if len(weights) == 1:
            raise UserError(SAME_TEACHERS)
    if any(key.startswith("backbone.") for key in assigned - {"backbone.precision"}):
        from cbmflow.encoders import own

        own.check(params.backbone, workspace.root, len(inputs.classes))
