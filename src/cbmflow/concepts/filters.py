"""The five filters. Each takes the concepts still standing and says which it drops, and why."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts.questions import words
from cbmflow.concepts.sources import Concept
from cbmflow.errors import UserError
from cbmflow.params import FilterParams

FILTERS = {
    "length": "too long",
    "class_similarity": "too like a class name",
    "concept_similarity": "too like another concept",
    "presence": "absent from the training images",
    "agreement": "not expressible by the backbone",
}
PAPER_PRESENCE = 0.25
PAPER_AGREEMENT = 0.45
_LEAST_AGREEMENT = 0.1
_TOP_IMAGES = 5


@dataclass(frozen=True)
class Drop:
    filter: str
    score: float
    threshold: float
    like: str | None = None
    """The class or concept that it is too like."""


Drops = dict[str, Drop]


@dataclass(frozen=True)
class Fate:
    concept: str
    sources: list[str]
    classes: list[str]
    kept: bool
    dropped_by: str | None
    score: float
    """Under the filter that dropped it; for a kept concept, its agreement with CLIP."""
    threshold: float | None
    like: str | None


class FilteredConcepts(BaseModel):
    format: Literal[1] = 1
    concepts: list[Fate]


def fates(concepts: Sequence[Concept], drops: Mapping[str, Drop], agreement: Mapping[str, float]) -> list[Fate]:
    return [
        Fate(c.concept, c.sources, c.classes, False, drop.filter, drop.score, drop.threshold, drop.like)
        if (drop := drops.get(c.concept))
        else Fate(c.concept, c.sources, c.classes, True, None, agreement[c.concept], None, None)
        for c in concepts
    ]


def by_wording(pool: Sequence[Concept], classes: Sequence[str], params: FilterParams) -> Drops:
    """Filter 1, and the part of filter 2 that needs no model."""
    long = too_long([concept.concept for concept in pool], params.max_length)
    return names_a_class(pool, classes, params.class_similarity) | long


def by_meaning(concepts: Sequence[str], classes: Sequence[str], similarity: np.ndarray, params: FilterParams) -> Drops:
    """Filters 2 and 3. `similarity` is square, over the concepts followed by the classes."""
    count = len(concepts)
    drops = like_a_class(concepts, classes, similarity[:count, count:], params.class_similarity)
    if left := [i for i, concept in enumerate(concepts) if concept not in drops]:
        drops |= like_another([concepts[i] for i in left], similarity[np.ix_(left, left)], params.concept_similarity)
    return drops


def too_long(concepts: Sequence[str], limit: int) -> Drops:
    return {concept: Drop("length", len(concept), limit) for concept in concepts if len(concept) > limit}


def _stems(text: str) -> str:
    """Words without articles, case or English plural endings, with a space on either side of each."""
    found = re.findall(r"\w+", words(text).casefold())
    found = [word for word in found if word not in ("a", "an", "the")] or found
    stems = (re.sub(r"(?<=\w\w)(?:es|e|(?<!s)s)$", "", re.sub(r"(?<=\w\w)y$", "i", word)) for word in found)
    return f" {' '.join(stems) or text} "


def names_a_class(concepts: Sequence[Concept], classes: Sequence[str], threshold: float) -> Drops:
    """A class name, or a phrase that holds the class it was proposed for.

    To CLIP, "a field of tulips" is the class "tulips" under another name, and would explain nothing.
    """
    by_stems = {_stems(label): label for label in classes}
    drops = {}
    for concept in concepts:
        stems = _stems(concept.concept)
        label = by_stems.get(stems) or next((label for label in concept.classes if _stems(label) in stems), None)
        if label is not None:
            drops[concept.concept] = Drop("class_similarity", 1.0, threshold, label)
    return drops


def like_a_class(concepts: Sequence[str], classes: Sequence[str], similarity: np.ndarray, threshold: float) -> Drops:
    """Filter 2. `similarity` is (concepts, classes)."""
    return {
        concept: Drop("class_similarity", float(row.max()), threshold, classes[row.argmax()])
        for concept, row in zip(concepts, similarity, strict=True)
        if row.max() >= threshold
    }


def like_another(concepts: Sequence[str], similarity: np.ndarray, threshold: float) -> Drops:
    """Filter 3. Of two concepts that are too alike, the one more like the whole pool stays, whatever their order."""
    typical = similarity.mean(axis=1, dtype=np.float64).round(6)
    kept: list[int] = []
    drops = {}
    for i in sorted(range(len(concepts)), key=lambda i: (-typical[i], concepts[i])):
        twin = kept[similarity[i, kept].argmax()] if kept else None
        if twin is not None and similarity[i, twin] >= threshold:
            drops[concepts[i]] = Drop("concept_similarity", float(similarity[i, twin]), threshold, concepts[twin])
        else:
            kept.append(i)
    return drops


def presence(images: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """Each concept's mean CLIP score on its five best images, from unit-length embeddings."""
    best = np.empty((0, len(texts)), dtype=np.float32)
    for start in range(0, len(images), 4096):
        best = np.sort(np.vstack([best, images[start : start + 4096] @ texts.T]), axis=0)[-_TOP_IMAGES:]
    return best.mean(axis=0)


def absent(concepts: Sequence[str], scores: np.ndarray, cutoff: float | Literal["auto"]) -> Drops:
    """Filter 4."""
    return _below("presence", concepts, scores, _relaxed(PAPER_PRESENCE, scores, 0.25) if cutoff == "auto" else cutoff)


def inexpressible(concepts: Sequence[str], scores: np.ndarray, cutoff: float | Literal["auto"]) -> Drops:
    """Filter 5."""
    auto = max(_relaxed(PAPER_AGREEMENT, scores, 0.5), _LEAST_AGREEMENT)
    return _below("agreement", concepts, scores, auto if cutoff == "auto" else cutoff)


def _relaxed(paper: float, scores: np.ndarray, most_dropped: float) -> float:
    # Scores fall with fewer images and with other models, and the paper's cutoff would then empty the pool.
    return min(paper, float(np.quantile(scores, most_dropped)))


def _below(name: str, concepts: Sequence[str], scores: np.ndarray, threshold: float) -> Drops:
    pairs = zip(concepts, scores.tolist(), strict=True)
    return {concept: Drop(name, score, threshold) for concept, score in pairs if score < threshold}


def survivors(concepts: Sequence[Concept], drops: Mapping[str, Drop]) -> list[str]:
    """The concepts that no filter dropped. None left is an error that names the filters."""
    left = [concept.concept for concept in concepts if concept.concept not in drops]
    if left:
        return left
    counts = Counter(drop.filter for drop in drops.values())
    keys = {name: "filters." + ("max_length" if name == "length" else name) for name in counts}
    causes = ", ".join(f"{count} {FILTERS[name]} ({keys[name]})" for name, count in counts.items())
    raise UserError(
        f"No concept is left after filtering: {causes}. Loosen these settings, or give short phrases for things "
        "that can be seen in the images in concepts.file."
    )
