"""From a pool of phrases to a concept layer whose names have been tested, with patterns beside them."""

from dataclasses import dataclass, replace
from functools import partial

from cbmflow.concepts import evidence
from cbmflow.concepts.pool import Pool
from cbmflow.concepts.scoring import template_for
from cbmflow.edits import Edit
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.embed import embed, sample_for_teacher
from cbmflow.params import FilterParams, Params
from cbmflow.runtime.artifacts import File, TrainingRows
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.precision import Precisions, for_a_few_images
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks.baselines import embed_prompts, embed_scenes
from cbmflow.tasks.concepts import all_names
from cbmflow.tasks.encoders import Encoders
from cbmflow.tasks.evidence import Witness, check_names, embed_bare
from cbmflow.tasks.filter import SurvivingConcepts, filter_agreement, filter_presence, filter_text
from cbmflow.tasks.ingest import DataVersion
from cbmflow.tasks.layer import NamedLayer, TeacherSample, train_layer
from cbmflow.tasks.patterns import add_patterns, update_patterns
from cbmflow.tasks.scores import Phrasing, ScoredConcepts, directions_of, find_alternatives, score_concepts


@dataclass(frozen=True)
class TrainingInputs:
    """All that a model is made from, but for edits. The encoders' precisions are yet to be chosen."""

    data: DataVersion
    pool: File
    encoders: Encoders
    params: Params


@dataclass(frozen=True)
class LearnedConcepts:
    rows: TrainingRows
    teacher: EncoderSpec
    phrasing: Phrasing
    scored: ScoredConcepts
    sample: TeacherSample
    layer: NamedLayer
    filtered: File
    pool: File
    """With any new patterns, and without the edits."""
    compared: list[str]
    """The images that a backbone of reduced precision has embedded in fp32 as well."""


def well_worded(run: RunContext, training: TrainingInputs, edits: list[Edit]) -> tuple[File, SurvivingConcepts]:
    """All the names, and those that pass the filters which read only text."""
    pool = all_names(run, training.pool, edits)
    text_filters = FilterParams(**training.params.filters.model_dump(exclude={"presence", "agreement"}))
    return pool, filter_text(run, pool, training.data.dataset.classes, training.encoders.reader, text_filters)


@subflow("cbmflow-concepts")
def learn_concepts(run: RunContext, training: TrainingInputs, edits: list[Edit]) -> LearnedConcepts:
    data, encoders, params = training.data, training.encoders, training.params
    dataset, precisions = data.dataset, Precisions(run, data.dataset, partial(embed, run))
    corrected = sorted({edit.sha256 for edit in edits if edit.sha256 and run.images.file(edit.sha256).exists()})

    pool, worded = well_worded(run, training, edits)
    template = params.teacher.template or template_for(run.read(pool, Pool).domain(params.concepts.domain))
    contrast = params.teacher.contrast
    phrasing = Phrasing(teacher=encoders.teacher, template=template, contrast=contrast, reword=contrast)
    scored = score_concepts(run, find_alternatives(run, pool, worded.names), phrasing)
    texts = directions_of(run, scored)

    backbone, compared = precisions.backbone(
        encoders.backbone, params.backbone.precision, encoders.teacher, texts, corrected
    )
    embed(run, backbone, [*(item.sha256 for item in dataset.images), *corrected])
    rows = TrainingRows(train=data.train, val=data.val, classes=dataset.classes, backbone=backbone)
    teacher = precisions.teacher(encoders.teacher, params.teacher.precision, backbone, texts)
    sample = sample_for_teacher(run, rows, teacher, texts, params)

    present = filter_presence(run, pool, worded, scored, sample, params.filters.presence)
    weights = train_layer(run, rows.train.images, sample, present.texts, params.layer, params.seed)
    layer = NamedLayer(weights=weights, names=present.names, texts=present.texts)
    filtered = filter_agreement(run, pool, present, weights, params.filters.agreement)
    learned = LearnedConcepts(rows, teacher, phrasing, scored, sample, layer, filtered, training.pool, compared)

    if encoders.second and dataset.counts()["train"] >= evidence.LEAST_IMAGES:
        learned = replace(learned, filtered=_test_names(run, training, pool, learned, encoders.second))
    if params.concepts.patterns:
        pool = update_patterns(run, training.pool, backbone, rows.train.images, params.seed)
        added = add_patterns(run, pool, backbone, rows.train.images, layer, learned.filtered)
        learned = replace(learned, layer=added.layer, filtered=added.filtered, pool=pool)
    return learned


def _test_names(
    run: RunContext, training: TrainingInputs, pool: File, learned: LearnedConcepts, second: EncoderSpec
) -> File:
    """The second teacher reads each phrase as it was written, so a name must hold in both wordings."""
    rows = learned.rows
    items = training.data.dataset.evenly("train", evidence.images_wanted(len(rows.classes)))
    phrasing = learned.phrasing.model_copy(update={"teacher": second, "reword": False})
    scored = score_concepts(run, learned.scored.alternatives, phrasing)
    second = for_a_few_images(second, rows.backbone)
    for teacher in (learned.teacher, second):
        embed(run, teacher, [item.sha256 for item in items], counted=False)
    zero_shot = embed_prompts(run, learned.teacher.plain, rows.classes).zero_shot
    witnesses = [
        Witness(
            spec=spec, scored=its_own, bare=embed_bare(run, spec.plain, its_own), scenes=embed_scenes(run, spec.plain)
        )
        for spec, its_own in ((learned.teacher, learned.scored), (second, scored))
    ]
    return check_names(run, pool, learned.filtered, run.save_split(items), rows.classes, zero_shot, *witnesses)
