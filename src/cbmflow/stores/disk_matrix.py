"""A matrix in a file with no name, which goes when the matrix does or its process dies."""

import errno
import os
import tempfile
import threading
import weakref
from itertools import pairwise
from pathlib import Path

import numpy as np

from cbmflow.matrices import BLOCK_ROWS


class DiskMatrix:
    """Float32 rows. The file is read and not mapped, so the rows never add up in this process's memory."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.shape, self._seeking = (0, 0), threading.Lock()

    def put(self, positions: np.ndarray, vectors: np.ndarray) -> None:
        with self._seeking:
            for position, vector in zip(positions.tolist(), vectors, strict=True):
                self._file.seek(position * vector.nbytes)
                if self._file.write(vector) < vector.nbytes:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.shape = max(self.shape[0], int(positions.max(initial=-1)) + 1), vectors.shape[1]

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        found = np.empty((len(rows), self.shape[1]), np.float32)
        # Rows that follow each other are read together, up to a size that one read surely returns.
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.arange(len(rows)) % BLOCK_ROWS == 0)).tolist()
        with self._seeking:
            for start, end in pairwise([*starts, len(rows)]):
                self._file.seek(int(rows[start]) * found.strides[0])
                self._file.readinto(found[start:end].data)
        return found
