"""Time `cbmflow run` on defaults beside its peers, all as whole processes on this machine.

    python benchmarks/pipeline.py PHOTOS [--workspace NEW_FOLDER]

The first run is set against a plain PyTorch loop that only embeds the photos, and a rerun against importing torch,
prefect and mlflow. Download the models first, by any run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAIN_LOOP = """
import pathlib, sys, open_clip, torch
from PIL import Image
model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
model.eval()
paths = sorted(p for p in pathlib.Path(sys.argv[1]).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
with torch.inference_mode():
    for i in range(0, len(paths), 32):
        model.encode_image(torch.stack([preprocess(Image.open(p).convert("RGB")) for p in paths[i : i + 32]]))
"""
REPEATS = 3


def timed(*arguments: str) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - started, output


def main() -> None:
    import cbmflow  # noqa: F401  (turns telemetry off for the peers too)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--workspace", type=Path, help="keep the workspace here")
    options = parser.parse_args()
    if options.workspace and options.workspace.exists():
        parser.error("the workspace must not exist yet")

    with tempfile.TemporaryDirectory() as scratch:
        run = "-m", "cbmflow", "run", options.photos, "--json", "-w", str(options.workspace or scratch)
        first, output = timed(*run)
        pairs = [(timed(*run)[0], timed("-c", "import torch, prefect, mlflow")[0]) for _ in range(REPEATS)]
    rerun, imports = map(statistics.median, zip(*pairs, strict=True))
    loop, _ = timed("-c", PLAIN_LOOP, options.photos)

    outcome = json.loads(output)
    print(f"images {outcome['images']}")
    print("metrics", {name: round(value, 4) for name, value in outcome["metrics"].items()})
    print(f"seconds by step {outcome['computed']}")
    print(f"first run {first:6.1f} s   plain loop {loop:6.1f} s   ratio {first / loop:.2f}")
    print(f"rerun     {rerun:6.1f} s   imports    {imports:6.1f} s   ratio {rerun / imports:.2f}")


if __name__ == "__main__":
    main()
