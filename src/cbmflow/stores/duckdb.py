"""DuckDB: embeddings, LLM answers, and the tables that describe the latest run."""

import json
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbmflow import files
from cbmflow.concepts.llm.questions import Reply
from cbmflow.errors import CbmflowError, check_format
from cbmflow.matrices import Matrix
from cbmflow.stores.read_embeddings import ReadEmbeddings
from cbmflow.stores.workspace import Workspace

FORMAT = 1
SHARDS = "*.parquet"
_WAIT_SECONDS = 30
_QUICKLY_COPIED = 64 * 2**20
_WORTH_A_COPY = 0.25
"""The share of a larger store's size that the shards must have."""
_WRITING: dict[str, Any] = {"autoinstall_known_extensions": False}
# By default DuckDB keeps what it has read until it fills most of the memory.
_READING: dict[str, Any] = _WRITING | {"memory_limit": "500MB", "threads": 2}
_WRITER_BYTES, _INDEX_BYTES_A_ROW = 300 * 2**20, 400
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT);
INSERT INTO meta VALUES ('format', '{FORMAT}'), ('colour_profiles', 'applied'), ('heic_main_images', 'applied');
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
_LATER_CONCEPT_COLUMNS = ("evidence TEXT", "support DOUBLE", "doubt TEXT", "truth DOUBLE")


def shard_bytes(encoder: str, hashes: Sequence[str], vectors: np.ndarray) -> bytes:
    """Embeddings as a Parquet file, which any process can write while another holds the database."""
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    out = pa.BufferOutputStream()
    pq.write_table(pa.table({"sha256": hashes, "encoder": [encoder] * len(hashes), "vector": column}), out)
    return bytes(out.getvalue())


