"""A matrix in a file with no name, which goes when it is closed or its process dies."""

from typing import IO, Any

import numpy as np

_ROWS_A_MAP = 2048


class DiskMatrix:
    """Float32 rows. The file is mapped only briefly, so the rows never add up in this process's memory."""

    def __init__(self, file: IO[bytes], rows: int) -> None:
        self._file = file
        self.shape = rows, 0

    def put(self, positions: np.ndarray, vectors: np.ndarray) -> None:
        self.shape = self.shape[0], vectors.shape[1]
        for position, vector in zip(positions.tolist(), vectors, strict=True):
            self._file.seek(position * vector.nbytes)
            self._file.write(vector)
        self._file.flush()

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        if isinstance(rows, slice):
            return np.array(self._mapped()[rows])
        # The system maps the neighbours of each row too, so scattered rows are read a few at a time.
        return np.concatenate([self._mapped()[rows[i : i + _ROWS_A_MAP]] for i in range(0, len(rows), _ROWS_A_MAP)])

    def _mapped(self) -> np.ndarray:
        return np.memmap(self._file, dtype=np.float32, mode="r", shape=self.shape)
