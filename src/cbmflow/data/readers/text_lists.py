"""Lists without a header, which have a path and perhaps a label on each line."""

import re
from collections.abc import Callable
from pathlib import Path

from cbmflow import limits
from cbmflow.data.sheets import Row, Sheet, read_text
from cbmflow.data.walking import DICOM_SUFFIXES, IMAGE_SUFFIXES

_SUFFIXES = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES | DICOM_SUFFIXES)))
NAMES_AN_IMAGE = re.compile(rf"(?:{_SUFFIXES})\b", re.IGNORECASE)
_UP_TO_THE_EXTENSION = re.compile(rf"(.+?(?:{_SUFFIXES}))\"?(?:[\s,;]+(.*))?", re.IGNORECASE)
_SPLITS_BY_ID = "train_test_split.txt"
_LINES_TRIED = 20


def _lines(path: Path) -> list[tuple[int, str]]:
    lines = (line.strip().strip(",;").strip() for line in read_text(path, limits.TABLE_BYTES).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]


def _first_word(line: str) -> list[str]:
    return [*re.split(r"[\s,;]+", line, maxsplit=1), ""][:2]


def _path_first(line: str) -> list[str]:
    found = _UP_TO_THE_EXTENSION.fullmatch(line)
    path, label = (found[1], found[2] or "") if found else _first_word(line)
    # The corners of a box may follow the label.
    return [path.strip('"'), re.sub(r"(?<=\S)(\t\d+){4}$", "", label).strip('"')]


def _path_last(line: str) -> list[str]:
    return _first_word(line)[::-1]


def read_list(path: Path, is_image: Callable[[str], bool]) -> Sheet | None:
    """With the header path and label, or just path. None if its lines name no images."""
    lines = _lines(path)
    tried = [line for _, line in lines[:: max(1, len(lines) // _LINES_TRIED)]]

    def fit(cut: Callable[[str], list[str]]) -> tuple[int, int]:
        paths = [cut(line)[0] for line in tried]
        return sum(map(is_image, paths)), sum(bool(NAMES_AN_IMAGE.search(path)) for path in paths)

    ways: list[Callable[[str], list[str]]] = [_path_first, lambda line: [line, ""]]
    numbered = [rest for first, rest in map(_first_word, tried) if first.isdecimal() and NAMES_AN_IMAGE.search(rest)]
    if len(numbered) > len(tried) / 2:
        ways.insert(0, _path_last)  # "1 moss/1.jpg" also reads as one path
    if max(fit(cut := max(ways, key=fit))) <= len(tried) / 2:
        return None
    rows: list[Row] = [(number, cut(line)) for number, line in lines]
    while rows and not is_image(rows[0][1][0]) and not NAMES_AN_IMAGE.search(rows[0][1][0]):
        del rows[0]  # a title or a header
    labels = [cells[1] for _, cells in rows]
    if cut is _path_last and len(set(labels)) == len(labels):
        return _with_splits_by_id(path, rows)
    if sum(map(bool, labels)) > len(labels) / 2:
        return Sheet(["path", "label"], rows)
    return Sheet(["path"], [(number, cells[:1]) for number, cells in rows])


def _with_splits_by_id(path: Path, rows: list[Row]) -> Sheet:
    """Each line has an id before its path. As in CUB and NABirds, a list beside it may mark training ids with 1."""
    beside = path.with_name(_SPLITS_BY_ID)
    flags = (
        {cells[0]: cells[1] for _, line in _lines(beside) if (cells := _first_word(line))} if beside.is_file() else {}
    )
    if set(flags.values()) != {"0", "1"} or any(cells[1] not in flags for _, cells in rows):
        return Sheet(["path"], [(number, cells[:1]) for number, cells in rows])
    split_of = {"1": "train", "0": "test"}
    return Sheet(["path", "split"], [(number, [cells[0], split_of[flags[cells[1]]]]) for number, cells in rows])
