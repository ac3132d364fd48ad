"""Whether a model falls for something that marks one class, once that is put into other classes' images."""

from dataclasses import dataclass

import numpy as np

from cbmflow.audit.measures import log_odds

_FLIPPED = 0.1
_FAVOURED = 0.3
"""In logits."""


@dataclass(frozen=True)
class Reliance:
    images: int
    flipped: int
    """How many the model then gives to the class."""
    raised: float
    """The mean rise in the class's log-odds."""
    favoured: float
    """How far it surely gains on the other wrong classes. Any blemish makes a model less sure, and so raises all."""

    @property
    def flips(self) -> bool:
        return self.flipped >= _FLIPPED * self.images

    @property
    def sways(self) -> bool:
        return self.flips or self.favoured >= _FAVOURED


def reliance(before: np.ndarray, after: np.ndarray, k: int) -> Reliance:
    """From the logits of other classes' images, without the nuisance of class `k` and with it."""
    flipped = int(((after.argmax(axis=1) == k) & (before.argmax(axis=1) != k)).sum())
    rise, others = after - before, np.broadcast_to(np.arange(before.shape[1]) != k, before.shape)
    if before.shape[1] > 2:
        others = others & (before < before.max(axis=1, keepdims=True))
    gains = rise[:, k] - (rise * others).sum(axis=1) / others.sum(axis=1).clip(min=1)
    surely = float(gains.mean() - 2 * gains.std() / len(gains) ** 0.5)
    return Reliance(len(before), flipped, float((log_odds(after, k) - log_odds(before, k)).mean()), surely)
