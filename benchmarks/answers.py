"""What answers about concepts gain, with people's labels standing in for the person. Truth is on the test split.

The table's figures are means over all of a set's concepts, kept or not, and over random draws of the answers.
Then the pipeline is run on cells with 48 answers a concept, and that model's concepts are set to their true values.

python benchmarks/answers.py DATA [--keep FOLDER] [--set key=value]...
"""

import csv
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from truth import options, report, train

from cbmflow.concepts.labels.known import ConceptLabels, Mark
from cbmflow.concepts.labels.layer import Prior
from cbmflow.concepts.labels.learning import Learner
from cbmflow.files import file_sha256
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.stores.duckdb import Database
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.model_versions import ModelVersions
from cbmflow.stores.workspace import Workspace

ALL = 10**6
TRIALS = [(0, 0), (12, 0), (24, 0), (48, 0), (48, 0.1), (96, 0), (ALL, 0)]
"""Answers a concept, and the share of them that is wrong."""
DRAWS = 5


@dataclass
class Labelled:
    """A version's images, with people's label for each concept: 1, 0 or NaN."""

    paths: list[str]
    hashes: list[str]
    splits: np.ndarray
    classes: np.ndarray
    features: np.ndarray
    labels: dict[str, np.ndarray]
    priors: dict[str, Prior]
    learner: Learner
    model: Bottleneck

    @classmethod
    def of(cls, folder: Path, root: Path, number: int) -> "Labelled":
        workspace = Workspace.at(root)
        versions = ModelVersions(workspace, Registry.of(workspace))
        version = versions.open(number)
        with (folder / "truth.csv").open() as file:
            rows = list(csv.DictReader(file))
        hashes = [file_sha256(folder / row["path"]) for row in rows]
        item_of, place = {item.sha256: item for item in version.dataset.images}, {h: n for n, h in enumerate(hashes)}
        features = Database(workspace).embeddings(version.backbone.fingerprint, hashes)
        return cls(
            [row["path"] for row in rows],
            hashes,
            np.array([item_of[sha256].split for sha256 in hashes]),
            np.array([item_of[sha256].label for sha256 in hashes]),
            features,
            {name: np.array([float(row[name] or "nan") for row in rows]) for name in list(rows[0])[1:]},
            versions.priors(version),
            Learner(version.dataset, lambda some: features[[place[sha256] for sha256 in some]]),
            version.bottleneck,
        )

    def asked(self, concept: str, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(np.flatnonzero((self.splits == "train") & ~np.isnan(self.labels[concept])))[:count]

    def truth(self, concept: str, weight: np.ndarray, among: np.ndarray | bool = True, least: int = 1) -> float:
        rows = (self.splits == "test") & ~np.isnan(self.labels[concept]) & among
        shows = self.labels[concept][rows]
        is_mixed = min(shows.sum(), (1 - shows).sum()) >= least
        return roc_auc_score(shows, self.features[rows] @ weight) if is_mixed else np.nan


def trial(data: Labelled, count: int, wrong: float) -> str:
    truths, within, covered, confirmed = [], [], [], []
    for rng in map(np.random.default_rng, range(DRAWS if 0 < count < ALL else 1)):
        for concept, labels in data.labels.items():
            prior = data.priors.get(concept, Prior(0 * data.features[0], False))
            marks = {
                data.hashes[n]: Mark(bool(labels[n]) != (rng.random() < wrong)) for n in data.asked(concept, count, rng)
            }
            lesson = data.learner.learn(concept, prior.weight, prior.trusted, ConceptLabels(review={concept: marks}))
            weight = lesson.weight if lesson else prior.weight
            truths.append(truth := data.truth(concept, weight))
            by_class = [data.truth(concept, weight, data.classes == label, least=5) for label in set(data.classes)]
            within += [] if np.isnan(by_class).all() else [np.nanmean(by_class)]
            confirmed.append(bool(lesson and lesson.truth.outcome == "holds"))
            if lesson and (stated := lesson.truth.overall) and not np.isnan(truth):
                covered.append(stated.low <= truth <= stated.high)
    parts = [f"truth {np.nanmean(truths):.3f}", f"confirmed {np.mean(confirmed):.0%}"]
    parts += [f"within classes {np.mean(within):.3f}"] if within else []
    return ", ".join(parts + ([f"intervals cover {np.mean(covered):.0%}"] if covered else []))


def write_table(data: Labelled, path: Path, count: int) -> None:
    rng, cells = np.random.default_rng(0), np.full((len(data.paths), len(data.labels)), "", object)
    for column, (concept, labels) in enumerate(data.labels.items()):
        rows = data.asked(concept, count, rng)
        cells[rows, column] = labels[rows].astype(int)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["path", *data.labels], *([p, *row] for p, row in zip(data.paths, cells, strict=True))]
        )


def interventions(data: Labelled) -> None:
    """A true value is the mean activation of the training images with that label. The most wrong concept goes first."""
    model, (coef, intercept) = data.model, data.model.head()
    z, is_test = model.transform(data.features), data.splits == "test"
    true = z.copy()
    for j, concept in enumerate(model.concepts):
        for value in (0, 1) if concept in data.labels else ():
            has_it = data.labels[concept] == value
            true[has_it, j] = z[has_it & (data.splits == "train"), j].mean()
    z, true, labels = model.counted(z[is_test]), model.counted(true[is_test]), data.classes[is_test]
    rank = np.argsort(-abs(true - z) * coef.any(axis=0), axis=1).argsort(axis=1)
    right = [
        np.array(model.classes)[(np.where(rank < k, true, z) @ coef.T + intercept).argmax(1)] == labels
        for k in range(17)
    ]
    for k in (0, 1, 2, 4, 8, 16):
        print(
            f"  {k:2} set: {np.mean(right[0] | right[k]):.1%} if only in wrong cases, {right[k].mean():.1%} if in all"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        names, home, settings = options(Path(scratch))
        for name in names:
            folder, workspace, result = train(name, home, settings)
            data = Labelled.of(folder, workspace, result.version)
            for count, wrong in TRIALS:
                print(f"{name}, {'all' if count == ALL else count}, {wrong:.0%} wrong: {trial(data, count, wrong)}")
            if name == "cells":
                write_table(data, table := folder / "answers.csv", 48)
                folder, workspace, result = train(name, home, settings | {"concepts.labels": table})
                report("cells with 48 answers", folder, workspace, result)
                data = Labelled.of(folder, workspace, result.version)
            interventions(data)


if __name__ == "__main__":
    main()
