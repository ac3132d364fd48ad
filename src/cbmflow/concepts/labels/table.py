"""Read the table of concepts.labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cbmflow import limits
from cbmflow.concepts.labels.known import NO, OPEN, YES
from cbmflow.concepts.patterns import is_pattern
from cbmflow.data.listing import SPLIT_NAMES
from cbmflow.data.readers.table_columns import USUAL_NAMES
from cbmflow.data.sheets import key, read_sheet, tidied
from cbmflow.errors import UserError
from cbmflow.params import DataParams
from cbmflow.prose import quoted

_FLAGS = {
    **dict.fromkeys(("1", "yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "sí", "si", "verdadero", "vero"), YES),
    "present": YES,
    "absent": NO,
    **dict.fromkeys(("0", "no", "n", "false", "f", "nein", "falsch", "non", "faux", "falso"), NO),
}
_UNANSWERED = {"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "unknown", "unsure", "can't tell"}
_NO_CONCEPT = re.compile(
    r"|id|(class|label|category)(id|name)|index|unnamed\d*|notes?|comments?|date|annotator|labell?er|reviewer"
)
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_MOST_CATEGORIES = 30


@dataclass
class LabelTable:
    file: Path
    paths: list[str]
    marks: dict[str, str] = field(default_factory=dict)
    """For each concept, a character for each row."""
    alternatives: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_label_table(path: Path, classes: Collection[str], data: DataParams) -> LabelTable:
    """It may be the data's own table. A column of classes is never read, as no class may train a concept."""
    if not path.is_file():
        raise UserError(f"concepts.labels is {path}, which is no file. Give a table, or unset that setting.")
    names_of_paths = [key(name) for name in ("path", data.image or "path", *USUAL_NAMES["image"])]
    sheet = read_sheet(path, lambda cells: not set(names_of_paths).isdisjoint(map(key, cells)), limits.TABLE_BYTES)
    if not sheet.header:
        raise UserError(f"{path} has no column 'path'. Give it a header such as: path,a red wing,a long tail")
    keys = list(map(key, sheet.header))
    place = keys.index(next(name for name in names_of_paths if name in keys))
    rows = [(number, cells) for number, cells in sheet.rows if cells[place]]
    table, left_out = LabelTable(path, [cells[place] for _, cells in rows]), []
    reserved = {name for names in USUAL_NAMES.values() for name in names}
    reserved |= {key(name) for name in (data.image, data.label, data.group, data.split) if name}
    for at, name in enumerate(tidied(name.replace("_", " ")) for name in sheet.header):
        if keys[at] in ("concept", "attribute") and len(set(table.paths)) < len(table.paths):
            raise UserError(f"{path} has a row for each answer. Give each image one row, and each concept a column.")
        if keys[at] in reserved or _NO_CONCEPT.fullmatch(keys[at]) or name.lower().endswith(" id"):
            continue
        if keys.count(keys[at]) > 1:
            raise UserError(f"{path} has two columns '{name}'. Rename or remove one.")
        if is_pattern(name):
            raise UserError(f"In {path}, '{name}' is how patterns are named. Head the column with what can be seen.")
        if not _read_column(table, name, [(number, cells[at]) for number, cells in rows], set(map(key, classes))):
            left_out.append(name)
    if not table.marks:
        raise UserError(f"{path} has no answer. Beside 'path', give each concept a column of 1, 0 or blank.")
    limits.check_concepts(len(table.marks), str(path), "Remove some columns.")
    if left_out:
        table.notes.append(f"In {path.name}, {quoted(left_out)} holds neither yes and no nor a few categories.")
    if lopsided := [name for name, marks in table.marks.items() if YES not in marks or NO not in marks]:
        table.notes.append(
            f"In {path.name}, {quoted(lopsided)} lacks a yes or a no, so it teaches nothing. A blank is no answer."
        )
    return table


def _plain(cell: str) -> str:
    text = tidied(unicodedata.normalize("NFKC", cell)).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return re.sub(r"(?<=^[01])([.,]0+)?(e[+-]?0+)?$", "", text.removesuffix("."))


def _read_column(table: LabelTable, name: str, cells: Sequence[tuple[int, str]], classes: set[str]) -> bool:
    """Adds its concepts to `table`. False, if it holds something else."""
    plain = {cell: _plain(cell) for cell in {cell for _, cell in cells}}
    values = [plain[cell] for _, cell in cells]
    counts = Counter(value for value in values if value not in _UNANSWERED)
    odd = {value for value in counts if value not in _FLAGS}
    if not odd - {"none"} and (counts.keys() - odd):
        table.marks[name] = "".join(_FLAGS.get(value, OPEN) for value in values)
        return True
    are_numbers = all(map(_NUMBER.fullmatch, odd))
    flags = sum(counts[value] for value in counts.keys() - odd)
    if 2 * flags > counts.total() or (flags and are_numbers and len(counts) <= _MOST_CATEGORIES):
        number, cell = next((number, cell) for number, cell in cells if plain[cell] in odd)
        raise UserError(
            f"Row {number} of {table.file} has '{cell:.40}' under '{name}', which is neither yes nor no. Write 1, 0 or "
            "nothing there. If the column holds categories, write each as a word."
        )
    if 2 * len({*classes, *SPLIT_NAMES}.intersection(map(key, counts))) >= len(counts):  # or it is empty
        return True
    if are_numbers or not 1 < len(counts) <= min(_MOST_CATEGORIES, counts.total() - 1):
        return False
    concepts = {value: f"{name}: {value.replace('_', ' ')}" for value in sorted(counts)}
    for category, concept in concepts.items():
        table.marks[concept] = "".join(YES if v == category else NO if v in counts else OPEN for v in values)
        table.alternatives[concept] = [other for other in concepts.values() if other != concept]
    return True
