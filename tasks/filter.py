"""The five filters. The first three read text, the fourth needs embeddings, the fifth the concept layer."""

from collections.abc import Mapping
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


class SurvivingConcepts(BaseModel):
    """Those that no filter has dropped so far."""

    names: File
    texts: File
    """Their teacher embeddings."""
    drops: File


def _save(run: RunContext, pool: list[Concept], drops: Drops, texts: Mapping[str, np.ndarray]) -> SurvivingConcepts:
    names = filters.survivors(pool, drops := filters.sparing_pinned(pool, drops))
    return SurvivingConcepts(
        names=run.save("names.json", names),
        texts=run.save_arrays("texts", texts=np.stack([texts[name] for name in names])),
        drops=run.save("drops.json", drops),
    )


@step("filter-text", "Filtering concepts")
def filter_text(
    run: RunContext, pool: File, classes: list[str], teacher: EncoderSpec, template: str, params: FilterParams
) -> SurvivingConcepts:
    proposed = run.read(pool, Pool)
    limits.check_concepts(len(proposed.concepts), "The pool", "Lower concepts.samples, or use fewer sources.")
    drops = filters.by_wording(proposed.concepts, classes, params) | proposed.dropped
    names = filters.survivors(proposed.concepts, drops)
    prompts = [template.replace("{}", name) for name in names]
    similarity, texts = text.similarity_and_embeddings(teacher, names + list(map(words, classes)), prompts)
    drops |= filters.by_meaning(names, classes, similarity, params)
    return _save(run, proposed.concepts, drops, dict(zip(names, texts, strict=True)))


@step("phrases")
def embed_phrases(run: RunContext, teacher: EncoderSpec, template: str, phrases: list[str]) -> File:
    return run.save_arrays(
        "texts", texts=text.clip_embeddings(teacher, [template.replace("{}", each) for each in phrases])
    )


@step("filter-presence")
def filter_presence(
    run: RunContext, pool: File, surviving: SurvivingConcepts, sample: TeacherSample, cutoff: float | Literal["auto"]
) -> SurvivingConcepts:
    names, texts = run.strings(surviving.names), run.texts(surviving.texts)
    with run.database.matrix(sample.teacher, run.strings(sample.train)) as images:
        drops = run.read(surviving.drops, Drops) | filters.absent(names, UnitRows(images), texts, cutoff)
    return _save(run, run.read(pool, Pool).concepts, drops, dict(zip(names, texts, strict=True)))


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
