"""Images listed in tables, with their labels and perhaps splits, groups and more."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from cbmflow import limits
from cbmflow.data.labels import NO_LABEL, label_notes, non_classes
from cbmflow.data.listing import ListedImage, Listing
from cbmflow.data.readers import table_labels, table_splits
from cbmflow.data.readers.base import DataSource, Reader, left_out_by_folder
from cbmflow.data.readers.table_columns import label_question, read_table
from cbmflow.data.readers.table_paths import Lookup
from cbmflow.data.readers.table_rows import ImageRow, ImageTable
from cbmflow.data.sheets import is_list_or_table
from cbmflow.data.vocabulary import is_generic, of_one_data_set, split_name
from cbmflow.data.walking import children
from cbmflow.errors import Remedy, UnclearData, UserError
from cbmflow.prose import quoted

Rows = Sequence[ImageRow]


def _with(row: ImageRow, **changes: str | None) -> ImageRow:
    return row._replace(image=replace(row.image, **changes))  # type: ignore[arg-type]


def _rows_of(tables: Sequence[ImageTable], start: Path | None) -> list[ImageRow]:
    start = start or Path(os.path.commonpath([table.lookup.base for table in tables]))
    return [row for table in tables for row in table.rows(start)]


def _columns(rows: Rows) -> dict[str, dict[str, str]]:
    """Each further column's values, by path."""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        for name, value in row.further.items() if row.found else ():
            columns[name][row.image.path] = value
    return {name: values for name, values in sorted(columns.items()) if any(values.values())}


def _missing(rows: Rows) -> dict[str, str]:
    return {row.image.path: f"no such file, in row {row.number} of {row.table.name}" for row in rows if not row.found}


def _not_found(rows: Rows, what: str, otherwise: str = "") -> UnclearData:
    row, lookup = rows[0], rows[0].table.lookup
    fix = "If they start from another folder, name it with --set data.folder=FOLDER."
    if re.match(r"[A-Za-z]:[\\/]|[\\/]|\w+://", row.image.path):
        fix = "Write them from that folder, as in daisy/1.jpg."
    above = row.table.path.parent.parent
    nearby = [above, *(path for path in children(above, strict=False) if is_generic(path.name))]
    starts = [os.path.relpath(path, row.table.path.parent) for path in nearby if lookup.is_at(row.image.path, path)]
    return UnclearData(
        f"In {row.table.path}, {what} lead to no file, such as '{row.image.path}' in row {row.number}. Paths are read "
        f"from {lookup.base}. {fix}{otherwise}",
        *(Remedy(f"they start from {start}", {"folder": start}) for start in starts[:1]),
    )


def list_rows(
    tables: Sequence[ImageTable],
    source: DataSource,
    splits: Mapping[Path, str] | None = None,
    beside: Listing | None = None,
) -> Listing:
    """Images to train on. `splits` are for files whose tables give none. `beside` has the rest of the training data."""
    params, first = source.params, tables[0]
    limits.check_classes(len({label.casefold() for each in tables for label in each.table.column("label")} - {""}))
    rows = _rows_of(tables, beside.root if beside else None)
    columns, labels = _columns(rows), {row.image.label for row in rows} - {""}
    left_out = non_classes(labels, params, source.names) | {"": NO_LABEL}
    stray = _missing(rows)
    for row in rows:
        if row.found and (reason := left_out.get(row.image.label) or left_out_by_folder(row.image.path, params)):
            stray[row.image.path] = reason

    _check_labelled([row for row in rows if row.found], params.max_skipped)
    rows = [row for row in rows if row.image.label not in left_out and not left_out_by_folder(row.image.path, params)]
    present, missing = ([row for row in rows if row.found is found] for found in (True, False))
    _check_present(present, missing, params.max_skipped)
    spelling = table_labels.spellings(present, source.names, params.literal)
    present = [_with(row, label=spelling[row.image.label]) for row in present]
    if not params.literal:
        table_labels.check_one_each(present, source.names)
    present = _with_splits(present, source, splits or {}, has_train=bool(beside))
    _check_groups(present)

    images = list(dict.fromkeys(row.image for row in present))
    if beside:
        listed = {image.file for image in images}
        images += [replace(image, split=image.split or "train") for image in beside.files if image.file not in listed]
        paths = {image.path for image in images}
        stray = {path: reason for path, reason in beside.stray.items() if path not in paths} | stray
    listing = Listing(first.path, sorted(images, key=lambda f: f.path.split("/")), stray, [], columns, len(missing))
    if len(listing.classes) < 2:
        raise UnclearData(
            f"Found {len(listing.classes)} class(es) in {_label_column(first)} of {first.path}. A classifier needs "
            "rows of two or more.",
            *([Remedy("every label is a class", {"literal": "true"})] if len(left_out) > 1 else []),
        )
    named_at = {place: name for name, place in first.table.further().items() if name in columns}
    listing.grouped_by = named_at.get(first.table.roles.get("group", -1))
    listing.layout = _layout(tables, beside)
    listing.notes = [*_notes(tables, present, spelling, list(columns)), *label_notes(labels, left_out, params)]
    return listing