class Database:
    """A writer shuts every other process out of a DuckDB file, so a change is made to a copy, which then takes the
    file's place. Readers never wait or fail, and a crash leaves the file as it was.

    Finished shards and answers wait in `pending`, where they are read too, and go in with the next change. So a run
    that adds a little to a large store copies it once. Only the holder of the workspace's lock writes.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.path, self.pending = workspace.store, workspace.pending
        self._log = self.path.with_suffix(".duckdb.wal")
        self._read = defaultdict[str, ReadEmbeddings](partial(ReadEmbeddings, self.path.parent))
        self._reading = threading.Lock()
        if not self.path.exists():
            with self._replacement() as fresh, duckdb.connect(fresh) as connection:
                connection.execute(_SCHEMA)
                self._log.unlink(missing_ok=True)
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
                    raise CbmflowError(
                        f"Another program holds {self.path} open for writing. Close it, or open it read-only."
                    ) from None
                time.sleep(0.2)
        with connection:
            _hide_progress(connection)
            yield connection

    @contextmanager
    def _replacement(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(files.PARTIAL, ".", self.path.parent) as folder:
            yield Path(folder, "next.duckdb")
            Path(folder, "next.duckdb").replace(self.path)

    def _finish_log(self) -> None:
        """A program that wrote to the file in place may have been killed."""
        if self._log.exists():
            with self._open(write=True) as connection:
                connection.execute("CHECKPOINT")

    @contextmanager
    def _changing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        self._finish_log()
        shards = self._shards()
        with self._open(), self._replacement() as copy:
            shutil.copy(self.path, copy)
            with duckdb.connect(copy, config=_WRITING) as connection:
                _hide_progress(connection)
                for shard in _tables(shards):
                    _insert(connection, shard)
                yield connection
                connection.execute("CHECKPOINT")  # closing would do it too, but would hide a failure
        for path in shards:
            path.unlink()

    def _shards(self) -> list[Path]:
        return sorted(self.pending.glob(SHARDS))

    def _waiting(self, encoder: str, *columns: str) -> Iterator[pa.Table]:
        """Read these before the store, as another process may be moving them there."""
        return _tables(self._shards(), columns=list(columns), filters=[("encoder", "=", encoder)])

    def _meta(self, key: str) -> str | None:
        with self._open() as connection:
            row = connection.execute("SELECT value FROM meta WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def missing(self, encoder: str, hashes: Sequence[str]) -> list[str]:
        """Those of `hashes` that `encoder` has not embedded, sorted."""
        wanted = set(hashes).difference(*(shard["sha256"].to_pylist() for shard in self._waiting(encoder, "sha256")))
        with self._open() as connection:
            connection.register("wanted", pa.table({"sha256": pa.array(wanted, pa.string())}))
            query = "FROM wanted EXCEPT SELECT sha256 FROM embeddings WHERE encoder = ?"
            return sorted(sha256 for (sha256,) in connection.execute(query, [encoder]).fetchall())

    def load_shards(self) -> None:
        if self._shards():
            with self._changing():
                pass

    def load_shards_if_worthwhile(self) -> None:
        size, waiting = self.path.stat().st_size, sum(path.stat().st_size for path in self._shards())
        if size <= _QUICKLY_COPIED or waiting >= _WORTH_A_COPY * size:
            self.load_shards()

    def forget_once(self, change: str, is_affected: Callable[[str], bool]) -> None:
        """Drop the embeddings of the affected content hashes, unless `meta` has the key `change`, and add it."""
        if self._meta(change):
            return
        self._read.clear()
        with self._changing() as connection:
            embedded = connection.sql("SELECT DISTINCT sha256 FROM embeddings").fetchall()
            affected = [sha256 for (sha256,) in embedded if is_affected(sha256)]
            connection.register("affected", pa.table({"sha256": pa.array(affected, pa.string())}))
            connection.execute("DELETE FROM embeddings WHERE sha256 IN (FROM affected)")
            connection.execute("INSERT INTO meta VALUES (?, 'applied')", [change])

    def has_any(self, encoder: str) -> bool:
        if any(map(len, self._waiting(encoder, "sha256"))):
            return True
        with self._open() as connection:
            return bool(connection.execute("SELECT 1 FROM embeddings WHERE encoder = ? LIMIT 1", [encoder]).fetchall())

    def matrix(self, encoder: str, hashes: Sequence[str]) -> Matrix:
        """(hashes, features) float32, in the order given. The rows wait on disk, and the database is closed again."""
        with self._reading:
            try:
                return self._read[encoder].of(hashes, partial(self._vectors, encoder))
            except KeyError:
                raise CbmflowError(f"Embeddings were removed from {self.path} during the run. Run again.") from None

    def _vectors(self, encoder: str, hashes: pa.Array) -> Iterator[pa.RecordBatch]:
        """The store's come last, and so count."""
        for shard in self._waiting(encoder, "sha256", "vector"):
            yield from shard.to_batches()
        with self._open() as connection:
            connection.register("wanted", pa.table({"sha256": hashes}))
            query = "SELECT sha256, vector FROM embeddings WHERE encoder = ? AND sha256 IN (FROM wanted)"
            yield from connection.sql(query, params=[encoder]).to_arrow_reader(2048)

    def embeddings(self, encoder: str, hashes: Sequence[str]) -> np.ndarray:
        """`matrix`, in memory."""
        return self.matrix(encoder, hashes)[:]

    def answers(self) -> dict[str, Reply]:
        with self._open() as connection:
            rows = connection.execute("SELECT key, text, cut_off FROM answers").fetchall()
        return {key: Reply(text, cut_off) for key, text, cut_off in rows}

    def pending_answers(self) -> dict[str, Reply]:
        found = {}
        for path in self.pending.glob("*.answer"):
            with suppress(ValueError):
                found[path.stem] = Reply(*json.loads(path.read_bytes()))
        return found

    def add_answer(self, key: str, reply: Reply) -> None:
        files.write(self.pending / f"{key}.answer", json.dumps([reply.text, reply.cut_off]).encode())

    def load_answers(self) -> None:
        if rows := [(key, reply.text, reply.cut_off) for key, reply in self.pending_answers().items()]:
            with self._changing() as connection:
                connection.begin().executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows).commit()
        for path in self.pending.glob("*.answer"):
            path.unlink()

    def described_run(self) -> str | None:
        return self._meta("run")

    def describe_run(self, key: str, version: int, tables: Mapping[str, Mapping[str, list[Any]]]) -> None:
        """Replace the rows of `images` and `concepts`, and those of `predictions` for this version, all or nothing."""
        with self._changing() as connection:
            for column in _LATER_CONCEPT_COLUMNS:
                connection.execute(f"ALTER TABLE concepts ADD COLUMN IF NOT EXISTS {column}")
            connection.execute("DELETE FROM images; DELETE FROM concepts")
            connection.execute("DELETE FROM predictions WHERE version = ?", [version])
            for name in ("images", "concepts", "predictions"):
                connection.register("new_rows", pa.table(tables[name]))
                connection.execute(f"INSERT INTO {name} BY NAME SELECT * FROM new_rows")
            connection.execute("INSERT OR REPLACE INTO meta VALUES ('run', ?)", [key])

    def unneeded(self, hashes: Collection[str], encoders: Collection[str] | None) -> tuple[int, int]:
        """The count and bytes of the embeddings of other images than these, or by other encoders, if any are named."""
        with self._open() as connection:
            unneeded = _unneeded_rows(connection, hashes, encoders)
            tables = chain([connection.table("embeddings")], _tables(self._shards()))
            query = f"SELECT count(*), coalesce(sum(4 * len(vector)), 0) FROM stored WHERE {unneeded}"
            totals = []
            for table in tables:
                connection.register("stored", table)
                totals += connection.sql(query).fetchall()
        counts, sizes = zip(*totals, strict=True)
        return sum(counts), sum(sizes)

    def drop_unneeded(self, hashes: Collection[str], encoders: Collection[str] | None) -> None:
        """Copy the rest to a fresh file, as only that gives the space back."""
        self.load_shards()
        self._finish_log()
        with self._replacement() as fresh, duckdb.connect(fresh, config=_WRITING) as connection:
            _hide_progress(connection)
            connection.execute(f"ATTACH {duckdb.ConstantExpression(str(self.path))} AS old (READ_ONLY)")
            connection.execute("COPY FROM DATABASE old TO next (SCHEMA); USE old")
            unneeded = _unneeded_rows(connection, hashes, encoders)
            tables = connection.sql("SELECT schema_name, table_name FROM duckdb_tables WHERE database_name = 'old'")
            for parts in tables.fetchall():  # the user may have added some
                table = ".".join('"' + part.replace('"', '""') + '"' for part in parts)
                kept = f"WHERE NOT ({unneeded})" if parts == ("main", "embeddings") else ""
                connection.execute(f"INSERT INTO next.{table} FROM old.{table} {kept}")
            connection.execute("CHECKPOINT next")


