"""Time the commands, each as a whole process, and the Python calls, on a small and a large input with ViT-B/32.

The unit is a plain script that loads that model with open_clip and embeds one image. The small input is 200 bird
photos, and the large one 2,250 flowers. Download the models first, by any run.

python benchmarks/commands.py DATA [--keep FOLDER] [--first]
"""

import argparse
import csv
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from common import data, timed
from faults import CONCEPTS
from PIL import Image

import cbmflow
from cbmflow import explain
from cbmflow.params import CLIP

UNIT = """
import sys, open_clip, torch
from PIL import Image
model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
with torch.inference_mode():
    model.eval().encode_image(preprocess(Image.open(sys.argv[1]))[None])
"""
REPEATS = 3
CHAMPION = "models:/cbmflow@champion"
SMALL_CLASSES, SMALL_IMAGES = 5, 40
SERVICES = [
    ["serve", "--port=0"],
    ["review", "--no-browser", "--port=0"],
    ["ui", "--no-browser"],
    ["schedule", "--cron=0 3 1 1 *"],
]
ARRAYS, ARRAY_CLASSES = {"small": (500, 30, 224), "large": (50_000, 500, 1024)}, 10
"""Rows, columns, and the side of a picture."""


def seconds(home: Path, *arguments: object, repeats: int = 1) -> float:
    command = [sys.executable, *map(str, arguments)]
    runs = (timed(subprocess.run, command, cwd=home, check=True, capture_output=True)[0] for _ in range(repeats))
    return statistics.median(runs)


def seconds_until_ready(home: Path, *words: object) -> float:
    """Of a command that runs until it is stopped."""
    command = [sys.executable, "-m", "cbmflow", *map(str, words), "--json"]
    with subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        taken, line = timed(process.stdout.readline)
        process.terminate()
    if line != b"{\n":
        raise RuntimeError(f"{words[0]} did not start")
    return taken


def unpack(home: Path) -> dict[str, tuple[Path, Path]]:
    """Each input's photos and concept file."""
    for name in ("flowers.tar", "birds.tar.gz"):
        with tarfile.open(data(name)) as archive:
            archive.extractall(home, filter="data")
    (home / "flowers.txt").write_text(CONCEPTS.replace(",", "\n"))
    by_class = defaultdict(list)
    with (home / "birds" / "labels.csv").open() as file:
        for row in csv.DictReader(file):
            by_class[row["label"]].append(home / "birds" / row["path"])
    for label in sorted(by_class)[:SMALL_CLASSES]:
        (folder := home / "few-birds" / label).mkdir(parents=True, exist_ok=True)
        for photo in by_class[label][:SMALL_IMAGES]:
            shutil.copy(photo, folder)
    return {
        "small": (home / "few-birds", home / "birds" / "concepts.txt"),
        "large": (home / "flowers", home / "flowers.txt"),
    }


def measure(workspace: Path, photos: Path, concepts: Path, unit: float) -> None:
    photo = min(photos.rglob("*.jpg"))
    workspace.mkdir()

    def show(name: str, taken: float) -> None:
        print(f"  {name:34} {taken:7.3f} s  {taken / unit:5.2f}", flush=True)

    def command(name: str, *words: object, repeats: int = 1) -> None:
        show(name, seconds(workspace, "-m", "cbmflow", *words, repeats=repeats))

    def script(name: str, code: str) -> None:
        show(name, seconds(workspace, "-c", f"import cbmflow; {code}"))

    command("inspect", "inspect", photos)
    settings = f"backbone.model={CLIP}", f"teacher.model={CLIP}", f"concepts.file={concepts}"
    command("init", "init", photos, *(f"--set={each}" for each in settings))
    command("run, the first", "run")
    command("run, with a new head.nec", "run", "--set=head.nec=4")
    command("run, with nothing new", "run", repeats=REPEATS)
    script("cbmflow.run, with nothing new", "cbmflow.run()")
    command("predict, one image", "predict", photo, repeats=REPEATS)
    command("predict, one class", "predict", photo.parent)
    command("explain", "explain", photo, repeats=REPEATS)
    command("history", "history", repeats=REPEATS)
    for words in (["concepts"], ["diff", 1, 2], ["promote", 2], ["gc"], ["audit"], ["export", "exported"]):
        command(words[0], *words)
    script("cbmflow.audit_model, again", "cbmflow.audit_model()")
    script("cbmflow.load, and one image", f"cbmflow.load({CHAMPION!r}).predict({str(photo)!r})")
    for words in SERVICES:
        show(f"{words[0]}, until it is ready", seconds_until_ready(workspace, *words))
    seconds(workspace, "-m", "dvc", "remote", "add", "--default", "beside", f"{workspace}-remote")
    command("push", "push")
    command("completion", "completion", "bash")

    model = cbmflow.load(CHAMPION, workspace)
    for name in ("predict", "decide", "activations", "explain", "flips"):
        times = [timed(getattr(model, name), photo)[0] for _ in range(9)]
        show(f"model.{name}, one image", statistics.median(times))
    command("edit", "edit", "--ban", model.concepts[0])
    command("rebuild", "rebuild", 1, f"{workspace}-rebuilt")


