"""How often the gate and the drift check cry wolf, and whether the gate stops harm, on CIFAR-100 training rows."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from common import Cifar

from cbmflow import ConceptBottleneck
from cbmflow.audit.checks import drift
from cbmflow.data.dataset import Dataset, Item
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import PromotionParams
from cbmflow.promotion import changes, gate
from cbmflow.promotion.model_version import ModelVersion

START, WEEKLY, WEEKS, SAMPLES = 10_000, 300, 10, 100
SPEC = EncoderSpec("RN50", "open_clip", "RN50", "", "", "", "", {})


def main() -> None:
    cifar, rng = Cifar.load(), np.random.default_rng(0)
    names = np.array(cifar.classes)

    def features(_: EncoderSpec, hashes: Sequence[str]) -> Iterator[tuple[Sequence[str], np.ndarray]]:
        yield hashes, cifar.features[list(map(int, hashes))]

    def items(rows: Sequence[int], labels: np.ndarray = cifar.labels) -> list[Item]:
        splits = ["val"] + ["train"] * 5
        return [
            Item(path=str(r), sha256=str(r), group=str(r), label=names[labels[r]], split=splits[r // 100 % 6])
            for r in rows
        ]

    layer = ConceptBottleneck().fit_layer(cifar.features[:8000], cifar.lessons)

    def trained(number: int, images: list[Item]) -> ModelVersion:
        dataset, classes = Dataset(images=images, skipped=[]), sorted(cifar.classes)
        train, val = (
            (cifar.features[[int(i.sha256) for i in some]], np.array([classes.index(i.label) for i in some]))
            for some in (dataset.split("train"), dataset.split("val"))
        )
        head = ConceptBottleneck().fit_head(*train, layer, cifar.concepts, val).head_
        arrays = {"centre": layer.centre, "projection": layer.weight, "coef": head.coef_, "intercept": head.intercept_}
        return ModelVersion("", number, (SPEC, Bottleneck(classes, cifar.concepts, arrays)), dataset, {}, [])

    versions, champion, best = {1: trained(1, items(range(START)))}, 1, None
    for number in range(2, WEEKS + 2):
        versions[number] = trained(number, items(range(START + (number - 1) * WEEKLY)))
        ruling = gate.judge(versions[number], versions[champion], versions.get(best), features, PromotionParams())
        print(f"update {number - 1}: {ruling.outcome}. {ruling.reason}")
        if ruling.outcome == "promoted":
            champion, best = number, ruling.best

    first, more = versions[1], range(START, 2 * START)
    shuffled, poisoned = (
        rng.permutation(cifar.labels),
        np.where(cifar.labels == names.tolist().index("tiger"), 0, cifar.labels),
    )
    tigers = [row for row in range(START, len(cifar.labels)) if names[cifar.labels[row]] == "tiger"]
    for title, added in {
        "as many again, with random labels": items(more, shuffled),
        "new tigers, filed under another class": items(tigers, poisoned),
    }.items():
        ruling = gate.judge(trained(2, items(range(START)) + added), first, None, features, PromotionParams())
        print(f"{title}: {ruling.outcome}. {ruling.reason}")

    alarms = Counter[str]()
    for size in (10, 30, 100, 1000):
        for _ in range(SAMPLES):
            rows = rng.choice(np.arange(START, len(cifar.labels)), size, replace=False)
            shifts = drift.shifts(first.bottleneck, cifar.features[rows], 8000)
            alarms[f"audit of {size} unlabelled"] += bool(list(drift.findings(shifts, None, None)))
            updated = Dataset(images=items(range(START)) + items(rows), skipped=[])
            found = changes.new_image_drift(first, first.dataset, updated, features)[1]
            alarms[f"update of {size}"] += bool(list(drift.update_findings(found, 1)))
    print(f"drift warnings in {SAMPLES} fresh samples each: {dict(alarms)}")


if __name__ == "__main__":
    main()
