"""The filters. Each takes the concepts still standing and says which it drops, and why."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts import wording
from cbmflow.concepts.names import words
from cbmflow.concepts.pool import PINNED, Concept, Drop, Drops
from cbmflow.errors import UserError
from cbmflow.matrices import Matrix
from cbmflow.method.standing import Standing
from cbmflow.method.truth import Truth
from cbmflow.params import FilterParams

FILTERS = {
    "length": "too long",
    "class_similarity": "too like a class name",
    "concept_similarity": "too like another concept",
    "presence": "absent from the training images",
    "agreement": "not expressible by the backbone",
    "evidence": "not borne out by the images",
    "answers": "not borne out by the answers",
    "rename": "renamed",
    "second_round": "no help on validation",
    "ban": "banned, or a stand-in for a banned concept",
}
DOUBTS = {
    "teachers": "a second teacher sees it in other images",
    "absent": "even where it is highest, the images do not seem to have it",
    "alternative": "even where it is highest, the teacher prefers '{}'",
    "opposite": "it is high where '{}' is",
    "class": "it is no higher in the class that it was proposed for",
    "colour": "it names a colour, and the images are grey",
}
PAPER_PRESENCE = 0.25
PAPER_AGREEMENT = 0.45
_LEAST_AGREEMENT = 0.1
_SHARE_OF_MEDIAN = 0.8
_TOP_IMAGES = 5
_AUTO_IMAGES = 10_000


@dataclass(frozen=True)
class Doubt:
    sign: str
    like: str | None = None

    def __str__(self) -> str:
        return DOUBTS[self.sign].format(self.like)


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
    evidence: Standing = "unsupported"
    support: float | None = None
    """How well the two teachers' scores correlate. None if its name was not tested."""
    doubt: str | None = None
    """Why its name failed the test."""
    truth: Truth | None = None
    """By the answers about it, if there are any."""

    @property
    def reason(self) -> str:
        """Why it was dropped."""
        reason = FILTERS[str(self.dropped_by)]
        if self.doubt and self.dropped_by in ("evidence", "answers"):
            return f"{reason}: {self.doubt}"
        return f"{reason} ('{self.like}')" if self.like else reason


@dataclass(frozen=True)
class NameTest:
    """The test of a pool's names, as a whole."""

    images: int
    least_support: float
    understood: bool
    """Whether the teacher makes sense of these images."""
    second: str = ""
    """The second teacher's name."""


class FilteredConcepts(BaseModel):
    format: Literal[1, 2, 3] = 3
    concepts: list[Fate]
    test: NameTest | None = None
    borne_out: list[str] = []
    """The names that people confirmed without the test images. Only these may bear on the weights."""

    def with_fates(self, fates: Sequence[Fate]) -> "FilteredConcepts":
        return FilteredConcepts(concepts=list(fates), test=self.test, borne_out=self.borne_out)


def fates(concepts: Sequence[Concept], drops: Mapping[str, Drop], agreement: Mapping[str, float]) -> list[Fate]:
    return [
        Fate(c.concept, c.sources, c.classes, False, drop.filter, drop.score, drop.threshold, drop.like)
        if (drop := drops.get(c.concept))
        else Fate(c.concept, c.sources, c.classes, True, None, agreement[c.concept], None, None)
        for c in concepts
    ]


def proposed_for(all_fates: Sequence[Fate]) -> dict[str, set[str]]:
    """Each concept's classes, with those of the duplicates that it replaced. A pinned one is tied to no class."""
    classes = {fate.concept: set(fate.classes) for fate in all_fates}
    for fate in all_fates:
        if fate.dropped_by == "concept_similarity" and classes.get(str(fate.like)):
            classes[str(fate.like)] |= set(fate.classes)
    return classes | {fate.concept: set() for fate in all_fates if PINNED in fate.sources}


def after_test(fate: Fate, support: float, doubt: Doubt | None, least_support: float) -> Fate:
    """A pinned concept stays even if its name fails."""
    if not doubt:
        return replace(fate, evidence="supported", support=support)
    fate = replace(fate, support=support, doubt=str(doubt))
    if PINNED in fate.sources:
        return fate
    return replace(fate, kept=False, dropped_by="evidence", score=support, threshold=least_support, like=doubt.like)


def sparing_pinned(pool: Sequence[Concept], drops: Drops) -> Drops:
    pinned = {concept.concept for concept in pool if PINNED in concept.sources}
    return {concept: drop for concept, drop in drops.items() if concept not in pinned}


def by_wording(pool: Sequence[Concept], classes: Sequence[str], params: FilterParams) -> Drops:
    """Filter 1, and the part of filter 2 that needs no model. A person's own phrase may be as long as they like."""
    long = too_long([concept.concept for concept in pool if not concept.is_own], params.max_length)
    return sparing_pinned(pool, names_a_class(pool, classes, params.class_similarity) | long)


def by_meaning(
    concepts: Sequence[str],
    classes: Sequence[str],
    similarity: np.ndarray,
    params: FilterParams,
    own: Collection[str] = (),
) -> Drops:
    """Filters 2 and 3. `similarity` is square, over the concepts followed by the classes.

    Opposites are alike as text, but are no duplicates. Nor are two of a person's `own` that they told apart by a word.
    """

    def distinct(one: str, other: str) -> bool:
        if one in own and other in own and stems_of(one) != stems_of(other) and wording.differ_in_one_word(one, other):
            return True
        return wording.are_opposites(one, other)

    count = len(concepts)
    drops = like_a_class(concepts, classes, similarity[:count, count:], params.class_similarity)
    if left := [i for i, concept in enumerate(concepts) if concept not in drops]:
        drops |= like_another(
            [concepts[i] for i in left], similarity[np.ix_(left, left)], params.concept_similarity, distinct
        )
    return drops


