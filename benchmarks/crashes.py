"""Cut runs short at random moments, run them again at once, and compare each with an undisturbed run.

    python benchmarks/crashes.py [--kills 20] [--interrupts 5] [--small-disk FOLDER]

FOLDER is an empty file system of about 100 MB, such as a tmpfs, which is filled up during a run. A moment is drawn
within one stretch between two progress messages, and the stretches take turns, so that short steps are hit too.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import psutil
import pyarrow.parquet as pq

from cbmflow.data.sample import draw_sample
from cbmflow.model_folder import ModelFolder
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.workspace import Workspace

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scripted_llm import ScriptedLlm, completion, failure

# Shards of one second in place of ten, so that a small run has several.
MAIN = """
import sys; from cbmflow import cli; from cbmflow.app import run
call = run.call
def shortened(*arguments):
    from cbmflow.tasks import embed
    embed.SHARD_SECONDS = 1
    return call(*arguments)
run.call = shortened
cli.main()
"""
SETTINGS = (
    "audit.examples=1",
    "audit.lime_samples=64",
    "promotion.min_images=10",
    "promotion.margin=0.2",
    "llm.retries=0",
)
PHRASES = [
    "a red octagon",
    "a blue circle",
    "a yellow diamond",
    "a triangle",
    "a white arrow",
    "white letters",
    "a white bar",
]
SAME = "model_id", "data_version", "concept_version", "version", "champion"


class Run:
    """`cbmflow run`, with the time at which each progress message first came."""

    def __init__(self, root: Path, photos: Path) -> None:
        command = [sys.executable, "-c", MAIN, "run", str(photos), "-w", str(root), "--json"]
        self.process = subprocess.Popen(
            command + [f"--set={setting}" for setting in SETTINGS],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.marks, self.errors = {"Starting": time.monotonic()}, ""
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self) -> None:
        for line in self.process.stderr:
            self.errors += line
            if line[0].isupper() or "explained" in line:
                self.marks.setdefault(" ".join(line.partition(":")[0].split()[:3]), time.monotonic())

    def reach(self, mark: str, delay: float) -> None:
        while self.process.poll() is None and time.monotonic() < self.marks.get(mark, float("inf")) + delay:
            time.sleep(0.005)

    def finish(self) -> dict:
        output = self.process.stdout.read()
        self.process.wait()
        self.reader.join()
        self.marks["End"] = time.monotonic()
        return json.loads(output) if self.process.returncode == 0 else {}


@dataclass(frozen=True)
class Scenario:
    name: str
    before: Path | None
    photos: Path
    undisturbed: Path
    expected: dict
    stretches: list[tuple[str, float]]


def scenario(name: str, before: Path | None, photos: Path, root: Path) -> Scenario:
    if before:
        shutil.copytree(before, root)
    run = Run(root, photos)
    expected, times = run.finish(), list(run.marks.values())
    assert expected["promoted"], run.errors
    stretches = [(mark, end - start) for mark, start, end in zip(run.marks, times, times[1:], strict=False)]
    return Scenario(name, before, photos, root, expected, stretches)


def finished_rows(workspace: Workspace) -> int:
    hashes = {h for path in workspace.pending.glob("*.parquet") for h in pq.read_table(path)["sha256"].to_pylist()}
    if workspace.store.exists():
        with duckdb.connect(workspace.store, read_only=True) as connection:
            hashes |= {sha256 for (sha256,) in connection.sql("SELECT sha256 FROM embeddings").fetchall()}
    return len(hashes)


def watch_champion(root: Path, stopped: threading.Event, loads: Counter[str]) -> None:
    while not stopped.wait(0.4):
        try:
            registry = Registry(Workspace.at(root), "cbmflow")
            with registry.download(registry.resolve("champion")) as folder:
                ModelFolder.read(folder)
            loads["champion loaded"] += 1
        except Exception as error:
            print(f"  the champion did not load: {error}")
            loads["champion failed to load"] += 1
            return


def alive(processes: list[psutil.Process]) -> int:
    count = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            count += process.status() != psutil.STATUS_ZOMBIE
    return count


def keep_for_comparing(failed: Path, undisturbed: Path) -> None:
    """A cached file is named for its contents, so the oldest that only one run has shows where they parted."""
    ours, theirs = (root / ".cbmflow" / "cache" / "files" for root in (failed, undisturbed))
    own = [path for path in ours.iterdir() if not (theirs / path.name).exists()]
    print("  only the failed run made", [path.name for path in sorted(own, key=lambda path: path.stat().st_mtime)])
    kept = Path(tempfile.mkdtemp(prefix="failed-"))
    for name, root in (("failed", failed), ("undisturbed", undisturbed)):
        shutil.copytree(root, kept / name)
    print(f"  both workspaces are kept in {kept}")


def trial(
    case: Scenario, root: Path, moment: tuple[str, float], harm: Callable[[Run], object], totals: Counter[str]
) -> str:
    stopped = threading.Event()
    watcher = threading.Thread(target=watch_champion, args=(root, stopped, totals))
    if case.before:
        shutil.copytree(case.before, root)
        watcher.start()
    run, family = Run(root, case.photos), []
    run.reach(*moment)
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        family = psutil.Process(run.process.pid).children(recursive=True)
        harm(run)
    cut = not run.finish()
    (root.parent / "ballast").unlink(missing_ok=True)
    kept = finished_rows(Workspace.at(root))
    again = Run(root, case.photos)
    outcome = again.finish()
    stopped.set()
    if case.before:
        watcher.join()
    problems = [key for key in SAME if outcome.get(key) != case.expected[key]]
    problems += ["shards"] * (outcome.get("embedded") != len(list(case.photos.glob("*/*"))) - kept)
    problems += ["orphans"] * bool(alive(family)) + ["traceback"] * ("Traceback" in run.errors)
    said = next((line[:40] for line in run.errors.splitlines() if line.startswith(("Error:", "Aborted"))), "")
    problems += ["message"] * (run.process.returncode > 0 and not said)
    state = "cut short" if cut else "had ended"
    print(
        f"  {case.name:6} {moment[0]:24} +{moment[1]:4.1f} s  {state}, {kept:3} rows kept  {problems or 'ok'}  {said}"
    )
    if problems:
        print(run.errors[-2500:], again.errors[-1500:], sep="\n--- again:\n")
        keep_for_comparing(root, case.undisturbed)
    shutil.rmtree(root)
    return "FAILED" if problems else "recovered" if cut else "had ended already"


def fill(folder: Path) -> None:
    with suppress(OSError), (folder / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--interrupts", type=int, default=5)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--fills", type=int, default=5)
    parser.add_argument("--during", default="", help="only in stretches whose message starts so")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it, as would the runs
    rng, totals = random.Random(options.seed), Counter[str]()

    with tempfile.TemporaryDirectory() as name, ScriptedLlm() as llm:
        scratch = Path(name)
        os.environ |= {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
        os.environ |= {"OPENAI_BASE_URL": llm.url, "OPENAI_API_KEY": llm.key}
        answer = llm.script = lambda question: completion(", ".join(random.Random(question).sample(PHRASES, 3)))
        draw_sample(scratch / "before", per_class=20)
        draw_sample(scratch / "after", per_class=30)
        shutil.rmtree(scratch / "before" / "warning sign")
        first = scenario("first", None, scratch / "before", scratch / "one")
        update = scenario("update", scratch / "one", scratch / "after", scratch / "two")
        # A first run differs in making the workspace, Prefect's database and the registry.
        moments = [(update, each) for each in update.stretches] + [(first, first.stretches[0])] * 3
        moments += [(first, each) for each in first.stretches if each[0].startswith(("Versioning", "Recording"))]
        moments = [(case, stretch) for case, stretch in moments if stretch[0].startswith(options.during)]

        def series(title: str, count: int, folder: Path, harm: Callable[[Run], object]) -> None:
            print(title)
            chosen = (each for _ in range(2 * count) for each in rng.sample(moments, len(moments)))
            for n, (case, (mark, seconds)) in enumerate(chosen):
                if totals[f"{title}: recovered"] + totals[f"{title}: FAILED"] == count:
                    break
                result = trial(case, folder / f"{title} {n}", (mark, rng.uniform(0, seconds)), harm, totals)
                totals[f"{title}: {result}"] += 1

        series("kill -9", options.kills, scratch, lambda run: rng.choice([os.kill, os.killpg])(run.process.pid, 9))
        series("Ctrl-C", options.interrupts, scratch, lambda run: os.killpg(run.process.pid, signal.SIGINT))
        if options.small_disk:
            series("full disk", options.fills, options.small_disk, lambda _: fill(options.small_disk))

        print("LLM outage")
        llm.requests.clear()
        calls = iter(range(10**6))
        llm.script = lambda question: answer(question) if next(calls) < 12 else failure(503)

        def mend_when_stopped(run: Run) -> None:
            run.process.wait()
            llm.requests.clear()
            llm.script = answer

        result = trial(first, scratch / "workspace", ("Starting", 0), mend_when_stopped, totals)
        totals[f"LLM outage: {result}, asking {len(llm.requests)} of 24 questions"] += 1
    for what, count in totals.items():
        print(f"{count:5}  {what}")


if __name__ == "__main__":
    main()
