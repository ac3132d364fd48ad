"""Cross-validate a workspace's champion, without touching the test split.

    python benchmarks/defaults.py WORKSPACE

Its distinct training and validation images are cut into six folds. Each in turn is scored, the next one validates,
and the rest train. The patterns and the head are learned anew in each. The named concepts are the champion's: no label
trained them, but labels had a small part in the test of their names.
"""

import argparse
from collections import defaultdict

import numpy as np

from cbmflow import ConceptBottleneck
from cbmflow.app.models import opened_model
from cbmflow.concepts import filters, patterns
from cbmflow.data.dataset import Dataset
from cbmflow.method.layer import ConceptLayer
from cbmflow.method.probe import fit_dense_probe
from cbmflow.method.rules import contribution_sizes
from cbmflow.model_folder import ModelFolder
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace

FOLDS = 6


def cross_validate(folder: ModelFolder, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    model, classes_of = folder.bottleneck, filters.proposed_for(folder.fates)
    named = [j for j, evidence in enumerate(model.evidence) if evidence != "unnamed"]
    own = np.array([[label in classes_of[model.concepts[j]] for j in named] for label in model.classes], bool)
    folds, scores = np.array_split(np.random.default_rng(0).permutation(len(y)), FOLDS), defaultdict(list)
    for k, scored in enumerate(folds):
        val = folds[(k + 1) % FOLDS]
        train = np.setdiff1d(np.arange(len(y)), np.concatenate([scored, val]))
        fitting, held_out = (x[train], y[train]), (x[val], y[val])
        coef, intercept = fit_dense_probe(fitting, held_out)
        scores["dense probe"].append(np.mean((x[scored] @ coef.T + intercept).argmax(axis=1) == y[scored]))

        pictures = patterns.Pictures(list(map(str, train)), x[train], "")
        found = list(pictures.weights(pictures.extend([], pictures.find(0))).values())
        weight = np.vstack([model.projection[named], *found])
        layer = ConceptLayer(x[train].mean(axis=0), weight, np.zeros(len(weight)))
        barred = np.pad(~own & own.any(axis=0), ((0, 0), (0, len(found))))
        head = ConceptBottleneck("auto", rules="sensible", class_weight="auto")
        head.fit_head(*fitting, layer, [], held_out, barred, len(found))
        sizes = contribution_sizes(layer.transform(x).clip(min=0), head.coef_, head.intercept_)
        scores["defaults"].append(head.score(x[scored], y[scored]))
        scores["share on patterns"].append(sizes[len(named) :].sum() / sizes.sum())
        scores["concepts a class"].append(head.head_.nec_)
        head.fit_head(*fitting, layer.select(list(range(len(named)))), [], held_out, barred[:, : len(named)])
        scores["without patterns"].append(head.score(x[scored], y[scored]))
    return {name: round(float(np.mean(values)), 3) for name, values in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Workspace.at)
    workspace = parser.parse_args().workspace.require()
    dataset = Dataset.read(workspace.snapshot.manifest)
    items = list({item.group: item for item in dataset.split("train") + dataset.split("val")}.values())
    with opened_model(workspace, "champion") as (folder, _):
        x = Database(workspace).embeddings(folder.backbone.fingerprint, [item.sha256 for item in items])
    y = np.array([dataset.classes.index(item.label) for item in items])
    print(f"{len(items)} distinct images: {cross_validate(folder, x, y)}")


if __name__ == "__main__":
    main()
