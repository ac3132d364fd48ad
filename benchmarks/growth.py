"""How each step's time and the run's memory grow with the images, and what an update of 1% then costs. Linux only.

The images are small synthetic files. A random projection of their pixels stands in for the image encoder, so that
everything else shows. The rest is the whole pipeline, with its audit and controls.

python benchmarks/growth.py DATA [--images 10000 100000] [--keep FOLDER]
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import data, timed
from PIL import Image

import cbmflow
from cbmflow.encoders import image
from cbmflow.encoders.embedder import Embedder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.matrices import spans
from cbmflow.params import CLIP

CLASSES = ["apple", "bear", "castle", "dolphin", "forest", "lamp", "mountain", "rocket", "snail", "tractor"]
SIDE, FEATURES, CONCEPTS = 16, 512, 100


class StandIn(Embedder):
    precision, batch_size, full_load, _side = "fp32", 256, 1, SIDE

    def __init__(self, spec: EncoderSpec, parts: None) -> None:
        self.spec = spec
        self._weights = np.random.default_rng(0).standard_normal((3 * SIDE**2, FEATURES), dtype=np.float32) / 1000

    def runtime(self) -> "StandIn":
        return self

    def leave_note(self) -> None:
        pass

    def _crop(self, picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.resize((SIDE, SIDE)))

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        return (np.stack(views).reshape(len(views), -1) - np.float32(128)) @ self._weights


def draw(photos: Path, numbers: range) -> None:
    """Each is its class's coarse pattern, under a stronger one of its own."""
    looks = np.random.default_rng(0).normal(size=(len(CLASSES), 6, 6, 3))
    rng = np.random.default_rng(numbers.start + 1)
    for number in numbers:
        pixels = 128 + 12 * looks[k := number % len(CLASSES)] + 40 * rng.normal(size=looks.shape[1:])
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((SIDE, SIDE))
        picture.save(photos / CLASSES[k] / f"{number:08}.jpg", quality=90)


def add_images(photos: Path, numbers: range) -> None:
    for label in CLASSES:
        (photos / label).mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(draw, photos), [numbers[some] for some in spans(len(numbers), 1000)]))


def run(photos: Path, workspace: Path, concepts: Path) -> tuple[dict[str, float], int, float]:
    """In a process of its own. The seconds of each step, the images embedded, and the peak memory in GB."""
    image.Encoder, image._shared_parts, image.compiled.open_compiled = StandIn, lambda _: None, lambda _: None
    settings = {
        **{"backbone.model": CLIP, "teacher.model": CLIP, "teacher.second": "none", "backbone.precision": "fp32"},
        **{"concepts.file": concepts, "concepts.domain": "things", "filters.presence": -1, "audit.outlined": 0},
    }
    result = cbmflow.run(photos, workspace, settings)
    return result.computed, result.embedded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(title: str, *arguments: Path) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, (steps, embedded, peak) = timed(pool.submit(run, *arguments).result)
    print(f"{title}: {seconds:.0f} s, {peak:.2f} GB, {embedded} embedded\n  {json.dumps(steps)}", flush=True)
    return steps | {"all": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--keep", type=Path, help="keep the data and the workspaces here")
    options, before = parser.parse_args(), {}
    phrases = data("concepts/cifar100_filtered.txt").read_text().splitlines()[::8][:CONCEPTS]
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.images:
            home = (options.keep or Path(scratch)) / str(count)
            add_images(photos := home / "photos", range(count))
            (concepts := home / "concepts.txt").write_text("\n".join(phrases))
            first = measure(f"{count} images", photos, home / "workspace", concepts)
            if before:
                growth = {name: round(first[name] / before[name], 1) for name in before if first.get(name, 0) >= 1}
                print(f"  times as long as the size before: {growth}")
            add_images(photos, range(count, count * 101 // 100))
            update = measure("1% more", photos, home / "workspace", concepts)
            print(f"  {update['all'] / first['all']:.2f} of the first run's time")
            before = first


if __name__ == "__main__":
    main()
