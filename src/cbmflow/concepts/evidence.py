"""Test whether each name says what its score measures. It takes no label for any concept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cbmflow.concepts import wording
from cbmflow.concepts.filters import Doubt, NameTest
from cbmflow.concepts.scoring import Scoring
from cbmflow.explain.tables import standardised
from cbmflow.method.rules import class_means

LEAST_IMAGES = 20
"""With fewer to train on, no name is tested."""
_IMAGES = 600
_IMAGES_A_CLASS = 10
_LEAST_SUPPORT = 0.5
_LEAST_SUPPORT_OF_OWN = 0.4
"""For a list that a person wrote, which has fewer made-up things in it than an LLM's."""
_SHARE_OF_MEDIAN = 0.7
"""Where the teachers agree on nearly every name, one that lags far behind is doubtful."""
_LEAST_SUPPORT_IN_THE_DARK = 0.7
"""Where the teacher does not understand the images, the little that two teachers share is mostly a mistake."""
_BY_CHANCE = 2.6
"""Standard errors of a correlation."""
_UNDERSTOOD_FROM = 0.4
_LEAST_SKILL = 0.15
"""Of the way from chance to perfect, in telling the classes by their names."""
_LEAST_PROMINENCE = 1.4
_TOP_SHARE = 0.05
_LEAST_TOP = 5
_OUTSCORED_ON = 0.6
_SAME = 0.8
_GREY = 12
"""Levels between an image's channels, out of 255."""


@dataclass(frozen=True)
class Reading:
    """One teacher's view of the images and of the concepts."""

    images: np.ndarray
    """(n, e), of length 1."""
    scoring: Scoring

    def scores(self) -> np.ndarray:
        """(n, M), standardised."""
        return standardised(self.images @ self.scoring.directions.T)[0]


@dataclass(frozen=True)
class Proposal:
    """Where a concept came from."""

    classes: Sequence[int]
    """Those that it was proposed for."""
    is_own: bool


def images_wanted(classes: int) -> int:
    return max(_IMAGES, _IMAGES_A_CLASS * classes)


def is_grey(image: Image.Image) -> bool:
    return bool(np.quantile(np.ptp(np.asarray(image), axis=2), 0.99) <= _GREY)


def prominence(images: np.ndarray, phrases: np.ndarray, unrelated: np.ndarray) -> np.ndarray:
    """(n, M): by how many standard deviations each phrase suits each image better than the `unrelated` ones do."""
    usual = images @ unrelated.T
    return (images @ phrases.T - usual.mean(axis=1, keepdims=True)) / usual.std(axis=1, keepdims=True)


def _best_images(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(top, M). They are fewer than a class has, since a true name may be one class's alone."""
    smallest = np.unique(labels, return_counts=True)[1].min()
    return np.argsort(-scores, axis=0)[: max(_LEAST_TOP, min(int(_TOP_SHARE * len(scores)), smallest // 2))]


def _skill(class_scores: np.ndarray, labels: np.ndarray) -> float:
    answers, chance = standardised(class_scores)[0].argmax(axis=1), 1 / class_scores.shape[1]
    return float((np.mean([(answers[labels == k] == k).mean() for k in np.unique(labels)]) - chance) / (1 - chance))


def _absent(top: np.ndarray, prominence: np.ndarray) -> Iterator[tuple[int, Doubt]]:
    """Two teachers rank images alike for "a pond" even if none has one. Its best images must also suit the phrase."""
    found = np.take_along_axis(prominence, top, axis=0).mean(axis=0)
    return ((j, Doubt("absent")) for j in np.flatnonzero(found < _LEAST_PROMINENCE).tolist())


def _outscored(
    teachers: Sequence[Reading], top: np.ndarray, phrases: Sequence[str], proposals: Sequence[Proposal]
) -> Iterator[tuple[int, Doubt]]:
    """Even where a concept is highest, a teacher may prefer an alternative: "a green arrow" on a blue one.

    An LLM makes such things up, so its phrase must beat every alternative. A person's phrase, or a lone attribute,
    fails only if both teachers prefer an opposite.
    """
    cosines = [each.images @ each.scoring.phrases.T for each in teachers]
    for j, rival in teachers[0].scoring.rivals.tolist():
        lost = [(each[top[:, j], rival] > each[top[:, j], j]).mean() >= _OUTSCORED_ON for each in cosines]
        if proposals[j].is_own or wording.is_only_an_attribute(phrases[j]):
            fails = all(lost) and wording.are_opposites(phrases[j], phrases[rival])
        else:
            fails = lost[0]
        if fails:
            yield j, Doubt("alternative", phrases[rival])


def _like_their_opposites(teacher: Reading, scores: np.ndarray, phrases: Sequence[str]) -> Iterator[tuple[int, Doubt]]:
    for j, rival in teacher.scoring.rivals.tolist():
        is_alike = rival < scores.shape[1] and (scores[:, j] * scores[:, rival]).mean() >= _SAME
        if is_alike and wording.are_opposites(phrases[j], phrases[rival]):
            yield j, Doubt("opposite", phrases[rival])


def _not_in_their_classes(
    scores: np.ndarray, labels: np.ndarray, proposals: Sequence[Proposal]
) -> Iterator[tuple[int, Doubt]]:
    means, seen = class_means(scores, labels), set(np.flatnonzero(np.bincount(labels) >= _LEAST_TOP).tolist())
    for j, classes in enumerate(proposal.classes for proposal in proposals):
        if classes and seen.issuperset(classes) and means[list(classes), j].max() <= 0:
            yield j, Doubt("class")


def examine(
    phrases: Sequence[str],
    proposals: Sequence[Proposal],
    teacher: Reading,
    second: Reading,
    prominent: np.ndarray,
    labels: np.ndarray,
    class_texts: np.ndarray | None,
    grey: bool,
) -> tuple[NameTest, np.ndarray, Mapping[int, Doubt]]:
    """How the test went; each concept's correlation between the teachers; and, by its place, why a concept fails.

    `phrases` starts with the concepts, and `prominent` is the mean of their `prominence` to each teacher.
    `labels` numbers each image's class, which only ever rules a name out.
    `class_texts` are the teacher's embeddings of the class names, if those mean something.
    """
    scores = teacher.scores()
    support = (scores * second.scores()).mean(axis=0)
    understood = bool(np.quantile(support, 0.75) >= _UNDERSTOOD_FROM)
    if class_texts is not None and _skill(teacher.images @ class_texts.T, labels) < _LEAST_SKILL:
        understood = False
    by_chance = float(np.tanh(_BY_CHANCE / max(len(scores) - 3, 1) ** 0.5))
    least = _LEAST_SUPPORT_OF_OWN if all(proposal.is_own for proposal in proposals) else _LEAST_SUPPORT
    lagging = _SHARE_OF_MEDIAN * float(np.median(support))
    bar = max(least if understood else _LEAST_SUPPORT_IN_THE_DARK, lagging, by_chance)
    top = _best_images(scores, labels)
    signs = [
        *((j, Doubt("colour")) for j in range(len(support)) if grey and wording.names_a_hue(phrases[j])),
        *((j, Doubt("teachers")) for j in np.flatnonzero(support < bar).tolist()),
        *_absent(top, prominent),
        *_like_their_opposites(teacher, scores, phrases),
        *_outscored((teacher, second), top, phrases, proposals),
        *_not_in_their_classes(scores, labels, proposals),
    ]
    return NameTest(images=len(scores), least_support=bar, understood=understood), support, dict(reversed(signs))
