"""Test each name against a second teacher, on training images."""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts import evidence, filters, scoring
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.concepts.names import meaningless
from cbmflow.concepts.pool import Pool
from cbmflow.data.decode import decode
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.encoders.text import clip_embeddings, unit
from cbmflow.runtime.artifacts import File, Split
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.scores import ScoredConcepts

_IMAGES_FOR_COLOUR = 32


class Witness(BaseModel):
    """A teacher, which has embedded the images of the test, with its directions for the concepts."""

    spec: EncoderSpec
    scored: ScoredConcepts
    bare: File
    scenes: File
    """Its embeddings of phrases for things of all kinds."""

    def reading(self, run: RunContext, hashes: list[str]) -> evidence.Reading:
        return evidence.Reading(unit(run.database.embeddings(self.spec.fingerprint, hashes)), self.scored.read(run))

    def prominence(self, run: RunContext, reading: evidence.Reading) -> np.ndarray:
        return evidence.prominence(reading.images, run.texts(self.bare), run.texts(self.scenes))


@step("scores")
def embed_bare(run: RunContext, teacher: EncoderSpec, scored: ScoredConcepts) -> File:
    """The concepts without the domain, which would suit every image."""
    prompts = [scoring.template_for(None).replace("{}", name) for name in scored.alternatives_of(run)]
    return run.save_arrays("texts", texts=clip_embeddings(teacher, prompts))


@step("evidence", "Testing the names")
def check_names(
    run: RunContext,
    pool: File,
    filtered: File,
    images: Split,
    classes: list[str],
    zero_shot: File,
    teacher: Witness,
    second: Witness,
) -> File:
    hashes, number = run.strings(images.images), {label: k for k, label in enumerate(classes)}
    alternatives = teacher.scored.alternatives_of(run)
    before = run.read(filtered, FilteredConcepts).concepts
    classes_of, own = filters.proposed_for(before), {c.concept for c in run.read(pool, Pool).concepts if c.is_own}
    proposals = [
        evidence.Proposal([number[label] for label in classes_of[name] if label in number], name in own)
        for name in alternatives
    ]
    sample = map(run.images.file, hashes[:_IMAGES_FOR_COLOUR])
    small = (decode(file, least_side=64, bit_depth=teacher.spec.bit_depth).resize((64, 64)) for file in sample)
    ours, theirs = teacher.reading(run, hashes), second.reading(run, hashes)
    test, support, doubts = evidence.examine(
        scoring.phrases_of(alternatives),
        proposals,
        ours,
        theirs,
        (teacher.prominence(run, ours) + second.prominence(run, theirs)) / 2,
        np.array([number[label] for label in run.strings(images.labels)]),
        None if meaningless(classes) else run.arrays(zero_shot)["coef"],
        all(map(evidence.is_grey, small)),
    )
    place = {name: j for j, name in enumerate(alternatives)}
    fates = [
        filters.after_test(fate, float(support[j := place[fate.concept]]), doubts.get(j), test.least_support)
        if fate.kept
        else fate
        for fate in before
    ]
    return run.save("filtered.json", FilteredConcepts(concepts=fates, test=replace(test, second=second.spec.name)))
