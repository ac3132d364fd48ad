"""Predict the audited images, and run the audit's checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from cbmflow.audit import summary
from cbmflow.audit.backgrounds import BackgroundTest, Survey
from cbmflow.audit.baselines import Linear
from cbmflow.audit.checks import registry
from cbmflow.audit.checks.base import CheckResult
from cbmflow.audit.evidence import DataEvidence, Evidence, Prediction, predictions_for
from cbmflow.audit.findings import Finding, Verdict
from cbmflow.audit.record import Arrival, Training
from cbmflow.data.decode import ImageSource
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.params import AuditParams, Params
from cbmflow.runtime.artifacts import CachedModel, File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.stores.layout import LEDGER
from cbmflow.tasks.backgrounds import BackgroundFiles
from cbmflow.tasks.baselines import ShortcutScope
from cbmflow.tasks.cases import Example


@dataclass(frozen=True)
class AuditTarget:
    """A model, with what was made and learned in training it."""

    model: CachedModel
    classes: list[str]
    backbone: EncoderSpec
    teacher: EncoderSpec
    training: Training
    baselines: dict[str, File]

    def judge_of_labels(self) -> File | CachedModel:
        return self.baselines.get("dense", self.model)


class AuditScope(BaseModel):
    """What every check is given, the model aside."""

    manifest: File
    classes: list[str]
    backbone: str
    new: bool
    settings: AuditParams
    exact_copies: bool
    seed: int

    @classmethod
    def of(cls, target: AuditTarget, manifest: File, params: Params, new: bool) -> "AuditScope":
        settings = AuditParams(
            **params.audit.model_dump(exclude={"outlined", "photos", "remote_photos", "intended_use"})
        )
        return cls(
            manifest=manifest,
            classes=target.classes,
            backbone=target.backbone.fingerprint,
            new=new,
            settings=settings,
            exact_copies=params.data.copies == "exact",
            seed=params.seed,
        )


class Measurements(BaseModel):
    """The results of the audit's earlier steps."""

    predictions: File
    zero_shot: File
    seen_by_teacher: int
    """How many of the test split's first images."""
    shortcut_scope: ShortcutScope
    own_classifier: str | None
    examples: list[Example]
    backgrounds: BackgroundFiles | None


class AuditDocument(BaseModel):
    data: File
    """All of audit.json but the lineage, which names the code, and so would make each release a new model version."""
    metrics: dict[str, float]
    verdict: Verdict
    findings: list[Finding]
    shortcuts: list[dict[str, Any]]


@step("predict")
def predict(run: RunContext, model: CachedModel, manifest: File) -> File:
    """The test split, in order."""
    folder, test = run.open_model(model), run.dataset(manifest).split("test")
    features = run.database.matrix(folder.backbone.fingerprint, [item.sha256 for item in test])
    return run.save_long("predictions.json", list(predictions_for(folder.bottleneck, test, features)))


def _data_evidence(run: RunContext, scope: AuditScope) -> DataEvidence:
    return DataEvidence(
        **scope.model_dump(exclude={"manifest", "settings"}),
        dataset=run.dataset(scope.manifest),
        settings=scope.settings,
        embeddings=lambda encoder, items: run.database.matrix(encoder, [item.sha256 for item in items]),
        image_file=run.images.file,
        ledger_file=run.workspace.root / LEDGER,
        cache=run.workspace.cache,
        just_grouped=scope.manifest.sha256 == run.just_grouped,
    )


@step("data-checks", "Checking the data")
def check_data(run: RunContext, scope: AuditScope, judge: File | CachedModel | None) -> File:
    """These stay cached while only the model changes. `judge` is a classifier that has seen none of the images."""
    evidence = _data_evidence(run, scope)
    if judge:
        classifier = Linear(**run.arrays(judge)) if isinstance(judge, File) else run.open_model(judge).bottleneck
        evidence.judge = classifier.logits
    return run.save("checks.json", registry.run_data_checks(evidence))


@step("audit", "Measuring the model")
def check_model(
    run: RunContext,
    scope: AuditScope,
    target: AuditTarget,
    arrival: Arrival | None,
    measured: Measurements,
    about_data: File,
) -> AuditDocument:
    predictions, examples = run.read(measured.predictions, list[Prediction]), []
    for example in measured.examples:
        row = predictions[example.row]
        named = {"path": row.path, "sha256": row.sha256, "truth": row.label or None, "kind": example.kind}
        examples.append(named | run.read(example.case.data, dict[str, Any]))
    swapped, model = measured.backgrounds, run.open_model(target.model)

    def embed_images(images: Sequence[ImageSource]) -> np.ndarray:
        with run.remembering(model.backbone, measured.shortcut_scope.items.sha256) as encoder:
            return encoder.embed_images(images)

    data = _data_evidence(run, scope)
    evidence = Evidence(
        **vars(data),
        model=model,
        teacher=target.teacher,
        training=target.training,
        arrival=arrival,
        predictions=predictions,
        baselines={name: Linear(**run.arrays(file)) for name, file in target.baselines.items()},
        zero_shot=Linear(**run.arrays(measured.zero_shot)),
        seen_by_teacher=measured.seen_by_teacher,
        searched=run.items(measured.shortcut_scope.items),
        found_clean=run.note_about(measured.shortcut_scope.items, data.dataset.bit_depth, "clean"),
        watermark_scores=measured.shortcut_scope.watermark_scores(run),
        own_classifier=measured.own_classifier,
        embed_images=embed_images,
        examples=examples,
        backgrounds=run.read(swapped.survey, Survey) if swapped else Survey(),
        background_tests=run.read(swapped.tests, list[BackgroundTest]) if swapped else [],
    )
    audit = summary.build_audit(target.model.model_id, evidence, run.read(about_data, dict[str, CheckResult]))
    return AuditDocument(
        data=run.save("audit.json", audit.document),
        metrics=audit.metrics,
        verdict=audit.verdict,
        findings=audit.findings,
        shortcuts=audit.document["shortcuts"]["found"],
    )
