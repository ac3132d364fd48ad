"""What a data source holds, found without reading any image."""

import copy
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cbmflow import limits
from cbmflow.errors import Remedy, UnclearData, UserError
from cbmflow.files import digest, digest_of_many
from cbmflow.prose import quoted

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_NUMBER = re.compile(r"-?[0-9]{1,30}(,0{1,2}|(\.[0-9]{1,30})?([eE]\+[0-9]{2})?)")


@dataclass(frozen=True, slots=True)
class ListedImage:
    location: str | Path
    """Of its file. It is kept as text, as a Path takes five times the memory."""
    path: str
    """Relative to the data folder, for display."""
    label: str
    split: str | None
    """The split that the user put it in."""
    cell: tuple[str, int] | None = None
    """Its column and row, if `file` is a Parquet file."""
    cohort: str = ""
    """The user's group, such as a patient. Elsewhere in the code, a group is the copies of one picture."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "location", str(self.location))

    @property
    def file(self) -> Path:
        return Path(self.location)


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int
    """Tools that preserve the size and the modification time still cannot set this."""
    inode: int


class Listing:
    """Not a dataclass, as Prefect would search all its files for futures."""

    def __init__(
        self,
        root: Path,
        files: list[ListedImage],
        stray: dict[str, str],
        class_folders: list[str],
        columns: dict[str, dict[str, str]] | None = None,
        missing: int = 0,
    ) -> None:
        """`stray` has the reason for each path that is left out, of which `missing` are files that should be there.

        `columns` has each further column of a table, by path.
        """
        self.root, self.columns, self.missing = root, columns or {}, missing
        self.grouped_by: str | None = None
        self.layout = "images listed by a reader of its own"
        """How the data is laid out, in words."""
        self.unlisted: dict[str, str] = {}
        """The reason for each image that lies with the data, and is no part of it. Those are in no data version."""
        self.labels_are_folders = False
        """Whether a label is a path, any part of which may name the class."""
        self.notes = [
            f"The folder '{name}' is empty, so it is not a class."
            for name in sorted(set(class_folders) - {found.label for found in files})
        ]
        self.stray, self.untaught = dict(stray), Counter[str]()
        self.files: list[ListedImage] = []
        self._take(files)

    def _take(self, files: list[ListedImage]) -> None:
        taught = matcher({found.label for found in files if found.split not in ("val", "test")})
        for found in files:
            if found.split not in ("val", "test"):
                self.files.append(found)
            elif label := taught(found.label):
                self.files.append(found if label == found.label else replace(found, label=label))
            else:
                self.stray[found.path] = f"its class, '{found.label}', has no training image"
                self.untaught[found.label] += 1

    def with_files(self, files: list[ListedImage]) -> "Listing":
        """Before `key` is taken."""
        changed = copy.copy(self)
        changed.files, changed.stray, changed.untaught = [], dict(self.stray), self.untaught.copy()
        changed._take(files)
        return changed

    @property
    def counts(self) -> dict[str, int]:
        """Of each class's files."""
        return dict(sorted(Counter(found.label for found in self.files).items()))

    @property
    def given_splits(self) -> dict[str, int]:
        counts = Counter(found.split for found in self.files)
        return {split: counts[split] for split in SPLITS if counts[split]}

    @property
    def classes(self) -> list[str]:
        return sorted({found.label for found in self.files})

    @cached_property
    def stamps(self) -> dict[str | Path, Stamp | None]:
        """By location."""
        return {file: stamp_of(file) for file in dict.fromkeys(found.location for found in self.files)}

    @cached_property
    def key(self) -> str:
        """Changes when any of the files is added, removed, moved or written to, or is listed in another way."""
        listed = digest_of_many((f.path, f.label, f.split, f.cohort, self.stamps[f.location]) for f in self.files)
        return digest(listed, self.stray, self.columns, printable(str(self.root)))

    def rename(self, names: Mapping[str, str]) -> None:
        """Before `key` is taken. A label that `names` lacks stays."""
        name_of, label_of = namer(names), dict[str, str]()
        for label in self.classes:
            if (other := label_of.setdefault(name_of(label), label)) != label:
                raise UserError(f"With data.names, '{other}' and '{label}' are both '{name_of(label)}'. Rename one.")
        self.files = [replace(found, label=name_of(found.label)) for found in self.files]

    def check_sizes(self) -> None:
        limits.check_classes(len(counts := self.counts))
        for label in counts:
            if len(label) > limits.CLASS_NAME:
                raise UserError(f"The label '{label:.60}…' is over {limits.CLASS_NAME} characters long. Shorten it.")
            if counts[label] < len(SPLITS):
                raise UserError(
                    f"Class '{label}' is too small to split: it has {counts[label]} file(s), and train, val and test "
                    "each need an image. Add images to it, or take it out of the data."
                )

    def check_splits(self, split_names: str | None) -> None:
        """Training needs every class in train and val. A class that the test split lacks is only noted."""
        given, counts = self.given_splits, Counter((found.label, found.split) for found in self.files)
        lacking = {split: [label for label in self.classes if not counts[label, split]] for split in given}
        if lacking.get("val"):
            merged = ",".join(filter(None, (split_names, "val:train")))
            raise UnclearData(
                f"Your validation split has no image of {quoted(lacking['val'])}, and training needs every class "
                "there. Add some.",
                Remedy("it can join train, from which another is then carved", {"split_names": merged}),
            )
        carved = [split for split in SPLITS[1:] if split not in given]
        for label in self.classes if given else ():
            if counts[label, "train"] + counts[label, None] <= len(carved):
                raise UserError(
                    f"Class '{label}' is too small to split: it has {counts[label, 'train']} file(s) in train, from "
                    f"which {' and '.join(carved)} must be carved. Add images to it, or take it out of the data."
                )

    def split_notes(self) -> list[str]:
        tested = {found.label for found in self.files if found.split == "test"}
        notes = []
        if tested and (untested := [label for label in self.classes if label not in tested]):
            notes.append(f"Your test split has no image of {quoted(untested)}, which will be trained, but untested.")
        if self.untaught:
            notes.append(
                f"Train has no image of {quoted(sorted(self.untaught))}, so those in val and test are left out."
            )
        return notes


def whole_number(label: str) -> int | None:
    """Of 7, 007 and 7.0, and of 7.00e+00 as NumPy writes it."""
    if not _NUMBER.fullmatch(label := label.replace("\N{MINUS SIGN}", "-")):
        return None
    number = Decimal(label.replace(",", "."))
    return int(number) if number == int(number) else None


def matcher(names: Collection[str]) -> Callable[[str], str | None]:
    """Finds the one of `names` that a name is, whatever its case, and whatever joins its words.

    A number may be padded, or end in .0.
    """

    def plain(name: str) -> str:
        if (number := whole_number(name)) is not None:
            return str(number)
        return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name).strip().casefold()  # -1 is not 1, nor A- A

    alike = Counter(map(plain, names))
    exact, loose = set(names), {plain(name): name for name in names if alike[plain(name)] == 1}
    return lambda name: name if name in exact else loose.get(plain(name))


def namer(names: Mapping[str, str]) -> Callable[[str], str]:
    """From a label to the name that the user has for it, if any."""
    listed = matcher(names)
    return lambda label: names.get(listed(label) or label, label)


def stamp_of(file: str | Path) -> Stamp | None:
    try:
        stat = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def printable(name: str) -> str:
    """A file name as valid, composed Unicode."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
