"""The steps of a second round of concepts."""

from pydantic import BaseModel

from cbmflow.concepts import contrast
from cbmflow.concepts.pool import Pool
from cbmflow.concepts.sources.llm import LlmSource
from cbmflow.runtime.artifacts import CachedModel, File, TrainingRows
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.concepts import is_answered, stored_answers


class ConfusedPairs(BaseModel):
    pairs: list[tuple[str, str]]


def _validate(run: RunContext, rows: TrainingRows, model: CachedModel) -> contrast.Validation:
    features, labels = run.labelled(rows, rows.val)
    return contrast.validate(run.open_model(model).bottleneck.logits, features, labels)


@step("confusions")
def confused_pairs(run: RunContext, rows: TrainingRows, model: CachedModel, most: int) -> ConfusedPairs:
    return ConfusedPairs(pairs=contrast.confused(_validate(run, rows, model), rows.classes, most))


@step("contrasts", "Asking what tells the confused classes apart", holds=is_answered)
def ask_contrasts(run: RunContext, pool: File, confused: ConfusedPairs, source: LlmSource) -> File:
    return run.save("raw.json", source.with_contrasts(run.read(pool, Pool), confused.pairs, stored_answers(run)))


@step("contrasts")
def keep_helpful(
    run: RunContext, pool: File, rows: TrainingRows, before: CachedModel, trial: CachedModel, confused: ConfusedPairs
) -> File:
    folder = run.open_model(trial)
    pairs = [list(map(rows.classes.index, pair)) for pair in confused.pairs]
    results = _validate(run, rows, before), _validate(run, rows, trial)
    gains = contrast.gains(*results, pairs, folder.bottleneck.head()[0], folder.bottleneck.concepts)
    return run.save("raw.json", run.read(pool, Pool).without(contrast.unhelpful(folder.fates, gains)))


@step("contrasts")
def confirm_helpful(run: RunContext, pool: File, rows: TrainingRows, before: CachedModel, after: CachedModel) -> File:
    results = _validate(run, rows, before), _validate(run, rows, after)
    return run.save("raw.json", contrast.confirmed(run.read(pool, Pool), *results))
