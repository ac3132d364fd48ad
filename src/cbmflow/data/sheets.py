"""Files that people type or export, as rows of text. No cell is ever taken for a number, a date or a missing value."""

import codecs
import csv
import io
import json
import re
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from cbmflow import limits
from cbmflow.errors import UserError

WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
TEXT_LISTS = (".txt", ".lst")
_JSON_LINES = (".jsonl", ".ndjson")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_TITLE_ROWS = 50

Row = tuple[int, list[str]]
"""Its number, as an editor shows it, and its cells."""


@dataclass(frozen=True)
class Sheet:
    header: list[str] | None
    rows: list[Row]
    """Those under the header, without blank ones. If there is a header, each is as long."""


def key(name: str) -> str:
    """A column's name, whatever its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold())


def tidied(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (*SUFFIXES, *_OTHER_WORKBOOKS) and not path.is_dir()


def is_list_or_table(path: Path) -> bool:
    """Whether it is of a kind that may list images."""
    return is_table(path) or (path.suffix.lower() in (*TEXT_LISTS, *_JSON_LINES) and not path.is_dir())


def read_text(path: Path, limit: int) -> str:
    """UTF-8, or UTF-16 if its byte-order mark says so."""
    limits.check_bytes(path, path.stat().st_size, limit)
    with path.open("rb") as file:
        encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    with suppress(UnicodeError):
        if "\0" not in (text := path.read_text(encoding=encoding)):
            return re.sub("[\ufeff\u200b]", "", text)
    raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8: in Excel, as 'CSV UTF-8' or as .xlsx.")


def read_sheet(path: Path, is_header: Callable[[list[str]], int], limit: int) -> Sheet:
    """The table under the row that `is_header` scores highest, or every row if it scores none.

    That row also decides the delimiter, or the sheet of a workbook.
    """
    if path.suffix.lower() in _OTHER_WORKBOOKS:
        raise UserError(f"{path} is a kind of spreadsheet that cbmflow does not read. Save it as .xlsx or CSV.")
    if path.suffix.lower() in _JSON_LINES:
        return _json_lines(path, limit)

    def best(rows: list[Row]) -> tuple[int, int, int]:
        """The score, width and place of the header."""
        top = enumerate(rows[:_TITLE_ROWS])
        return max(((is_header(cells), sum(map(bool, cells)), -place) for place, (_, cells) in top), default=(0, 0, 0))

    if path.suffix.lower() in WORKBOOKS:
        sheets = _workbook(path, limit)
        most = max((best(rows)[0] for rows in sheets.values()), default=0)
        if len(names := [name for name, rows in sheets.items() if best(rows)[0] == most]) > 1:
            raise UserError(f"The sheets '{names[0]}' and '{names[1]}' of {path} could both be meant. Keep one.")
        rows = sheets[names[0]] if names else []
    else:
        text = read_text(path, limit)
        tops = {mark: list(islice(_parsed(path, text[: 2**16], mark, strict=False), _TITLE_ROWS)) for mark in ",;\t"}
        rows = list(_parsed(path, text, max(tops, key=lambda mark: _fit(best(tops[mark]), tops[mark])), strict=True))
    score, _, place = best(rows)
    return under(path, rows[-place][1], rows[1 - place :]) if score else Sheet(None, rows)


def _fit(header: tuple[int, int, int], rows: list[Row]) -> tuple[int, ...]:
    """How well a delimiter explains a file: by its header, and then by the rows that it cuts."""
    return header[0], header[1] if header[0] else 0, sum(len(cells) > 1 for _, cells in rows)


def under(path: Path, header: list[str], rows: list[Row]) -> Sheet:
    """The rows, each as long as the header."""
    width, names = len(header), list(map(key, header))
    for number, cells in rows:
        if any(cells[width:]):
            raise UserError(
                f"Row {number} of {path} has more cells than the header: '{next(filter(None, cells[width:])):.80}'. "
                "Put quotes around a value that holds the delimiter."
            )
    padded = ((number, (cells + [""] * width)[:width]) for number, cells in rows)
    # Files that were joined repeat their header.
    return Sheet(header, [row for row in padded if key(row[1][0]) != names[0] or list(map(key, row[1])) != names])


def _parsed(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    # Spaces after a closing quote are all that a strict reader should forgive.
    text = re.sub(rf'(?<=[^"]") +(?={delimiter}|$)', "", text, flags=re.MULTILINE)
    reader, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for row in reader:
            # Writing ="007" is how people keep Excel from dropping the zeros.
            if any(cells := [c[2:-1] if c.startswith('="') and c.endswith('"') else c for c in map(str.strip, row)]):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"Row {number} of {path} has a stray or unclosed quote. Put a whole value in quotes, and write a quote "
            'inside it as "".'
        ) from None


def _json_lines(path: Path, limit: int) -> Sheet:
    """Its keys are the header. A list or an object stays JSON."""

    def as_text(value: Any) -> str:
        return (
            "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        )

    records: list[tuple[int, dict[str, Any]]] = []
    for number, line in enumerate(read_text(path, limit).split("\n"), 1):
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if isinstance(record, dict):
            records.append((number, record))
        elif line.strip():
            raise UserError(
                f'Line {number} of {path} is no JSON object. Write each line as in {{"file_name": "1.jpg", "label": '
                '"rose"}.'
            )
    header = list(dict.fromkeys(name for _, record in records for name in record))
    rows = [(number, [as_text(record.get(name)) for name in header]) for number, record in records]
    return Sheet(header or None, [row for row in rows if any(row[1])])


def _workbook(path: Path, limit: int) -> dict[str, list[Row]]:
    """The visible sheets that hold anything."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_bytes(path, sum(part.file_size for part in archive.infolist()), limit // 4)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no value
            book = openpyxl.load_workbook(path, keep_links=False)
            formulas = [
                (s.title, c.coordinate) for s in _visible(book) for c in s._cells.values() if c.data_type == "f"
            ]
            book = openpyxl.load_workbook(path, data_only=True, keep_links=False) if formulas else book
    except (UserError, OSError):
        raise
    except Exception:  # openpyxl raises many kinds on a damaged file
        raise UserError(f"{path} is damaged, has a password, or is no workbook. Save it again as .xlsx.") from None
    for title, place in formulas:
        if (cell := book[title][place]).value is None and cell.data_type == "n":  # as a script writes them
            raise UserError(
                f"The formula in {place} of {path} was never worked out. Open and save it in a spreadsheet."
            )
    return {sheet.title: rows for sheet in _visible(book) if (rows := _rows(sheet))}


