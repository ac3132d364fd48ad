"""A matrix in a file with no name, which goes when the matrix does or its process dies."""

import errno
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from cbmflow.matrices import spans

_ROWS_A_MAP = 2048


class DiskMatrix:
    """Float32 rows. The file is mapped only briefly, so the rows never add up in this process's memory."""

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

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        found = np.empty((len(rows), self.shape[1]), np.float32)
        # The system maps the neighbours of each row too, so scattered rows are read a few at a time.
        for some in spans(len(rows), _ROWS_A_MAP):
            with self._seeking:
                mapped = np.memmap(self._file, dtype=np.float32, mode="r", shape=self.shape)
            found[some] = mapped[rows[some]]
        return found
