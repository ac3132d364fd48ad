"""Accuracy and agreement on the CIFAR-100 embeddings, beside the paper's recipe and a random projection.

python benchmarks/accuracy.py DATA
"""

import sys
from collections import defaultdict

import numpy as np
from common import Cifar, control

from cbmflow import ConceptBottleneck

PUBLISHED = {30: 65.27, 5: 56.52}
SEEDS = (0, 1, 2)


def agreements(model: ConceptBottleneck) -> dict[str, float]:
    """Of every concept that reached filter 5."""
    dropped = {name: drop.score for name, drop in model.dropped_.items() if drop.filter == "agreement"}
    return dropped | dict(zip(model.concepts_, model.agreement_, strict=True))


def main() -> None:
    cifar = Cifar.load()
    train, test = (cifar.features, cifar.labels), (cifar.test_features, cifar.test_labels)
    results = defaultdict(list)

    def measure(name: str, model: ConceptBottleneck) -> ConceptBottleneck:
        model.fit(*train, **cifar.teaching)
        results["concepts kept", name].append(len(model.concepts_))
        results["agreement, before filter 5", name].append(np.mean(list(agreements(model).values())))
        results["agreement, kept", name].append(model.agreement_.mean())
        for nec in PUBLISHED:
            if nec != model.nec:
                model.set_params(nec=nec).fit_head(*train, model.layer_, model.concepts_, None)
            results[f"NEC {nec}: accuracy", name].append(100 * model.score(*test))
            results[f"NEC {nec}: reached", name].append(model.head_.nec_)
        return model

    paper = measure("paper's recipe", ConceptBottleneck.paper(nec=30, seed=SEEDS[0]))
    for seed in SEEDS:
        print(f"seed {seed}", file=sys.stderr)
        model = measure("cbmflow", ConceptBottleneck(30, contrast=False, seed=seed))
        if seed == paper.seed:
            ours = agreements(model)
            same = [ours.get(name, 0) for name in paper.concepts_]
            results["agreement, on the concepts that the recipe keeps", "cbmflow"].append(np.mean(same))
        for nec in PUBLISHED:
            results[f"NEC {nec}: accuracy", "random projection"].append(
                control(train, test, len(model.concepts_), nec, seed)
            )

    for (figure, name), values in sorted(results.items()):
        print(f"{figure:50} {name:18} {np.mean(values):8.3f}   {[round(float(value), 3) for value in values]}")
    print(f"published accuracy by NEC: {PUBLISHED}")


if __name__ == "__main__":
    main()
