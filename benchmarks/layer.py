"""The default concept layer beside the paper's Adam recipe, on the CIFAR-100 rows that have the teacher's embedding.

python benchmarks/layer.py DATA
"""

import statistics

from common import Cifar, timed

from cbmflow import ConceptBottleneck


def main() -> None:
    lessons = Cifar.load().lessons
    default, recipe = ConceptBottleneck(device="cpu"), ConceptBottleneck.paper(device="cpu")
    runs = [timed(default.fit_layer, lessons.features, lessons) for _ in range(3)]
    peer, adam = timed(recipe.fit_layer, lessons.features, lessons)
    runs += [timed(default.fit_layer, lessons.features, lessons) for _ in range(3)]
    ours = statistics.median(seconds for seconds, _ in runs)
    print(f"default {ours:6.2f} s  agreement {runs[0][1].agreement.mean():.3f}")
    print(f"Adam    {peer:6.2f} s  agreement {adam.agreement.mean():.3f}")
    print(f"ratio {peer / ours:.0f}")


if __name__ == "__main__":
    main()
