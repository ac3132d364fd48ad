"""The concept layer and five passes of the solver, streamed from DuckDB, with 50,000 and 500,000 synthetic rows.

    python benchmarks/scale.py

Each size runs in a process of its own, whose peak memory is reported. It needs 7 GB of temporary disk.
"""

import multiprocessing
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from cbmflow import ConceptBottleneck, SparseHead
from cbmflow.encoders.text import unit
from cbmflow.files import sha256, write
from cbmflow.matrices import spans
from cbmflow.method.layer import HELD_OUT_ROWS, Lessons
from cbmflow.stores.duckdb import Database, shard_bytes
from cbmflow.stores.workspace import Workspace

FEATURES, TEACHER, CONCEPTS, CLASSES, PASSES = 1024, 512, 4000, 1000, 5


def names(count: int) -> list[str]:
    return [sha256(str(row).encode()) for row in range(count)]


def fill(workspace: Workspace, count: int) -> None:
    """Each row is its class's centre and noise, and the teacher sees a noisy half of it."""
    workspace.private.mkdir(parents=True)
    rng, hashes, database = np.random.default_rng(0), names(count + HELD_OUT_ROWS), Database(workspace)
    centres = rng.standard_normal((CLASSES, FEATURES), dtype=np.float32) / 3
    for rows in spans(len(hashes), 25_000):
        x = centres[np.arange(rows.start, rows.stop) % CLASSES]
        x += rng.standard_normal(x.shape, dtype=np.float32)
        teacher = unit(x[:, :TEACHER] + rng.standard_normal((len(x), TEACHER), dtype=np.float32) / 2)
        for encoder, vectors in {"backbone": x, "teacher": teacher}.items():
            write(database.pending / f"{encoder}-{rows.start}.parquet", shard_bytes(encoder, hashes[rows], vectors))
    database.load_shards()


def train(workspace: Workspace, count: int) -> tuple[float, float, float]:
    """Seconds for the layer, with reading the store, and for the solver; and the peak in GB."""
    database, hashes = Database(workspace), names(count + HELD_OUT_ROWS)
    texts = unit(np.random.default_rng(1).standard_normal((CONCEPTS, TEACHER), dtype=np.float32))
    started = time.perf_counter()
    held_out = [database.embeddings(encoder, hashes[count:]) for encoder in ("backbone", "teacher")]
    x = database.matrix("backbone", hashes[:count])
    teacher = database.matrix("teacher", hashes[:count])
    layer = ConceptBottleneck(device="cpu").fit_layer(x, Lessons(x, teacher, *held_out, texts))
    halfway = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # five passes do not converge
        head = SparseHead(lam=1e-4, refit=False, max_iter=PASSES, device="cpu")
        head.fit(x, np.arange(count) % CLASSES, layer=layer)
    assert head.coef_.any() and head.n_iter_ > PASSES
    # Unlike getrusage, this figure is not inherited from the parent process.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    return halfway - started, time.perf_counter() - halfway, peak


def main() -> None:
    totals = []
    for count in (50_000, 500_000):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            fill(workspace := Workspace(Path(folder)), count)
            layer, solver, peak = pool.submit(train, workspace, count).result()
        totals.append(layer + solver)
        print(f"{count:7} rows: layer {layer:.0f} s, solver {solver:.0f} s, peak {peak:.2f} GB")
    print(f"ratio {totals[1] / totals[0]:.1f}")


if __name__ == "__main__":
    main()
