"""The user's own names for classes whose labels are codes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from cbmflow import limits
from cbmflow.data.sheets import is_table, key, read_sheet, read_text, tidied
from cbmflow.errors import UserError

_FORMAT = 'Write a label and its name on each line, as in "n01440764,tench".'
_COLUMNS = ("label", "id", "code", "class", "classid", "folder", "index", "wnid"), ("name", "classname", "labelname")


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
    def places(cells: list[str], among: tuple[str, ...]) -> list[int]:
        found = [at for at, cell in enumerate(cells) if key(cell) in among]
        return [at for at in found if key(cells[at]) == among[0]] or found

    sheet = read_sheet(path, lambda cells: all(places(cells, among) for among in _COLUMNS), limits.LIST_BYTES)
    columns = [at for among in _COLUMNS for at in places(sheet.header or [], among)]
    for _, cells in sheet.rows:
        pair = [cells[at] for at in columns] or list(filter(None, cells))
        if len(pair) > 2:
            raise UserError(f"data.names {path} does not show which columns to use. Head them 'label' and 'name'.")
        if len(pair) == 2:
            yield pair[0], pair[1]


def _from_lines(path: Path) -> Iterator[tuple[str, str]]:
    """ImageNet's lists have this form, some with the quotes and commas of a Python dict."""
    for line in read_text(path, limits.LIST_BYTES).splitlines():
        if pair := re.fullmatch(r"([^\s,;:=]++)[\s,;:=-]+(.+)", line.strip("{}, \t")):
            yield pair[1].strip("'\""), pair[2].strip("'\"")


def _from_json(path: Path) -> Iterator[tuple[str, str]]:
    try:
        names = json.loads(read_text(path, limits.LIST_BYTES))
    except (ValueError, RecursionError):
        names = None
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else [])
    if not pairs or not all(isinstance(name, str) for _, name in pairs):
        raise UserError(f'data.names {path} is not JSON with a name for each label. Write it as {{"0": "tench"}}.')
    return ((str(label), name) for label, name in pairs)
