"""Tell a list's entries from its title, headings, bullets and row numbers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from cbmflow.data.sheets import key

_BULLET = re.compile(r"^([-*+\u2022\u2013]|\(?\d+(\.\d+)*[.)])\s+")
_NUMBER = re.compile(r"#?(\d+)(?:\s*[-\u2013:,;]\s+|[,;]|\s+)(?=\S)")
_RULED = re.compile(r"[-=_~*]{3,}")
_MARKED_UP = re.compile(r"\[.+\]|([-=_~*]{2,}).+\1")
_TITLE_WORDS = "concepts?|list|attributes|features|traits|terms|phrases|descriptors|version|v[0-9]+|(19|20)[0-9][0-9]"
_TITLE = re.compile(
    rf"(?=[A-Z])(?!An? )(?i:.*\b({_TITLE_WORDS})\b.*)|(?i:.*\b(vocabulary|glossary|concept list|draft [0-9]+)\b.*)"
    r"|(?i:attributes?|features?|phrases?|terms?|names?)|sep=.?"
)
_TITLE_LINES = 3
_SURELY_NUMBERED = 5


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    opens: bool = False
    """Whether it is the first of a paragraph."""
    is_underlined: bool = False
    is_item: bool = False
    """Whether it had a bullet or a number."""

    @property
    def is_capitalised(self) -> bool:
        """As a heading is, and not as "A red roof"."""
        return self.text[0].isupper() and not re.match("An? ", self.text)


def is_title(text: str) -> bool:
    """By its words, if it comes first."""
    return bool(_TITLE.fullmatch(text))


def without_bullet(text: str) -> str:
    """Nothing is left of a comment or a ruled line."""
    return _BULLET.sub("", text) if key(text) and not text.startswith("#") else ""


def outline(rows: Iterable[tuple[int, str]]) -> list[Line]:
    """From lines after their numbers, without bullets and row numbers."""
    lines: list[Line] = []
    for number, text in rows:
        follows = bool(lines) and lines[-1].number == number - 1
        if bare := without_bullet(text):
            lines.append(Line(number, bare, opens=not follows, is_item=bare != text))
        elif follows and _RULED.fullmatch(text):
            lines[-1] = replace(lines[-1], is_underlined=True)
    return _without_row_numbers(lines)


def _without_row_numbers(lines: list[Line]) -> list[Line]:
    """Most lines must have one, in rising order, so that "2 wings" stays as it is."""
    found = {line: number for line in lines if not line.is_item and (number := _NUMBER.match(line.text))}
    numbers, texts = [int(number[1]) for number in found.values()], {n.string[n.end() :] for n in found.values()}
    if len(found) < len(lines) / 2 or len(texts) <= len(found) / 2 or not found:
        return lines
    steps = [after - before for before, after in pairwise(numbers)]
    counts_up = bool(steps) and numbers[0] <= 1 and steps.count(1) >= len(steps) / 2
    if not counts_up and (len(numbers) < _SURELY_NUMBERED or min(steps) < 1):
        return lines
    return [
        replace(line, text=line.text[found[line].end() :], is_item=True) if line in found else line for line in lines
    ]


def headings(lines: Sequence[Line]) -> set[Line]:
    """With the title."""
    found = _title(lines)
    lines = [line for line in lines if line not in found]
    found |= _marked_headings(lines)
    if sum(line.is_item for line in lines) >= len([line for line in lines if line not in found]) / 2:
        return found | _above_items(lines)
    rest = [line for line in lines if line not in found]
    return found | _capitalised_headings(rest, has_headings=len(rest) < len(lines), has_title=bool(found))


def _title(lines: Sequence[Line]) -> set[Line]:
    """The first line, by its words or as it stands apart. Other capitalised lines may follow before the first gap."""
    if len(lines) < 2 or lines[0].is_item:
        return set()
    size = next((place for place, line in enumerate(lines[1:], 1) if line.opens), 0)
    if is_title(lines[0].text):
        is_block = 0 < size <= _TITLE_LINES and all(line.is_capitalised or is_title(line.text) for line in lines[:size])
        has_subtitle = is_block and not any(line.is_capitalised for line in lines[size:] if not line.opens)
        return set(lines[: size if has_subtitle else 1])
    stands_apart = size == 1 and sum(line.opens for line in lines[1:]) < len(lines) - 1
    return {lines[0]} if stands_apart and lines[0].is_capitalised else set()


def _marked_headings(lines: Sequence[Line]) -> set[Line]:
    found = set[Line]()
    marked_up = [line for line in lines if _MARKED_UP.fullmatch(line.text.removesuffix(":"))]
    in_capitals = [line for line in lines[:-1] if line.text.isupper() and (line.opens or len(line.text) > 4)]
    for some in (marked_up, in_capitals):
        if len(some) <= len(lines) / 2:
            found.update(line for line in some if not line.is_item)
    for line in lines:
        has_colon = line.text.endswith(":") and (line.opens or line.is_capitalised or bool(found))
        if has_colon or (line.is_underlined and line.opens):
            found.add(line)
    return found


def _above_items(lines: Sequence[Line]) -> set[Line]:
    """In a list of bullets or numbers, what has none and leads to some."""
    first = next((place for place, line in enumerate(lines) if line.is_item), 0)
    inner = (line for line, after in pairwise(lines) if after.is_item and (line.opens or line.is_capitalised))
    return {*lines[:first], *(line for line in inner if not line.is_item)}


def _capitalised_headings(lines: Sequence[Line], has_headings: bool, has_title: bool) -> set[Line]:
    """In a list that is otherwise in lower case, those that open its paragraphs, or its first line and the like."""
    capitalised = [line for line in lines if line.text[0].isupper()]
    if has_headings or not capitalised or len(capitalised) > len(lines) / 3:
        return set()
    leads = {line for line, after in pairwise(lines) if line.is_capitalised and after.text[0].islower()}
    opening = {line for line, after in pairwise(lines) if line in leads and line.opens and not after.opens}
    if len(opening) > 1 or opening == set(capitalised):
        return opening
    is_alone = len(capitalised) == 1 and not has_title
    are_short = len(capitalised) > 1 and all(len(line.text.split()) <= 2 for line in capitalised)
    return leads if lines[0] in leads and len(leads) == len(capitalised) and (is_alone or are_short) else set()