def too_long(concepts: Sequence[str], limit: int) -> Drops:
    return {concept: Drop("length", len(concept), limit) for concept in concepts if len(concept) > limit}


def stems_of(text: str) -> str:
    """Words without articles, case or English plural endings, with a space on either side of each."""
    found = re.findall(r"\w+", words(text).casefold())
    found = [word for word in found if word not in ("a", "an", "the")] or found
    stems = (re.sub(r"(?<=\w\w)(?:es|e|(?<!s)s)$", "", re.sub(r"(?<=\w\w)y$", "i", word)) for word in found)
    return f" {' '.join(stems) or text} "


def _telling_words(classes: Sequence[str]) -> dict[str, list[str]]:
    """For each class, the stems of the words before its last that no other class has, and that are no attribute."""
    stems = {label: stems_of(label).split() for label in classes}
    shared = Counter(stem for some in stems.values() for stem in set(some))
    before_last = {
        label: [w for w in words(label).split()[:-1] if len(w) > 3 and not wording.is_attribute(w)] for label in classes
    }
    return {
        label: [stems_of(w) for w in some if shared[stems_of(w).strip()] == 1] for label, some in before_last.items()
    }


def names_a_class(concepts: Sequence[Concept], classes: Sequence[str], threshold: float) -> Drops:
    """A class name, or a phrase that holds the class it was proposed for.

    To CLIP, "a field of tulips" is the class "tulips" under another name, and would explain nothing. So is an LLM's
    "a stop line" for the class "stop sign".
    """
    by_stems, telling = {stems_of(label): label for label in classes}, _telling_words(classes)
    drops = {}
    for concept in concepts:
        stems = stems_of(concept.concept)
        label = by_stems.get(stems) or next((label for label in concept.classes if stems_of(label) in stems), None)
        if label is None and not concept.is_own:
            label = next(
                (label for label in concept.classes if any(word in stems for word in telling.get(label, []))), None
            )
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


def like_another(
    concepts: Sequence[str],
    similarity: np.ndarray,
    threshold: float,
    distinct: Callable[[str, str], bool] = wording.are_opposites,
) -> Drops:
    """Filter 3. Of two concepts that are too alike, the one more like the whole pool stays, whatever their order."""
    typical = similarity.mean(axis=1, dtype=np.float64).round(6)
    kept: list[int] = []
    drops = {}
    for i in sorted(range(len(concepts)), key=lambda i: (-typical[i], concepts[i])):
        close = (kept[place] for place in np.flatnonzero(similarity[i, kept] >= threshold).tolist())
        if twins := [j for j in close if not distinct(concepts[i], concepts[j])]:
            twin = max(twins, key=similarity[i].__getitem__)
            drops[concepts[i]] = Drop("concept_similarity", float(similarity[i, twin]), threshold, concepts[twin])
        else:
            kept.append(i)
    return drops


def absent(concepts: Sequence[str], images: Matrix, texts: np.ndarray, cutoff: float | Literal["auto"]) -> Drops:
    """Filter 4, from unit-length embeddings. A concept's score is its mean CLIP score on its five best images.

    Scores shift with the teacher, so ``auto`` compares them with the teacher's score for an average image and concept.
    They also rise with the count of images, so it looks at a bounded number.
    """
    rows = np.arange(images.shape[0])
    if cutoff == "auto":
        rows = rows[:: -(-len(rows) // _AUTO_IMAGES)]
    best, total = np.empty((0, len(texts)), dtype=np.float32), 0.0
    for start in range(0, len(rows), 2048):
        block = images[rows[start : start + 2048]] @ texts.T
        total += float(block.mean(axis=1).sum())
        best = np.vstack([best, block])
        best = np.partition(best, -min(_TOP_IMAGES, len(best)), axis=0)[-_TOP_IMAGES:]
    scores = best.mean(axis=0)
    auto = min(total / len(rows), float(np.quantile(scores, 0.25)))
    return _below("presence", concepts, scores, auto if cutoff == "auto" else cutoff)


def inexpressible(concepts: Sequence[str], scores: np.ndarray, cutoff: float | Literal["auto"]) -> Drops:
    """Filter 5. Scores fall with fewer images and with other models, so ``auto`` follows the pool's median."""
    auto = min(PAPER_AGREEMENT, max(_SHARE_OF_MEDIAN * float(np.median(scores)), _LEAST_AGREEMENT))
    return _below("agreement", concepts, scores, auto if cutoff == "auto" else cutoff)


def _below(name: str, concepts: Sequence[str], scores: np.ndarray, threshold: float) -> Drops:
    pairs = zip(concepts, scores.tolist(), strict=True)
    return {concept: Drop(name, score, threshold) for concept, score in pairs if score < threshold}


def kept_or_refuse(fates: Sequence[Fate]) -> list[Fate]:
    if kept := [fate for fate in fates if fate.kept]:
        return kept
    raise UserError(
        "No concept's name is borne out by the images, and there is no pattern to use in their place. Set "
        "concepts.patterns to true, list what can be seen in concepts.file, or set teacher.second to none."
    )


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
