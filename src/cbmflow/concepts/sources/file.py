"""A user's own concepts: lines of text, a column of a spreadsheet, or JSON with a list for each class."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cbmflow import limits
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.pool import Concept, Pool, merged
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.data.sheets import is_table, key, read_sheet, read_text, tidied
from cbmflow.errors import UserError

_HEADERS = ("concept", "concepts")
_TITLE = re.compile(r"(?=[A-Z])(?i:.*\bconcepts\b.*|concept list.*)|sep=.?")
_TITLE_LINES = 5
_BULLET = re.compile(r"^([-*\u2022\u2013]|\d+[.)])\s+")


def matching(path: Path) -> list[Path]:
    """The file itself or, if there is none and its name has a * or a ?, those that the name matches."""
    return [path] if path.exists() else sorted(path.parent.glob(path.name)) if re.search(r"[*?]", path.name) else []


class FileSource(ConceptSource):
    needs_class_names = False

    def is_on(self) -> bool:
        return bool(self.params.concepts.file)

    @cached_property
    def concepts(self) -> list[Concept]:
        return read_file(self.path_of(str(self.params.concepts.file)))

    def stamp(self) -> list[Concept]:
        return self.concepts

    def propose(self, classes: list[str], answers: Answers) -> Pool:
        return Pool(source="file", concepts=self.concepts)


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


def _bare(text: str) -> str:
    """Without a bullet. Nothing is left of a comment or a ruled line."""
    return _BULLET.sub("", text) if key(text) and not text.startswith("#") else ""


def _from_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Without a title, a header, headings that end in a colon, and what a spreadsheet puts around a cell."""
    lines = (_bare(line.strip().strip("\t;, ")) for line in io.StringIO(read_text(path, limits.LIST_BYTES)))
    top = list(islice(lines, _TITLE_LINES))
    start = next((at + 1 for at, line in enumerate(top) if key(line) in _HEADERS), 0)
    first, headed = not start, False
    for at, (above, line) in enumerate(pairwise(chain([""], top[start:], lines)), start):
        if not line:
            continue
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', line):
            line = quoted[1].replace('""', '"')
        if line.endswith(":") and (headed or not above):
            headed = True
        elif not quoted and (re.search("[;\t]", line) or any(key(cell) in _HEADERS for cell in line.split(","))):
            raise UserError(
                f"Line {at + 1} of concepts.file {path} looks like a row of a table: '{line:.80}'. Write one "
                "concept a line, or save a table as .csv with a column headed 'concept'."
            )
        elif not (first and _TITLE.fullmatch(line)):
            yield line, ""
        first = False


def _from_table(path: Path) -> Iterator[tuple[str, str]]:
    sheet = read_sheet(path, lambda cells: any(key(cell) in _HEADERS for cell in cells), limits.LIST_BYTES)
    names = list(map(key, sheet.header or []))
    for place, (number, cells) in enumerate(sheet.rows):
        filled = list(filter(None, cells))
        if sum(map(bool, names)) > 1:
            named = dict(zip(names, cells, strict=True))
            label = named.get("class") or named.get("label", "")
            yield _bare(named.get("concept") or named.get("concepts", "")), tidied(label)
        elif not _bare(filled[0]) or (not place and not names and _TITLE.fullmatch(filled[0])):
            continue
        elif len(filled) > 1 and not filled[0].isdigit():  # a number before it is the row's
            raise UserError(
                f"Row {number} of concepts.file {path} has several cells: '{filled[0]:.60}' and '{filled[1]:.60}'. "
                "Write one concept a row, in quotes if it holds a comma, or head the columns 'concept' and 'class'."
            )
        else:
            yield from ((_bare(text), "") for text in filled[len(filled) > 1 :])


def _from_json(path: Path) -> Iterator[tuple[str, str]]:
    try:
        lists = TypeAdapter(dict[str, list[str]]).validate_json(read_text(path, limits.LIST_BYTES))
    except ValidationError:
        raise UserError(
            f'concepts.file {path} is not JSON with a list for each class. Write it as {{"apple": ["a stem"]}}.'
        ) from None
    return ((line, label) for label, lines in lists.items() for line in lines)
