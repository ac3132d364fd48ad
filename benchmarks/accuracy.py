"""Accuracy and agreement on the CIFAR-100 embeddings, beside the paper's recipe and a random projection.

python benchmarks/accuracy.py DATA
"""

from collections import defaultdict

import numpy as np
from common import Cifar, timed

from cbmflow import ConceptBottleneck, SparseHead
from cbmflow.matrices import Matrix
from cbmflow.method.layer import ConceptLayer, Lessons

PUBLISHED = {30: 65.27, 5: 56.52}
SEEDS = (0, 1, 2)


class Timed(ConceptBottleneck):
    def fit_layer(self, features: Matrix, lessons: Lessons) -> ConceptLayer:
        self.layer_seconds_, layer = timed(super().fit_layer, features, lessons)
        return layer


def main() -> None:
    cifar = Cifar.load()
    train, test = (cifar.features, cifar.labels), (cifar.test_features, cifar.test_labels)
    results = defaultdict(list)

    def measure(name: str, model: Timed) -> None:
        model.fit(*train, **cifar.teaching)
        dropped = [drop.score for drop in model.dropped_.values() if drop.filter == "agreement"]
        everything = dict(zip(model.concepts_, model.agreement_, strict=True))
        everything |= {name: drop.score for name, drop in model.dropped_.items() if drop.filter == "agreement"}
        agreements[name, model.seed] = everything
        results[name, "concepts kept"].append(len(model.concepts_))
        results[name, "agreement, before filter 5"].append(np.mean([*model.agreement_, *dropped]))
        results[name, "agreement, kept"].append(model.agreement_.mean())
        results[name, "layer, seconds"].append(model.layer_seconds_)
        for nec in PUBLISHED:
            if nec != model.nec:
                model.set_params(nec=nec).fit_head(*train, model.layer_, model.concepts_, None)
            results[name, f"NEC {nec}: accuracy"].append(100 * model.score(*test))
            results[name, f"NEC {nec}: reached"].append(model.head_.nec_)
            results[name, f"NEC {nec}: agreement of the weights' concepts"].append(
                model.agreement_[model.coef_.nonzero()[1]].mean()
            )

    agreements: dict[tuple[str, int], dict[str, float]] = {}
    for seed in SEEDS:
        measure("cbmflow", model := Timed(30, seed=seed))
        weight = np.random.default_rng(seed).normal(size=model.layer_.weight.shape).astype(np.float32)
        random = ConceptLayer(model.layer_.centre, weight, model.agreement_).transform
        deviation = random(train[0]).std(axis=0)
        for nec in PUBLISHED:
            head = SparseHead(nec, seed=seed).fit(random(train[0]) / deviation, train[1])
            results["random projection", f"NEC {nec}: accuracy"].append(
                100 * head.score(random(test[0]) / deviation, test[1])
            )
    measure("paper's recipe", paper := Timed.paper(nec=30, seed=SEEDS[0]))

    for (name, figure), values in sorted(results.items(), key=lambda item: item[0][::-1]):
        print(f"{figure:44} {name:18} {np.mean(values):8.3f}   {np.round(values, 3).tolist()}")
    print(f"published accuracy by NEC: {PUBLISHED}")
    same = np.mean([agreements["cbmflow", paper.seed].get(name, 0) for name in paper.concepts_])
    print(f"agreement on the concepts that the paper's recipe keeps: {same:.3f} against {paper.agreement_.mean():.3f}")
    ratio = paper.layer_seconds_ / np.mean(results["cbmflow", "layer, seconds"])
    print(f"the concept layer is {ratio:.0f} times as fast as Adam's (target: 20)")


if __name__ == "__main__":
    main()
