"""From images, a pool of concepts, and a person's answers and edits to a trained model."""

from dataclasses import dataclass, replace
from functools import partial

from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.concepts.patterns import is_pattern
from cbmflow.concepts.pool import Pool
from cbmflow.edits import Edit, bare, in_force
from cbmflow.flows.concepts import LearnedConcepts, TrainingInputs, learn_concepts
from cbmflow.flows.embed import embed, watch_training_data
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.precision import Precisions
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks import bans
from cbmflow.tasks.backgrounds import on_random_backgrounds
from cbmflow.tasks.baselines import embed_scenes
from cbmflow.tasks.edits import apply_edits
from cbmflow.tasks.head import TrainedHead, compare_precisions, train_head
from cbmflow.tasks.layer import NamedLayer, train_layer
from cbmflow.tasks.scores import score_phrases
from cbmflow.tasks.teaching import TaughtConcepts, learn_from_answers, untaught
from cbmflow.tasks.unknown import learn_the_familiar


@dataclass(frozen=True)
class FitResult:
    concepts: LearnedConcepts
    head: TrainedHead
    priors: File
    """The concepts before any answer."""
    same_decisions: float | None = None


@subflow("cbmflow-fit")
def fit(run: RunContext, training: TrainingInputs, edits: list[Edit]) -> FitResult:
    edit_log, edits, ban_record = edits, bare(edits), None
    concepts = learn_concepts(run, training, edits)
    taught = _teach(run, training, concepts, edit_log)
    concepts = replace(concepts, layer=taught.layer, filtered=taught.filtered)
    rows = concepts.rows
    if in_force(edits, "ban"):
        head, ban_record = _head_with_bans(run, training, concepts, in_force(edits, "ban"))
    else:
        head = train_head(run, rows, concepts.layer, concepts.filtered, training.params.head)
    if edits:
        absent = run.database.missing(rows.backbone.fingerprint, [edit.sha256 for edit in edits if edit.sha256])
        head = apply_edits(run, head, rows, edits, ban_record, absent)
    if share := training.params.unknown.share:
        reads_text = concepts.teacher.plain.fingerprint == rows.backbone.plain.fingerprint
        scenes = embed_scenes(run, concepts.teacher.plain) if reads_text else None
        model = learn_the_familiar(run, head.model, training.data.manifest, scenes, share, edits)
        head = head.model_copy(update={"model": model})

    if not concepts.compared:
        return FitResult(concepts, head, taught.priors)
    same = compare_precisions(run, head.model, rows.val.images, concepts.compared).same_decisions
    if Precisions(run, training.data.dataset, partial(embed, run)).confirm(rows.backbone, same):
        return FitResult(concepts, head, taught.priors, same)
    return fit(run, training, edit_log)


def _teach(
    run: RunContext, training: TrainingInputs, concepts: LearnedConcepts, edit_log: list[Edit]
) -> TaughtConcepts:
    """The answers about a name whose edit was undone must not bring it back."""
    layer, renames = concepts.layer, in_force(bare(edit_log), "rename")
    undone = {edit.name or edit.concept for edit in edit_log if edit.undone and edit.kind != "ban"}
    known = {fate.concept for fate in run.read(concepts.filtered, FilteredConcepts).concepts}
    labels = run.read(training.pool, Pool).labels.without(undone - known - {edit.name for edit in renames})
    if not labels.concepts() and not renames:
        return untaught(run, layer, concepts.filtered)
    answers, backbone = run.save("labels.json", labels), concepts.rows.backbone.fingerprint
    return learn_from_answers(run, answers, renames, training.data.manifest, backbone, layer, concepts.filtered)


def _head_with_bans(
    run: RunContext, training: TrainingInputs, concepts: LearnedConcepts, edits: list[Edit]
) -> tuple[TrainedHead, bans.BanRecord]:
    """Names go first. Directions follow if a person asked for that, or if the model still falls for a nuisance."""
    params, rows, layer, layers = training.params, concepts.rows, concepts.layer, [concepts.layer]
    phrases = {edit.concept for edit in edits if not is_pattern(edit.concept)}
    if others := sorted(phrases - set(run.strings(layer.names))):
        texts = score_phrases(run, others, concepts.scored, concepts.phrasing)
        weights = train_layer(run, rows.train.images, concepts.sample, texts, params.layer, params.seed)
        layers.append(NamedLayer(weights=weights, names=run.save("names.json", others), texts=texts))
    banned = bans.ban_concepts(run, rows, layers, concepts.filtered, edits)
    head = train_head(run, rows, layer, banned.filtered, params.head, banned.barred)

    kinds, nuisances, swapped = sorted({kind for edit in edits for kind in edit.shortcuts}), [], None
    if "background" in kinds:
        kinds.remove("background")
        swapped = on_random_backgrounds(run, rows, training.data.manifest, params.seed)
    if kinds:
        scope = watch_training_data(run, training.data.dataset, rows.backbone, concepts.teacher)
        found = bans.plant_nuisances(run, rows.backbone, scope, kinds, params.seed).found
        nuisances = [each for each in found if any(edit.bans(each.label, each.kind) for edit in edits)]
    model = run.open_model(head.model).bottleneck
    to_erase = [each for each in nuisances if each.read(run).must_be_erased_from(model)]
    record = bans.BanRecord(
        names=banned,
        nuisances=nuisances,
        erased=to_erase,
        before_erasing=head.model,
        swapped=swapped.rows if swapped else None,
    )

    if swapped:
        to_erase = [*to_erase, swapped.change]
    if (keys := [edit.key for edit in edits if edit.erase]) or to_erase:
        erased = bans.erase(run, rows, concepts.sample, layer, banned, keys, to_erase)
        head = train_head(run, record.swapped or rows, erased.layer, erased.filtered, params.head, banned.barred)
    return head, record
