"""Weigh a folder's tables against its class folders. A table that lists the images decides their labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cbmflow.data.listing import Listing, matcher, whole_number
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.class_folders import list_class_folders
from cbmflow.data.readers.file_names import splits_by_folder
from cbmflow.data.readers.table import any_rows, list_rows
from cbmflow.data.readers.table_columns import LIKELY_LABELS, Table, class_columns, label_question
from cbmflow.data.readers.table_rows import ImageTable
from cbmflow.data.readers.table_search import TableSearch, is_one_to_one
from cbmflow.data.readers.tree import Folder, is_image_name
from cbmflow.data.sheets import TEXT_LISTS, is_table, key
from cbmflow.data.vocabulary import says_labels
from cbmflow.errors import Remedy, UnclearData, UserError

_BY_FOLDERS = Remedy("the folders are the classes", {"classes_from": "folders"})
_OF_PREDICTIONS = {"probability", "prob", "predicted", "prediction", "pred", "logit"}


def list_labelled(tree: Folder, source: DataSource) -> Listing:
    """Images to train on, by the tables or else by the class folders."""
    search = TableSearch(tree, source)
    try:
        folders = list_class_folders(tree, source)
    except UserError as refusal:
        if not (listing := _without_class_folders(tree, source, search)):
            raise _with_a_hint(refusal, tree) from None
    else:
        try:
            listing = _beside_class_folders(tree, source, search, folders) or _by_folders(source, search, folders)
        except UnclearData as question:
            raise UnclearData(question.cause, *question.remedies, _BY_FOLDERS) from None
    listing.notes += search.problem_notes()
    return listing


def list_new_by_tables(tree: Folder, source: DataSource) -> Listing | None:
    """Images for an audit, if tables would decide their labels in training."""
    if not (search := TableSearch(tree, source)).tables:
        return None
    try:
        folders = list_class_folders(tree, source)
    except UserError:
        return _without_class_folders(tree, source, search)
    return _beside_class_folders(tree, source, search, folders)


def _class_of(folders: Listing) -> dict[Path, str]:
    return {image.file: image.label for image in folders.files if is_image_name(image.file)}


def _with_a_hint(refusal: UserError, tree: Folder) -> UserError:
    tables = [file for file in tree.files if is_table(file) and "submission" not in file.name.lower()]
    if not tables or not isinstance(refusal, UnclearData):
        return refusal
    return UnclearData(f"{refusal.cause} Or, if {tables[0].name} lists the images, give that file.", *refusal.remedies)


def _from_rows(tree: Folder, source: DataSource, search: TableSearch, tables: Sequence[ImageTable]) -> Listing:
    if not source.training:
        return any_rows(tables)
    files, splits = [file for each in tables for file in each.labels], dict[Path, str]()
    if not any(each.split or "split" in each.table.roles for each in tables) and source.params.split != "none":
        by_lists = search.splits()
        splits = {file: by_lists.get(file, "train") for file in files} if by_lists else {}
        splits = splits or splits_by_folder(tree, files, source.params.own_splits)
    listing = list_rows(tables, source, splits if len(set(map(splits.get, files))) > 1 else {})
    used = {each.path for each in tables}
    unused = [each.name for each in search.tables if each.path not in used and "label" in each.table.roles]
    listing.notes += [f"{name} also lists images, and is not used." for name in unused]
    return listing


def _without_class_folders(tree: Folder, source: DataSource, search: TableSearch) -> Listing | None:
    tables = search.labelling(lambda table: source.training or not _holds_predictions(table))
    if tables and {each.split for each in tables} <= {"val", "test"}:
        tables = [replace(each, split=None) for each in tables]
    if tables:
        return _from_rows(tree, source, search, tables)
    if not source.training:
        return None
    # The likeliest is read as if it had been given, which shows what is wrong with it.
    for each in sorted(search.tables, key=lambda each: (each.split in ("val", "test"), -len(each.labels))):
        if "label" in each.table.roles and each.path.suffix.lower() not in TEXT_LISTS:
            return _from_rows(tree, source, search, [replace(each, split=None)])
        if each.table.further() and (question := label_question(each.table, source.params)):
            raise question
    for problem in search.problems.values():
        raise problem
    return None


def _beside_class_folders(tree: Folder, source: DataSource, search: TableSearch, folders: Listing) -> Listing | None:
    """None if the folders stand."""
    params = source.params
    is_asked_for = source.training and bool(params.image or params.label or params.group)
    if not (tables := search.labelling(lambda table: is_asked_for or _may_overrule_folders(table))):
        return None
    class_of = _class_of(folders)
    if not is_asked_for and not (source.names or params.names):
        tables = _named_by_folders(tables, class_of)
    labels = {file: label for each in tables for file, label in each.labels.items() if label}
    is_class = matcher(folders.classes)
    differing = [file for file, label in labels.items() if file in class_of and is_class(label) != class_of[file]]
    has_splits = any(image.split for image in folders.files)
    says_more = (
        bool(differing)
        or any(file not in class_of for file in labels)
        or any("group" in each.table.roles for each in tables)
        or (not has_splits and any(each.split or "split" in each.table.roles for each in tables))
    )

    if tables and {each.split for each in tables} <= {"val", "test"}:
        if source.training and says_more and any(map(is_class, labels.values())):
            return list_rows(tables, source, beside=folders)
    elif tables and (is_asked_for or (says_more and _covers(tables, class_of, bool(differing)))):
        listing = _from_rows(tree, source, search, tables)
        if differing and not is_asked_for:
            listing.notes.append(
                f"{tables[0].name} decides the labels, though the folders give {len(differing)} image(s) another. To "
                "go by the folders, use --set data.classes_from=folders."
            )
        return listing
    return None


def _may_overrule_folders(table: Table) -> bool:
    """Not a model's answers, nor flags, which may be of anything. So may a list, unless its name says otherwise."""
    if table.path.suffix.lower() in TEXT_LISTS:
        return says_labels(table.path.stem) and not all(map(str.isdecimal, table.column("image")))
    return not (table.one_hot or _holds_predictions(table))


