"""From a path as someone typed it, perhaps on another system, to the file that it means."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from cbmflow.data.listing import printable
from cbmflow.data.walking import IMAGE_SUFFIXES


def _loose(name: str) -> str:
    return printable(name).casefold().strip()


class Lookup:
    """Backslashes, letter case, the Unicode form and a missing extension do not matter while one file fits.

    Paths begin at `folder`, as seen from `start`. Given `within`, nothing outside that folder is found.
    """

    def __init__(self, start: Path, folder: str | None, within: Path | None) -> None:
        self.base, self._within = start / (folder or "").replace("\\", "/"), within
        self._listed: dict[Path, dict[str, list[str]]] = {}

    def find(self, typed: str) -> Path | None:
        with suppress(OSError, ValueError):  # such as a name that is too long
            if not (file := self.base / typed).is_file():
                file = self._nearest(Path(typed.replace("\\", "/")))
            if file.is_file() and (not self._within or file.resolve().is_relative_to(self._within)):
                return file
        return None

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
