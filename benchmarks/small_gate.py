"""How often the gate is right on five classes of 60 images, where 45 validation images have to decide.

Each trial draws five classes of CIFAR-100. The truth is the accuracy on 1,900 further training rows of those classes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from common import Cifar

from cbmflow import ConceptBottleneck
from cbmflow.data.dataset import Dataset, Item
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.layer import ConceptLayer
from cbmflow.params import PromotionParams
from cbmflow.promotion import gate
from cbmflow.promotion.model_version import ModelVersion

TRIALS, CLASSES, START, CONCEPTS = 200, 5, 300, 120
SPLITS = ["val"] * 3 + ["test"] * 3 + ["train"] * 14
SPEC = EncoderSpec("RN50", "open_clip", "RN50", "", "", "", "", {})


def trained(features: np.ndarray, labels: np.ndarray, layer: ConceptLayer, nec: int = 10) -> ModelVersion:
    """On as many of the first rows as there are labels."""
    splits = np.array([SPLITS[row // CLASSES % len(SPLITS)] for row in range(len(labels))])
    train, val = ((features[: len(labels)][splits == name], labels[splits == name]) for name in ("train", "val"))
    concepts = [str(j) for j in range(CONCEPTS)]
    head = ConceptBottleneck(nec).fit_head(*train, layer, concepts, val).head_
    arrays = {"centre": layer.centre, "projection": layer.weight, "coef": head.coef_, "intercept": head.intercept_}
    items = [
        Item(path=str(row), sha256=str(row), group=str(row), label=str(label), split=split)
        for row, (label, split) in enumerate(zip(labels, splits, strict=True))
    ]
    model = Bottleneck([str(k) for k in range(CLASSES)], concepts, arrays)
    return ModelVersion("", 1, (SPEC, model), Dataset(images=items, skipped=[]), {}, [])


def trial(cifar: Cifar, layer: ConceptLayer, seed: int) -> Iterator[tuple[str, float, str]]:
    """Each update's name, its true gain in accuracy, and the gate's ruling."""
    rng = np.random.default_rng(seed)
    by_class = [rng.permutation(np.flatnonzero(cifar.labels == k)) for k in rng.choice(100, CLASSES, replace=False)]
    rows = cifar.features[np.stack(by_class).T.ravel()]
    labels = np.arange(len(rows)) % CLASSES
    layer = layer.select(rng.choice(len(layer.weight), CONCEPTS, replace=False).tolist())

    def features(_: EncoderSpec, hashes: Sequence[str]) -> Iterator[tuple[Sequence[str], np.ndarray]]:
        yield hashes, rows[list(map(int, hashes))]

    def truth(version: ModelVersion) -> float:
        return np.mean(version.bottleneck.logits(rows[2 * START :]).argmax(axis=1) == labels[2 * START :])

    old, added = trained(rows, labels[:START], layer), labels[START : 2 * START]
    updates = {
        "as many sound rows again": trained(rows, labels[: 2 * START], layer),
        "as many again, with random labels": trained(rows, np.r_[labels[:START], rng.permutation(added)], layer),
        "as many again, one class filed under another": trained(rows, np.r_[labels[:START], added.clip(1)], layer),
        "no new rows, and head.nec 2": trained(rows, labels[:START], layer, nec=2),
    }
    for name, new in updates.items():
        yield name, truth(new) - truth(old), gate.judge(new, old, None, features, PromotionParams()).outcome


def main() -> None:
    cifar, rulings = Cifar.load(), defaultdict(Counter)
    layer = ConceptBottleneck().fit_layer(cifar.features[:8000], cifar.lessons)
    for seed in range(TRIALS):
        for name, gain, outcome in trial(cifar, layer, seed):
            truth = (
                "better" if gain > 0 else "3 or more points worse" if gain <= -0.03 else "a little worse, or the same"
            )
            rulings[name, truth][outcome] += 1
    for (name, truth), counts in sorted(rulings.items()):
        shares = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("promoted", "held", "rejected"))
        print(f"{name}; truly {truth}: of {counts.total()}, {shares}")


if __name__ == "__main__":
    main()
