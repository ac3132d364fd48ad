"""The paper's five filters. The first three read text, the fourth needs embeddings, the fifth the concept layer."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from cbmflow import limits
from cbmflow.concepts import filters
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.concepts.names import words
from cbmflow.concepts.pool import Concept, Drops, Pool
from cbmflow.encoders import text
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.matrices import UnitRows
from cbmflow.params import FilterParams
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.layer import TeacherSample
from cbmflow.tasks.scores import ScoredConcepts


class SurvivingConcepts(BaseModel):
    """Those that no filter has dropped so far."""

    names: File
    drops: File


def _save(run: RunContext, pool: list[Concept], drops: Drops) -> SurvivingConcepts:
    names = filters.survivors(pool, drops := filters.sparing_pinned(pool, drops))
    return SurvivingConcepts(names=run.save("names.json", names), drops=run.save("drops.json", drops))


@step("filter-text", "Filtering concepts")
def filter_text(
    run: RunContext, pool: File, classes: list[str], reader: EncoderSpec, params: FilterParams
) -> SurvivingConcepts:
    proposed = run.read(pool, Pool)
    limits.check_concepts(len(proposed.concepts), "The pool", "Lower concepts.samples, or use fewer sources.")
    drops = filters.by_wording(proposed.concepts, classes, params) | proposed.dropped
    names = filters.survivors(proposed.concepts, drops)
    similarity = text.similarity(reader, names + list(map(words, classes)))
    own = {concept.concept for concept in proposed.concepts if concept.is_own}
    return _save(run, proposed.concepts, drops | filters.by_meaning(names, classes, similarity, params, own))


class PresentConcepts(SurvivingConcepts):
    texts: File
    """The directions that score them."""


@step("filter-presence")
def filter_presence(
    run: RunContext,
    pool: File,
    surviving: SurvivingConcepts,
    scored: ScoredConcepts,
    sample: TeacherSample,
    cutoff: float | Literal["auto"],
) -> PresentConcepts:
    names, scoring = run.strings(surviving.names), scored.read(run)
    images = run.database.matrix(sample.teacher, run.strings(sample.train))
    absent = filters.absent(names, UnitRows(images), scoring.phrases[: len(names)], cutoff)
    present = _save(run, run.read(pool, Pool).concepts, run.read(surviving.drops, Drops) | absent)
    texts = scoring.directions[np.isin(names, run.strings(present.names))]
    return PresentConcepts(**dict(present), texts=run.save_arrays("texts", texts=texts))


@step("filter-agreement")
def filter_agreement(
    run: RunContext, pool: File, surviving: SurvivingConcepts, layer: File, cutoff: float | Literal["auto"]
) -> File:
    concepts, names, agreement = (
        run.read(pool, Pool).concepts,
        run.strings(surviving.names),
        run.arrays(layer)["agreement"],
    )
    drops = run.read(surviving.drops, Drops) | filters.inexpressible(names, agreement, cutoff)
    filters.survivors(concepts, drops := filters.sparing_pinned(concepts, drops))
    fates = filters.fates(concepts, drops, dict(zip(names, agreement.tolist(), strict=True)))
    return run.save("filtered.json", FilteredConcepts(concepts=fates))
