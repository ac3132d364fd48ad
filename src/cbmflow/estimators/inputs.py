"""Check what the estimators are given, without holding all of it in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cbmflow.matrices import Matrix, spans


def as_matrix(value: Any, name: str, columns: int | None = None) -> Matrix:
    """Lists, data frames and tensors become arrays. Memory maps and other matrices stay where they are."""
    matrix = np.asarray(value) if hasattr(value, "__array__") or not hasattr(value, "shape") else value
    if len(matrix.shape) != 2 or 0 in matrix.shape or not isinstance(matrix[:1], np.ndarray):
        raise ValueError(f"{name} must be a dense matrix with a row for each item, but its shape is {matrix.shape}.")
    if matrix[:1].dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold numbers, but holds {matrix[:1].dtype}. Convert it with .astype(float).")
    if columns is not None and matrix.shape[1] != columns:
        raise ValueError(f"{name} has {matrix.shape[1]} columns where {columns} are expected. Use the same encoder.")
    return matrix


def finite_blocks(matrix: Matrix, name: str) -> Iterator[np.ndarray]:
    for rows in spans(matrix.shape[0]):
        block = matrix[rows]
        if not np.isfinite(block).all():
            row = rows.start + int(np.isfinite(block).all(axis=1).argmin())
            raise ValueError(f"Row {row} of {name} holds NaN or infinity. Remove or repair it.")
        yield block


def check_finite(matrix: Matrix, name: str) -> Matrix:
    for _ in finite_blocks(matrix, name):
        pass
    return matrix


def describe_columns(matrix: Matrix, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and whether it varies."""
    first = matrix[:1]
    total, varies = np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1], dtype=bool)
    for block in finite_blocks(matrix, name):
        total += block.sum(axis=0, dtype=np.float64)
        varies |= (block != first).any(axis=0)
    return (total / matrix.shape[0]).astype(np.float32 if first.dtype == np.float32 else np.float64), varies


def as_labels(value: Any, rows: int) -> np.ndarray:
    labels = np.asarray(value)
    if labels.shape != (rows,):
        raise ValueError(f"y must hold one label for each of the {rows} rows, but its shape is {labels.shape}.")
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise ValueError("y holds fractions or NaN. Give class names or whole numbers.")
    return labels


def hold_out(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to fit on, and a tenth of each class that has more than one row."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    sizes = np.bincount(labels)
    rank = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[order]]
    held = rank < np.where(sizes > 1, np.ceil(sizes / 10), 0)[labels[order]]
    return np.sort(order[~held]), np.sort(order[held] if held.any() else order)
