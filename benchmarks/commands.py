"""Time the commands and the Python calls, each as a whole process, on the flower photos with ViT-B/32.

The unit is a plain script that loads that model with open_clip and embeds one image. Download the models first, by
any run.

python benchmarks/commands.py DATA [--keep FOLDER] [--first]
"""

import argparse
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from common import data, timed
from faults import CONCEPTS

from cbmflow.params import CLIP

UNIT = """
import sys, open_clip, torch
from PIL import Image
model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
with torch.inference_mode():
    model.eval().encode_image(preprocess(Image.open(sys.argv[1]))[None])
"""
REPEATS = 3


def seconds(home: Path, *arguments: object, repeats: int = REPEATS) -> float:
    command = [sys.executable, *map(str, arguments)]
    runs = (timed(subprocess.run, command, cwd=home, check=True, capture_output=True)[0] for _ in range(repeats))
    return statistics.median(runs)


def measure(home: Path, first: bool) -> None:
    if not (photos := home / "flowers").exists():
        with tarfile.open(data("flowers.tar")) as archive:
            archive.extractall(home, filter="data")
    photo, workspace = min(photos.rglob("*.jpg")), home / "quick-workspace"
    (concepts := home / "flowers.txt").write_text(CONCEPTS.replace(",", "\n"))
    print(f"the unit: {(unit := seconds(home, '-c', UNIT, photo)):.1f} s")

    def show(name: str, taken: float) -> None:
        print(f"{name:34} {taken:6.2f} s  {taken / unit:5.2f}", flush=True)

    def command(name: str, *words: object, repeats: int = REPEATS, where: Path = workspace) -> None:
        show(name, seconds(home, "-m", "cbmflow", *words, "-w", where, repeats=repeats))

    def call(name: str, code: str) -> None:
        show(name, seconds(workspace, "-c", f"import cbmflow; photo = {str(photo)!r}; {code}", repeats=1))

    if first:
        command("run, the first, on defaults", "run", photos, repeats=1, where=home / "default-workspace")
    settings = f"backbone.model={CLIP}", f"teacher.model={CLIP}", f"concepts.file={concepts}", "head.nec=auto"
    command("run, with a concept file", "run", photos, *(f"--set={each}" for each in settings), repeats=1)
    command("run, with a new head.nec", "run", "--set=head.nec=4", repeats=1)
    command("run, with nothing new", "run")
    call("cbmflow.run, with nothing new", "cbmflow.run()")
    command("predict, one image", "predict", photo)
    command("predict, 450 images", "predict", photo.parent, repeats=1)
    call("cbmflow.load, and one image", "cbmflow.load('models:/cbmflow@champion').predict(photo)")
    command("explain", "explain", photo)
    for words in (["history"], ["concepts"], ["inspect", photos], ["diff", 1, 2], ["gc"]):
        command(words[0], *words, repeats=1)
    command("edit --dry-run", "edit", "--pin", "a dark centre", "--dry-run", repeats=1)
    command("audit", "audit", repeats=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--keep", type=Path, help="keep the data and the workspaces here")
    parser.add_argument("--first", action="store_true", help="time a first run on defaults too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.keep or Path(scratch), options.first)


if __name__ == "__main__":
    main()