def any_rows(tables: Sequence[ImageTable]) -> Listing:
    """Every row, whatever its split. Its label is empty if it has none."""
    rows = _rows_of(tables, None)
    if rows and not any(row.found for row in rows):
        raise _not_found(rows, "all paths")
    images: dict[ListedImage, None] = {replace(row.image, split=None, cohort=""): None for row in rows if row.found}
    return Listing(tables[0].path, list(images), _missing(rows), [], _columns(rows))


def _check_present(present: Rows, missing: Rows, most: float) -> None:
    if len(missing) > most * (total := len(present) + len(missing)) or (missing and not present):
        otherwise = " To train without them, raise data.max_skipped." if present else ""
        raise _not_found(missing, f"{len(missing)} of {total} paths", otherwise)
    # One such row may be a footer. More are a class, which must not vanish.
    labels = {row.image.label.casefold() for row in present}
    for label, count in Counter(row.image.label for row in missing).items():
        if count > 1 and label.casefold() not in labels:
            raise _not_found([row for row in missing if row.image.label == label], f"all paths of '{label}'")


def _check_labelled(rows: Rows, most: float) -> None:
    """A split may have no labels at all, as a competition's test split has none."""
    labelled = {(row.table, row.image.split) for row in rows if row.image.label}
    blank = [row for row in rows if not row.image.label and (row.table, row.image.split) in labelled]
    if len(blank) > most * len(rows):
        raise UnclearData(
            f"{len(blank)} of {len(rows)} rows of {blank[0].table.path} have no label, such as row {blank[0].number}. "
            "Fill in each row's label.",
            Remedy("they can be left out", {"max_skipped": f"{min(1, len(blank) / len(rows) + 0.01):.2f}"}),
        )


def _with_splits(rows: Rows, source: DataSource, by_file: Mapping[Path, str], has_train: bool) -> list[ImageRow]:
    """If no row says train, those that say nothing are."""
    meaning: dict[ImageTable, dict[str, str]] = {}
    for each, its_own in groupby(rows, key=lambda row: row.table):
        values = [(row.number, row.image.split or "") for row in its_own]
        column = each.table.cell(each.table.header, "split")
        meaning[each] = table_splits.meanings(each.path, column, values, source.params)
    splits = [meaning[r.table].get(r.image.split or "") or r.table.split or by_file.get(r.image.file) for r in rows]
    if not any(splits):
        return list(rows)
    if "train" in splits and None in splits:
        place = rows[splits.index(None)].place
        raise UserError(f"Row {place} has no split, while others have. Write train, val or test.")
    if "train" not in splits and all(splits) and not has_train:
        raise UnclearData(
            f"No labelled row of {rows[0].table.path} is in the train split. Add some.",
            Remedy("the splits are to be made afresh", {"split": "none"}),
        )
    return [_with(row, split=split or "train") for row, split in zip(rows, splits, strict=True)]


