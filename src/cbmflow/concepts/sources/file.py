"""A user's own concepts: lines of text, a column of a spreadsheet, or JSON."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cbmflow import limits
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.pool import Concept, Pool, merged
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.concepts.sources.outline import Line, headings, is_title, outline, without_bullet
from cbmflow.data.sheets import Row, is_table, key, read_sheet, read_text, tidied
from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.prose import quoted

_HEADERS = ("concept", "concepts")
_ABOVE_A_HEADER = 5
_REPEATS = 10
_IN_QUOTES = re.compile(r'((?:[-*\u2022\u2013]\s+|\d+[.):]?[\s,;]+)?)"((?:[^"]|"")*)"')
_JSON: TypeAdapter[dict[str, list[str]] | list[str]] = TypeAdapter(dict[str, list[str]] | list[str])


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


def _entries(path: Path, rows: Iterable[tuple[int, str]]) -> list[Line]:
    """Without a header and what stands above it, a title and headings. One that was guessed at is named."""
    lines = outline(_within_the_limit(path, rows))
    start = next((at + 1 for at, line in enumerate(lines[:_ABOVE_A_HEADER]) if key(line.text) in _HEADERS), 0)
    passed_over = headings(lines[start:])
    if guessed := [line.text for line in lines if line in passed_over and not line.text.endswith(":")]:
        log.warning(
            "In %s, taking %s for a title or heading. If that is wrong, give the concepts as a JSON list.",
            path.name,
            quoted(guessed),
        )
    return [line for line in lines[start:] if line not in passed_over]


def _within_the_limit(path: Path, rows: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    seen = set()
    for count, (number, text) in enumerate(row for row in rows if row[1]):
        seen.add(text)
        limits.check_concepts(max(len(seen), count // _REPEATS), f"concepts.file {path}", "Shorten the list.")
        yield number, text


def _from_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Also without what a spreadsheet puts around a cell."""
    lines = enumerate(io.StringIO(read_text(path, limits.LIST_BYTES)), 1)
    in_quotes = set()

    def unquoted(number: int, text: str) -> str:
        if not (inner := _IN_QUOTES.fullmatch(text)):
            return text
        in_quotes.add(number)
        return inner[1] + inner[2].replace('""', '"').strip()

    for line in _entries(path, ((number, unquoted(number, text.strip().strip("\t;, "))) for number, text in lines)):
        if line.number not in in_quotes and (
            re.search("[;\t]", line.text) or any(key(cell) in _HEADERS for cell in line.text.split(","))
        ):
            raise UserError(
                f"Line {line.number} of concepts.file {path} looks like a row of a table: '{line.text:.80}'. Write one "
                "concept a line, or save a table as .csv with a column headed 'concept'."
            )
        yield line.text, ""


def _from_table(path: Path) -> Iterator[tuple[str, str]]:
    sheet = read_sheet(path, lambda cells: any(key(cell) in _HEADERS for cell in cells), limits.LIST_BYTES)
    names = list(map(key, sheet.header or []))
    if sum(map(bool, names)) < 2:
        yield from ((line.text, "") for line in _entries(path, _single_cells(path, sheet.rows)))
        return
    for _, cells in sheet.rows:
        named = dict(zip(names, cells, strict=True))
        concept = without_bullet(named.get("concept") or named.get("concepts", ""))
        if not concept.endswith(":"):
            yield concept, tidied(named.get("class") or named.get("label", ""))


def _single_cells(path: Path, rows: Sequence[Row]) -> Iterator[tuple[int, str]]:
    """A number before a cell is its row's, and stands as a bullet."""
    for place, (number, cells) in enumerate(rows):
        filled = list(filter(None, cells))
        if len(filled) == 1 or not without_bullet(filled[0]):
            yield number, filled[0]
        elif re.fullmatch(r"\d+[.)]?", filled[0]):
            yield from ((number, f"- {bare}") for text in filled[1:] if (bare := without_bullet(text)))
        elif place or not is_title(filled[0]):
            raise UserError(
                f"Row {number} of concepts.file {path} has several cells: '{filled[0]:.60}' and '{filled[1]:.60}'. "
                "Write one concept a row, in quotes if it holds a comma, or head the columns 'concept' and 'class'."
            )


def _from_json(path: Path) -> Iterator[tuple[str, str]]:
    try:
        lists = _JSON.validate_json(read_text(path, limits.LIST_BYTES))
    except ValidationError:
        raise UserError(
            f'concepts.file {path} is not JSON with a list for each class, or one list. Write it as {{"apple": '
            '["a stem"]} or ["a stem"].'
        ) from None
    for label, lines in lists.items() if isinstance(lists, dict) else [("", lists)]:
        yield from ((line, "" if key(label) in _HEADERS else label) for line in lines)
