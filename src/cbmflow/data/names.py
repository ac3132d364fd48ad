"""The user's own names for classes whose labels are codes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from cbmflow import limits
from cbmflow.data.sheets import is_table, key, read_sheet, read_text, tidied
from cbmflow.errors import UserError

_FORMAT = 'Write a label and its name on each line, as in "n01440764,tench".'
_LABEL_COLUMNS = {"label", "id", "code", "class", "classid", "folder", "index", "wnid"}
_NAME_COLUMNS = {"name", "classname", "labelname"}


def read_names(path: Path) -> dict[str, str]:
    """By label. From a table of two columns, text with a label first on each line, or JSON."""
    read = _from_table if is_table(path) else _from_json if path.suffix.lower() == ".json" else _from_lines
    try:
        pairs = [(tidied(label), tidied(name)) for label, name in read(path)]
    except OSError as error:
        raise UserError(f"Cannot read data.names {path}: {error.strerror}. {_FORMAT}") from None
    names: dict[str, str] = {}
    for label, name in pairs:
        if name and names.setdefault(label, name) != name:
            raise UserError(f"data.names {path} calls '{label}' both '{names[label]}' and '{name}'. Keep one.")
    if not names:
        raise UserError(f"data.names {path} gives no name. {_FORMAT}")
    return names


def _from_table(path: Path) -> Iterator[tuple[str, str]]:
    def place(cells: list[str], among: set[str]) -> int | None:
        return next((at for at, cell in enumerate(cells) if key(cell) in among), None)

    def is_header(cells: list[str]) -> bool:
        return None not in (place(cells, _LABEL_COLUMNS), place(cells, _NAME_COLUMNS))

    sheet = read_sheet(path, is_header, limits.LIST_BYTES)
    for number, cells in sheet.rows:
        if sheet.header:
            yield cells[place(sheet.header, _LABEL_COLUMNS) or 0], cells[place(sheet.header, _NAME_COLUMNS) or 0]
        elif len(filled := list(filter(None, cells))) > 2:
            raise UserError(f"Row {number} of data.names {path} has more than two cells. Head two 'label' and 'name'.")
        elif len(filled) == 2:
            yield filled[0], filled[1]


def _from_lines(path: Path) -> Iterator[tuple[str, str]]:
    """ImageNet's lists have this form."""
    for line in read_text(path, limits.LIST_BYTES).splitlines():
        if pair := re.fullmatch(r"([^\s,;:=]+)[\s,;:=]+(.+)", line.strip()):
            yield pair[1], pair[2]


def _from_json(path: Path) -> Iterator[tuple[str, str]]:
    try:
        names = json.loads(read_text(path, limits.LIST_BYTES))
    except (ValueError, RecursionError):
        names = None
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else [])
    if not pairs or not all(isinstance(name, str) for _, name in pairs):
        raise UserError(f'data.names {path} is not JSON with a name for each label. Write it as {{"0": "tench"}}.')
    return ((str(label), name) for label, name in pairs)
