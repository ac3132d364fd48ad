"""Single decisions in depth: contributions, LIME and occlusion."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from scipy.special import logsumexp

from cbmflow.data.dataset import Item
from cbmflow.data.decode import ImageSource
from cbmflow.explain import LimeResult, OcclusionResult, lime_image, occlude_image
from cbmflow.method.bottleneck import Decision
from cbmflow.model import ConceptModel

_GOOD_FIT = 0.5


@dataclass(frozen=True)
class Case:
    path: str
    truth: str | None
    decision: Decision
    view: np.ndarray
    """The pixels that the backbone saw."""
    lime: LimeResult
    occlusion: OcclusionResult

    @property
    def lime_fits(self) -> bool:
        return self.lime.r2 >= _GOOD_FIT

    def data(self) -> dict[str, Any]:
        """Everything but the pixels, as JSON."""
        regions = []
        for index, weight in enumerate(self.lime.weights.tolist()):
            rows, columns = np.nonzero(self.lime.segments == index)
            box = [int(edge) for edge in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]
            regions.append({"box": box, "pixels": len(rows), "weight": weight})
        fit = {name: value for name, value in vars(self.lime).items() if not isinstance(value, np.ndarray)}
        return {
            "path": self.path,
            "truth": self.truth,
            **asdict(self.decision),
            "lime": {**fit, "fits": self.lime_fits, "regions": regions},
            "occlusion": {"log_odds": self.occlusion.score, "drops": self.occlusion.drops.tolist()},
        }


def explain_case(
    model: ConceptModel, image: ImageSource, path: str, truth: str | None, samples: int, seed: int
) -> Case:
    """Both maps explain the log-odds of the predicted class, which keeps moving where its probability is flat at 1."""
    view = model.encoder.view(image)
    decision = model.explain(image)
    k = model.classes.index(decision.label)

    def log_odds(views: np.ndarray) -> np.ndarray:
        logits = model.bottleneck.logits(model.encoder.embed(list(views)))
        return logits[:, k] - logsumexp(np.delete(logits, k, axis=1), axis=1)

    lime = lime_image(log_odds, view, samples, seed=seed)
    return Case(path, truth, decision, view, lime, occlude_image(log_odds, view))


def choose_examples(items: Sequence[Item], decisions: Sequence[Decision], count: int, seed: int) -> list[int]:
    """Take turns between the most confident errors and right answers drawn at random, one class after another."""
    wrong = [i for i, item in enumerate(items) if decisions[i].label != item.label]
    wrong.sort(key=lambda i: -decisions[i].probability)
    taken: Counter[str] = Counter()
    turn = {}
    for i in np.random.default_rng(seed).permutation(len(items)).tolist():
        if decisions[i].label == items[i].label:
            turn[i] = taken[items[i].label]
            taken[items[i].label] += 1
    return [i for pair in zip_longest(wrong, sorted(turn, key=turn.__getitem__)) for i in pair if i is not None][:count]
