"""Step 7: gather what was measured of a model into its audit."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from cbmflow.audit.classifier import OwnClassifier
from cbmflow.audit.copies import CopyCheck
from cbmflow.audit.findings import Finding, Verdict
from cbmflow.audit.labels import LabelCheck
from cbmflow.audit.shortcuts import ShortcutCheck
from cbmflow.audit.summary import Answers, Arrival, Checks, Model, Training, build_audit, examined
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import json_bytes
from cbmflow.matrices import Matrix, Subset
from cbmflow.method.head import CurvePoint
from cbmflow.model import read_applied, read_folder, read_groups
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.baselines import read_linear
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.cases import Explained, Prediction
from cbmflow.tasks.head import Stored


class Example(BaseModel):
    row: int
    """In the test split."""
    kind: str
    explained: Explained


class Evidence(BaseModel):
    """The results of the audit's other steps."""

    predictions: File
    baselines: dict[str, File]
    zero_shot: File
    zero_shot_images: int
    """How many of the test split's first images the teacher has embedded."""
    shortcuts: File
    labels: File
    copies: File
    classifier: File | None
    examples: list[Example]


class Audited(BaseModel):
    data: File
    """All of audit.json but the lineage, which names the code, and so would make each release a new model version."""
    metrics: dict[str, float]
    verdict: Verdict
    findings: list[Finding]


def _answers(workspace: Workspace, file: File, features: Matrix) -> Answers:
    linear = read_linear(workspace, file)
    return Answers(linear.predict(features), [CurvePoint(*point) for point in linear.curve.tolist()])


@step("audit", "Measuring the model")
def audit(
    workspace: Workspace,
    model: Stored,
    training: Training,
    teacher: EncoderSpec,
    manifest: File,
    arrival: Arrival | None,
    evidence: Evidence,
    seed: int,
) -> Audited:
    dataset, database, folder = manifest.read(workspace, Dataset), Database(workspace), workspace.root / model.folder
    backbone, bottleneck = read_folder(folder)
    fates = model.files["concepts.json"].read(workspace, FilteredConcepts).concepts
    predictions = evidence.predictions.read(workspace, list[Prediction])
    number = {label: k for k, label in enumerate(bottleneck.classes)}
    checks = Checks(
        evidence.shortcuts.read(workspace, ShortcutCheck),
        evidence.labels.read(workspace, LabelCheck | None),  # type: ignore[arg-type]
        evidence.copies.read(workspace, CopyCheck),
        evidence.classifier.read(workspace, OwnClassifier) if evidence.classifier else None,
    )
    examples = [
        {"path": row.path, "sha256": row.sha256, "truth": row.label or None, "kind": example.kind}
        | example.explained.data.read(workspace, dict[str, Any])
        for example in evidence.examples
        for row in [predictions[example.row]]
    ]
    hashes = [item.sha256 for item in examined(dataset, bool(arrival))]
    with database.matrix(backbone.fingerprint, hashes) as features:
        tested = Subset(features, np.arange(len(hashes) - len(predictions), len(hashes)))
        rivals = {name: _answers(workspace, file, tested) for name, file in evidence.baselines.items()}
        if seen := [row.sha256 for row in predictions[: evidence.zero_shot_images]]:
            with database.matrix(teacher.fingerprint, seen) as embeddings:
                rivals["zero_shot"] = _answers(workspace, evidence.zero_shot, embeddings)
        report = build_audit(
            Model(
                model.model_id,
                backbone,
                teacher.name,
                bottleneck,
                fates,
                read_groups(folder),
                training,
                read_applied(folder),
            ),
            dataset,
            arrival,
            features,
            np.array([number[row.predicted] for row in predictions]),
            np.array([row.probability for row in predictions]),
            rivals,
            checks,
            examples,
            seed,
        )
    data = File.store(workspace, "audit.json", json_bytes(report))
    return Audited(data=data, metrics=report.metrics(), verdict=report.verdict, findings=report.findings)
