"""See that nothing is new since the last run, before Prefect, MLflow or PyTorch is started.

In any doubt the pipeline runs, and its own cache decides.
"""

import json
import os
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from huggingface_hub import constants
from pydantic import TypeAdapter

from cbmflow import files
from cbmflow.concepts.pool import Pool
from cbmflow.data.snapshot import READ_ERROR
from cbmflow.promotion.status import CHAMPION
from cbmflow.results import RunResult
from cbmflow.runtime import webhook
from cbmflow.runtime.inputs import Inputs
from cbmflow.runtime.software import code_version
from cbmflow.stores import layout
from cbmflow.stores.mlflow.direct import reader_of
from cbmflow.stores.workspace import Workspace

_ELSEWHERE = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "DVC_STAGE")
"""With any of these, a run is recorded by another program, which this one cannot speak for."""
_FILES = (*layout.VERSIONED, layout.MARKER, layout.PARAMS, layout.METRICS, layout.EDITS, "dvc.yaml", "dvc.lock")
_FOLDERS = (layout.SNAPSHOT, layout.RECIPES, layout.EDIT_IMAGES, ".dvc/cache", ".git/refs")


class LastRun:
    """Make it before the run, while holding the workspace's lock."""

    def __init__(self, workspace: Workspace, inputs: Inputs) -> None:
        self._workspace, self._file, self._inputs = workspace, workspace.cache / "last-run.json", ""
        params, listing, table = inputs.params, inputs.listing, inputs.label_table
        self._params = params
        if listing and params.backbone.is_stock and not params.concepts.judge and not any(map(os.getenv, _ELSEWHERE)):
            concepts = [source.key for source in inputs.sources], table, files.stamp(workspace.root / layout.ANSWERS)
            settings = code_version(), params, inputs.edits, bool(os.getenv(webhook.VARIABLE))
            self._inputs = files.digest(listing.key, concepts, settings)

    def _key(self, report: Path) -> str:
        root, private = self._workspace.root, self._workspace.private
        folders = [*(root / name for name in _FOLDERS), private / "mlflow", self._workspace.pending, report.parent]
        single = [*(root / name for name in _FILES), root / ".dvc" / "config", self._workspace.store]
        weights = sorted(Path(constants.HF_HUB_CACHE).glob("models--*/refs/main"))
        stamps = [*map(files.tree_stamp, folders), *map(files.stamp, single), *map(Path.read_text, weights)]
        return files.digest(self._inputs, files.sha256(os.fsencode(root)), stamps)

    def if_nothing_is_new(self) -> RunResult | None:
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads(self._file.read_bytes())
            if self._inputs == stored["inputs"] and stored["key"] == self._key(Path(stored["result"]["report"])):
                return TypeAdapter(RunResult).validate_python(stored["result"])
        return None

    def keep(self, result: RunResult) -> None:
        with suppress(OSError, ValueError):  # the disk may be full, or a file's name no valid text
            if not self._inputs or self._has_other_settings() or self._may_be_unfinished(result):
                return
            again = replace(result, registered=False, promoted=False, embedded=0, computed={})
            given = {field.name: getattr(again, field.name) for field in fields(again) if field.init}
            key = self._key(result.report)
            if reader_of(self._workspace).aliases().get(CHAMPION) == result.champion:  # a promotion takes no lock
                files.write(self._file, files.json_bytes({"inputs": self._inputs, "key": key, "result": given}))

    def _has_other_settings(self) -> bool:
        """A person may have changed them during the run."""
        hidden = self._workspace.addresses.hidden
        return hidden(self._workspace.params_file().params().flat()) != hidden(self._params.flat())

    def _may_be_unfinished(self, result: RunResult) -> bool:
        """The next run would try again to read a file, to ask the LLM, to load a model, or to call the webhook."""
        from cbmflow.audit.backgrounds import NOT_LOADED

        pool = Pool.model_validate_json((self._workspace.root / layout.RAW_CONCEPTS).read_bytes())
        not_checked = json.loads(result.report.with_suffix(".json").read_bytes())["not_checked"]
        return bool(
            any(file.reason.startswith(READ_ERROR) for file in result.skipped)
            or pool.open_questions
            or any(NOT_LOADED in line for line in not_checked)
            or (result.version != result.champion and os.getenv(webhook.VARIABLE))
        )
