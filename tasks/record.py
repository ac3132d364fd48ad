"""Step 8: version the data and concepts, register the model, and put the results where users look."""

from pydantic import BaseModel

from cbmflow import files
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.data.dataset import Dataset
from cbmflow.params import Params, render
from cbmflow.stores import versions
from cbmflow.stores.database import Database
from cbmflow.stores.registry import CHALLENGER, CHAMPION, Entry, Registry
from cbmflow.stores.workspace import FILTERED_CONCEPTS, METRICS, PARAMS, RAW_CONCEPTS, SNAPSHOT, Workspace
from cbmflow.tasks.cache import File, code_version, step
from cbmflow.tasks.cases import Prediction
from cbmflow.tasks.head import Stored
from cbmflow.tasks.report import Reported

AUDIT = "audit/audit.json"
BASELINES = "baselines"


class Versioned(BaseModel):
    versions: dict[str, str]
    files: dict[str, File]


class Registered(BaseModel):
    name: str
    identity: str
    version: int
    new: bool
    promoted: bool


class Published(BaseModel):
    page: File
    data: File
    tables: str


def settings_digest(workspace: Workspace) -> str:
    return files.digest([files.file_sha256(workspace.root / name) for name in (PARAMS, "dvc.yaml")])


@step("version", "Versioning data and concepts", holds=lambda workspace, _: versions.is_cached(workspace.root))
def version(
    workspace: Workspace,
    manifest: File,
    ledger: File,
    raw: File,
    filtered: File,
    metrics: dict[str, float],
    settings: str,
) -> Versioned:
    """`manifest`, `ledger` and `settings` are already in place. They are arguments because dvc.lock records them."""
    root = workspace.root
    written = {
        RAW_CONCEPTS: raw.copy_to(workspace, root / RAW_CONCEPTS),
        FILTERED_CONCEPTS: filtered.copy_to(workspace, root / FILTERED_CONCEPTS),
        METRICS: File.write(workspace, root / METRICS, files.json_bytes(metrics)),
    }
    hashes = versions.record(root)
    written["dvc.lock"] = File(path="dvc.lock", sha256=files.file_sha256(root / "dvc.lock"))
    names = {"data_version": SNAPSHOT, "raw_concept_version": RAW_CONCEPTS, "concept_version": FILTERED_CONCEPTS}
    return Versioned(versions={name: hashes[path] for name, path in names.items()}, files=written)


def _still_registered(workspace: Workspace, done: Registered) -> bool:
    registry = Registry(workspace, done.name)
    return registry.find(done.identity) == done.version and CHAMPION in registry.aliases()


@step("register", "Recording the model", holds=_still_registered)
def register(
    workspace: Workspace,
    model: Stored,
    baselines: dict[str, File],
    measured: File,
    metrics: dict[str, float],
    reported: Reported,
    versioned: Versioned,
    params: Params,
) -> Registered:
    """A version is one model with one audit on one data and concept version. None is registered twice."""
    registry = Registry(workspace, params.registry.name)
    identity = files.digest(model.model_id, measured.sha256, params.audit, versioned.versions)
    data = "synthetic" if params.data.path is None else "own"
    number = registry.find(identity)
    new = number is None
    if number is None:
        attached = {"audit/audit.html": reported.registry_page, AUDIT: reported.data, **versioned.files}
        attached |= {f"{BASELINES}/{name}.safetensors": file for name, file in baselines.items()}
        attached[PARAMS] = File.store(workspace, PARAMS, render(params.model_dump()))
        entry = Entry(
            key=identity,
            model_folder=workspace.root / model.folder,
            params=params.flat(),
            metrics=metrics,
            tags=versioned.versions | {"data": data, "model_id": model.model_id, "code_version": code_version()[:12]},
            artifacts={name: file.at(workspace) for name, file in attached.items()},
        )
        number = registry.register(entry)
    champion = registry.aliases().get(CHAMPION)
    # A trial on the sample must not go on answering for the user's own images.
    promoted = champion is None or (data == "own" and registry.tags(champion).get("data") == "synthetic")
    if promoted or new:
        registry.set_alias(CHAMPION if promoted else CHALLENGER, number)
    return Registered(name=registry.name, identity=identity, version=number, new=new, promoted=promoted)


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
