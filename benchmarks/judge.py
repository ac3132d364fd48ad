"""How right a judge's answers are, against people's labels for the clothes photos.

It serves SmolVLM-500M on loopback, with each image as one tile. Each concept is asked about in a few photos that show
it and as many that do not.

python benchmarks/judge.py DATA
"""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
from common import data
from huggingface_hub import snapshot_download

from cbmflow.concepts.labels import judge
from cbmflow.concepts.labels.known import NO, YES, JudgeGrid
from cbmflow.data.depth import FULL_DEPTH
from cbmflow.params import LlmParams
from cbmflow.report.thumbnails import small_copy
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace

MODEL, A_SIDE = "HuggingFaceTB/SmolVLM-500M-Instruct", 3


def serve(home: Path) -> subprocess.Popen:
    original = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    config = Path(shutil.copytree(original, home / "judge"), "preprocessor_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_image_splitting": False}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL)
    os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{port}/v1"
    while server.poll() is None:
        with suppress(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health")
            break
        time.sleep(0.5)
    return server


def measure(home: Path) -> None:
    with (home / "clothes" / "truth.csv").open() as file:
        rows = list(csv.DictReader(file))
    store, rng = Database(Workspace.at(home / "workspace")), np.random.default_rng(0)
    params, marks = LlmParams(model=str(home / "judge"), concurrency=1, timeout=300), {YES: "", NO: ""}

    def picture(path: str) -> bytes:
        return small_copy(home / "clothes" / path, judge.SIDE, FULL_DEPTH, "jpeg", quality=90)

    for concept in list(rows[0])[1:]:
        for label in marks:
            paths = rng.permutation([row["path"] for row in rows if row[concept] == label])[:A_SIDE].tolist()
            marks[label] += judge.ask_judge(params, [concept], paths, picture, store, JudgeGrid()).marks[concept]
    right = {label: given.count(label) / len(given) for label, given in marks.items()}
    margin = 1.96 * sum(share * (1 - share) / len(marks[label]) for label, share in right.items()) ** 0.5 / 2
    print(f"Of {len(marks[YES])} photos with the concept, it says yes to {right[YES]:.0%}.")
    print(f"Of {len(marks[NO])} without, it says no to {right[NO]:.0%}.")
    print(f"Balanced accuracy: {np.mean(list(right.values())):.0%} ± {margin:.0%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(data("clothes.tar.gz")) as archive:
        archive.extractall(home := Path(scratch), filter="data")
        (home / "workspace" / ".cbmflow").mkdir(parents=True)
        server = serve(home)
        try:
            measure(home)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
