"""A user's own concepts: lines of text, a column of a spreadsheet, or JSON with a list for each class."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cbmflow import limits
from cbmflow.concepts.sources import Concept, merged
from cbmflow.data.sheets import is_table, key, read_sheet, read_text, tidied
from cbmflow.errors import UserError

_HEADERS = ("concept", "concepts")
_TITLE = re.compile(r".*\bconcepts\b.*|concept( list)?|sep=.", re.IGNORECASE)
_BULLET = re.compile(r"^([-*\u2022\u2013]|\d+[.)]) ")


def matching(path: Path) -> list[Path]:
    """The file itself or, if there is none and its name has a * or a ?, those that the name matches."""
    return [path] if path.exists() else sorted(path.parent.glob(path.name)) if re.search(r"[*?]", path.name) else []


def read_file(path: Path) -> list[Concept]:
    return merged(concept for file in matching(path) or [path] for concept in _read_one(file))


def _read_one(path: Path) -> list[Concept]:
    read = _from_table if is_table(path) else _from_json if path.suffix.lower() == ".json" else _from_lines
    labels: dict[str, set[str]] = defaultdict(set)
    try:
        for text, label in read(path):
            if key(text):
                labels[tidied(text)].add(label)
            limits.check_concepts(len(labels), f"concepts.file {path}", "Shorten the list.")
    except OSError as error:
        raise UserError(
            f"Cannot read concepts.file {path}: {error.strerror}. Give a text file with one concept a line, or use "
            "--set concepts.file=null to ask an LLM."
        ) from None
    if not labels:
        raise UserError(f"concepts.file {path} holds no concept. Write one a line, such as 'a long green stem'.")
    return [Concept(text, ["file"], sorted(some - {""})) for text, some in labels.items()]


def _from_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Without comments, headings that end in a colon, a title, bullets, and what a spreadsheet puts around a cell."""
    first = after_gap = True
    for number, typed in enumerate(read_text(path, limits.LIST_BYTES).splitlines(), 1):
        line = _BULLET.sub("", typed.strip().strip("\t;, ").replace("\t", ";"))
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', line):
            line = quoted[1].replace('""', '"')
        if not key(line) or line.startswith("#"):
            after_gap = True
            continue
        heading = (
            (after_gap and line.endswith(":")) or line.casefold() in _HEADERS or (first and _TITLE.fullmatch(line))
        )
        first = after_gap = False
        if heading:
            continue
        if ";" in line and not quoted:
            raise UserError(
                f"Line {number} of concepts.file {path} has a semicolon or a tab: '{typed:.80}'. Write one concept a "
                "line, or save a table as .csv with a column headed 'concept'."
            )
        yield line, ""


def _from_table(path: Path) -> Iterator[tuple[str, str]]:
    sheet = read_sheet(path, lambda cells: any(key(cell) in _HEADERS for cell in cells), limits.LIST_BYTES)
    names = list(map(key, sheet.header or []))
    for place, (number, cells) in enumerate(sheet.rows):
        if names:
            named = dict(zip(names, cells, strict=True))
            yield (
                named.get("concept") or named.get("concepts", ""),
                tidied(named.get("class") or named.get("label", "")),
            )
        elif (filled := list(filter(None, cells)))[0].startswith("#") or (not place and _TITLE.fullmatch(filled[0])):
            continue
        elif len(filled) > 1:
            raise UserError(
                f"Row {number} of concepts.file {path} has several cells: '{filled[0]:.60}' and '{filled[1]:.60}'. "
                "Write one concept a row, in quotes if it holds a comma, or head its column 'concept'."
            )
        else:
            yield filled[0], ""


def _from_json(path: Path) -> Iterator[tuple[str, str]]:
    try:
        lists = TypeAdapter(dict[str, list[str]]).validate_json(read_text(path, limits.LIST_BYTES))
    except ValidationError:
        raise UserError(
            f'concepts.file {path} is not JSON with a list for each class. Write it as {{"apple": ["a stem"]}}.'
        ) from None
    return ((line, label) for label, lines in lists.items() for line in lines)