def _tables(shards: Sequence[Path], **options: Any) -> Iterator[pa.Table]:
    for path in shards:
        try:
            with path.open("rb") as file:
                table = pq.read_table(file, **options)
        except (pa.ArrowInvalid, FileNotFoundError):  # a power cut may leave one empty
            continue
        yield table


def _insert(connection: duckdb.DuckDBPyConnection, shard: pa.Table) -> None:
    """With room for the whole index, and for a few copies of the shard. That is only an estimate of what it needs."""
    ((rows,),) = connection.sql("SELECT count(*) FROM embeddings").fetchall()
    limit = _WRITER_BYTES + _INDEX_BYTES_A_ROW * rows + 4 * shard.nbytes
    connection.register("shard", shard)
    query = "INSERT OR IGNORE INTO embeddings SELECT sha256, encoder, vector FROM shard"
    with suppress(duckdb.OutOfMemoryException, duckdb.TransactionException):
        connection.execute(f"SET threads = 2; SET memory_limit = '{limit} bytes'; {query}; RESET memory_limit")
        return
    connection.execute(f"RESET memory_limit; {query}")


def _hide_progress(connection: duckdb.DuckDBPyConnection) -> None:
    """The bar would print to standard output. In a notebook without ipywidgets it is off, and cannot be set."""
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")


def _unneeded_rows(
    connection: duckdb.DuckDBPyConnection, hashes: Collection[str], encoders: Collection[str] | None
) -> str:
    """A condition that holds for them on this connection."""
    for name, values in (("images_needed", hashes), ("encoders_needed", encoders or ())):
        connection.register(name, pa.table({"value": pa.array(list(values), pa.string())}))
    by_image = "sha256 NOT IN (FROM images_needed)"
    return by_image if encoders is None else f"{by_image} OR encoder NOT IN (FROM encoders_needed)"
