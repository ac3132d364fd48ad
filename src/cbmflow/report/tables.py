"""Predictions as a table file."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbmflow import files
from cbmflow.errors import UserError

_PARTS = ("concept", "activation", "contribution", "evidence")


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"Cannot tell which format to write to {path}. End its name in .csv or .parquet.")


def write_predictions(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    files.write(path, _csv(rows) if path.suffix.lower() == ".csv" else _parquet(rows))


def _parquet(rows: Sequence[dict[str, Any]]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    out = io.BytesIO()
    table = pa.Table.from_pylist(rows)
    labels = table["label"].cast(pa.string())  # they may all be null
    pq.write_table(table.set_column(table.column_names.index("label"), "label", labels), out)
    return out.getvalue()


def _csv(rows: Sequence[dict[str, Any]]) -> bytes:
    fixed = [key for key in rows[0] if key != "contributions"]
    ranks = range(1, max(len(row["contributions"]) for row in rows) + 1)
    header = fixed + [f"{part}_{rank}" for rank in ranks for part in _PARTS]
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(header)
    for row in rows:
        cells = [row[key] for key in fixed] + [term[part] for term in row["contributions"] for part in _PARTS]
        writer.writerow([_inert(cell) for cell in cells] + [""] * (len(header) - len(cells)))
    return out.getvalue().encode("utf-8-sig")  # Excel takes a file without the mark for a legacy encoding


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
