"""Plant faults in the flower photos, run the whole pipeline with ViT-B/32, and count what the audit finds.

    python benchmarks/faults.py DATA [SEEDS]

Each seed draws 200 photos a class, and plants each fault in turn on one class, another for each seed. A false
alarm is a shortcut in a class where nothing was planted.
"""

import io
import json
import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from common import flower_photos
from PIL import Image
from planting import FAULTS, UNSEEN

from cbmflow.app.run import run
from cbmflow.params import CLIP
from cbmflow.runtime.prefect_server import EmbeddedServer
from cbmflow.stores.workspace import Workspace

PHOTOS, TESTED, COPIED, WRONG = 200, 30, 10, 0.05
ON_HALF = ("watermark in a corner", "border, black", "cast, blue filter")
CONCEPTS = """white petals, yellow petals, red petals, pink petals, orange petals, purple petals, a yellow centre,
a dark centre, a fluffy seed head, thin ray petals, layered petals, a cup-shaped bloom, a spiral bud, thorns,
a thick stem, a thin stem, broad leaves, long smooth leaves, jagged leaves, a lawn, a meadow, a farm field,
a flower bed, a bouquet, a vase, a blue sky, a bee, water drops, seeds in the wind, a bush, a wedding,
rows of plants, a weed, a close-up, a garden, a person"""

Photos = dict[str, list[bytes]]
"""By class. The first TESTED of each are the test split."""


def saved(image: Image.Image) -> bytes:
    image.save(out := io.BytesIO(), "JPEG", quality=90)
    return out.getvalue()


def opened(photo: bytes) -> Image.Image:
    return Image.open(io.BytesIO(photo)).convert("RGB")


def laid_out(photos: Photos) -> dict[str, bytes]:
    return {
        f"{'test' if n < TESTED else 'train'}/{label}/{label}-{n}.jpg": photo
        for label, files in photos.items()
        for n, photo in enumerate(files)
    }


def audit_of(root: Path, files: dict[str, bytes], seed: int) -> dict[str, Any]:
    shutil.rmtree(root / "photos", ignore_errors=True)
    for path, photo in files.items():
        (root / "photos" / path).parent.mkdir(parents=True, exist_ok=True)
        (root / "photos" / path).write_bytes(photo)
    (root / "concepts.txt").write_text(CONCEPTS.replace(",", "\n"))
    settings = ["concepts.file=concepts.txt", "audit.examples=0", "audit.controls=false", "audit.photos=false"]
    settings += [f"backbone.model={CLIP}", f"teacher.model={CLIP}", "teacher.second=none", "audit.backgrounds=false"]
    outcome = run(Workspace.at(root), str(root / "photos"), [*settings, f"seed={seed}"])
    return json.loads(outcome.report.with_suffix(".json").read_bytes())


def named(audit: dict[str, Any], kind: str, text: str = "") -> set[str]:
    """The classes that a warning or a critical finding of this kind is about."""
    serious = [f for f in audit["findings"] if f["kind"] == kind and f["severity"] != "info" and text in f["message"]]
    return {label for finding in serious for label in finding["classes"]}


def one_seed(root: Path, everything: Photos, seed: int, tally: dict[str, Counter[str]]) -> None:
    rng, classes = np.random.default_rng(seed), sorted(everything)
    photos = {label: [files[i] for i in rng.permutation(len(files))[:PHOTOS]] for label, files in everything.items()}

    def note(name: str, audit: dict[str, Any], marked: str | None = None, **counts: int) -> None:
        tally[name].update(runs=1, **counts, false_alarms=len(named(audit, "shortcut") - {marked}))
        print(f"  seed {seed}, {name}: {counts}", file=sys.stderr, flush=True)

    clean = audit_of(root, files := laid_out(photos), seed)
    natural = len(clean["copies"]["leaks"])
    warned = bool(named(clean, "label_error", "wrong label"))
    note("untouched", clean, label_warnings=warned, suspects=len(clean["labels"]["suspects"]), duplicates=natural)

    trials = [(name, 1) for name in FAULTS | UNSEEN] + [(name, 2) for name in ON_HALF]
    for number, (name, every) in enumerate(trials):
        label, plant = classes[(seed + number) % len(classes)], (FAULTS | UNSEEN)[name]
        planted = [photo if n % every else saved(plant(opened(photo), rng)) for n, photo in enumerate(photos[label])]
        audit = audit_of(root, laid_out(photos | {label: planted}), seed)
        found = [shortcut for shortcut in audit["shortcuts"]["found"] if shortcut["label"] == label]
        critical = any(shortcut["severity"] == "critical" for shortcut in found)
        note(
            name + ", on half the class" * (every == 2),
            audit,
            label,
            found=bool(found),
            warned=label in named(audit, "shortcut"),
            critical=critical,
        )

    moved, wrong = dict(files), set()
    for path in rng.permutation(sorted(files))[: int(WRONG * len(files))].tolist():
        split, label, name = path.split("/")
        wrong.add(new := f"{split}/{rng.choice([other for other in classes if other != label])}/{name}")
        moved[new] = moved.pop(path)
    audit = audit_of(root, moved, seed)
    suspects = {suspect["image"]["path"] for suspect in audit["labels"]["suspects"]}
    counts = {"planted": len(wrong), "listed": len(suspects & wrong), "others_listed": len(suspects - wrong)}
    note("5% wrong labels", audit, found=bool(named(audit, "label_error", "wrong label")), **counts)

    label = classes[seed % len(classes)]
    copies = {}
    for n, photo in enumerate(photos[label][-COPIED:]):
        image, scale = opened(photo), rng.uniform(0.4, 1.5)
        copies[f"test/{label}/copy-{n}.jpg"] = saved(image.resize([round(side * scale) for side in image.size]))
    audit = audit_of(root, files | copies, seed)
    listed = {pair["image"]["path"] for pair in audit["copies"]["leaks"]}
    counts = {"planted": COPIED, "listed": len(listed & set(copies)), "others_listed": len(listed - set(copies))}
    note("resized copies across splits", audit, found=label in named(audit, "split_leak"), **counts)


def main() -> None:
    everything, tally = flower_photos(), defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        server = EmbeddedServer(Path(scratch, "prefect"))
        try:
            server.wait()
            os.environ.pop("MLFLOW_TRACKING_URI", None)
            os.environ |= {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.auth}
            os.environ |= {"PREFECT_HOME": scratch, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
            for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 5):
                one_seed(Path(scratch, f"seed-{seed}"), everything, seed, tally)
        finally:
            server.stop()
    for name, counts in tally.items():
        print(f"{name:45} " + ", ".join(f"{key.replace('_', ' ')} {int(value)}" for key, value in counts.items()))


if __name__ == "__main__":
    main()
