"""A folder's files, listed once and kept as a tree."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from cbmflow.data.listing import printable
from cbmflow.data.walking import DICOM_SUFFIXES, DOCUMENT_SUFFIXES, IMAGE_SUFFIXES

_PICTURE_SUFFIXES = IMAGE_SUFFIXES | DICOM_SUFFIXES | {".svg", ".eps"}
_OTHER_SUFFIXES = DOCUMENT_SUFFIXES | {".npy", ".npz", ".pkl", ".h5", ".pt", ".pth", ".tfrec", ".tfrecord"}
_FILES_TRIED = 5


def is_image_name(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def _is_text(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(512)
        return bool(start) and b"\0" not in start and not start.startswith((b"P5", b"P6"))
    return False


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, printable(path.name)
        self.files: list[Path] = []
        """Those that lie in it directly."""
        self.all_files: list[Path] = []
        self.folders: dict[str, Folder] = {}

    @classmethod
    def of(cls, root: Path, files: Iterable[Path]) -> "Folder":
        top, depth = cls(root), len(root.parts)
        for file in files:
            folder = top
            folder.all_files.append(file)
            for name in file.parts[depth:-1]:
                if name not in folder.folders:
                    folder.folders[name] = cls(folder.path / name)
                folder = folder.folders[name]
                folder.all_files.append(file)
            folder.files.append(file)
        return top

    @cached_property
    def has_pictures(self) -> bool:
        """Also of a kind that cannot be read, as a class must not pass for metadata."""
        if any(file.suffix.lower() in _PICTURE_SUFFIXES for file in self.all_files):
            return True
        unknown = (file for file in self.all_files if file.suffix.lower() not in _OTHER_SUFFIXES)
        return not all(map(_is_text, islice(unknown, _FILES_TRIED)))

    @cached_property
    def pictured(self) -> list["Folder"]:
        """Its folders that hold pictures."""
        return [folder for folder in self.folders.values() if folder.has_pictures]

    @cached_property
    def holds_folders(self) -> bool:
        """Whether most of its pictures lie in folders."""
        return sum(len(folder.all_files) for folder in self.pictured) > sum(map(is_image_name, self.files))

    @cached_property
    def core(self) -> "Folder":
        """Down through folders that hold just one other."""
        return self.pictured[0].core if len(self.pictured) == 1 and self.holds_folders else self

    @cached_property
    def inner(self) -> dict[str, "Folder"]:
        """The would-be classes in it, by name."""
        return {folder.name: folder for folder in self.core.pictured}

    def path_to(self, file: Path) -> str:
        """Of one of its files, for display."""
        return printable("/".join(file.parts[len(self.path.parts) :]))