def _visible(book: Any) -> list[Any]:
    return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _rows(sheet: Any) -> list[Row]:
    texts: dict[int, dict[int, str]] = defaultdict(dict)
    # iter_rows would make every cell up to the last formatted one, which is often the millionth.
    for (row, column), cell in sheet._cells.items():
        if text := _shown(cell):
            texts[row][column] = text
    for merged in sheet.merged_cells.ranges:  # one label beside many rows is meant for each
        if text := texts.get(merged.min_row, {}).get(merged.min_col, ""):
            for row in filter(texts.__contains__, range(merged.min_row, merged.max_row + 1)):
                texts[row][merged.min_col] = text
    columns = sorted({column for cells in texts.values() for column in cells})
    return [(row, [texts[row].get(column, "") for column in columns]) for row in sorted(texts)]


def _shown(cell: Any) -> str:
    """As Excel shows it, where that tells one label from another."""
    match cell.value:
        case None:
            return ""
        case bool(truth):
            return str(truth).upper()
        case int(number) | float(number) if digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format):
            return f"{number:0{len(digits[0])}.{len(digits[2] or '')}f}"
        case float(number):
            return f"{number:.15g}"
        case datetime() as moment:
            return moment.isoformat(" ").removesuffix(" 00:00:00")
    return str(cell.value).strip()
