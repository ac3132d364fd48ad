"""Predictions, which wait on disk so that any number fits, and the table files that are made of them."""

import csv
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from cbmflow import files
from cbmflow.errors import UserError
from cbmflow.method.bottleneck import Contribution

_PARTS = ("concept", "activation", "contribution", "evidence")
_ROW_GROUP_BYTES = 16 * 2**20


class PredictionRows:
    """Add them all before reading any."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.count, self.most_contributions = file, 0, 0

    def add(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row) + "\n")
        self.count += 1
        self.most_contributions = max(self.most_contributions, len(row["contributions"]))

    def blocks(self) -> Iterator[list[dict[str, Any]]]:
        self._file.seek(0)
        while lines := self._file.readlines(_ROW_GROUP_BYTES):
            yield list(map(json.loads, lines))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._file.seek(0)
        yield from map(json.loads, self._file)


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"Cannot tell which format to write to {path}. End its name in .csv or .parquet.")


def write_predictions(path: Path, rows: PredictionRows) -> None:
    with files.replacing(path) as partial:
        (_write_csv if path.suffix.lower() == ".csv" else _write_parquet)(partial, rows)


def _write_parquet(path: Path, rows: PredictionRows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # In the first rows, every label may be null, and every list of contributions empty.
    term = asdict(Contribution("", 0.0, 0.0, 0.0))
    schema = pa.Table.from_pylist([next(iter(rows)) | {"label": "", "contributions": [term]}]).schema
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for block in rows.blocks():
            writer.write_table(pa.Table.from_pylist(block, schema))


def _write_csv(path: Path, rows: PredictionRows) -> None:
    fixed = [key for key in next(iter(rows)) if key != "contributions"]
    header = fixed + [f"{part}_{rank + 1}" for rank in range(rows.most_contributions) for part in _PARTS]
    # Excel takes a file without the mark for a legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        for row in rows:
            cells = [row[key] for key in fixed] + [term[part] for term in row["contributions"] for part in _PARTS]
            writer.writerow([_inert(cell) for cell in cells] + [""] * (len(header) - len(cells)))


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
