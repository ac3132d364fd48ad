"""Fetch a model for an audit, with what was recorded when it was trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cbmflow.audit import summary
from cbmflow.audit.findings import Finding
from cbmflow.audit.lineage import Lineage
from cbmflow.audit.measures import Accuracy
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit
from cbmflow.errors import UserError
from cbmflow.flows.examine import Subject
from cbmflow.method.head import CurvePoint
from cbmflow.model import MODEL_FILES, read_folder
from cbmflow.params import Params
from cbmflow.stores import versions
from cbmflow.stores.registry import Registry
from cbmflow.stores.shelf import Shelf
from cbmflow.stores.workspace import Workspace, as_model_folder
from cbmflow.tasks.cache import File
from cbmflow.tasks.encoders import keep_backbone, pin_encoder
from cbmflow.tasks.head import store_model
from cbmflow.tasks.record import BASELINES


class _Rule(BaseModel):
    label: str
    accuracy: Accuracy


class _Recorded(BaseModel):
    """What every format of audit.json has, or may have."""

    format: int = 0
    teacher: str
    rules: list[_Rule] = []
    findings: list[Finding] = []
    curve: list[CurvePoint] = []
    same_decisions: float | None = None
    lineage: Lineage | None = None


@dataclass(frozen=True)
class Recalled:
    name: str
    subject: Subject
    registry: Registry | None
    version: int | None
    versions: dict[str, str]
    params: dict[str, Any]
    concept_source: str | None
    arrival: summary.Arrival
    """What an audit of new images needs to know of the registered one."""
    edits: list[Edit]


def recall(workspace: Workspace, params: Params, reference: str) -> Recalled:
    """`reference` is a version, an alias, or a model folder, which comes with no record."""
    if folder := as_model_folder(reference):
        subject = _subject(workspace, folder, _Recorded(teacher=params.teacher.model), {})
        return Recalled(str(folder), subject, None, None, {}, {}, None, summary.Arrival({}, {}, [], False), [])

    registry = Registry(workspace, params.registry.name)
    version = registry.resolve(reference)
    audit, trained_with = Shelf(workspace, registry).record(version)
    recorded = _Recorded.model_validate(audit)
    with registry.download(version) as folder, registry.attached(version, [BASELINES]) as attached:
        paths = sorted(attached.glob(f"{BASELINES}/*"))
        baselines = {path.stem: File.store(workspace, "linear.safetensors", path.read_bytes()) for path in paths}
        subject = _subject(workspace, folder, recorded, baselines)
    return Recalled(
        name=f"{registry.name}, version {version}",
        subject=subject,
        registry=registry,
        version=version,
        versions={name: value for name, value in sorted(registry.tags(version).items()) if name.endswith("_version")},
        params=workspace.addresses.hidden(trained_with),
        concept_source=recorded.lineage.concept_source if recorded.lineage else None,
        arrival=summary.Arrival(
            {}, {rule.label: rule.accuracy for rule in recorded.rules}, recorded.findings, searched=recorded.format > 1
        ),
        edits=Shelf(workspace, registry).edits(version),
    )


def training_data(workspace: Workspace, recalled: Recalled) -> tuple[Dataset | None, dict[str, Path]]:
    """The data version that the model was trained on, with each image's file, if DVC's cache holds all of it."""
    version = recalled.versions.get("data_version")
    held = versions.cached_files(workspace.root, version) if version else {}
    if not held or not all(path.exists() for path in held.values()):
        return None, {}
    dataset = Dataset.model_validate_json(held[workspace.snapshot.manifest.name].read_bytes())
    return dataset, {item.sha256: held[item.sha256] for item in dataset.images}


def _subject(workspace: Workspace, folder: Path, recorded: _Recorded, baselines: dict[str, File]) -> Subject:
    backbone, bottleneck = read_folder(folder)
    if not (folder / "concepts.json").is_file():
        raise UserError(f"{folder} has no concepts.json, which an audit needs. Copy the whole model folder.")
    keep_backbone(workspace, backbone)
    if recorded.lineage:
        teacher = recorded.lineage.teacher
    else:
        teacher = pin_encoder(workspace, recorded.teacher, "teacher.model").spec
        teacher = backbone if teacher.fingerprint == backbone.plain.fingerprint else teacher
    converged = all(finding.kind != "not_converged" for finding in recorded.findings)
    training = summary.Training(recorded.curve, converged, recorded.same_decisions)
    contents = {path.name: path.read_bytes() for name in MODEL_FILES if (path := folder / name).is_file()}
    return Subject(store_model(workspace, contents), bottleneck.classes, backbone, teacher, training, baselines)
