"""What five suggested corrections do on the CIFAR-100 embeddings.

The model is trained and the corrections are chosen on 45,000 rows. The other 5,000 and the test split only score them.

python benchmarks/suggestions.py DATA
"""

from common import Cifar

from cbmflow import ConceptBottleneck
from cbmflow.editing.suggestions import score, suggest

TRAIN = 45_000


def main() -> None:
    cifar = Cifar.load()
    train, val = ((cifar.features[rows], cifar.labels[rows]) for rows in (slice(TRAIN), slice(TRAIN, None)))
    parts = {"train": train, "validation": val, "test": (cifar.test_features, cifar.test_labels)}
    for nec in (5, 30):
        for seed in (0, 1, 2):
            model = ConceptBottleneck(nec, contrast=False, seed=seed).fit(*train, **cifar.teaching, validation=val)
            edited = model.coef_
            for found in suggest(model.transform(train[0]), train[1], model.coef_, model.intercept_, 5):
                made, edited = found.correction, found.correction.applied(edited)
                if seed == 0:
                    names = cifar.classes[made.label], cifar.classes[made.predicted], model.concepts_[made.concept]
                    print("  {} taken for {}: '{}'".format(*names), f"{made.change:+.2f}")
            print(f"NEC {nec}, seed {seed}: test accuracy {100 * model.score(*parts['test']):.2f} before")
            for name, (rows, labels) in parts.items():
                scored = score(model.transform(rows), labels, model.coef_, model.intercept_, edited)
                points = "{:+.2f} ({:+.2f} to {:+.2f})".format(*(100 * share for share in vars(scored.lead).values()))
                print(f"  {name:<11} fixed {scored.fixed:>3}, broken {scored.broken:>3}: {points}")


if __name__ == "__main__":
    main()
