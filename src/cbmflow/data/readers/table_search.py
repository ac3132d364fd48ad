"""Find the tables that list a folder's images, and choose among them. Any other file is passed over."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cbmflow import limits
from cbmflow.data import vocabulary
from cbmflow.data.listing import SPLITS, printable, whole_number
from cbmflow.data.readers import table_splits
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.table_columns import NoTable, Table, read_table
from cbmflow.data.readers.table_paths import Lookup
from cbmflow.data.readers.table_rows import ImageTable
from cbmflow.data.readers.text_lists import NAMES_AN_IMAGE
from cbmflow.data.readers.tree import Folder
from cbmflow.data.sheets import TEXT_LISTS, WORKBOOKS, is_list_or_table, is_table, read_text
from cbmflow.errors import Remedy, UnclearData, UserError

_HUGGING_FACE = ("metadata.csv", "metadata.jsonl")
_MOST_IN_A_FOLDER = 50
"""More than these are sidecars, one for each image."""
_START = 2**16


class TableSearch:
    def __init__(self, tree: Folder, source: DataSource) -> None:
        self._tree, self._source = tree, source
        self.problems: dict[Path, UserError] = {}
        """Of the files that may list images, and cannot be read."""
        self._questions: list[tuple[Table, UnclearData]] = []
        """About each table that has labels, for images that it does not tell apart."""
        self.tables = list(self._read_all())
        """Those that name images which are there."""

    def _candidates(self, folder: Folder, start: Path, is_open: bool) -> Iterator[tuple[Path, Path]]:
        """Each file with the folder that its images lie below. A class folder is not open: its files are images."""
        start = folder.path if folder.has_pictures else start
        found = [file for file in folder.files if is_open or file.name in _HUGGING_FACE]
        if len(found := list(filter(is_list_or_table, found))) > _MOST_IN_A_FOLDER:
            found = [file for file in found if file.suffix.lower() not in TEXT_LISTS][:_MOST_IN_A_FOLDER]
        yield from ((file, start) for file in found)
        are_parts = vocabulary.are_parts([inner.name for inner in folder.pictured])
        for inner in folder.folders.values():
            holds_data = vocabulary.split_name(inner.name) or vocabulary.is_generic(inner.name) or are_parts
            is_no_class = holds_data or not inner.has_pictures or len(folder.pictured) == 1
            yield from self._candidates(inner, start, is_open and bool(is_no_class))

    @cached_property
    def _stems(self) -> set[str]:
        return {file.stem.casefold() for file in self._tree.all_files}

    def _may_list_images(self, file: Path) -> bool:
        """By its name and its start, as an unrelated table may be huge."""
        if vocabulary.says_predictions(file.stem) or vocabulary.says_paperwork(file.stem):
            return False
        if file.suffix.lower() in WORKBOOKS:
            return True
        start = read_text(file, limits.TABLE_BYTES)[:_START].casefold()
        cells = {cell.strip() for cell in re.split(r"[,;\t\n\"/\\]", start)} | set(re.split(r"[\s,:{}/\\]", start))
        return bool(NAMES_AN_IMAGE.search(start)) or not self._stems.isdisjoint(cells - {file.stem.casefold()})

    def _read_all(self) -> Iterator[ImageTable]:
        params, lookups = self._source.params, dict[Path, Lookup]()
        candidates = dict(self._candidates(self._tree, self._tree.path, True))
        named = {file: name for file in candidates if (name := self._split_name(file))}
        splits = vocabulary.splits_of(named.values(), params.own_splits)
        for file, start in candidates.items():
            folder = params.folder if (file.parent / (params.folder or "")).is_dir() else None
            lookup = Lookup(file.parent if folder else start, folder, self._source.within, params.ignored)
            lookup = lookups.setdefault(lookup.base, lookup)
            try:
                if self._may_list_images(file):
                    table = read_table(file, params, self._source.training, lookup.leads_somewhere)
                    if (found := self._located(table, lookup, splits.get(named.get(file, "")))).labels:
                        yield found
            except NoTable:
                continue
            except UserError as problem:
                if is_table(file) or file in named or isinstance(problem, UnclearData):
                    self.problems[file] = problem
            except OSError:
                continue

    def _located(self, table: Table, lookup: Lookup, split: str | None) -> ImageTable:
        try:
            return ImageTable.of(table, lookup, split)
        except UnclearData as question:
            is_long = len(table.rows) > len(self._stems) / 2 and len(set(table.column("label"))) < len(table.rows)
            if is_long and "label" in table.roles and len(set(table.column("image"))) == len(table.rows):
                self._questions.append((table, question))
            raise

    def _split_name(self, file: Path) -> str | None:
        """Its own name, or that of the nearest folder, if that is a split's."""
        own, names = self._source.params.own_splits, [file.stem, *self._tree.path_to(file).split("/")[-2::-1]]
        return next((name for name in names if vocabulary.splits_of([name], own)), None)

    def labelling(self, is_allowed: Callable[[Table], bool]) -> list[ImageTable]:
        """The tables that give the labels: one, or one for each split or part."""
        tables = [each for each in self.tables if _has_classes(each) and is_allowed(each.table)]
        for table, question in self._questions:
            if not tables and is_allowed(table):
                raise question
        if not {"train"} < {each.split for each in tables}:
            by_preference = sorted(tables, key=lambda each: (_plainness(each), -len(each.labels)))
        else:
            by_preference = sorted(tables, key=lambda each: (_order_of_splits(each), _plainness(each)))
        chosen: list[ImageTable] = []
        for each in by_preference:
            rival = next((other for other in chosen if _overlap(each, other)), None)
            if rival and _contradict(each, rival):
                raise self._either(rival, each, "give the same images different labels")
            if rival or (not each.split and "train" in {other.split for other in chosen}):
                continue
            if not each.split and (other := next((t for t in chosen if not t.split and not _are_parts(each, t)), None)):
                if _plainness(each)[:2] > _plainness(other)[:2]:
                    continue
                raise self._either(other, each, "list images")
            chosen.append(each)
        self._check_none_is_lost(chosen)
        if {each.split for each in chosen} == {"train"}:
            return [replace(each, split=None) for each in chosen]
        return chosen

    def _either(self, one: ImageTable, other: ImageTable, problem: str) -> UnclearData:
        return UnclearData(
            f"Both {one.path} and {other.name} {problem}. If they are splits, name them train and test.",
            *(Remedy(f"{each.name} has the labels", data=each.path) for each in (one, other)),
        )

    def _check_none_is_lost(self, chosen: list[ImageTable]) -> None:
        """A test.csv that cannot be read must not be passed over like an unrelated file."""
        for file, problem in self.problems.items():
            for each in chosen:
                is_twin = file.stem in vocabulary.of_one_data_set([file.stem, each.path.stem], {})
                if file.suffix == each.path.suffix and (is_twin or file.name == each.path.name):
                    raise problem

    def splits(self) -> dict[Path, str]:
        """From lists without labels. Empty unless they hold out some images, and agree with each other."""
        found: dict[Path, str] = {}
        for each in self.tables:
            if "label" in each.table.roles or _includes_val(each):
                continue
            values = [(number, each.table.cell(cells, "split").lower()) for number, cells in each.table.rows]
            try:
                meaning = table_splits.meanings(each.path, "split", values, self._source.params)
            except UnclearData:
                continue
            for file, (_, value) in zip(each.files, values, strict=True):
                if file and (split := meaning.get(value, each.split)) and found.setdefault(file, split) != split:
                    return {}
        return found if set(found.values()) - {"train"} else {}

    def problem_notes(self) -> list[str]:
        causes = (
            str(problem).partition("\n")[0].replace(f"{self._tree.path}/", "") for problem in self.problems.values()
        )
        return [printable(f"A table is passed over: {cause}") for cause in causes]


