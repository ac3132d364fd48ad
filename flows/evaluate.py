"""The steps of an audit: the same for a model just trained and for a registered one on new images."""

from dataclasses import dataclass, replace

import numpy as np

from cbmflow.audit.cases import choose_examples
from cbmflow.audit.checks.classifier import images_to_classify
from cbmflow.audit.evidence import Prediction
from cbmflow.audit.record import Arrival, Training
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.spec import CLASSIFIER
from cbmflow.flows.concepts import TrainingInputs
from cbmflow.flows.embed import embed, watch_for_shortcuts, watch_training_data
from cbmflow.flows.fit import FitResult
from cbmflow.params import Params
from cbmflow.progress import progress
from cbmflow.runtime.artifacts import CachedModel
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.precision import FIRST_TEACHER_IMAGES
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks.audit import AuditDocument, AuditScope, AuditTarget, Measurements, check_data, check_model, predict
from cbmflow.tasks.backgrounds import survey_backgrounds, try_other_backgrounds
from cbmflow.tasks.baselines import embed_prompts, embed_words, train_control, train_probe
from cbmflow.tasks.cases import Example, explain_example
from cbmflow.tasks.encoders import has_classifier
from cbmflow.tasks.ingest import DataVersion
from cbmflow.tasks.layer import train_layer

_CASES_AT_ONCE = 64


@dataclass(frozen=True)
class Evaluation:
    target: AuditTarget
    measured: Measurements
    audit: AuditDocument
    metrics: dict[str, float]
    """The audit's, and those of the training."""


def evaluate_trained(run: RunContext, training: TrainingInputs, fitted: FitResult) -> Evaluation:
    """Train the classifiers that a new model is compared with, and evaluate it."""
    params, rows, head = training.params, fitted.concepts.rows, fitted.head
    baselines = {"dense": train_probe(run, rows, params.head.class_weight)}
    if params.audit.controls:
        zero_shot = embed_prompts(run, fitted.concepts.teacher.plain, rows.classes).zero_shot
        words = embed_words(
            run, fitted.concepts.teacher.plain, zero_shot, head.concepts, params.teacher.contrast, params.seed
        )
        word_layer = train_layer(run, rows.train.images, fitted.concepts.sample, words, params.layer, params.seed)
        # As many weights as the model was trained to have, however it came by them.
        as_sparse = params.head.model_copy(update={"lam": None, "nec": max(head.nec, 1)})
        for name, columns in (("random", head.concepts), ("sparse", None), ("words", word_layer)):
            baselines[name] = train_control(run, rows, columns, as_sparse, params.seed)
    facts = Training(head.curve, head.converged, fitted.same_decisions)
    target = AuditTarget(head.model, rows.classes, rows.backbone, fitted.concepts.teacher, facts, baselines)
    evaluation = evaluate(run, target, training.data, params)
    return replace(evaluation, metrics=evaluation.metrics | head.diagnostics)


@subflow("cbmflow-evaluate")
def evaluate(
    run: RunContext, target: AuditTarget, data: DataVersion, params: Params, arrival: Arrival | None = None
) -> Evaluation:
    """The backbone has embedded all of `data`. A test image that an edit was made on is left out."""
    dataset, manifest = data.dataset, data.manifest
    if spent := {sha256 for status in run.open_model(target.model).edit_statuses for sha256 in status.spent}:
        dataset = dataset.without_held_out(spent, ["test"])
        manifest = run.save_long("manifest.json", dataset)

    predictions = predict(run, target.model, manifest)
    rows, test = run.read(predictions, list[Prediction]), dataset.split("test")
    seen_by_teacher = test if target.teacher.fingerprint == target.backbone.fingerprint else test[:FIRST_TEACHER_IMAGES]
    embed(run, target.teacher, [item.sha256 for item in seen_by_teacher])
    if arrival:
        guessed = [replace(item, label=row.predicted) for item, row in zip(test, rows, strict=True)]
        labelled = [item for item in test if item.label]
        scope = watch_for_shortcuts(
            run, labelled or guessed, seen_by_teacher, target.backbone, target.teacher, target.classes
        )
    else:
        scope = watch_training_data(run, dataset, target.backbone, target.teacher)

    backgrounds = None
    if params.audit.backgrounds and not arrival:
        backgrounds = try_other_backgrounds(run, target.model, survey_backgrounds(run, scope.items, dataset.bit_depth))

    measured = Measurements(
        predictions=predictions,
        zero_shot=embed_prompts(run, target.teacher.plain, target.classes).zero_shot,
        seen_by_teacher=len(seen_by_teacher),
        shortcut_scope=scope,
        own_classifier=_run_own_classifier(run, target, dataset),
        examples=_explain_examples(run, target.model, rows, params),
        backgrounds=backgrounds,
    )
    scope_of_audit = AuditScope.of(target, manifest, params, new=bool(arrival))
    about_data = check_data(run, scope_of_audit, target.judge_of_labels() if arrival else None)
    audit = check_model(run, scope_of_audit, target, arrival, measured, about_data)
    return Evaluation(target, measured, audit, audit.metrics)


def _run_own_classifier(run: RunContext, target: AuditTarget, dataset: Dataset) -> str | None:
    """The fingerprint of the backbone up to its own classifier, if it has one."""
    if not dataset.split("train") or not has_classifier(run, target.backbone):
        return None
    spec = replace(target.backbone, layer=CLASSIFIER, precision="fp32")
    matched, tested = images_to_classify(dataset, len(target.classes))
    embed(run, spec, [item.sha256 for item in matched + tested])
    return spec.fingerprint


def _explain_examples(run: RunContext, model: CachedModel, rows: list[Prediction], params: Params) -> list[Example]:
    labels, predicted = [row.label for row in rows], [row.predicted for row in rows]
    margins, examples = np.array([row.margin for row in rows]), []
    chosen = choose_examples(labels, predicted, margins, params.audit.examples, params.seed)

    def explain(row: int) -> Example:
        case = explain_example(run, model, rows[row].sha256, params.audit.lime_samples, params.seed)
        return Example(row=row, kind=chosen[row], case=case)

    # The delay keeps the bar away when every example is cached.
    with progress("explained", len(chosen), "images", delay=1) as bar:
        for example in (
            run.cluster.spread(explain, list(chosen), _CASES_AT_ONCE) if run.cluster else map(explain, chosen)
        ):
            examples.append(example)
            bar.update()
    return examples
