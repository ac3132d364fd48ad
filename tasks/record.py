"""Step 8: version the data and concepts, register the model, and put the results where users look."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from cbmflow import files
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.data.dataset import Dataset
from cbmflow.encoders import packed
from cbmflow.errors import CbmflowError
from cbmflow.model import read_folder
from cbmflow.params import Params, render
from cbmflow.stores import versions
from cbmflow.stores.database import Database
from cbmflow.stores.registry import AUDIT, Entry, Registry
from cbmflow.stores.workspace import EDITS, FILTERED_CONCEPTS, METRICS, PARAMS, RAW_CONCEPTS, SNAPSHOT, Workspace
from cbmflow.tasks.cache import File, code_version, step
from cbmflow.tasks.cases import Prediction
from cbmflow.tasks.head import Stored
from cbmflow.tasks.report import Reported

BASELINES = "baselines"
_VERSIONS = {"data_version": SNAPSHOT, "raw_concept_version": RAW_CONCEPTS, "concept_version": FILTERED_CONCEPTS}


class Versioned(BaseModel):
    versions: dict[str, str]
    files: dict[str, File]


class Registered(BaseModel):
    version: int


class Disturbed(CbmflowError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} keeps changing while the run uses it. Run again when nothing else writes to it.")
        self.what = what


@dataclass(frozen=True)
class Origin:
    """What the run started from, which is already in place for DVC to record."""

    manifest: File
    ledger: File
    settings: str
    snapshot_stamp: str

    @property
    def key(self) -> str:
        return files.digest(self.manifest, self.ledger, self.settings)

    def check(self, workspace: Workspace) -> None:
        if settings_digest(workspace) != self.settings:
            raise Disturbed(f"{PARAMS} or {EDITS}" if (workspace.root / EDITS).exists() else PARAMS)
        if workspace.snapshot.stamp() != self.snapshot_stamp or not self.ledger.is_whole(workspace):
            raise Disturbed("The snapshot")


class Published(BaseModel):
    page: File
    data: File
    tables: str


def settings_digest(workspace: Workspace) -> str:
    return files.digest(
        [files.file_sha256(path) for name in (PARAMS, "dvc.yaml", EDITS) if (path := workspace.root / name).exists()]
    )


@step("version", "Versioning data and concepts", holds=lambda workspace, _: versions.is_cached(workspace.root))
def version(workspace: Workspace, origin: Origin, raw: File, filtered: File, metrics: dict[str, float]) -> Versioned:
    root = workspace.root
    written = {
        RAW_CONCEPTS: raw.copy_to(workspace, root / RAW_CONCEPTS),
        FILTERED_CONCEPTS: filtered.copy_to(workspace, root / FILTERED_CONCEPTS),
        METRICS: File.write(workspace, root / METRICS, files.json_bytes(metrics)),
    }
    hashes = versions.record(root, lambda: origin.check(workspace))
    written["dvc.lock"] = File(path="dvc.lock", sha256=files.file_sha256(root / "dvc.lock"))
    return Versioned(versions={name: hashes[path] for name, path in _VERSIONS.items()}, files=written)


def version_beside(workspace: Workspace, lock: File, raw: File, filtered: File, metrics: dict[str, float]) -> Versioned:
    """For an edit of the version that `lock` is from. The working files follow if they are of the same data."""
    root, own = workspace.root, workspace.root / "dvc.lock"
    changed = {FILTERED_CONCEPTS: filtered.at(workspace).read_bytes(), METRICS: files.json_bytes(metrics)}
    versions.keep(root, filtered.at(workspace))
    relocked = versions.relocked(lock.at(workspace).read_bytes(), changed)
    mine = versions.locked_stage(own.read_bytes())["outs"] if own.exists() else {}
    hashes = versions.locked_stage(relocked)["outs"]
    if all(mine.get(name) == hashes[name] for name in (SNAPSHOT, RAW_CONCEPTS)):
        for name, data in (changed | {own.name: versions.relocked(own.read_bytes(), changed)}).items():
            files.write(root / name, data)
    written = {
        name: File.store(workspace, Path(name).name, data) for name, data in (changed | {own.name: relocked}).items()
    }
    return Versioned(
        versions={name: hashes[path] for name, path in _VERSIONS.items()}, files=written | {RAW_CONCEPTS: raw}
    )


def identity(model: Stored, measured: File, params: Params, versioned: Versioned) -> str:
    """A version is one model with one audit on one data and concept version. None is registered twice."""
    return files.digest(model.model_id, measured.sha256, params.audit, versioned.versions)


@step("register", "Recording the model", holds=lambda *_: False)
def register(
    workspace: Workspace,
    key: str,
    model: Stored,
    baselines: dict[str, File],
    metrics: dict[str, float],
    reported: Reported,
    versioned: Versioned,
    tags: dict[str, str],
    params: Params,
    after: int,
) -> Registered:
    """For a model that the registry lacks, whatever the cache remembers."""
    attached = {"audit/audit.html": reported.registry_page, AUDIT: reported.data, **versioned.files}
    attached |= {f"{BASELINES}/{name}.safetensors": file for name, file in baselines.items()}
    attached[PARAMS] = File.store(workspace, PARAMS, render(params.model_dump()))
    data = "synthetic" if params.data.path is None else "own"
    backbone = read_folder(workspace.root / model.folder)[0]
    entry = Entry(
        key=key,
        model_folder=workspace.root / model.folder,
        backbone=packed.find(backbone.sha256) if backbone.is_packed else None,
        params=params.flat(),
        metrics=metrics,
        tags=versioned.versions | {"data": data, "model_id": model.model_id, "code_version": code_version()[:12]},
        version_tags=tags,
        artifacts={name: file.at(workspace) for name, file in attached.items()},
        after=after,
    )
    return Registered(version=Registry(workspace, params.registry.name).register(entry))


@step("publish", holds=lambda workspace, done: Database(workspace).described_run() == done.tables)
def publish(
    workspace: Workspace, number: int, name: str, manifest: File, filtered: File, predictions: File, reported: Reported
) -> Published:
    folder = workspace.reports(name)
    rows = predictions.read(workspace, list[Prediction])
    tables = {
        "images": manifest.read(workspace, Dataset).model_dump()["images"],
        "concepts": filtered.read(workspace, FilteredConcepts).model_dump()["concepts"],
        "predictions": [{"version": number, **row.model_dump(exclude={"margin"})} for row in rows],
    }
    key = files.digest(number, manifest, filtered, predictions)
    Database(workspace).describe_run(key, number, tables)
    page, data = (
        reported.page.copy_to(workspace, folder / "audit.html"),
        reported.data.copy_to(workspace, folder / "audit.json"),
    )
    return Published(page=page, data=data, tables=key)
