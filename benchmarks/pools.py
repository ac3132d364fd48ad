"""Concept pools for the benchmarks that start from words."""

import numpy as np

from cbmflow.concepts import filters
from cbmflow.concepts.names import words
from cbmflow.concepts.pool import Concept
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.encoders.text import clip_embeddings, mixed_similarity, sentence_embeddings
from cbmflow.params import FilterParams


def past_text_filters(pool: list[Concept], classes: list[str], teacher: EncoderSpec) -> dict[str, np.ndarray]:
    """The concepts that pass filters 1 to 3, with the teacher's embedding of each."""
    names = filters.survivors(pool, filters.by_wording(pool, classes, FilterParams()))
    texts = names + [words(label) for label in classes]
    clip = clip_embeddings(teacher, texts)
    drops = filters.by_meaning(names, classes, mixed_similarity(sentence_embeddings(texts), clip), FilterParams())
    return {name: clip[i] for i, name in enumerate(names) if name not in drops}
