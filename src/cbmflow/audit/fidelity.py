"""What reduced precision does to features, concepts and decisions."""

import numpy as np
import torch

from cbmflow.encoders.text import unit
from cbmflow.method import projection
from cbmflow.method.layer import Lessons

LEAST_COSINE = 0.99
LEAST_SAME_DECISIONS = 0.99
MOST_AGREEMENT_LOST = 0.01
ROWS_TRIED = 4096


def centred_cosine(reduced: np.ndarray, exact: np.ndarray) -> float:
    """The mean cosine of rows, less the exact rows' mean. What all images have in common would hide the damage."""
    mean = exact.mean(axis=0)
    return float(np.nan_to_num((unit(reduced - mean) * unit(exact - mean)).sum(axis=1).mean()))


def same_decisions(logits: np.ndarray, changes: np.ndarray) -> float:
    """The share of decisions that stand when each row of `changes` is added to each row of `logits`.

    Pairing every measured change with every decision tells more than the few images measured at both precisions could.
    """
    decided = logits.argmax(axis=1)
    return float(np.mean([(logits + change).argmax(axis=1) == decided for change in changes]))


def same_pilot_decisions(features: np.ndarray, labels: np.ndarray, errors: np.ndarray) -> float:
    """`same_decisions` before there is a model: for a ridge classifier, each row judged by a fit to the others."""
    x, targets = (features - features.mean(axis=0)).astype(np.float64), np.eye(labels.max() + 1)[labels]
    centred = targets - targets.mean(axis=0)
    gram = x @ x.T
    inverse = np.linalg.inv(gram + (0.1 * gram.trace() / min(x.shape) + 1e-12) * np.eye(len(x)))
    dual = inverse @ centred
    return same_decisions(targets - dual / inverse.diagonal()[:, None], errors @ (x.T @ dual))


def agreement_lost(features: np.ndarray, reduced: np.ndarray, exact: np.ndarray, texts: np.ndarray) -> float:
    """How far held-out agreement moves when a teacher's `reduced` embeddings replace its `exact` ones.

    It is the larger of the change in agreement with the exact teacher, and in the figure that would be reported.
    """
    cut, device = len(features) * 2 // 3, torch.device("cpu")
    true, rough = (
        Lessons(features[:cut], rows[:cut], features[cut:], rows[cut:], texts) for rows in map(unit, (exact, reduced))
    )
    baseline, weight = (projection.fit(lessons, 0, 1, 0, device) for lessons in (true, rough))
    reference = true.judge(device)(baseline).mean()
    return max(float(abs(lessons.judge(device)(weight).mean() - reference)) for lessons in (true, rough))
