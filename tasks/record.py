"""Version the data and concepts, register the model, and put the results where users look."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from cbmflow.audit.evidence import Prediction
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.edits import Edit, edits_version
from cbmflow.errors import CbmflowError
from cbmflow.files import digest, file_sha256, json_bytes
from cbmflow.logs import log
from cbmflow.params import Params, render
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import never, step
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs, Source
from cbmflow.runtime.software import code_version
from cbmflow.stores import dvc, edit_log, garbage
from cbmflow.stores.layout import EDITS, FILTERED_CONCEPTS, METRICS, PARAMS, RAW_CONCEPTS, SNAPSHOT
from cbmflow.stores.mlflow.registry import AUDIT, BASELINES, PRIORS, NewVersion
from cbmflow.tasks.audit import AuditTarget
from cbmflow.tasks.ingest import DataVersion, SnapshotFiles
from cbmflow.tasks.report import ReportFiles

R = TypeVar("R")
_RESTARTS = 2
_VERSIONS = {"data_version": SNAPSHOT, "raw_concept_version": RAW_CONCEPTS, "concept_version": FILTERED_CONCEPTS}


class DvcRecord(BaseModel):
    versions: dict[str, str]
    files: dict[str, File]


class VersionNumber(BaseModel):
    number: int


class PublishedFiles(BaseModel):
    page: File
    data: File
    tables: str


class InputsChanged(CbmflowError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} keeps changing while the run uses it. Run again when nothing else writes to it.")
        self.what = what


def starting_again_if_inputs_change(train: Callable[..., R]) -> Callable[..., R]:
    @functools.wraps(train)
    def patiently(run: RunContext, source: Source = "live", checked: Inputs | None = None) -> R:
        for _ in range(_RESTARTS):
            try:
                return train(run, source, checked)
            except InputsChanged as error:
                log.warning("%s changed during the run, so it starts again from what is cached.", error.what)
                checked = None
        return train(run, source)

    return patiently


def check_registry(run: RunContext) -> None:
    """Before any training, and while the registry and versions/ are as the last command left them."""
    run.open_registry()
    run.registry.check_ready()
    run.promotions.remember()


@dataclass(frozen=True)
class RunOrigin:
    """What a run started from, which must still be in place for DVC to record it."""

    snapshot: SnapshotFiles
    settings_digest: str

    @property
    def key(self) -> str:
        return digest(self.snapshot.manifest, self.snapshot.ledger, self.settings_digest)

    def check(self, run: RunContext) -> None:
        workspace = run.workspace
        if workspace.settings_digest() != self.settings_digest:
            raise InputsChanged(f"{PARAMS} or {EDITS}" if (workspace.root / EDITS).exists() else PARAMS)
        if workspace.snapshot.stamp() != self.snapshot.stamp or not run.is_whole(self.snapshot.ledger):
            raise InputsChanged("The snapshot")


def version_run(
    run: RunContext, inputs: Inputs, data: DataVersion, pool: File, filtered: File, metrics: dict[str, float]
) -> DvcRecord:
    assert data.snapshot
    return _version(run, RunOrigin(data.snapshot, inputs.settings_digest), pool, filtered, metrics)


@step("version", "Versioning data and concepts", holds=lambda run, _: dvc.is_cached(run.workspace.root))
def _version(run: RunContext, origin: RunOrigin, pool: File, filtered: File, metrics: dict[str, float]) -> DvcRecord:
    root = run.workspace.root
    written = {
        RAW_CONCEPTS: run.copy(pool, root / RAW_CONCEPTS),
        FILTERED_CONCEPTS: run.copy(filtered, root / FILTERED_CONCEPTS),
        METRICS: run.write(root / METRICS, json_bytes(metrics)),
    }
    hashes = dvc.record(root, partial(origin.check, run))
    written[dvc.LOCK] = File(path=dvc.LOCK, sha256=file_sha256(root / dvc.LOCK))
    return DvcRecord(versions={name: hashes[path] for name, path in _VERSIONS.items()}, files=written)


def version_edit(run: RunContext, lock: bytes, pool: File, filtered: File, metrics: dict[str, float]) -> DvcRecord:
    """For an edit of the version that `lock` is from."""
    concepts = {RAW_CONCEPTS: pool, FILTERED_CONCEPTS: filtered}
    changed = {name: run.path(file).read_bytes() for name, file in concepts.items()} | {METRICS: json_bytes(metrics)}
    for file in concepts.values():
        dvc.keep(run.workspace.root, run.path(file))
    lock = dvc.record_beside(run.workspace.root, lock, changed)
    written = {name: run.save(Path(name).name, data) for name, data in (changed | {dvc.LOCK: lock}).items()}
    hashes = dvc.locked_stage(lock)["outs"]
    return DvcRecord(versions={name: hashes[path] for name, path in _VERSIONS.items()}, files=written)


def with_edits(run: RunContext, record: DvcRecord, edits: list[Edit]) -> DvcRecord:
    if not edits:
        return record
    saved = run.save(EDITS, edit_log.as_bytes(edits))
    return DvcRecord(versions=record.versions | edits_version(edits), files=record.files | {EDITS: saved})


def audit_files(pages: ReportFiles) -> dict[str, File]:
    return {"audit/audit.html": pages.registry_page, AUDIT: pages.data}


@step("register", "Recording the model", holds=never)
def register(
    run: RunContext,
    key: str,
    target: AuditTarget,
    metrics: dict[str, float],
    pages: ReportFiles,
    in_dvc: DvcRecord,
    priors: File,
    tags: dict[str, str],
    params: Params,
) -> VersionNumber:
    attached = {**audit_files(pages), PRIORS: priors, **in_dvc.files}
    attached |= {f"{BASELINES}/{name}.safetensors": file for name, file in target.baselines.items()}
    attached[PARAMS] = run.save(PARAMS, render(params.model_dump()))
    data = "synthetic" if params.data.path is None else "own"
    version = NewVersion(
        key=key,
        model=run.open_model(target.model),
        params=params.flat(),
        metrics=metrics,
        tags=in_dvc.versions | {"data": data, "model_id": target.model.model_id, "code_version": code_version()[:12]},
        version_tags=tags,
        artifacts={name: run.path(file) for name, file in attached.items()},
        after=run.promotions.missing().last_number(),
    )
    return VersionNumber(number=run.registry.register(version))


@step("publish", holds=lambda run, published: run.database.described_run() == published.tables)
def publish(
    run: RunContext, number: int, name: str, manifest: File, filtered: File, predictions: File, pages: ReportFiles
) -> PublishedFiles:
    fates, rows = run.read(filtered, FilteredConcepts).concepts, run.read(predictions, list[Prediction])
    truths = [fate.truth.overall.value if fate.truth and fate.truth.overall else None for fate in fates]
    tables = {
        "images": _columns(run.dataset(manifest).images, "path", "label", "sha256", "split", "group"),
        "concepts": _columns(fates, *vars(fates[0])) | {"truth": truths},
        "predictions": _columns(rows, "path", "sha256", "label", "predicted", "probability")
        | {"version": [number] * len(rows)},
    }
    key, folder = digest(number, manifest, filtered, predictions), run.workspace.reports(name)
    run.database.describe_run(key, number, tables)
    return PublishedFiles(
        page=run.copy(pages.page, folder / "audit.html"), data=run.copy(pages.data, folder / "audit.json"), tables=key
    )


def _columns(rows: Sequence[object], *names: str) -> dict[str, list[Any]]:
    return {name: [getattr(row, name) for row in rows] for name in names}


def commit_run(run: RunContext, inputs: Inputs, number: int) -> None:
    """Settings that a person has changed since belong to no version yet."""
    if run.workspace.settings_digest() == inputs.settings_digest:
        garbage.note_in_use(run.workspace, run.cache_used, run.encoders_used)
        run.workspace.commit(f"Record model version {number}")
