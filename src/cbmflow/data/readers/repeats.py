"""Folders that repeat others: a copy of the data inside itself, and renditions of the same photos."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbmflow import files
from cbmflow.data.decode import UnreadableImage, decode
from cbmflow.data.readers.tree import Folder
from cbmflow.data.vocabulary import is_rendition

_FOLDERS_TRIED, _PAIRS_TRIED = 4, 3
_MOST = 0.9
_SIDE, _SAME_PICTURE = 16, 0.98


def nested(folders: Sequence[Folder]) -> list[Folder]:
    """Those that hold folders named like the ones beside them."""
    names = {folder.name for folder in folders}
    found = [
        folder
        for folder in folders
        if len(shared := folder.inner.keys() & (names - {folder.name})) > max(1, len(folder.inner) / 2)
        and not all(name.isdecimal() for name in (*shared, folder.name))
    ]
    return found if len(found) <= len(folders) - 2 else []


def is_copy(folder: Folder, parent: Folder) -> bool:
    """Whether `parent` has each of its pictures too, by path and size."""

    def size(file: Path) -> str:
        return files.stamp(file).partition(" ")[0]

    start = folder.core.path
    pictures = (file for inner in folder.inner.values() for file in inner.all_files)
    return all(size(file) == size(parent.path / file.relative_to(start)) for file in pictures)


def gathering(folders: Sequence[Folder]) -> Folder | None:
    """One such as thumbnails/ or all/, whose files are named after those of several others."""
    if len(folders) < 3:
        return None
    largest = max(folders, key=lambda folder: len(folder.all_files))
    owners = defaultdict(set)
    for folder in folders:
        for file in folder.all_files if folder is not largest else ():
            owners[file.stem].add(folder)
    repeated = [owners[file.stem] for file in largest.all_files if len(owners.get(file.stem, ())) == 1]
    is_numbered_alike = any(len(some) > 1 for some in owners.values())
    is_gathered = len(repeated) > _MOST * len(largest.all_files) and len(set().union(*repeated)) > 1
    return largest if is_gathered and not is_numbered_alike else None


def shared_folders(folders: Sequence[Folder]) -> list[str]:
    """The names of the folders that they all hold, if those are most of what they hold."""
    shared = set(folders[0].inner).intersection(*(folder.inner for folder in folders))
    return sorted(shared) if len(shared) >= max(2, min(len(folder.inner) for folder in folders) / 2) else []


def are_renditions(folders: Sequence[Folder], shared: Sequence[str]) -> bool:
    if all(is_rendition(folder.name) for folder in folders):
        return True

    def by_stem(folder: Folder, name: str) -> dict[str, Path]:
        return {file.stem: file for file in folder.inner[name].all_files}

    ours, elsewhere = by_stem(folders[0], shared[0]), by_stem(folders[0], shared[1])
    for other in folders[1:_FOLDERS_TRIED]:
        theirs = by_stem(other, shared[0])
        if len(stems := sorted(ours.keys() & theirs.keys())) <= min(len(ours), len(theirs)) / 2:
            continue
        # Where files are just numbered, equal names say nothing.
        if elsewhere.keys().isdisjoint(stems) and not any(stem.isdecimal() for stem in stems):
            return True
        if all(_show_the_same(ours[stem], theirs[stem]) for stem in stems[:_PAIRS_TRIED]):
            return True
    return False


def _show_the_same(*pair: Path) -> bool:
    try:
        one, other = (np.asarray(decode(file, _SIDE).convert("F").resize((_SIDE, _SIDE))).ravel() for file in pair)
    except UnreadableImage:
        return False
    return bool(one.std() and other.std() and np.corrcoef(one, other)[0, 1] > _SAME_PICTURE)
