"""How much more a small class's images count than a large one's."""

import numpy as np

_SMALL = {"none": 0.0, "auto": 0.5, "balanced": 1.0}
"""For each value of head.class_weight, the share of the largest class that a smaller one is made up to."""


def class_weights(labels: np.ndarray, rule: str, classes: int = 0) -> np.ndarray:
    """(K,), from the training images' class numbers. It is 1 for a class that is large enough."""
    sizes = np.bincount(labels, minlength=classes).clip(min=1)
    return np.maximum(1, _SMALL[rule] * sizes.max() / sizes)


def lifted(intercept: np.ndarray, labels: np.ndarray, rule: str) -> np.ndarray:
    """The biases that a classifier would have if each class were as common as its weight makes it, by Bayes' rule.

    Weighting the loss does less for a rare class: its few rows are fitted perfectly either way.
    """
    return intercept + np.log(class_weights(labels, rule))
