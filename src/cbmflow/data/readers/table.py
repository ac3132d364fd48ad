"""Images listed in a CSV, TSV or xlsx file, with their labels and perhaps splits, groups and more."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cbmflow import limits
from cbmflow.data.listing import SPLIT_NAMES, ListedImage, Listing, printable
from cbmflow.data.readers.base import DataSource, Reader
from cbmflow.data.readers.table_columns import NoTable, Table, read_table
from cbmflow.data.readers.table_paths import Lookup
from cbmflow.data.sheets import SUFFIXES, is_table, tidied
from cbmflow.data.walking import children
from cbmflow.errors import UserError
from cbmflow.params import DataParams

_FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"}
_LEAST_LETTERS = 3
"""In shorter labels, such as A and a, the case may be the very difference."""

NumberedRows = list[tuple[int, ListedImage]]


def _text(cell: str) -> str:
    return "" if cell in _FORMULA_ERRORS else tidied(cell)


def _rows(table: Table, lookup: Lookup) -> tuple[NumberedRows, NumberedRows, dict[str, dict[str, str]]]:
    """The rows whose file is there; those whose file is not; and each further column's values, by path."""
    present: NumberedRows = []
    missing: NumberedRows = []
    further = table.further()
    columns: dict[str, dict[str, str]] = {name: {} for name in further}
    for number, cells in table.rows:
        if any("\n" in cells[place] for place in table.roles.values()):
            raise UserError(f"A value in row {number} of {table.path} runs over several lines. Check its quotes.")
        typed = table.cell(cells, "image")
        file = lookup.find(typed)
        path = printable(os.path.relpath(file, lookup.base)) if file else typed[:300] or f"row {number}"
        label, split, group = (_text(table.cell(cells, role)) for role in ("label", "split", "group"))
        found = ListedImage(file or lookup.base, path, label, split.lower() or None, cohort=group.casefold())
        (present if file else missing).append((number, found))
        for name, place in further.items() if file else ():
            columns[name][path] = _text(cells[place])
    return present, missing, {name: values for name, values in columns.items() if any(values.values())}


def _stray(table: Table, missing: NumberedRows) -> dict[str, str]:
    return {found.path: f"no such file, in row {number} of {printable(table.path.name)}" for number, found in missing}


def _not_found(table: Table, lookup: Lookup, missing: NumberedRows, what: str, otherwise: str = "") -> UserError:
    number, found = missing[0]
    fix = "If they start from another folder, name it with --set data.folder=FOLDER."
    if re.match(r"[A-Za-z]:[\\/]|[\\/]|\w+://", found.path):
        fix = "Write them from that folder, as in daisy/1.jpg."
    return UserError(
        f"In {table.path}, {what} lead to no file, such as '{found.path}' in row {number}. Paths are read from "
        f"{lookup.base}. {fix}{otherwise}"
    )


def scan_table(table: Table, lookup: Lookup, params: DataParams, named: Collection[str]) -> Listing:
    """The labels among the `named` are taken as they are spelled."""
    limits.check_classes(len({table.cell(cells, "label").casefold() for _, cells in table.rows} - {""}))
    present, missing, columns = _rows(table, lookup)
    stray = _stray(table, missing) | {found.path: "no label" for _, found in present if not found.label}
    _check_labelled(table, present, params.max_skipped)
    present, missing = ([row for row in rows if row[1].label] for rows in (present, missing))
    _check_present(table, lookup, present, missing, params.max_skipped)
    present = _with_splits(table, present)
    _check_groups(table, present)
    spelling = _spellings(table, present, named)
    images = dict.fromkeys(replace(found, label=spelling[found.label]) for _, found in present)
    listing = Listing(table.path, sorted(images, key=lambda f: f.path.split("/")), stray, [], columns, len(missing))
    if len(listing.classes) < 2:
        raise UserError(
            f"Found {len(listing.classes)} class(es) in the column '{table.header[table.roles['label']]}' of "
            f"{table.path}. A classifier needs rows of two or more."
        )
    named_at = {place: name for name, place in table.further().items() if name in columns}
    listing.grouped_by = named_at.get(table.roles.get("group", -1))
    listing.notes = _notes(table, present, spelling, list(columns))
    return listing


def any_rows(table: Table, lookup: Lookup) -> Listing:
    """Every row, whatever its split. Its label is empty if it has none."""
    present, missing, columns = _rows(table, lookup)
    if missing and not present:
        raise _not_found(table, lookup, missing, "all paths")
    images = dict.fromkeys(replace(found, split=None, cohort="") for _, found in present)
    return Listing(table.path, list(images), _stray(table, missing), [], columns)


def _check_present(table: Table, lookup: Lookup, present: NumberedRows, missing: NumberedRows, most: float) -> None:
    if len(missing) > most * (total := len(present) + len(missing)) or (missing and not present):
        otherwise = " To train without them, raise data.max_skipped." if present else ""
        raise _not_found(table, lookup, missing, f"{len(missing)} of {total} paths", otherwise)
    # One such row may be a footer. More are a class, which must not vanish.
    labels = {found.label.casefold() for _, found in present}
    for label, count in Counter(found.label for _, found in missing).items():
        if count > 1 and label.casefold() not in labels:
            rows = [row for row in missing if row[1].label == label]
            raise _not_found(table, lookup, rows, f"all paths of '{label}'")