def _holds_predictions(table: Table) -> bool:
    return not _OF_PREDICTIONS.isdisjoint(map(key, table.header))


def _named_by_folders(tables: list[ImageTable], class_of: dict[Path, str]) -> list[ImageTable]:
    """Where the tables have a number for each class folder, the folder's name serves better."""
    pairs = {(label, class_of[file]) for t in tables for file, label in t.labels.items() if label and file in class_of}
    if len(pairs) < 2 or not is_one_to_one(pairs) or any(whole_number(label) is None for label, _ in pairs):
        return tables
    name_of = dict(pairs)
    return [each.relabelled(lambda label: name_of.get(label, label)) for each in tables]


def _covers(tables: Sequence[ImageTable], class_of: dict[Path, str], differs: bool) -> bool:
    """Whether they list most of the images. A shorter table is a selection, unless it is all about one folder."""
    listed = Counter(class_of[file] for each in tables for file in each.labels if file in class_of)
    if listed.total() >= len(class_of) / 2:
        return True
    if differs and listed.total() >= 0.9 * sum(label in listed for label in class_of.values()):
        raise UnclearData(
            f"{tables[0].path} has other labels than the folders give, but only for {listed.total()} of their "
            f"{len(class_of)} images.",
            Remedy(f"{tables[0].name} has the labels", data=tables[0].path),
        )
    return False


def _by_folders(source: DataSource, search: TableSearch, folders: Listing) -> Listing:
    """With the splits of any lists."""
    class_of = _class_of(folders) if search.tables else {}
    for each in search.tables:
        if _may_hide_labels(each, class_of) and (question := label_question(each.table, source.params)):
            raise question
    splits = {} if any(image.split for image in folders.files) else search.splits()
    held_out = [file for file in class_of if splits.get(file, "train") != "train"]
    if 0 < len(held_out) < len(class_of):
        files = [replace(image, split=splits.get(image.file, "train")) for image in folders.files]
        lists = [each for each in search.tables if each.split or "split" in each.table.roles]
        folders = folders.with_files(files)
        folders.layout += f", split by {' and '.join(each.name for each in lists)}"
        if new := sum(file not in splits for file in class_of) if "train" in splits.values() else 0:
            folders.notes.append(f"{new} image(s) are in no list of a split, so they go with train.")
        return folders
    if unused := [each.name for each in search.tables if len(each.table.header) > 1 or each.split]:
        folders.notes.append(
            f"The folders give the classes, so any labels, splits and groups in {', '.join(unused[:3])} are not used. "
            "To use a table, name its column of classes in data.label."
        )
    return folders


def _may_hide_labels(each: ImageTable, class_of: dict[Path, str]) -> bool:
    """Whether it has a column such as dx for most images, and none that goes with the folders."""
    if "label" in each.table.roles or len(each.labels.keys() & class_of.keys()) < len(class_of) / 2:
        return False
    names = class_columns(each.table)
    for place in (each.table.header.index(name) for name in names):
        rows = zip(each.files, each.table.rows, strict=True)
        pairs = {(cells[place], class_of[file]) for file, (_, cells) in rows if file in class_of}
        if len(pairs) == len({value for value, _ in pairs}):
            return False
    return any(key(name) in LIKELY_LABELS for name in names)
