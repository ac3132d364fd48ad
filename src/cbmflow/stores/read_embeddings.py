"""One encoder's embeddings that a run has read. Many steps want the same, and each query scans the whole store."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmflow.matrices import Matrix, Subset
from cbmflow.stores.disk_matrix import DiskMatrix

Fetch = Callable[[pa.Array], Iterable[pa.RecordBatch]]
"""From content hashes to rows of `sha256` and `vector`, in any order and perhaps with others. The last counts."""


class ReadEmbeddings:
    def __init__(self, folder: Path) -> None:
        self._matrix, self._hashes = DiskMatrix(folder), pa.array([], pa.string())

    def of(self, hashes: Sequence[str], fetch: Fetch) -> Matrix:
        """It raises KeyError if `fetch` lacks any."""
        wanted = pa.array(hashes, pa.string())
        rows = pc.index_in(wanted, self._hashes)
        if rows.null_count:
            self._add(wanted.filter(rows.is_null()).unique(), fetch)
            rows = pc.index_in(wanted, self._hashes)
        return Subset(self._matrix, rows.to_numpy())

    def _add(self, new: pa.Array, fetch: Fetch) -> None:
        """In the order asked for, which is the order that they will be read in."""
        keys, is_read = _as_bytes(new), np.zeros(len(new), bool)
        keys = keys[order := keys.argsort()]
        for batch in filter(len, fetch(new)):
            found = _as_bytes(batch["sha256"])
            places = keys.searchsorted(found).clip(max=len(keys) - 1)
            rows = order[places[is_new := keys[places] == found]]
            vectors = batch["vector"].flatten().to_numpy().reshape(len(found), -1)
            self._matrix.put(len(self._hashes) + rows, vectors[is_new])
            is_read[rows] = True
        if not is_read.all():
            raise KeyError(new[int(is_read.argmin())].as_py())
        self._hashes = pa.concat_arrays([self._hashes, new])


def _as_bytes(hashes: pa.Array) -> np.ndarray:
    return np.array(hashes.to_pylist(), dtype=bytes)