def _check_labelled(table: Table, rows: NumberedRows, most: float) -> None:
    """A split may have no labels at all, as a competition's test split has none."""
    labelled = {found.split for _, found in rows if found.label}
    blank = [number for number, found in rows if not found.label and found.split in labelled]
    if len(blank) > most * len(rows):
        raise UserError(
            f"{len(blank)} of {len(rows)} rows of {table.path} have no label, such as row {blank[0]}. Fill in each "
            "row's label, or raise data.max_skipped to train without them."
        )


def _with_splits(table: Table, rows: NumberedRows) -> NumberedRows:
    """If no row says train, those that say nothing are."""
    if not any(found.split for _, found in rows):
        return rows
    says_train = any(SPLIT_NAMES.get(found.split or "") == "train" for _, found in rows)
    for number, found in rows:
        if found.split not in SPLIT_NAMES and (found.split or says_train):
            has = f"the split '{found.split:.80}'" if found.split else "no split, while others have"
            raise UserError(f"Row {number} of {table.path} has {has}. Write train, val or test.")
    if not says_train and all(found.split for _, found in rows):
        raise UserError(f"No labelled row of {table.path} is in the train split. Add some, or remove the split column.")
    return [(number, replace(found, split=SPLIT_NAMES[found.split or "train"])) for number, found in rows]


def _check_groups(table: Table, rows: NumberedRows) -> None:
    first: dict[str, tuple[int, str | None]] = {}
    for number, found in rows:
        earlier, split = first.setdefault(found.cohort, (number, found.split))
        if found.cohort and split != found.split:
            raise UserError(
                f"In {table.path}, the group '{found.cohort:.80}' is in {split} (row {earlier}) and in {found.split} "
                f"(row {number}), so the model would be tested on what it has seen. Put each group in one split, or "
                "remove the split column to have that done."
            )


def _spellings(table: Table, rows: NumberedRows, named: Collection[str]) -> dict[str, str]:
    """For each label, the commonest of those that differ from it only in case."""
    counts, alike = Counter(found.label for _, found in rows), defaultdict(list)
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        alike[label.casefold()].append(label)
    spelling: dict[str, str] = {}
    for labels in alike.values():
        listed = [label for label in labels if label in named]
        if len(labels) > max(1, len(listed)) and (listed[1:] or sum(map(str.isalpha, labels[0])) < _LEAST_LETTERS):
            number = next(number for number, found in rows if found.label == labels[-1])
            raise UserError(
                f"In {table.path}, the label '{labels[-1]}' (row {number}) differs from '{labels[0]}' only in case. "
                "Spell them alike or, if they are two classes, give each a name in data.names."
            )
        spelling |= {label: label if label in listed else (listed or labels)[0] for label in labels}
    return spelling


def _notes(table: Table, rows: NumberedRows, spelling: dict[str, str], further: list[str]) -> list[str]:
    roles = ", ".join(f"'{table.header[place]}' as the {role}" for role, place in table.roles.items())
    notes = [f"In {printable(table.path.name)}, taking {roles}."]
    notes += [f"The label '{label}' is taken as '{usual}'." for label, usual in spelling.items() if label != usual]
    if "group" not in table.roles and further:
        notes.append(f"If images with one value of {' or '.join(further[:5])} must share a split, set data.group.")
    elif "group" in table.roles and (alone := sum(not found.cohort for _, found in rows)):
        notes.append(f"{alone} row(s) have no group, so each is split by itself.")
    return notes


def tables_in(folder: Path) -> list[Path]:
    return [p for p in children(folder) if p.suffix.lower() in SUFFIXES and p.is_file()] if folder.is_dir() else []


def image_tables(folder: Path, params: DataParams, training: bool) -> list[Table]:
    found = []
    for path in tables_in(folder):
        with suppress(NoTable):
            found.append(read_table(path, params, training))
    return found


def table_in(folder: Path, params: DataParams, training: bool) -> Table | None:
    """The table of images at the top of a folder, if it has one."""
    if len(tables := image_tables(folder, params, training)) > 1:
        raise UserError(
            f"Both {tables[0].path} and {tables[1].path.name} list images. Give one file, with a split column if they "
            "are splits."
        )
    return tables[0] if tables else None


def _for_training(table: Table, source: DataSource) -> Listing:
    return scan_table(
        table, Lookup(table.path.parent, source.params.folder, source.within), source.params, source.names
    )


def _for_audit(table: Table, source: DataSource) -> Listing:
    """Paths start from the table's folder, or from where those of the training data do."""
    lookups = [Lookup(table.path.parent, folder, source.within) for folder in (None, source.params.folder)]
    paths = [table.cell(cells, "image") for _, cells in table.rows[:20]]
    return any_rows(table, max(lookups, key=lambda lookup: sum(bool(lookup.find(path)) for path in paths)))


def list_table(table: Table, source: DataSource) -> Listing:
    return _for_training(table, source) if source.training else _for_audit(table, source)


class TableReader(Reader):
    def accepts(self, source: DataSource) -> bool:
        return is_table(source.root) and source.root.exists()

    def read(self, source: DataSource) -> Listing:
        return list_table(read_table(source.root, source.params, source.training), source)
