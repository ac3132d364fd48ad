"""Step 7: measure the model on the test split, and write the report."""

import safetensors.numpy
from pydantic import BaseModel

from cbmflow.audit.cases import choose_examples, explain_case
from cbmflow.audit.findings import Finding
from cbmflow.audit.summary import build_audit
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.image import shared_encoder
from cbmflow.files import json_bytes
from cbmflow.matrices import spans
from cbmflow.model import ConceptModel, read_folder
from cbmflow.params import AuditParams
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.head import Trained
from cbmflow.tasks.progress import progress


class Audited(BaseModel):
    data: File
    page: File
    page_without_photos: File
    predictions: File
    metrics: dict[str, float]
    findings: list[Finding]


@step("audit", "Auditing the model")
def audit(
    workspace: Workspace,
    manifest: File,
    trained: Trained,
    probe: File,
    teacher: str,
    same_decisions: float | None,
    params: AuditParams,
    seed: int,
) -> Audited:
    from cbmflow.report.pages import audit_page  # matplotlib is slow to import, and a cached run draws nothing

    dataset = manifest.read(workspace, Dataset)
    backbone, bottleneck = read_folder(workspace.root / trained.folder)
    test = dataset.split("test")
    weights = safetensors.numpy.load_file(probe.at(workspace))
    decisions, dense = [], []
    with Database(workspace).matrix(backbone.fingerprint, [item.sha256 for item in test]) as features:
        for block in (features[rows] for rows in spans(len(test), 2048)):
            decisions += bottleneck.decide(block, top=0)
            dense += (block @ weights["coef"].T + weights["intercept"]).argmax(axis=1).tolist()

    cases = []
    if chosen := [test[i] for i in choose_examples(test, decisions, params.examples, seed)]:
        model = ConceptModel(shared_encoder(backbone), bottleneck)
        with progress("explained", len(chosen), "images") as bar:
            for item in chosen:
                image = workspace.snapshot.file(item.sha256)
                cases.append(explain_case(model, image, item.path, item.label, params.lime_samples, seed))
                bar.update()

    report = build_audit(
        dataset,
        bottleneck,
        trained.files["concepts.json"].read(workspace, FilteredConcepts).concepts,
        [decision.label for decision in decisions],
        [bottleneck.classes[k] for k in dense],
        cases,
        model_id=trained.model_id,
        backbone=backbone.name,
        teacher=teacher,
        precision=backbone.precision,
        same_decisions=same_decisions,
        curve=trained.curve,
        converged=trained.converged,
    )
    predictions = [
        item.model_dump(include={"path", "sha256", "label"}) | {"predicted": d.label, "probability": d.probability}
        for item, d in zip(test, decisions, strict=True)
    ]
    return Audited(
        data=File.store(workspace, "audit.json", json_bytes(report)),
        page=File.store(workspace, "audit.html", audit_page(report, cases)),
        page_without_photos=File.store(workspace, "audit.html", audit_page(report, cases, photos=False)),
        predictions=File.store(workspace, "predictions.json", json_bytes(predictions)),
        metrics=report.metrics() | trained.diagnostics,
        findings=report.findings,
    )
