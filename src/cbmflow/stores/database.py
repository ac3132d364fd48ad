"""DuckDB: embeddings, LLM answers, and the tables that describe the latest run."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbmflow.concepts.questions import Reply
from cbmflow.errors import CbmflowError, check_format
from cbmflow.stores.spool import Spool
from cbmflow.stores.workspace import Workspace

FORMAT = 1
_WAIT_SECONDS = 30
_WRITING: dict[str, Any] = {"autoinstall_known_extensions": False}
# By default DuckDB keeps what it has read until it fills most of the memory. A writer needs room for the whole index.
_READING: dict[str, Any] = _WRITING | {"memory_limit": "1GB", "threads": 2}
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT);
INSERT INTO meta VALUES ('format', '{FORMAT}');
CREATE TABLE embeddings (sha256 TEXT, encoder TEXT, vector FLOAT[], PRIMARY KEY (sha256, encoder));
CREATE TABLE answers (key TEXT PRIMARY KEY, text TEXT, cut_off BOOLEAN);
CREATE TABLE images (path TEXT, label TEXT, sha256 TEXT, split TEXT, "group" TEXT);
CREATE TABLE concepts (
    concept TEXT, sources TEXT[], classes TEXT[], kept BOOLEAN, dropped_by TEXT, score DOUBLE, threshold DOUBLE,
    "like" TEXT
);
CREATE TABLE predictions (version INTEGER, path TEXT, sha256 TEXT, label TEXT, predicted TEXT, probability DOUBLE);
COMMIT;
"""


def shard_bytes(encoder: str, hashes: Sequence[str], vectors: np.ndarray) -> bytes:
    """Embeddings as a Parquet file, which any process can write while another holds the database."""
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    out = pa.BufferOutputStream()
    pq.write_table(pa.table({"sha256": hashes, "encoder": [encoder] * len(hashes), "vector": column}), out)
    return bytes(out.getvalue())


class Database:
    """Each call opens the file briefly, since one writer shuts every other process out."""

    def __init__(self, workspace: Workspace) -> None:
        self.path = workspace.private / "store.duckdb"
        if not self.path.exists():
            partial = self.path.with_suffix(".partial")
            partial.unlink(missing_ok=True)
            with duckdb.connect(partial) as connection:
                connection.execute(_SCHEMA)
            self.path.with_suffix(".duckdb.wal").unlink(missing_ok=True)
            partial.replace(self.path)
        check_format(int(self._meta("format") or 0), FORMAT, str(self.path))

    @contextmanager
    def _open(self, *, write: bool = False) -> Iterator[duckdb.DuckDBPyConnection]:
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            try:
                connection = duckdb.connect(self.path, not write, _WRITING if write else _READING)
                break
            except duckdb.IOException as error:
                if "lock" not in str(error).lower().replace("block", ""):
                    raise CbmflowError(f"Cannot open {self.path} ({error}). Delete it to have it rebuilt.") from None
                if time.monotonic() > deadline:
                    raise CbmflowError(f"Another program holds {self.path} open. Close it and run again.") from None
                time.sleep(0.2)
        with connection:
            connection.execute("SET enable_progress_bar = false")  # it would print to standard output
            yield connection

    def _meta(self, key: str) -> str | None:
        with self._open() as connection:
            row = connection.execute("SELECT value FROM meta WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def missing(self, encoder: str, hashes: Sequence[str]) -> list[str]:
        """Those of `hashes` that `encoder` has not embedded, sorted."""
        with self._open() as connection:
            rows = connection.execute("SELECT sha256 FROM embeddings WHERE encoder = ?", [encoder]).fetchall()
        return sorted(set(hashes) - {sha256 for (sha256,) in rows})

    def load_shard(self, path: Path) -> None:
        with self._open(write=True) as connection, path.open("rb") as file:
            connection.register("shard", pq.read_table(file))
            connection.execute("INSERT OR IGNORE INTO embeddings SELECT sha256, encoder, vector FROM shard")

    def has_any(self, encoder: str) -> bool:
        with self._open() as connection:
            return bool(connection.execute("SELECT 1 FROM embeddings WHERE encoder = ? LIMIT 1", [encoder]).fetchall())

    @contextmanager
    def matrix(self, encoder: str, hashes: Sequence[str]) -> Iterator[Spool]:
        """(hashes, features) float32, in the order given. The rows wait on disk, and the database is closed again."""
        places = defaultdict(list)
        for position, sha256 in enumerate(hashes):
            places[sha256].append(position)
        with tempfile.TemporaryFile(dir=self.path.parent) as file:
            spool = Spool(file, len(hashes))
            with self._open() as connection:
                connection.register("wanted", pa.table({"sha256": list(places)}))
                query = "SELECT sha256, vector FROM embeddings WHERE encoder = ? AND sha256 IN (FROM wanted)"
                for batch in connection.sql(query, params=[encoder]).to_arrow_reader(2048):
                    found = [places.pop(sha256) for sha256 in batch["sha256"].to_pylist()]
                    vectors = batch["vector"].flatten().to_numpy().reshape(len(found), -1)
                    spool.put(np.concatenate(found), vectors.repeat(list(map(len, found)), axis=0))
            if places:
                raise CbmflowError(f"Embeddings were removed from {self.path} during the run. Run again.")
            yield spool

    def embeddings(self, encoder: str, hashes: Sequence[str]) -> np.ndarray:
        """`matrix`, in memory."""
        with self.matrix(encoder, hashes) as rows:
            return rows[:]

    def answers(self) -> dict[str, Reply]:
        with self._open() as connection:
            rows = connection.execute("SELECT key, text, cut_off FROM answers").fetchall()
        return {key: Reply(text, cut_off) for key, text, cut_off in rows}

    def add_answer(self, key: str, reply: Reply) -> None:
        with self._open(write=True) as connection:
            connection.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", [key, reply.text, reply.cut_off])

    def described_run(self) -> str | None:
        return self._meta("run")

    def describe_run(self, key: str, version: int, tables: Mapping[str, list[dict[str, Any]]]) -> None:
        """Replace the rows of `images` and `concepts`, and those of `predictions` for this version, all or nothing."""
        with self._open(write=True) as connection:
            connection.execute("BEGIN; DELETE FROM images; DELETE FROM concepts")
            connection.execute("DELETE FROM predictions WHERE version = ?", [version])
            for name in ("images", "concepts", "predictions"):
                connection.register("new_rows", pa.Table.from_pylist(tables[name]))
                connection.execute(f"INSERT INTO {name} BY NAME SELECT * FROM new_rows")
            connection.execute("INSERT OR REPLACE INTO meta VALUES ('run', ?)", [key])
            connection.execute("COMMIT")
