"""The rows of a table, each with the file that it names."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cbmflow.data.labels import unlisted
from cbmflow.data.listing import ListedImage, printable
from cbmflow.data.readers.table_columns import Table
from cbmflow.data.readers.table_paths import Hint, Lookup
from cbmflow.data.sheets import tidied
from cbmflow.data.vocabulary import split_name
from cbmflow.errors import UserError

_FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"}


def _text(cell: str) -> str:
    return "" if cell in _FORMULA_ERRORS else tidied(cell)


class ImageRow(NamedTuple):
    table: "ImageTable"
    number: int
    image: ListedImage
    """Its split is as it was typed. If it is not `found`, so is its path."""
    found: bool
    further: dict[str, str]

    @property
    def place(self) -> str:
        return f"{self.number} of {self.table.path}"


@dataclass(frozen=True, eq=False)
class ImageTable:
    table: Table
    lookup: Lookup
    files: list[Path | None]
    """For each row."""
    split: str | None = None
    """Of the rows that name none."""

    @classmethod
    def of(cls, table: Table, lookup: Lookup, split: str | None = None) -> "ImageTable":
        def hint(cells: list[str]) -> Hint:
            named = split_name(table.cell(cells, "split"))
            return Hint(table.cell(cells, "label"), named.split if named else split)

        return cls(table, lookup, lookup.find_all(table.column("image"), [hint(c) for _, c in table.rows]), split)

    @property
    def path(self) -> Path:
        return self.table.path

    @property
    def name(self) -> str:
        return printable(self.table.path.name)

    @cached_property
    def labels(self) -> dict[Path, str]:
        """For each file that is there, its label or nothing."""
        cells = zip(self.files, self.table.column("label"), strict=True)
        return {file: unlisted(_text(label)) for file, label in cells if file}

    def relabelled(self, label_of: Callable[[str], str]) -> "ImageTable":
        table = self.table.with_labels([label_of(_text(label)) for label in self.table.column("label")])
        return ImageTable(table, self.lookup, self.files, self.split)

    def rows(self, start: Path) -> Iterator[ImageRow]:
        """Their paths are shown from `start`."""
        table, further = self.table, self.table.further()
        for (number, cells), file in zip(table.rows, self.files, strict=True):
            if any("\n" in cells[place] for place in table.roles.values()):
                raise UserError(f"A value in row {number} of {table.path} runs over several lines. Check its quotes.")
            path = printable(os.path.relpath(file, start)) if file else table.cell(cells, "image")[:300]
            label, split, group = (_text(table.cell(cells, role)) for role in ("label", "split", "group"))
            image = ListedImage(
                file or start, path or f"row {number}", unlisted(label), split.lower() or None, cohort=group.casefold()
            )
            yield ImageRow(self, number, image, bool(file), {name: _text(cells[at]) for name, at in further.items()})