def _check_groups(rows: Rows) -> None:
    first: dict[str, ImageRow] = {}
    for row in rows:
        earlier = first.setdefault(row.image.cohort, row)
        if row.image.cohort and earlier.image.split != row.image.split:
            elsewhere = "" if earlier.table is row.table else f" of {earlier.table.name}"
            raise UserError(
                f"In {row.table.path}, the group '{row.image.cohort:.80}' is in {earlier.image.split} (row "
                f"{earlier.number}{elsewhere}) and in {row.image.split} (row {row.number}), so the model would be "
                "tested on what it has seen. Put each group in one split, or remove the split column to have that done."
            )


def _label_column(each: ImageTable) -> str:
    table = each.table
    if table.one_hot:
        return f"the 1 among {quoted([table.header[place] for place in table.one_hot])}"
    return f"'{table.cell(table.header, 'label')}'"


def _layout(tables: Sequence[ImageTable], beside: Listing | None) -> str:
    names = [f"{each.name} ({each.split})" if each.split else each.name for each in tables]
    listed = f"images listed in {', '.join(dict.fromkeys(names))}"
    return f"{beside.layout}, and {listed}" if beside else listed


def _notes(tables: Sequence[ImageTable], rows: Rows, spelling: dict[str, str], further: list[str]) -> Iterator[str]:
    def taking(each: ImageTable) -> str:
        names = {role: f"'{each.table.header[at]}'" for role, at in each.table.roles.items()}
        roles = ", ".join(f"{name} as the {role}" for role, name in (names | {"label": _label_column(each)}).items())
        return f"In {each.name}, taking {roles}."

    yield from dict.fromkeys(map(taking, tables))
    yield from (f"The label '{label}' is taken as '{usual}'." for label, usual in spelling.items() if label != usual)
    has_groups = any("group" in each.table.roles for each in tables)
    if not has_groups and further:
        yield f"If images with one value of {' or '.join(further[:5])} must share a split, set data.group."
    elif has_groups and (alone := sum(not row.image.cohort for row in rows)):
        yield f"{alone} row(s) have no group, so each is split by itself."


def open_table(path: Path, source: DataSource) -> ImageTable:
    """One that the user gave. For new images, its paths may also start from where those of the training data do."""
    params, problems, found = source.params, list[UserError](), list[ImageTable]()
    for folder in [params.folder] if source.training else dict.fromkeys((None, params.folder)):
        lookup = Lookup(path.parent, folder, source.within, params.ignored)
        try:
            table = read_table(path, params, source.training, lookup.leads_somewhere)
            named = split_name(path.stem)
            found.append(replace(ImageTable.of(table, lookup, named.split if named else None), split=None))
        except UserError as problem:
            problems.append(problem)
    if not found:
        raise problems[-1]
    return max(found, key=lambda each: len(each.labels))


def _splits_beside(table: ImageTable, listing: Listing) -> Iterator[str]:
    """Notes on splits that the user has, and that one table cannot show."""
    if any(image.split for image in listing.files):
        return
    others = [p for p in children(table.path.parent, strict=False) if p.suffix == table.path.suffix]
    tops = {image.path.partition("/")[0] for image in listing.files}
    if table.path.stem in of_one_data_set([path.stem for path in others], {}) or of_one_data_set(tops, {}):
        yield f"Splits are made afresh. To keep those beside {table.name}, give its folder."


class TableReader(Reader):
    def accepts(self, source: DataSource) -> bool:
        return is_list_or_table(source.root) and source.root.exists()

    def read(self, source: DataSource) -> Listing:
        table = open_table(source.root, source)
        if "label" not in table.table.roles and (
            question := label_question(table.table, source.params, source.training)
        ):
            raise question
        if not source.training:
            return any_rows([table])
        listing = list_rows([table], source)
        listing.notes += _splits_beside(table, listing)
        return listing
