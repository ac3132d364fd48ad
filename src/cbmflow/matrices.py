"""Matrices that need not fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

BLOCK_ROWS = 8192


class Matrix(Protocol):
    """An array, a memory map, or anything else that gives an array for a slice or an array of row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Subset:
    """Some rows of a matrix, read only when asked for."""

    matrix: Matrix
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.matrix.shape[1]

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        return self.matrix[self.rows[rows]]


@dataclass(frozen=True)
class UnitRows:
    """A matrix with each row scaled to length 1."""

    matrix: Matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        values = np.asarray(self.matrix[rows], dtype=np.float32)
        return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)


def spans(count: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
