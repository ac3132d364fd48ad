"""Turn phrases into the directions that a teacher scores them by."""

from dataclasses import asdict

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts import scoring, wording
from cbmflow.concepts.pool import Pool
from cbmflow.encoders import text
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext


class Phrasing(BaseModel):
    """How a teacher is asked about a concept."""

    teacher: EncoderSpec
    template: str
    contrast: bool
    reword: bool

    def embed(self, phrases: list[str]) -> np.ndarray:
        worded = map(wording.reworded, phrases) if self.reword else phrases
        return text.clip_embeddings(self.teacher, [self.template.replace("{}", phrase) for phrase in worded])

    def scoring(self, alternatives: dict[str, list[str]]) -> scoring.Scoring:
        return (
            scoring.scoring(alternatives, self.embed)
            if self.contrast
            else scoring.alone(self.embed(list(alternatives)))
        )


class ScoredConcepts(BaseModel):
    alternatives: File
    """By concept, in the order of the rest."""
    arrays: File

    def alternatives_of(self, run: RunContext) -> dict[str, list[str]]:
        return dict(run.read(self.alternatives, list[tuple[str, list[str]]]))

    def read(self, run: RunContext) -> scoring.Scoring:
        return scoring.Scoring(**run.arrays(self.arrays))


def find_alternatives(run: RunContext, pool: File, names: File) -> File:
    given = {concept.concept: concept.alternatives for concept in run.read(pool, Pool).concepts}
    found = wording.alternatives({name: given[name] for name in run.strings(names)})
    return run.save("alternatives.json", list(found.items()))


@step("scores", "Reading the concepts")
def score_concepts(run: RunContext, alternatives: File, phrasing: Phrasing) -> ScoredConcepts:
    found = phrasing.scoring(dict(run.read(alternatives, list[tuple[str, list[str]]])))
    return ScoredConcepts(alternatives=alternatives, arrays=run.save_arrays("scoring", **asdict(found)))


def directions_of(run: RunContext, scored: ScoredConcepts) -> File:
    return run.save_arrays("texts", texts=scored.read(run).directions)


@step("phrases")
def score_phrases(run: RunContext, phrases: list[str], beside: ScoredConcepts, phrasing: Phrasing) -> File:
    """The directions of some phrases that are not in the pool."""
    pool = beside.read(run)
    usual = pool.phrases[: len(pool.directions)].mean(axis=0) if phrasing.contrast else 0
    return run.save_arrays("texts", texts=phrasing.embed(phrases) - usual)
