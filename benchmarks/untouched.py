"""On data in which nothing was planted: false alarms, LIME maps that pass their checks, and which images are declined.

python benchmarks/untouched.py DATA [--keep FOLDER] [--only birds]...
"""

import argparse
import io
import json
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from common import data
from faults import CONCEPTS
from PIL import Image
from truth import SETS, train

import cbmflow
from cbmflow.audit.nuisance_search import by_class_of
from cbmflow.concepts import domain
from cbmflow.data.dataset import Dataset
from cbmflow.encoders import text
from cbmflow.method import familiarity
from cbmflow.model import ConceptModel
from cbmflow.params import CLIP
from cbmflow.results import RunResult
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace

CIFAR_A_CLASS, PLAIN_IMAGES = 50, 40


def run(name: str, home: Path) -> RunResult:
    photos, settings = home / name, {"audit.controls": False, "audit.outlined": 0, "audit.examples": 6}
    if name in SETS:
        return train(name, home, settings)[2]
    if name == "flowers":
        if not photos.exists():
            with tarfile.open(data("flowers.tar")) as archive:
                archive.extractall(home, filter="data")
        (concepts := home / "flowers.txt").write_text(CONCEPTS.replace(",", "\n"))
        return cbmflow.run(photos, home / "flowers-workspace", {**settings, "concepts.file": concepts})
    taken = Counter()
    for row in pq.read_table(sorted(data("cifar100").rglob("*train*.parquet"))[0]).to_pylist():
        taken[label := str(row["label"])] += 1
        if taken[label] <= CIFAR_A_CLASS and not (file := photos / label / f"{taken[label]}.png").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.open(io.BytesIO(row["image"]["bytes"])).save(file)
    quick = {"backbone.model": CLIP, "teacher.model": CLIP, "teacher.second": "none", "head.nec": 5}
    listed = {"concepts.file": data("concepts/cifar100_filtered.txt")}
    return cbmflow.run(photos, home / "cifar100-workspace", settings | quick | listed)


def report(name: str, result: RunResult) -> None:
    audit = json.loads(result.report.with_suffix(".json").read_bytes())
    maps = [(len(case["lime"]["regions"]), case["lime"]["doubts"]) for case in audit["examples"]]
    print(f"{name}: LIME passes on {sum(not doubts for _, doubts in maps)} of {len(maps)}: {maps}")
    for found in result.findings:
        if found.kind in ("shortcut", "split_leak", "weak_group", "telling_backgrounds"):
            print(f"  {found.severity}, {found.kind}: {found.message}")


def features_of(workspace: Path, model: ConceptModel, *splits: str) -> tuple[np.ndarray, np.ndarray]:
    """With their labels."""
    dataset = Dataset.read(Workspace.at(workspace).snapshot.manifest)
    items = [item for some in by_class_of(dataset.images).values() for item in some if item.split in splits]
    features = Database(Workspace.at(workspace)).embeddings(model.encoder.spec.fingerprint, [i.sha256 for i in items])
    return features, np.array([item.label for item in items])


def declined(home: Path, results: dict[str, RunResult]) -> None:
    places = {name: home / f"{name}-workspace" for name in results}
    models = {name: cbmflow.load(f"models:/cbmflow/{results[name].version}", places[name]) for name in results}
    tested = {name: features_of(places[name], model, "test")[0] for name, model in models.items()}
    rng, encoder = np.random.default_rng(0), next(iter(models.values())).encoder
    for kind, side in (("blank", 1), ("noise", 224)):
        pixels = rng.integers(256, size=(PLAIN_IMAGES, side, side, 3), dtype=np.uint8)
        tested[kind] = np.concatenate(list(encoder.embed_all(map(Image.fromarray, pixels))))
    for name, model in models.items():
        shares = ", ".join(f"{kind} {model.bottleneck.declines(rows).mean():.1%}" for kind, rows in tested.items())
        print(f"The model of {name} declines: {shares}; classes left out {left_out(places[name], model):.1%}")


def left_out(workspace: Path, model: ConceptModel) -> float:
    """The statistics are fitted again without each fifth of the classes, and tried on that fifth."""
    (features, labels), shares = features_of(workspace, model, "train", "val"), []
    scenes = text.clip_embeddings(model.encoder.spec.plain, domain.PROMPTS)
    empty = np.concatenate(list(model.encoder.embed_all(familiarity.empty_pictures())))
    for hidden in np.array_split(np.random.default_rng(0).permutation(model.classes), 5):
        seen = features[kept := ~np.isin(labels, hidden)]
        numbers = np.unique(labels[kept], return_inverse=True)[1]
        fitted = familiarity.fit(seen, numbers, np.arange(len(seen)), seen[:, :1], scenes, empty, 0.01)
        shares.append((fitted.excess(features[~kept]) > 0).mean())
    return float(np.mean(shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--keep", type=Path, help="keep the data and the workspaces here")
    parser.add_argument("--only", action="append")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        home = options.keep or Path(scratch)
        for name in options.only or (*SETS, "flowers", "cifar100"):
            report(name, results.setdefault(name, run(name, home)))
        if alike := {name: result for name, result in results.items() if name != "cifar100"}:  # it has another backbone
            declined(home, alike)


if __name__ == "__main__":
    main()
