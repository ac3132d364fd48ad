"""Which classes a second round asks about, and which of its concepts stay."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from cbmflow.concepts.filters import Fate
from cbmflow.concepts.pool import Drop, Drops, Pool
from cbmflow.logs import log
from cbmflow.matrices import Matrix, spans

_LEAST_CONFUSED = 2


class Validation(NamedTuple):
    """Each validation image's class, answer and log loss."""

    labels: np.ndarray
    answers: np.ndarray
    losses: np.ndarray


def validate(logits: Callable[[np.ndarray], np.ndarray], features: Matrix, labels: np.ndarray) -> Validation:
    answers, losses = [], []
    for rows in spans(len(labels)):
        chances = log_softmax(logits(features[rows]), axis=1)
        answers.append(chances.argmax(axis=1))
        losses.append(-chances[np.arange(len(chances)), labels[rows]])
    return Validation(labels, np.concatenate(answers), np.concatenate(losses))


def confused(result: Validation, classes: Sequence[str], most: int) -> list[tuple[str, str]]:
    mistakes = (pair for pair in zip(result.labels, result.answers, strict=True) if pair[0] != pair[1])
    counts = Counter(sorted((min(pair), max(pair)) for pair in mistakes))
    return [(classes[a], classes[b]) for (a, b), count in counts.most_common(most) if count >= _LEAST_CONFUSED]


def gains(
    before: Validation, trial: Validation, pairs: list[list[int]], coef: np.ndarray, concepts: Sequence[str]
) -> dict[str, float]:
    """For each concept that the trial model uses for a confused pair, the most that such a pair's loss fell."""
    found: dict[str, float] = {}
    for pair in pairs:
        gain = float((before.losses - trial.losses)[np.isin(before.labels, pair)].mean())
        for concept in (concepts[j] for j in np.flatnonzero(coef[pair].any(axis=0)).tolist()):
            found[concept] = max(gain, found.get(concept, gain))
    return found


def unhelpful(fates: Sequence[Fate], gain_of: Mapping[str, float]) -> Drops:
    dropped = {}
    for fate in fates:
        if fate.sources == ["contrast"] and (gain := gain_of.get(fate.concept, 0)) <= 0:
            filtered_out = fate.dropped_by and Drop(fate.dropped_by, fate.score, fate.threshold or 0, fate.like)
            dropped[fate.concept] = filtered_out or Drop("second_round", gain, 0)
    return dropped


def confirmed(pool: Pool, before: Validation, after: Validation) -> Pool:
    """No new concept stays, unless those that were kept also help on the whole validation split."""
    new = [concept.concept for concept in pool.concepts if concept.sources == ["contrast"]]
    left = [name for name in new if name not in pool.dropped]
    was, now = (float((result.answers == result.labels).mean()) for result in (before, after))
    gain = float((before.losses - after.losses).mean())
    helps = gain > 0 and now >= was
    log.info(
        f"  The second round keeps {len(left) if helps else 0} of {len(new)} new concepts. The best {len(left)} take "
        f"validation accuracy from {was:.1%} to {now:.1%}"
    )
    return pool if helps else pool.without({name: Drop("second_round", min(gain, 0), 0) for name in left})
