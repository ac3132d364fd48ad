"""Find the level of folders that holds the classes, under any splits, wrappers and storage parts."""

from collections.abc import Sequence
from pathlib import Path

from cbmflow.data import vocabulary
from cbmflow.data.labels import label_notes, non_classes
from cbmflow.data.listing import SPLIT_NAMES, SPLITS, ListedImage, Listing, matcher, printable
from cbmflow.data.readers import repeats
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.file_names import classes_in_names
from cbmflow.data.readers.tree import Folder, is_image_name
from cbmflow.data.walking import children
from cbmflow.errors import Remedy, UnclearData
from cbmflow.prose import quoted

_LAYOUT = "Put each class's images in a folder named after the class, as in photos/daisy/1.jpg."
_NO_CLASS = "not in a class folder"
_COPY = "a copy of a file in the folder above"
_AS_WRITTEN = {"literal": "true"}
_OFFERED = 3


def list_class_folders(tree: Folder, source: DataSource) -> Listing:
    return _Search(tree, source).listing()


def _names(folders: Sequence[Folder]) -> str:
    return quoted([folder.name for folder in folders])


class _Search:
    def __init__(self, tree: Folder, source: DataSource) -> None:
        self._source, self._params, self._tree = source, source.params, tree
        self._classes: list[tuple[Folder, str | None]] = []
        """Each with its split."""
        self._reasons: dict[Path, str] = {}
        """For the files that are left out for another reason than lying in no class folder."""
        self._notes: list[str] = []
        self._steps: list[str] = []
        """The layout in words."""
        self._goes_deeper = source.params.classes_from == "subfolders"

    def listing(self) -> Listing:
        top, folders = self._unwrapped(self._tree)
        self._read(top, folders, None)
        labels = self._taught()
        left_out = non_classes(labels, self._params, self._source.names)
        place = {file: (folder.name, split) for folder, split in self._classes for file in folder.all_files}

        files, stray = [], {}
        for file in top.all_files:
            label, split = place.get(file, ("", None))
            if label and label not in left_out:
                files.append(ListedImage(file, top.path_to(file), label, split))
            elif is_image_name(file):
                stray[top.path_to(file)] = left_out.get(label) or self._reasons.get(file, _NO_CLASS)
        empty = [printable(path.name) for path in children(top.path) if path.is_dir() and not children(path)]
        listing = Listing(top.path, files, stray, [] if any(image.split for image in files) else empty)
        listing.notes += [*dict.fromkeys(self._notes), *label_notes(labels, left_out, self._params)]
        listing.layout = ", ".join(["a folder for each class", *dict.fromkeys(self._steps)])
        if top is not self._tree:
            listing.layout += f", under {self._tree.path_to(top.path)}"
        self._check_classes(top, listing)
        return listing

    def _unwrapped(self, folder: Folder) -> tuple[Folder, list[Folder]]:
        """Paths start below the wrappers, so that data is the same version with and without them."""
        folders = self._candidates(folder)
        if len(folders) == 1 and folders[0].holds_folders and folders[0].name.lower() not in SPLIT_NAMES:
            return self._unwrapped(folders[0])
        return folder, folders

    def _candidates(self, folder: Folder) -> list[Folder]:
        """Its folders, without metadata and a copy of the others."""
        for other in folder.folders.values():
            if not other.has_pictures:
                self._notes.append(f"The folder '{other.name}' holds no image, so it is not a class.")
        if self._params.literal:
            return folder.pictured
        copies = repeats.nested(folder.pictured)
        for inner in copies:
            if not repeats.is_copy(inner, folder):
                raise UnclearData(
                    f"{inner.path} holds {quoted(list(inner.inner))}, as {folder.path} does, but not the same files.",
                    self._leaving_out([inner]),
                    Remedy(f"only '{inner.name}' is the data", data=inner.path),
                    Remedy(f"'{inner.name}' is a class", _AS_WRITTEN),
                )
            self._notes.append(f"The folder '{inner.name}' is a copy of those beside it, so it is left out.")
            self._reasons |= dict.fromkeys(inner.all_files, _COPY)
        return [inner for inner in folder.pictured if inner not in copies]

    def _read(self, folder: Folder, folders: list[Folder], split: str | None) -> None:
        if split is None and (splits := self._splits_among(folder, folders)):
            self._read_splits(folder, folders, splits)
        elif (holders := self._holders(folder, folders, split)) is not None:
            for inner in holders:
                self._read(inner, self._candidates(inner), split)
        elif split is not None or not self._read_splits_in_classes(folders):
            self._classes += [(inner, split) for inner in folders]

    def _taught(self) -> set[str]:
        return {folder.name for folder, split in self._classes if split in (None, "train")}

    def _splits_among(self, parent: Folder, folders: list[Folder]) -> dict[str, str]:
        """By name. Empty if the folders are no splits: "train" that holds only photos may be a class."""
        names, own = [folder.name for folder in folders], self._params.own_splits
        named, together = vocabulary.splits_of(names, own), vocabulary.of_one_data_set(names, own)
        deep = [folder for folder in folders if folder.name in named and folder.pictured]
        if self._params.literal:
            return named if deep and len(named) == len(folders) else {}
        if any(_is_surely_a_split(folder.name) for folder in deep):
            together = together or {name: split for name, split in named.items() if _is_surely_a_split(name)}
        if any(folder.name in together for folder in deep):
            # One that is named unlike the others counts if it is the only one of its kind.
            return together | {f.name: named[f.name] for f in deep if named[f.name] not in together.values()}
        if len(deep) == len(folders) > 1 and "train" in named.values() and repeats.shared_folders(deep):
            return named
        if len(together) == len(folders) > 0 or len(together.keys() - {"dev"}) > len(folders) / 2:
            raise self._no_classes(f"{parent.path} has the splits {quoted(list(together))}, but no class folders.")
        self._notes += [f"'{name}' is taken as a class, not a split." for name in names if name.lower() == "test"]
        return {}

    def _read_splits(self, parent: Folder, folders: list[Folder], splits: dict[str, str]) -> None:
        others = [folder for folder in folders if folder.name not in splits]
        in_order = sorted((f for f in folders if f.name in splits), key=lambda f: SPLITS.index(splits[f.name]))
        if "train" in splits.values():
            for folder in in_order:
                self._read(folder, self._candidates(folder), splits[folder.name])
        is_class, holds_out = matcher(self._taught()), len(set(splits.values())) > 1

        def is_unlabelled(folder: Folder) -> bool:
            says_so = vocabulary.says_unlabelled(folder.name) or vocabulary.says_predictions(folder.name)
            if len(folder.inner) > 1 or is_class(folder.name) or is_class(folder.core.name):
                return vocabulary.says_unlabelled(folder.name)
            return says_so or holds_out

        if unclear := [folder for folder in others if not is_unlabelled(folder)]:
            raise self._mixed(parent, splits, unclear)
        if "train" not in splits.values():
            raise UnclearData(
                f"{parent.path} has {' and '.join(splits)} but no train folder. Add one, with a folder per class.",
                self._as_split(in_order[:1], "train"),
            )
        labelled = {split for _, split in self._classes}
        for folder in (*others, *(folder for folder in in_order if splits[folder.name] not in labelled)):
            self._notes.append(f"The folder '{folder.name}' has no class folders, so its images are left out.")
        used = {folder.name: splits[folder.name] for folder in in_order if splits[folder.name] in labelled}
        shown = (name if name == split else f"{name} ({split})" for name, split in used.items())
        self._steps.append(f"in {', '.join(shown)}")

    def _mixed(self, parent: Folder, splits: dict[str, str], others: list[Folder]) -> UnclearData:
        remedies = [self._leaving_out(others)]
        if "train" not in splits.values() and len(others) == 1 and others[0].inner:
            remedies = [self._as_split(others, "train"), Remedy("they are all classes", _AS_WRITTEN)]
        elif all(self._taught() & folder.inner.keys() for folder in others):
            lacking = next((split for split in ("test", "val") if split not in splits.values()), "train")
            remedies.insert(0 if lacking != "train" else 1, self._as_split(others, lacking))
        elif len(splits) == 1:
            remedies.insert(0, Remedy("they are all classes", _AS_WRITTEN))
        return UnclearData(f"{parent.path} mixes split folders ({', '.join(splits)}) with {_names(others)}.", *remedies)

    def _read_splits_in_classes(self, folders: list[Folder]) -> bool:
        """As in moss/train and moss/test. False if the folders are not like that."""
        inner = {each.name for folder in folders for each in folder.pictured}
        splits = vocabulary.of_one_data_set(inner, self._params.own_splits)
        if self._params.literal or not splits or splits.keys() != inner:
            return False
        if any(not folder.pictured or any(map(is_image_name, folder.files)) for folder in folders):
            return False
        for folder in folders:
            for each in folder.pictured:
                self._classes.append((part := Folder(folder.path), splits[each.name]))
                part.all_files = each.all_files
        self._steps.append(f"with {' and '.join(sorted(splits))} in each")
        return True

    def _holders(self, parent: Folder, folders: list[Folder], split: str | None) -> list[Folder] | None:
        """Those to look for classes in, or None if the folders are the classes."""
        if split in ("val", "test"):
            return self._holders_of_known_classes(folders)
        labelled = [folder for folder in folders if self._params.literal or not vocabulary.says_unlabelled(folder.name)]
        if len(labelled) == 1 and labelled[0].holds_folders and len(labelled[0].inner) > 1:
            return labelled
        if len(folders) < 2:
            return None
        if self._goes_deeper:
            self._goes_deeper = False
            self._steps.append(f"inside {_names(folders)}")
            return folders
        is_named = matcher(self._source.names)
        if self._params.literal or all(is_named(folder.name) for folder in folders):
            return None
        if vocabulary.are_parts([folder.name for folder in folders]):
            if not all(folder.pictured for folder in folders):
                raise self._no_classes(f"In {parent.path}, {_names(folders)} are parts of the data, not classes.")
            self._steps.append(f"in the parts {_names(folders)}")
            return folders
        if shared := repeats.shared_folders(folders):
            self._check_alike(parent, folders, shared, split)
            return None
        if gathering := repeats.gathering(folders):
            raise UnclearData(
                f"The files in {gathering.path} are named after those in the folders beside it, so it looks like a "
                "copy of them, not like a class.",
                self._leaving_out([gathering]),
                Remedy(f"'{gathering.name}' is a class", _AS_WRITTEN),
            )
        return self._container(parent, folders)

    def _holders_of_known_classes(self, folders: list[Folder]) -> list[Folder] | None:
        """In a held-out split, which has the classes of train."""
        is_class = matcher(self._taught())
        if any(is_class(folder.name) for folder in folders):
            return None
        if any(is_class(name) for folder in folders for name in (*folder.inner, folder.core.name)):
            return folders
        names = [folder.name for folder in folders]
        says_nothing = all(vocabulary.is_generic(name) or vocabulary.split_name(name) for name in names)
        return [] if says_nothing or vocabulary.are_parts(names) else None

    def _container(self, parent: Folder, folders: list[Folder]) -> list[Folder] | None:
        """A folder such as images/ that holds the classes, while those beside it hold something else."""

        def is_container(folder: Folder) -> bool:
            has_splits = vocabulary.of_one_data_set(folder.inner, {}) and folder.core.pictured[0].pictured
            return bool(has_splits) or (vocabulary.is_generic(folder.name) and len(folder.inner) > 1)

        if not (found := list(filter(is_container, folders))):
            deep = [folder for folder in folders if folder.holds_folders and len(folder.inner) > 1]
            if len(deep) == 1 and len(folders) == 2:
                self._notes.append(
                    f"'{deep[0].name}' is taken as one class. If it holds the classes, give that folder."
                )
            return None
        others = [folder for folder in folders if folder is not found[0]]
        if all(len(f.all_files) < len(SPLITS) or vocabulary.says_unlabelled(f.name) for f in others):
            self._notes.append(f"The classes are in '{found[0].name}', so the images in {_names(others)} are left out.")
            return found[:1]
        raise UnclearData(
            f"In {parent.path}, '{found[0].name}' holds {quoted(list(found[0].inner))}, so it looks like a whole data "
            f"set, not a class beside {_names(others)}.",
            *(Remedy(f"'{folder.name}' is the data", data=folder.path) for folder in found[:_OFFERED]),
            Remedy("they are all classes", _AS_WRITTEN),
        )

    def _check_alike(self, parent: Folder, folders: list[Folder], shared: list[str], split: str | None) -> None:
        """Each holds the same folders. Those may be the classes, or kinds of image that every class has."""
        renditions = repeats.are_renditions(folders, shared)
        if vocabulary.of_one_data_set(shared, self._params.own_splits):
            if all(len(folder.inner[name].inner) < 2 for folder in folders for name in shared):
                return
        elif vocabulary.are_parts(shared) or (all(map(str.isdecimal, shared)) and not renditions):
            return
        elif all(map(vocabulary.is_rendition, shared)):
            self._notes.append(
                f"Every class has the folders {quoted(shared)}. If those hold the same photos, name all but one in "
                "data.ignore."
            )
            return
        elif not renditions:
            self._check_names_of_classes(parent, folders, shared)
            self._notes.append(
                f"Every class has the folders {quoted(shared)}. If those are the classes, use --set "
                "data.classes_from=subfolders."
            )
            return
        fullest = sorted(folders, key=lambda f: (not vocabulary.is_original(f.name), -len(f.all_files)))[:_OFFERED]
        choices = [
            Remedy(f"'{folder.name}' is the one to train on", data=folder.path)
            if split is None
            else self._leaving_out([other for other in folders if other is not folder])
            for folder in fullest
        ]
        raise UnclearData(
            f"In {parent.path}, each of {_names(folders)} holds the same folders, {quoted(shared)}. So they look like "
            "versions of one data set, not like classes.",
            *choices,
            Remedy("they hold different photos, to be pooled", {"classes_from": "subfolders"}),
            Remedy("they are the classes", _AS_WRITTEN),
        )

    def _check_names_of_classes(self, parent: Folder, folders: list[Folder], shared: list[str]) -> None:
        """Of folders that each hold the same ones, those named as splits or numbers are unlikely to be classes."""
        splits = vocabulary.splits_of([f.name for f in folders if vocabulary.is_split_word(f.name)], {})
        if splits and len(folders) == 2 and (others := [folder for folder in folders if folder.name not in splits]):
            raise self._mixed(parent, splits, others)
        if all(folder.name.isdecimal() for folder in folders):
            raise UnclearData(
                f"In {parent.path}, each of {_names(folders)} holds the same folders, {quoted(shared)}.",
                Remedy(f"the classes are {quoted(shared)}", {"classes_from": "subfolders"}),
                Remedy(f"the classes are {_names(folders)}", _AS_WRITTEN),
            )

    def _leaving_out(self, folders: Sequence[Folder]) -> Remedy:
        names = filter(None, (self._params.ignore, *(folder.name for folder in folders)))
        return Remedy(f"{_names(folders)} can be left out", {"ignore": ",".join(names)})

    def _as_split(self, folders: Sequence[Folder], split: str) -> Remedy:
        pairs = filter(None, (self._params.split_names, *(f"{folder.name}:{split}" for folder in folders)))
        return Remedy(f"{_names(folders)} can serve as the {split} split", {"split_names": ",".join(pairs)})

    def _no_classes(self, cause: str, may_be_classes: bool = True) -> UnclearData:
        remedies = [Remedy("they are the classes after all", _AS_WRITTEN)] if may_be_classes else []
        if labels := classes_in_names(self._tree, self._source):
            by_names = Remedy(f"the classes are {quoted(labels)}", {"classes_from": "filenames"})
            return UnclearData(f"{cause} The classes seem to be in the file names.", by_names, *remedies)
        return UnclearData(f"{cause} {_LAYOUT}", *remedies)

    def _check_classes(self, top: Folder, listing: Listing) -> None:
        are_splits = not self._params.literal and all(label.lower() in SPLIT_NAMES for label in listing.classes)
        if not listing.classes or are_splits:
            raise self._no_classes(f"Found no class folders with images in {top.path}.", len(listing.classes) > 1)
        if len(listing.classes) == 1:
            cause = f"Found one class, '{listing.classes[0]}', in {top.path}; a classifier needs at least two."
            only = self._classes[0][0]
            if len(self._classes) == 1 and len(only.inner) > 1:
                raise UnclearData(cause, Remedy(f"the folders in '{only.name}' are the classes", data=only.path))
            raise self._no_classes(cause, len(self._taught()) > 1)


def _is_surely_a_split(name: str) -> bool:
    """If it holds folders. Any other name of a split, such as dev or seg_test, needs another beside it."""
    found = vocabulary.split_name(name)
    return name.lower() in SPLIT_NAMES or bool(found and found.split == "train" and not found.rest)