def _has_classes(each: ImageTable) -> bool:
    """A list of class names may look like one of images, where both are numbered. Its labels do not repeat."""
    labels = set(each.labels.values()) - {""}
    if not labels or len(each.labels) < len(each.files) / 2:
        return False
    is_piece = bool(each.split) or each.path.name in _HUGGING_FACE
    return is_piece or 1 < len(labels) <= len(each.labels) / 2


def _plainness(each: ImageTable) -> tuple[bool, bool, int]:
    """The lowest says most plainly that it holds labels."""
    return bool(each.table.one_hot), each.path.suffix.lower() in TEXT_LISTS, -len(each.table.roles)


def _includes_val(each: ImageTable) -> bool:
    named = vocabulary.split_name(each.path.stem)
    return bool(named and named.includes_val)


def _order_of_splits(each: ImageTable) -> int:
    return SPLITS.index(each.split) if each.split and not _includes_val(each) else len(SPLITS)


def _overlap(one: ImageTable, other: ImageTable) -> bool:
    return len(one.labels.keys() & other.labels.keys()) > min(len(one.labels), len(other.labels)) / 2


def _contradict(one: ImageTable, other: ImageTable) -> bool:
    """Whether there is no telling which is meant. One may have numbers where the other has names."""
    if _plainness(one)[:2] != _plainness(other)[:2] or one.split != other.split:
        return False
    pairs = {(label, other.labels[file]) for file, label in one.labels.items() if label and other.labels.get(file)}
    if all(ours.casefold() == theirs.casefold() for ours, theirs in pairs):
        return False
    is_coded = all((whole_number(ours) is None) != (whole_number(theirs) is None) for ours, theirs in pairs)
    return not (is_coded and is_one_to_one(pairs))


def is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def _are_parts(one: ImageTable, other: ImageTable) -> bool:
    return re.sub(r"\d+", "", one.name) == re.sub(r"\d+", "", other.name)