def on_arrays(rows: int, columns: int, side: int) -> dict[str, Callable[[], object]]:
    """The estimators and explainers. What is explained costs next to nothing, so the time is theirs."""
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(rows, columns)).astype(np.float32), rng.normal(size=(columns, ARRAY_CLASSES))
    y = (x @ weights).argmax(axis=1)
    taught = {"teacher": x, "concepts": [f"concept {n}" for n in range(columns)], "concept_embeddings": np.eye(columns)}
    picture, some = np.asarray(Image.effect_mandelbrot((side, side), (-2, -1.5, 1, 1.5), 30).convert("RGB")), x[:1000]
    regions = explain.superpixels(picture)

    def of_rows(rows: np.ndarray) -> np.ndarray:
        return rows @ weights[:, 0]

    def of_images(images: np.ndarray) -> np.ndarray:
        return images[:, ::16, ::16].mean(axis=(1, 2, 3))

    calls = {
        "SparseHead.fit": partial(cbmflow.SparseHead().fit, x, y),
        "ConceptBottleneck.fit": partial(cbmflow.ConceptBottleneck().fit, x, y, **taught),
        "superpixels": partial(explain.superpixels, picture),
        "deletion_curves": partial(explain.deletion_curves, of_images, picture, regions, np.arange(regions.max() + 1)),
        "correlated_groups": partial(explain.correlated_groups, some),
        "permutation_importance": partial(explain.permutation_importance, of_rows, some),
        "partial_dependence": partial(explain.partial_dependence, of_rows, some, 0),
    }
    for explainer in (explain.lime_image, explain.shap_image, explain.occlude_image):
        calls[explainer.__name__] = partial(explainer, of_images, picture)
    for explainer in (explain.lime_tabular, explain.shap_tabular, explain.occlude_tabular):
        calls[explainer.__name__] = partial(explainer, of_rows, x[0], some)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--keep", type=Path, help="keep the data and the workspaces in this new folder")
    parser.add_argument("--first", action="store_true", help="time a first run on defaults too")
    options = parser.parse_args()
    for size, shape in ARRAYS.items():
        print(f"{size} arrays")
        for name, call in on_arrays(*shape).items():
            print(f"  {name:34} {timed(call)[0]:7.3f} s", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = unpack(home := (options.keep or Path(scratch)).resolve())
        unit = seconds(home, "-c", UNIT, min(inputs["large"][0].rglob("*.jpg")), repeats=REPEATS)
        print(f"the unit: {unit:.1f} s")
        for size, (photos, concepts) in inputs.items():
            print(size)
            measure(home / f"{size}-workspace", photos, concepts, unit)
        if options.first:
            taken = seconds(home, "-m", "cbmflow", "run", inputs["large"][0], "-w", "default-workspace")
            print(f"a first run on defaults: {taken:.0f} s  {taken / unit:.0f}")


if __name__ == "__main__":
    main()
