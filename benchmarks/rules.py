"""Free and sensible rules on the CIFAR-100 embeddings, with five concepts a class.

python benchmarks/rules.py DATA
"""

import json
from collections import defaultdict

import numpy as np
from common import Cifar, data

from cbmflow import ConceptBottleneck

NEC, SEEDS = 5, (0, 1, 2)


def proposals(classes: list[str]) -> dict[int, set[str]]:
    """What GPT-3 answered for each class, in the paper."""
    number, found = {str(label).replace("_", " "): k for k, label in enumerate(classes)}, defaultdict(set)
    for kind in ("important", "around", "superclass"):
        for label, concepts in json.loads(data(f"concepts/gpt3_cifar100_{kind}.json").read_text()).items():
            found[number[label.replace("_", " ")]].update(concept.strip() for concept in concepts)
    return found


def main() -> None:
    cifar = Cifar.load()
    own = proposals(cifar.classes)
    variants = {
        "free": ("free", None),
        "sensible": ("sensible", own),
        "sensible, with no proposals": ("sensible", None),
    }
    for name, (rules, proposed) in variants.items():
        scores = []
        for seed in SEEDS:
            model = ConceptBottleneck(NEC, rules=rules, seed=seed)
            model.fit(cifar.features, cifar.labels, **cifar.teaching, proposed=proposed)
            scores.append(round(100 * model.score(cifar.test_features, cifar.test_labels), 1))
        weights = [(k, model.concepts_[j]) for k, j in np.argwhere(model.coef_ > 0).tolist()]
        share = np.mean([concept in own[k] for k, concept in weights])
        apple = [model.concepts_[j] for j in np.argsort(-model.coef_[0]) if model.coef_[0, j] > 0]
        print(
            f"{name}: {np.mean(scores):.1f} {scores}; {share:.0%} of the positive weights were proposed; apple: {apple}"
        )


if __name__ == "__main__":
    main()
