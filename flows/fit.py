"""From images, a pool of concepts and a person's edits to a trained model."""

from dataclasses import dataclass, replace
from functools import partial

from cbmflow.edits import Edit, bare, in_force
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.embed import embed, sample_for_teacher, watch_training_data
from cbmflow.params import FilterParams, Params
from cbmflow.runtime.artifacts import File, TrainingRows
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.precision import Precisions
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks import bans
from cbmflow.tasks.concepts import add_concepts
from cbmflow.tasks.edits import apply_edits
from cbmflow.tasks.filter import embed_phrases, filter_agreement, filter_presence, filter_text
from cbmflow.tasks.head import TrainedHead, compare_precisions, train_head
from cbmflow.tasks.ingest import DataVersion
from cbmflow.tasks.layer import NamedLayer, TeacherSample, train_layer


@dataclass(frozen=True)
class TrainingInputs:
    """All that a model is made from, but for edits. The encoders' precisions are yet to be chosen."""

    data: DataVersion
    pool: File
    backbone: EncoderSpec
    teacher: EncoderSpec
    params: Params


@dataclass(frozen=True)
class FitResult:
    rows: TrainingRows
    teacher: EncoderSpec
    sample: TeacherSample
    layer: NamedLayer
    filtered: File
    head: TrainedHead
    same_decisions: float | None = None


@subflow("cbmflow-fit")
def fit(run: RunContext, training: TrainingInputs, edits: list[Edit]) -> FitResult:
    dataset, params, edits = training.data.dataset, training.params, bare(edits)
    precisions = Precisions(run, dataset, partial(embed, run))
    corrected = sorted({edit.sha256 for edit in edits if edit.sha256 and run.images.file(edit.sha256).exists()})

    pool = add_concepts(run, training.pool, edits)
    text_filters = FilterParams(**params.filters.model_dump(exclude={"presence", "agreement"}))
    worded = filter_text(run, pool, dataset.classes, training.teacher, params.teacher.template, text_filters)

    backbone, compared = precisions.backbone(
        training.backbone, params.backbone.precision, training.teacher, worded.texts, corrected
    )
    embed(run, backbone, [*(item.sha256 for item in dataset.images), *corrected])
    rows = TrainingRows(train=training.data.train, val=training.data.val, classes=dataset.classes, backbone=backbone)
    teacher = precisions.teacher(training.teacher, params.teacher.precision, backbone, worded.texts)
    sample = sample_for_teacher(run, rows, teacher, worded.texts, params)

    present = filter_presence(run, pool, worded, sample, params.filters.presence)
    weights = train_layer(run, rows.train.images, sample, present.texts, params.layer, params.seed)
    layer = NamedLayer(weights=weights, names=present.names, texts=present.texts)
    filtered = filter_agreement(run, pool, present, weights, params.filters.agreement)

    ban_record = None
    if in_force(edits, "ban"):
        fitted, ban_record = _fit_with_bans(
            run, training, rows, teacher, sample, layer, filtered, in_force(edits, "ban")
        )
    else:
        fitted = FitResult(rows, teacher, sample, layer, filtered, train_head(run, rows, layer, filtered, params.head))
    if edits:
        absent = run.database.missing(backbone.fingerprint, [edit.sha256 for edit in edits if edit.sha256])
        fitted = replace(fitted, head=apply_edits(run, fitted.head, rows, edits, ban_record, absent))

    if not compared:
        return fitted
    same = compare_precisions(run, fitted.head.model, rows.val.images, compared).same_decisions
    return replace(fitted, same_decisions=same) if precisions.confirm(backbone, same) else fit(run, training, edits)


def _fit_with_bans(
    run: RunContext,
    training: TrainingInputs,
    rows: TrainingRows,
    teacher: EncoderSpec,
    sample: TeacherSample,
    layer: NamedLayer,
    filtered: File,
    edits: list[Edit],
) -> tuple[FitResult, bans.BanRecord]:
    """Names go first. Directions follow if a person asked for that, or if the model still falls for a nuisance."""
    params, layers = training.params, [layer]
    if others := sorted({edit.concept for edit in edits} - set(run.strings(layer.names))):
        texts = embed_phrases(run, teacher.plain, params.teacher.template, others)
        weights = train_layer(run, rows.train.images, sample, texts, params.layer, params.seed)
        layers.append(NamedLayer(weights=weights, names=run.save("names.json", others), texts=texts))
    banned = bans.ban_concepts(run, rows, layers, filtered, edits)
    filtered, head = banned.filtered, train_head(run, rows, layer, banned.filtered, params.head, banned.barred)

    nuisances = []
    if kinds := sorted({kind for edit in edits for kind in edit.shortcuts}):
        scope = watch_training_data(run, training.data.dataset, rows.backbone, teacher)
        found = bans.plant_nuisances(run, rows.backbone, scope, kinds, params.seed).found
        nuisances = [each for each in found if any(edit.bans(each.label, each.kind) for edit in edits)]
    model = run.open_model(head.model).bottleneck
    to_erase = [each for each in nuisances if each.read(run).must_be_erased_from(model)]
    record = bans.BanRecord(names=banned, nuisances=nuisances, erased=to_erase, before_erasing=head.model)

    if (keys := [edit.key for edit in edits if edit.erase]) or to_erase:
        erased = bans.erase(run, rows, sample, layer, banned, keys, to_erase)
        layer, filtered = erased.layer, erased.filtered
        head = train_head(run, rows, layer, filtered, params.head, banned.barred)
    return FitResult(rows, teacher, sample, layer, filtered, head), record
