"""Read the user's own names for classes whose labels are codes."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbmflow import limits
from cbmflow.data.listing import whole_number
from cbmflow.data.naming import ClassNames, Reading
from cbmflow.data.sheets import is_table, key, read_sheet, read_text, tidied
from cbmflow.errors import UserError

_FORMAT = 'Write a label and its name on each line, as in "n01440764,tench".'
_COLUMNS = ("label", "id", "code", "class", "classid", "folder", "index", "wnid"), ("name", "classname", "labelname")
_HEADERS = {"name", "names", "class", "classes", "classname", "classnames", "label", "labels", "category", "categories"}
_ABOVE_A_HEADER = 5
_LABEL_FIRST = re.compile(r"([^\s,;:=]+?)[.)]?[\s,;:=]+(?:-\s+)?(.+)")
_NUMBER_LAST = re.compile(r"(.+?)[\s,;:=]+(-?\d+)")

Pairs = Sequence[tuple[str | None, str]]
"""One way to read a file: each name after its label, or after None if only its place gives that."""


def read_names(path: Path) -> ClassNames:
    """From a table, text or JSON."""
    read = _from_table if is_table(path) else _from_json if path.suffix.lower() == ".json" else _from_lines
    readings, problems = [], []
    try:
        for pairs in read(path):
            try:
                readings.append(_reading(path, pairs))
            except UserError as problem:
                problems.append(problem)
    except OSError as error:
        raise UserError(f"Cannot read data.names {path}: {error.strerror}. {_FORMAT}") from None
    if not (readings := [reading for reading in readings if reading.names]):
        raise problems[0] if problems else UserError(f"data.names {path} gives no name. {_FORMAT}")
    return ClassNames(readings, f"data.names {path}")


def _reading(path: Path, pairs: Pairs) -> Reading:
    names: dict[str, str] = {}
    for place, (typed, name) in enumerate(pairs):
        label, name = str(place) if typed is None else tidied(typed), tidied(name)
        if name and names.setdefault(label, name) != name:
            raise UserError(f"data.names {path} calls '{label}' both '{names[label]}' and '{name}'. Keep one.")
    return Reading(names, in_order=any(label is None for label, _ in pairs))


def _in_order(names: list[str]) -> Pairs:
    """Without a header and what stands above it. Row numbers alone are no names."""
    above = names[:_ABOVE_A_HEADER]
    names = names[next((at + 1 for at, name in enumerate(above) if key(name) in _HEADERS), 0) :]
    is_counting = any(names == [str(start + place) for place in range(len(names))] for start in (0, 1))
    return [] if is_counting else [(None, name) for name in names]


def _are_codes(texts: Sequence[str], among: int) -> bool:
    """Whether most of `among` rows have a code of their own. The rest may be a title or a header."""
    return len({text for text in texts if re.search(r"\d", text)}) > among / 2


def _are_numbers(texts: Sequence[str]) -> bool:
    return len({whole_number(text) for text in texts} - {None}) > len(texts) / 2


def _from_table(path: Path) -> Iterator[Pairs]:
    def places(cells: list[str], among: tuple[str, ...]) -> list[int]:
        found = [at for at, cell in enumerate(cells) if key(cell) in among]
        return [at for at in found if key(cells[at]) == among[0]] or found

    sheet = read_sheet(path, lambda cells: all(places(cells, among) for among in _COLUMNS), limits.LIST_BYTES)
    if sheet.header:
        label_places, name_places = (places(sheet.header, among) for among in _COLUMNS)
        if len(name_places) > 1:
            raise UserError(f"data.names {path} has several columns of names. Head the right one 'name'.")
        yield from ([(cells[at], cells[name_places[0]]) for _, cells in sheet.rows] for at in label_places)
        return
    rows = [filled for _, cells in sheet.rows if not (filled := list(filter(None, cells)))[0].startswith("#")]
    width = max(map(len, rows), default=0)
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    words = [column for column in columns if not _are_numbers(column)]
    if width == 1:
        yield _in_order(list(columns[0]))
    elif width == 2 and words != columns[:1]:
        yield list(zip(*columns, strict=True))
    elif len(names := [column for column in words if len(words) == 1 or not _are_codes(column, len(column))]) == 1:
        yield from (list(zip(column, names[0], strict=True)) for column in columns if column is not names[0])
        if width == 2:  # the names may be numbers, as of routes or years
            yield list(zip(*columns, strict=True))
    elif width:
        raise UserError(f"data.names {path} does not show which columns to use. Head them 'label' and 'name'.")


def _from_lines(path: Path) -> Iterator[Pairs]:
    """ImageNet's lists have these forms, some with the quotes and commas of a Python dict."""
    lines = [line.strip("{}[],; \t\xa0") for line in read_text(path, limits.LIST_BYTES).splitlines()]
    lines = [re.sub(r"^[-*\u2022]\s+", "", line) for line in lines if key(line) and not line.startswith("#")]

    def cut(pattern: re.Pattern[str], texts: list[str]) -> list[tuple[str, str]]:
        return [(found[1].strip("'\""), found[2].strip("'\"")) for found in map(pattern.fullmatch, texts) if found]

    keyed = cut(_LABEL_FIRST, lines)
    if _are_codes([label for label, _ in keyed], len(lines)):
        coded = [pair for pair in keyed if re.search(r"\d", pair[0])]
        inner = cut(_LABEL_FIRST, [rest for _, rest in coded])
        if len(inner) == len(coded) > 1 and all(re.fullmatch(r"[a-z]?\d+", code) for code, _ in inner):
            yield [(label, name) for (label, _), (_, name) in zip(coded, inner, strict=True)]
            yield inner
            return
        yield keyed
        if _are_numbers([label for label, _ in keyed]):
            return
        if not all(whole_number(rest) is not None for _, rest in coded):
            return
    else:
        yield keyed
    numbered = [(number, name) for name, number in cut(_NUMBER_LAST, lines)]
    first = min((int(number) for number, _ in numbered), default=None)
    if first in (0, 1) and len({name for _, name in numbered}) == len(numbered) > len(lines) / 2:
        yield numbered
    else:
        yield _in_order([line.strip("'\"") for line in lines])


def _from_json(path: Path) -> Iterator[Pairs]:
    try:
        document = json.loads(read_text(path, limits.LIST_BYTES))
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, dict):
        inner = (document.get(name) for name in ("id2label", "class_to_idx", "names", "classes", "labels"))
        document = next((part for part in inner if isinstance(part, list | dict)), document)
    entries: list[tuple[Any, Any]] = list(document.items()) if isinstance(document, dict) else []
    if isinstance(document, list):
        entries = [(None, value) for value in document]
    values = [value for _, value in entries]

    if values and all(isinstance(value, str) for value in values):
        yield entries
        if isinstance(document, dict) and _are_numbers(values):
            yield [(number, name) for name, number in entries]
    elif values and isinstance(document, dict) and all(whole_number(str(value)) is not None for value in values):
        yield [(str(number), name) for name, number in entries]
    elif values and all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], str) for pair in values):
        yield [(str(code), name) for code, name in values]
        if isinstance(document, dict):
            yield [(label, name) for label, (_, name) in entries]
    else:
        raise UserError(f'data.names {path} is not JSON with a name for each label. Write it as {{"0": "tench"}}.')
