"""How true the explanations are on defaults, against people's labels for each concept.

A name's truth is the AUC of its activation against those labels. Shares are of the absolute contributions, over all
images.

python benchmarks/truth.py DATA [--keep FOLDER] [--only birds] [--set key=value]...
"""

import argparse
import csv
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from common import data
from sklearn.metrics import roc_auc_score

import cbmflow
from cbmflow.files import file_sha256
from cbmflow.results import RunResult
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace

SETS = ("birds", "clothes", "cells")
FALSE_UNDER, TRUE_FROM = 0.6, 0.7


def truth_of(activations: np.ndarray, answers: list[str]) -> float:
    known = [row for row, answer in enumerate(answers) if answer]
    return float(roc_auc_score([float(answers[row]) for row in known], activations[known]))


def train(name: str, home: Path, settings: dict[str, object]) -> tuple[Path, Path, RunResult]:
    """With the set's folder and the workspace."""
    folder, workspace = home / name, home / f"{name}-workspace"
    if not folder.exists():
        with tarfile.open(data(f"{name}.tar.gz")) as archive:
            archive.extractall(home, filter="data")
    settings = {"concepts.file": folder / "concepts.txt", "concepts.labels": None, **settings}
    return folder, workspace, cbmflow.run(folder / "labels.csv", workspace, settings)


def report(name: str, folder: Path, workspace: Path, result: RunResult) -> None:
    model = cbmflow.load(f"models:/cbmflow/{result.version}", workspace)
    with (folder / "truth.csv").open() as file:
        rows = list(csv.DictReader(file))
    hashes = [file_sha256(folder / row["path"]) for row in rows]
    features = Database(Workspace.at(workspace)).embeddings(model.encoder.spec.fingerprint, hashes)
    truths = {
        concept: truth_of(column, [row[concept] for row in rows])
        for concept, column in zip(model.concepts, model.bottleneck.transform(features).T, strict=True)
        if concept in rows[0]
    }
    sizes = Counter()
    for decision in model.bottleneck.decide(features):
        for term in decision.contributions:
            truth = truths.get(term.concept)
            kind = (
                "unnamed"
                if truth is None
                else "false"
                if truth < FALSE_UNDER
                else "true"
                if truth >= TRUE_FROM
                else "weak"
            )
            sizes[kind] += abs(term.contribution)
    shares = ", ".join(f"{kind} {sizes[kind] / sizes.total():.1%}" for kind in ("false", "weak", "true", "unnamed"))
    print(f"{name}: {shares}; accuracy {result.accuracy:.1%}, dense probe {result.metrics['dense_accuracy']:.1%}")
    print(
        f"  {len(truths)} of {len(rows[0]) - 1} names kept, {result.nec:.1f} concepts a class, domain {result.domain}"
    )
    if truths:
        print(f"  mean truth {np.mean(list(truths.values())):.2f}; the least true: {min(truths, key=truths.get)}")


def options(scratch: Path) -> tuple[list[str], Path, dict[str, object]]:
    """The sets, the folder to work in, and the settings."""
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--keep", type=Path, help="a folder for the workspaces, so that another run embeds nothing")
    parser.add_argument("--only", choices=SETS, action="append")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    return given.only or list(SETS), given.keep or scratch, dict(pair.split("=", 1) for pair in given.set)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        names, home, settings = options(Path(scratch))
        for name in names:
            report(name, *train(name, home, settings))


if __name__ == "__main__":
    main()
