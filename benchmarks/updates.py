"""Ingest at 5,000 and 50,000 files of CIFAR-100, and the whole pipeline before and after 1% more are added."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import data, timed

from cbmflow.data.readers.parquet_rows import contents
from cbmflow.data.readers.registry import list_data

SIZES = 5_000, 15_000, 50_000
# Each measurement has a process of its own, which counts the files that it opens in the data folder.
COUNTING = """
import atexit, os, sys
photos, opened = sys.argv.pop(1), set()
def note(event, arguments):
    if event == "open" and str(arguments[0]).startswith(photos + os.sep):
        opened.add(arguments[0])
sys.addaudithook(note)
def memory(kind):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(kind)) / 1e3
"""
INGEST = """
import json, pathlib, time, dvc.repo
from cbmflow.runtime.inputs import check
from cbmflow.runtime.context import RunContext
from cbmflow.params import DataParams, Params
from cbmflow.stores import dvc
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.ingest import take_snapshot
workspace, params = Workspace.at(sys.argv[1]), Params(data=DataParams(path=photos))
before, started = memory("VmRSS"), time.perf_counter()
take_snapshot.__wrapped__(RunContext(workspace), check(workspace, params).listing, params.data, 0)
ingested = time.perf_counter()
for name in ("params.yaml", "metrics.json", "concepts/raw.json", "concepts/filtered.json"):
    (workspace.root / name).parent.mkdir(exist_ok=True)
    (workspace.root / name).write_text("{}")
grown = memory("VmHWM") - before
dvc.record(workspace.root, lambda: None)
print(json.dumps([ingested - started, grown, time.perf_counter() - ingested, memory("VmHWM") - before, len(opened)]))
"""
RUN = """
atexit.register(lambda: print(len(opened), memory("VmHWM")))
from cbmflow import cli
cli.main()
"""


def python(script: str, *arguments: object) -> str:
    command = [sys.executable, "-c", COUNTING + script, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    listing, concepts = list_data(data("cifar100")), data("concepts/cifar100_filtered.txt").resolve()
    images = [
        (found.label, content)
        for file in sorted({found.file for found in listing.files}, reverse=True)
        for batch in contents([found for found in listing.files if found.file == file])
        for found, content in batch
    ]
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")

        def write(start: int, stop: int) -> None:
            for n in range(start, stop):
                (photos / images[n][0]).mkdir(parents=True, exist_ok=True)
                (photos / images[n][0] / f"{n}.webp").write_bytes(images[n][1])

        print("files   ingest s  MB more   DVC s  MB more   files read")
        for start, size in zip((0, *SIZES), SIZES, strict=False):
            write(start, size)
            figures = json.loads(python(INGEST, photos, Path(scratch, str(size))))
            print("{:6} {:8.1f} {:8.0f} {:8.1f} {:8.0f} {:10}".format(size, *figures))

        def run(title: str) -> None:
            settings = "backbone.model=timm:resnet18.a1_in1k", "audit.examples=0", "audit.controls=false"
            options = [f"--set={setting}" for setting in (*settings, f"concepts.file={concepts}")]
            seconds, output = timed(
                python, RUN, photos, "run", photos, "-w", Path(scratch, "whole"), "--json", *options
            )
            document, _, last = output.strip().rpartition("\n")
            outcome, (opened, peak) = json.loads(document), last.split()
            print(
                f"{title}: {seconds:.0f} s, {float(peak):.0f} MB, {opened} files read, {outcome['embedded']} embedded"
            )
            print(f"  version {outcome['version']}, {outcome['gate']['outcome']}. {outcome['gate']['reason']}")
            print(f"  {outcome['computed']}")

        run("first run")
        write(SIZES[-1], SIZES[-1] * 101 // 100)
        run("1% added")
        run("nothing new")


if __name__ == "__main__":
    main()
