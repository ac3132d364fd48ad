"""From a path, a file name or an id as someone typed it, perhaps on another system, to the file that it means."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cbmflow import files
from cbmflow.data.listing import printable
from cbmflow.data.readers.masks import masks_among
from cbmflow.data.vocabulary import split_name
from cbmflow.data.walking import DICOM_SUFFIXES, IMAGE_SUFFIXES, walk
from cbmflow.errors import Remedy, UnclearData

_SUFFIXES = IMAGE_SUFFIXES | DICOM_SUFFIXES
_LONGEST_TAIL = 3
_FEW_MISSING = 0.2
"""Up to this share of rows that lead nowhere, their files are taken to be gone. A namesake must not stand in."""


def find_images(table: Path, paths: Sequence[str], folder: str | None = None) -> list[Path | None]:
    """The file that each cell of a table's column of paths means, or None. `folder` is as in data.folder."""
    return Lookup(table.parent, folder).find_all(paths)


class Hint(NamedTuple):
    """What else a row says, to choose among files of one name."""

    label: str = ""
    split: str | None = None


def _loose(name: str) -> str:
    return printable(name).casefold().strip()


def _stem_and_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix) if (dot + suffix).lower() in _SUFFIXES else (name, "")


class Lookup:
    """Backslashes, letter case, the Unicode form and a missing extension do not matter while one file fits.

    Paths begin at `folder`, as seen from `start`. Given `within`, nothing outside that folder is found.
    """

    def __init__(
        self, start: Path, folder: str | None = None, within: Path | None = None, ignored: Collection[str] = ()
    ) -> None:
        self.base, self._start = start / (folder or "").replace("\\", "/"), start
        self._within, self._ignored = within, set(ignored)
        self._listed: dict[Path, dict[str, list[str]]] = {}
        self._same_folders: dict[tuple[Path, Path], bool] = {}

    def find_all(self, column: Sequence[str], hints: Sequence[Hint] = ()) -> list[Path | None]:
        """If many of the paths lead nowhere, their files are looked for anywhere below the base."""
        found = [self._at(typed) for typed in column]
        lost = [row for row, file in enumerate(found) if not file and column[row]]
        if len(lost) <= _FEW_MISSING * len(column):
            return found
        for by_name_alone in (False, True):
            for row in lost:
                hint = hints[row] if hints else Hint()
                found[row] = self._chosen(column[row], self._fitting(column[row], hint, by_name_alone), hint)
            if any(found):
                break
        return found

    def leads_somewhere(self, typed: str) -> bool:
        """To an image, or to several."""
        file = self._at(typed)
        return file.suffix.lower() in _SUFFIXES if file else bool(self._fitting(typed, Hint(), by_name_alone=True))

    def is_at(self, typed: str, start: Path) -> bool:
        """Whether it leads to a file from another folder."""
        return bool(Lookup(start, within=self._within)._at(typed))

    def _at(self, typed: str) -> Path | None:
        with suppress(OSError, ValueError):  # such as a name that is too long
            if not (file := self.base / typed).is_file():
                file = self._nearest(Path(typed.replace("\\", "/")))
            if file.is_file() and self._is_allowed(file):
                return file
        return None

    def _is_allowed(self, path: Path) -> bool:
        return not self._within or path.resolve().is_relative_to(self._within)

    def _nearest(self, typed: Path) -> Path:
        path = self.base
        for part in typed.parts:
            fitting = [] if (path / part).exists() else self._names(path).get(_loose(part), [])
            path /= fitting[0] if len(fitting) == 1 else part
        return path

    def _names(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listed:
            names = self._listed[folder] = defaultdict[str, list[str]](list)
            for name in os.listdir(folder):  # noqa: PTH208 - it may hold a million
                names[_loose(name)].append(name)
                stem, dot, suffix = name.rpartition(".")
                if (dot + suffix).lower() in IMAGE_SUFFIXES:
                    names[_loose(stem)].append(name)
        return self._listed[folder]

    def _parts(self, file: Path) -> tuple[str, ...]:
        return file.parts[len(self.base.parts) :]

    @cached_property
    def _images(self) -> list[Path]:
        below = walk(self.base, strict=False) if self._is_allowed(self.base) else ()
        images = (file for file in below if file.suffix.lower() in _SUFFIXES)
        return [file for file in images if self._ignored.isdisjoint(map(printable, self._parts(file)[:-1]))]

    @cached_property
    def _masks(self) -> set[Path]:
        return masks_among(self.base, self._images)

    @cached_property
    def _by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """By the last few parts of their paths, without the extension."""
        found = defaultdict(list)
        for file in self._images:
            parts = tuple(map(_loose, (*self._parts(file)[-_LONGEST_TAIL:-1], file.stem)))
            for start in range(len(parts)):
                found[parts[start:]].append(file)
        return found

    def _fitting(self, typed: str, hint: Hint, by_name_alone: bool) -> list[Path]:
        """The files whose path ends as `typed` does, or is the end of it. Or else, if allowed, those most like it."""
        if not (parts := [_loose(part) for part in re.split(r"[\\/]", typed) if part.strip(". ")]):
            return []
        stem, suffix = _stem_and_suffix(parts[-1])
        tail = (*parts[-_LONGEST_TAIL:-1], stem)
        tails = [tail[start:] for start in range(len(tail))]
        for ending in [(_loose(hint.label), stem), *tails] if len(tail) == 1 else tails:
            found = self._by_tail.get(ending, [])
            if not by_name_alone and len(ending) < len(tail):
                found = [file for file in found if len(self._parts(file)) == len(ending)]
            same_kind = [file for file in found if file.suffix.lower() == f".{suffix}"]
            if found := same_kind or (found if by_name_alone or not suffix else []):
                return found
        return []

    def _chosen(self, typed: str, found: list[Path], hint: Hint) -> Path | None:
        def split_of(file: Path) -> str | None:
            return next((named.split for name in self._parts(file)[:-1] if (named := split_name(name))), None)

        for is_likelier in (
            lambda file: file.suffix.lower() in IMAGE_SUFFIXES,
            lambda file: file not in self._masks,
            lambda file: hint.split and split_of(file) == hint.split,
        ):
            if len(found) > 1:
                found = list(filter(is_likelier, found)) or found
        if other := next((file for file in found[1:] if not self._are_copies(found[0], file)), None):
            raise self._ambiguous(typed, found[0], other)
        return found[0] if found else None

    def _are_copies(self, one: Path, other: Path) -> bool:
        """Of two folders, only the first pair of files is read."""
        if files.stamp(one).partition(" ")[0] != files.stamp(other).partition(" ")[0]:
            return False
        if (folders := (one.parent, other.parent)) not in self._same_folders:
            self._same_folders[folders] = filecmp.cmp(one, other, shallow=False)
        return self._same_folders[folders]

    def _ambiguous(self, typed: str, *found: Path) -> UnclearData:
        shared = Path(os.path.commonpath(found))
        tops = [shared / file.relative_to(shared).parts[0] for file in found if file.parent != shared]
        tops.sort(key=lambda top: not ((named := split_name(top.name)) and named.split == "train"))
        return UnclearData(
            f"'{typed:.200}' could be {found[0]} or {found[1]}. Write longer paths, or say where they start.",
            *(Remedy(f"the images are in '{top.name}'", {"folder": os.path.relpath(top, self._start)}) for top in tops),
        )
