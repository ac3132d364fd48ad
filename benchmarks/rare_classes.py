"""What each way of favouring a rare class gains, and what it costs the large ones. The test split is not used.

Each trial draws some of CIFAR-100's classes and concepts, trains on so many rows of each class with validation rows in
the pipeline's proportion, and scores 130 other training rows of each. Accuracy and calibration error are for the mix
of classes that was trained on; the last column is for an even mix.

python benchmarks/rare_classes.py DATA
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from common import Cifar
from scipy.special import softmax

from cbmflow import ConceptBottleneck, SparseHead
from cbmflow.method import rarity

SIZES = ([140, 140, 4], [300, 10], [100, 100, 100, 100, 10], [200, 60, 50], [200, 120, 70, 40, 25, 15, 9, 5])
TRIALS, SCORED, VALIDATION = 8, 130, 15 / 70
COLUMNS = ("smallest class", "largest class", "balanced", "accuracy", "calibration error", "the same, even")


def trial(cifar: Cifar, sizes: list[int], seed: int) -> Iterator[tuple[str, list[float]]]:
    rng, labels = np.random.default_rng([seed, *sizes]), np.zeros(len(cifar.labels), dtype=int)
    parts = []
    for k, (chosen, size) in enumerate(zip(rng.choice(100, len(sizes), replace=False), sizes, strict=True)):
        rows = np.flatnonzero(cifar.labels == chosen)
        labels[rows] = k
        parts.append((rows[:size], rows[size : size + max(1, round(size * VALIDATION))], rows[-SCORED:]))
    train, val, scored = (np.sort(np.concatenate(rows)) for rows in zip(*parts, strict=True))
    pool = rng.choice(len(cifar.concepts), 20 * len(sizes) + 20, replace=False)
    model = ConceptBottleneck(contrast=False).fit(
        cifar.features[train],
        labels[train],
        teacher=cifar.teacher[train[train < len(cifar.teacher)]],
        concepts=[cifar.concepts[j] for j in pool],
        concept_embeddings=cifar.texts[pool],
        validation=(cifar.features[val], labels[val]),
    )
    z, val_z, scored_z = (model.transform(cifar.features[rows]) for rows in (train, val, scored))
    weighted = SparseHead(class_weight="balanced").fit(z, labels[train], (val_z, labels[val]))
    heads = {
        "none": (model.coef_, model.intercept_),
        "auto": (model.coef_, rarity.lifted(model.intercept_, labels[train], "auto")),
        "biases lifted to even": (model.coef_, rarity.lifted(model.intercept_, labels[train], "balanced")),
        "balanced": (weighted.coef_, weighted.intercept_),
    }
    for name, (coef, intercept) in heads.items():
        yield name, figures(softmax(scored_z @ coef.T + intercept, axis=1), labels[scored], np.array(sizes))


def figures(chances: np.ndarray, truth: np.ndarray, sizes: np.ndarray) -> list[float]:
    right, confidence = chances.argmax(axis=1) == truth, chances.max(axis=1)
    recall, bins = np.bincount(truth, right) / SCORED, (confidence * 10).astype(int).clip(max=9)
    errors = [
        abs(np.bincount(bins, weights * (confidence - right))).sum() / weights.sum()
        for weights in (sizes[truth], np.ones(len(truth)))
    ]
    return [recall[-1], recall[0], recall.mean(), recall @ sizes / sizes.sum(), *errors]


def main() -> None:
    cifar = Cifar.load()
    print(f"| training rows | rule | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for sizes in SIZES:
        results = defaultdict(list)
        for seed in range(TRIALS):
            for name, found in trial(cifar, sizes, seed):
                results[name].append(found)
        for name, rows in results.items():
            cells = " | ".join(f"{100 * mean:.1f}" for mean in np.mean(rows, axis=0))
            print(f"| {', '.join(map(str, sizes))} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
