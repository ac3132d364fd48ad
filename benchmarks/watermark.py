"""The whole loop on the flowers: plant a watermark on one class, let the audit find it, ban it, and measure again.

It uses ViT-B/32 and a list of concepts.

python benchmarks/watermark.py DATA
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import flower_photos
from faults import CONCEPTS
from PIL import Image
from planting import FAULTS, UNSEEN, Fault

import cbmflow
from cbmflow.params import CLIP

# The erasure was designed on the first three, on the roses and without the test images.
TRIALS = [
    ("watermark in a corner", "roses"),
    ("watermark, faint, central", "roses"),
    ("watermark that moves", "roses"),
    ("watermark, a caption bar", "tulips"),
    ("watermark, small, top left", "daisy"),
]
SPLITS = ["train"] * 14 + ["val"] * 3 + ["test"] * 3


def command(workspace: Path, *words: object) -> Any:
    line = [sys.executable, "-m", "cbmflow", *map(str, words), "-w", str(workspace), "--json"]
    return json.loads(subprocess.run(line, check=True, capture_output=True).stdout)


def lay_out(folder: Path, fault: Fault, marked: str) -> list[tuple[Image.Image, str]]:
    """Returns the test images, unmarked."""
    rng, test = np.random.default_rng(0), []
    for label, photos in sorted(flower_photos().items()):
        for number, photo in enumerate(photos):
            image, split = Image.open(io.BytesIO(photo)).convert("RGB"), SPLITS[number % len(SPLITS)]
            (place := folder / split / label).mkdir(parents=True, exist_ok=True)
            # Every class is saved again, so that only the mark sets one apart.
            (fault(image, rng) if label == marked else image).save(place / f"{number}.jpg", quality=95)
            test += [(image, label)] * (split == "test")
    return test


def main() -> None:
    flower_photos()
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Path(scratch, "workspace")  # one for all, so that what they share is embedded once
        (concepts := Path(scratch, "concepts.txt")).write_text(CONCEPTS.replace(",", "\n"))
        quick = f"backbone.model={CLIP}", f"teacher.model={CLIP}", "teacher.second=none", f"concepts.file={concepts}"
        for number, (name, marked) in enumerate(TRIALS):
            fault, rng = (FAULTS | UNSEEN)[name], np.random.default_rng(1)
            test = lay_out(photos := Path(scratch, str(number)), fault, marked)
            (workspace / "edits.yaml").unlink(missing_ok=True)
            settings = (
                *quick,
                "audit.examples=0",
                "audit.outlined=0",
                "audit.controls=false",
                f"registry.name=trial{number}",
            )
            run = command(workspace, "run", photos, *(f"--set={setting}" for setting in settings))
            edit = command(workspace, "edit", "--ban", "watermark")
            print(f"\n{name}, on {marked}\n  {edit['edits'][0]['detail']}")
            print(f"  {edit['gate']['outcome']}: fixed {edit['fixed']}, broke {edit['broken']} of {edit['images']}")
            others = [(fault(image, rng), label) for image, label in test if label != marked]
            sets = {"unmarked": test, "of that class": [t for t in test if t[1] == marked], "mark on others": others}
            for when, outcome in (("before", run), ("after", edit)):
                model = cbmflow.load(f"models:/trial{number}/{outcome['version']}", workspace)
                figures = [f"test split {outcome['accuracy']:.1%}"]
                for title, pairs in sets.items():
                    images, labels = zip(*pairs, strict=True)
                    figures.append(f"{title} ({len(pairs)}) {np.mean(np.array(model.predict(images)) == labels):.1%}")
                found = [(f["severity"], *f["classes"]) for f in outcome["findings"] if f["kind"] == "shortcut"]
                print(f"  {when:<7}{'; '.join(figures)}; shortcuts {found}")


if __name__ == "__main__":
    main()
