"""`cbmflow inspect` on 2,000 photos, from the shell, beside a loop that decodes each of them with Pillow.

python benchmarks/inspection.py DATA
"""

import io
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
from common import flower_photos, timed
from PIL import Image

PHOTOS, RUNS, PEER_PHOTOS = 2000, 5, 40


def encoded(image: Image.Image, kind: str) -> bytes:
    image.save(out := io.BytesIO(), kind)
    return out.getvalue()


def as_from_a_phone(data: bytes) -> bytes:
    return encoded(Image.open(io.BytesIO(data)).resize((4000, 3000)), "JPEG")


def in_twelve_bits(data: bytes) -> bytes:
    return encoded(Image.fromarray(np.asarray(Image.open(io.BytesIO(data)).convert("L"), np.uint16) * 16), "PNG")


def write_sets(root: Path) -> dict[str, Path]:
    photos = flower_photos()
    rows = ["id,label"]
    for label, files in photos.items():
        for kind in ("small", "phone", "deep"):
            (root / kind / label).mkdir(parents=True)
        (root / f"{label}.jpg").write_bytes(as_from_a_phone(files[0]))
        for n, data in enumerate(files[: PHOTOS // len(photos)]):
            (root / "small" / label / f"{n}.jpg").write_bytes(data)
            (root / "deep" / label / f"{n}.png").write_bytes(in_twelve_bits(data))
            os.link(root / f"{label}.jpg", root / "phone" / label / f"{n}.jpg")
            (part := root / "table" / f"part_{n % 2}").mkdir(parents=True, exist_ok=True)
            (part / f"{label}{n}.jpg").write_bytes(data)
            rows.append(f"{label}{n},{label}")
    (root / "table" / "labels.csv").write_text("\n".join(rows))
    subprocess.run([sys.executable, "-m", "zipfile", "-c", "small.zip", "small"], cwd=root, check=True)
    names = {"class folders": "small", "a zip of them": "small.zip", "a table of ids": "table"}
    return {name: root / path for name, path in (names | {"12 megapixels": "phone", "12-bit PNG": "deep"}).items()}


def inspect(data: Path) -> None:
    command = [sys.executable, "-m", "cbmflow", "inspect", str(data)]
    environment = os.environ | {"TMPDIR": str(data.parent)}
    subprocess.run(command, cwd=data.parent, env=environment, check=True, capture_output=True)


def decode_some(folder: Path) -> None:
    for file in islice(folder.glob("*/*"), PEER_PHOTOS):
        Image.open(file).load()


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for name, data in write_sets(Path(root)).items():
            before = cpu_seconds()
            seconds = statistics.median(timed(inspect, data)[0] for _ in range(RUNS))
            line = f"{name:15} {seconds:.2f} s  ({(cpu_seconds() - before) / RUNS:.2f} s of CPU)"
            if data.is_dir():
                line += f"  decoding all: {timed(decode_some, data)[0] * PHOTOS / PEER_PHOTOS:.1f} s"
            print(line)


if __name__ == "__main__":
    main()
