"""From phrases to the directions in a teacher's space that score them.

Most of a phrase's embedding is what every phrase has, and what every phrase about the same thing has. That part says
how well an image suits such words at all, so it is taken away.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cbmflow.concepts import wording

_AGAINST_ALTERNATIVES = 0.5
"""At 1, "a white arrow" would measure only whiteness, as its alternatives are arrows too."""
_BLANKS = 3
"""So many blank phrases join the pool's mean, or a pool of two would only measure one against the other."""
_BLANK = "something"


@dataclass(frozen=True)
class Scoring:
    directions: np.ndarray
    """(M, e): a concept's score is its product with a unit-length image embedding."""
    phrases: np.ndarray
    """(M + A, e): the embeddings of the concepts, and then of the alternatives that are no concept."""
    rivals: np.ndarray
    """(P, 2): rows of `phrases`, a concept's and that of one of its alternatives."""


def template_for(domain: str | None) -> str:
    return f"a photo of {{}}, {domain}" if domain else "a photo of {}"


def _directions(phrases: np.ndarray, alternatives: list[list[int]], blank: np.ndarray) -> np.ndarray:
    own = phrases[: len(alternatives)]
    usual = (own.sum(axis=0) + _BLANKS * blank) / (len(own) + _BLANKS)
    instead = np.stack([phrases[rows].mean(axis=0) if rows else usual for rows in alternatives])
    return own - _AGAINST_ALTERNATIVES * instead - (1 - _AGAINST_ALTERNATIVES) * usual


def against_the_pool(concepts: Sequence[str], embeddings: np.ndarray) -> np.ndarray:
    """Directions, where no further phrase can be embedded."""
    row = {concept: j for j, concept in enumerate(concepts)}
    found = wording.alternatives(dict.fromkeys(concepts, ()), made_up=False)
    return _directions(embeddings, [[row[other] for other in found[name]] for name in concepts], 0 * embeddings[0])


def alone(embeddings: np.ndarray) -> Scoring:
    """As the paper scores concepts."""
    return Scoring(embeddings, embeddings, np.zeros((0, 2), int))


def phrases_of(alternatives: Mapping[str, Sequence[str]]) -> list[str]:
    """In the order of `Scoring.phrases`."""
    return list(dict.fromkeys([*alternatives, *(other for others in alternatives.values() for other in others)]))


def scoring(alternatives: Mapping[str, Sequence[str]], embed: Callable[[list[str]], np.ndarray]) -> Scoring:
    """`embed` gives a unit-length row for each phrase."""
    row = {phrase: j for j, phrase in enumerate(phrases_of(alternatives))}
    embedded = embed([*row, _BLANK])
    rows = [[row[other] for other in others] for others in alternatives.values()]
    pairs = np.array([(j, other) for j, others in enumerate(rows) for other in others], int).reshape(-1, 2)
    return Scoring(_directions(embedded, rows, embedded[-1]), embedded[:-1], pairs)
