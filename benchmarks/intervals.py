"""How often the audit's 95% intervals hold the truth when images come in groups, in simulation.

Each group has a chance of its own that an image is right, drawn from a beta distribution with the given accuracy and
correlation. For a lead, a second model loses some of the right answers and wins some of the wrong ones, each with a
chance of the group's own. Width is the mean width over that of the narrowest fixed interval that covers 95%, which
only someone who knew the correlation could give. For balanced accuracy, images are dealt to uneven classes at random,
and the smallest class is the hardest. For drift, all of 10 concepts must be covered at once.

python benchmarks/intervals.py
"""

import argparse
from collections.abc import Sequence
from itertools import product

import numpy as np

from cbmflow.audit import measures
from cbmflow.audit.checks import drift
from cbmflow.method.bottleneck import Bottleneck

LAYOUTS = {
    "300 of 1": [1] * 300,
    "1 of 30": [30],
    "2 of 30": [30] * 2,
    "3 of 30": [30] * 3,
    "5 of 30": [30] * 5,
    "10 of 30": [30] * 10,
    "10 of 2 to 150": [2, 3, 5, 8, 12, 20, 25, 30, 45, 150],
    "1 of 50, 100 of 1": [50] + [1] * 100,
    "40 of 30": [30] * 40,
    "100 of 3": [3] * 100,
}
ACCURACIES = (0.6, 0.8, 0.9, 0.98)
CORRELATIONS = (0.01, 0.05, 0.2, 0.5, 0.9)
LOST, WON = 0.03, 0.4
CLASS_SHARES = ((0.48, 0.48, 0.04), (0.9, 0.1), (0.19,) * 5 + (0.01,) * 5)
CONCEPTS = 10


def outcomes(rng: np.random.Generator, units: np.ndarray, mean: float, correlation: float) -> np.ndarray:
    weight = 1 / correlation - 1
    return rng.random(len(units)) < rng.beta(mean * weight, (1 - mean) * weight, units.max() + 1)[units]


def judged(found: Sequence[measures.Accuracy | measures.Lead], truth: float) -> tuple[float, float]:
    """Coverage and relative width."""
    value, low, high = np.array([(each.value, each.low, each.high) for each in found]).T
    return np.mean((low <= truth) & (truth <= high)), np.mean(high - low) / (2 * np.quantile(abs(value - truth), 0.95))


def simulate(sizes: list[int], accuracy: float, correlation: float, trials: int) -> list[tuple[float, float]]:
    """For accuracy by image, accuracy by group, a lead by image and a lead by group."""
    rng, units = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    scores, leads = [], []
    for _ in range(trials):
        old, lost, won = (outcomes(rng, units, mean, correlation) for mean in (accuracy, LOST, WON))
        scores.append([measures.accuracy(old, by) for by in (None, units)])
        leads.append([measures.lead(np.where(old, ~lost, won), old, by) for by in (None, units)])
    lead = (1 - accuracy) * WON - accuracy * LOST
    return [
        judged(found, truth) for rows, truth in ((scores, accuracy), (leads, lead)) for found in zip(*rows, strict=True)
    ]


def balanced(sizes: list[int], shares: Sequence[float], correlation: float, trials: int) -> float:
    rng, units, covered = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes), []
    kept = np.append(np.ones(len(shares) - 1), 0.5)
    for _ in range(trials):
        labels = rng.choice(len(shares), len(units), p=shares)
        right = outcomes(rng, units, 0.9, correlation) & (rng.random(len(units)) < kept[labels])
        found = measures.balanced_accuracy(right, labels, units)
        covered.append(found.low <= 0.9 * kept[np.unique(labels)].mean() <= found.high)
    return np.mean(covered)


def undrifted(sizes: list[int], correlation: float, trials: int) -> float:
    rng, units, covered = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes), []
    arrays = {"centre": np.zeros(CONCEPTS), "projection": np.eye(CONCEPTS), "coef": np.eye(2, CONCEPTS)}
    model = Bottleneck(["a", "b"], list(map(str, range(CONCEPTS))), arrays | {"intercept": np.zeros(2)})
    for _ in range(trials):
        shared, own = (rng.normal(size=(rows, CONCEPTS)) for rows in (len(sizes), len(units)))
        z = correlation**0.5 * shared[units] + (1 - correlation) ** 0.5 * own
        covered.append(drift.shifts(model, z.astype(np.float32), np.inf, units=units)[0].assured <= 0)
    return np.mean(covered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Unused, as the images are simulated.")
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("Lowest and median coverage, and median width, over the accuracies and correlations.\n")
    print("| groups | accuracy by image | accuracy by group | lead by image | lead by group |\n|---|---|---|---|---|")
    for name, sizes in LAYOUTS.items():
        results = np.array([simulate(sizes, *case, trials) for case in product(ACCURACIES, CORRELATIONS)])
        cells = [
            f"{covered.min():.0%}, {np.median(covered):.0%}, {np.median(width):.1f}x"
            for covered, width in results.transpose(1, 2, 0)
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    print("\nLowest and median coverage, by group.\n\n| groups | balanced accuracy | drift |\n|---|---|---|")
    for name, sizes in LAYOUTS.items():
        by_class = [balanced(sizes, *case, trials) for case in product(CLASS_SHARES, CORRELATIONS)]
        by_concept = [undrifted(sizes, correlation, trials) for correlation in CORRELATIONS]
        cells = [f"{min(covered):.0%}, {np.median(covered):.0%}" for covered in (by_class, by_concept)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
