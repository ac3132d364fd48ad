"""Put each class of the clothes photos on its own kind of background, and see whether the audit and the ban cope.

The annotators' masks only build the data. In a skewed run, 95% of a class's images are on its own kind: a plain colour,
or photos of one flower. In an even run, the kinds are dealt at random. Both models, and the skewed one after the ban,
are then scored on test images that are put on other classes' kinds.

python benchmarks/backgrounds.py DATA [--seeds 0 1] [--no-ban] [--set key=value]... [--keep FOLDER]
"""

import argparse
import csv
import io
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from common import data, flower_photos
from PIL import Image

import cbmflow
from cbmflow.app.edit import edit
from cbmflow.app.launch import from_python
from cbmflow.audit.findings import Finding
from cbmflow.editing.request import EditRequest

COLOURS = ["#c8c8c8", "#0f0f0f", "#3c8246", "#4664b4", "#be966e"]
QUICK = {"audit.examples": 0, "audit.controls": False, "audit.outlined": 0}
Kind = str | list[bytes]


def composed(source: Path, row: dict[str, str], kind: Kind, rng: np.random.Generator) -> Image.Image:
    image = Image.open(source / row["path"]).convert("RGB")
    mask = Image.open(source / "masks" / f"{Path(row['path']).stem}.png").point(lambda part: 255 * (part > 0))
    if isinstance(kind, str):
        return Image.composite(image, Image.new("RGB", image.size, kind), mask)
    photo = Image.open(io.BytesIO(kind[rng.integers(len(kind))])).convert("RGB")
    return Image.composite(image, photo.resize(image.size), mask)


def trial(source: Path, workspace: Path, seed: int, settings: dict[str, str], bans: bool) -> None:
    with (source / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    rng, classes = np.random.default_rng(seed), sorted({row["label"] for row in rows})
    every: list[Kind] = [*COLOURS, *flower_photos().values()]
    kinds = [every[n] for n in rng.permutation(len(every))[: len(classes)]]

    def dealt(row: dict[str, str], own: float) -> Image.Image:
        """On its class's own kind with that chance, and else on another."""
        step = 0 if rng.random() < own else rng.integers(1, len(kinds))
        return composed(source, row, kinds[(classes.index(row["label"]) + step) % len(kinds)], rng)

    def trained(name: str, own: float) -> str:
        shutil.rmtree(photos := source.with_name("photos"), ignore_errors=True)
        for row in rows:
            (folder := photos / row["split"] / row["label"]).mkdir(parents=True, exist_ok=True)
            dealt(row, own).save(folder / Path(row["path"]).name, quality=92)
        (workspace / "edits.yaml").unlink(missing_ok=True)
        given = {"concepts.file": source / "concepts.txt", "registry.name": f"{name}{seed}", **QUICK, **settings}
        result = cbmflow.run(photos, workspace, given)
        print(f"seed {seed}, {name}: named {named(result.findings)}; test accuracy {result.accuracy:.1%}", flush=True)
        return f"models:/{name}{seed}/{result.version}"

    models = {"even": trained("even", 1 / len(kinds)), "skewed": trained("skewed", 0.95)}
    if not bans:
        return
    home, _, version = models["skewed"].rpartition("/")
    with from_python(workspace) as opened:
        banned = edit(opened, EditRequest(ban=["background"]), version, "", None, False, True)
    models["banned"], tested = f"{home}/{banned.version}", [row for row in rows if row["split"] == "test"]
    loaded = {name: cbmflow.load(uri, workspace) for name, uri in models.items()}
    features = np.concatenate(list(loaded["even"].encoder.embed_all(dealt(row, 0) for row in tested)))
    labels = np.array([classes.index(row["label"]) for row in tested])
    scores = ", ".join(f"{name} {model.bottleneck.accuracy(features, labels):.1%}" for name, model in loaded.items())
    print(f"  on other classes' kinds: {scores}. Still named: {named(banned.findings)}. {banned.edits[0]['detail']}")


def named(findings: list[Finding]) -> list[str]:
    return [label for f in findings if f.kind == "shortcut" and "background" in f.message for label in f.classes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--no-ban", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--keep", type=Path, help="keep the workspace here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(data("clothes.tar.gz")) as archive:
        archive.extractall(scratch, filter="data")
        workspace, settings = options.keep or Path(scratch, "workspace"), dict(s.split("=", 1) for s in options.set)
        for seed in options.seeds:
            trial(Path(scratch, "clothes"), workspace, seed, settings, not options.no_ban)


if __name__ == "__main__":
    main()
