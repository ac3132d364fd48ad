"""Find the level of folders that holds the classes, under any splits, wrappers and storage parts."""

from pathlib import Path

from cbmflow.data import vocabulary
from cbmflow.data.labels import label_notes, non_classes
from cbmflow.data.listing import SPLIT_NAMES, SPLITS, ListedImage, Listing, matcher, printable
from cbmflow.data.readers import folder_questions as questions
from cbmflow.data.readers import repeats
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.folder_questions import names_of
from cbmflow.data.readers.tree import Folder, is_image_name
from cbmflow.data.walking import children, is_empty
from cbmflow.errors import Remedy, UnclearData
from cbmflow.prose import quoted

_NO_CLASS = "not in a class folder"
_COPY = "a copy of a file in the folder above"


def list_class_folders(tree: Folder, source: DataSource) -> Listing:
    return _Search(tree, source).listing()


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
        place: dict[Path, tuple[str, str | None]] = {}
        for folder, split in self._classes:
            place |= dict.fromkeys(folder.all_files, (folder.name, split))

        files, stray = [], {}
        for file in top.all_files:
            label, split = place.get(file, ("", None))
            if label and label not in left_out:
                files.append(ListedImage(file, top.path_to(file), label, split))
            elif is_image_name(file):
                stray[top.path_to(file)] = left_out.get(label) or self._reasons.get(file, _NO_CLASS)
        empty = [printable(path.name) for path in children(top.path) if path.is_dir() and is_empty(path)]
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
                raise questions.other_data_inside(folder, inner, self._params)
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
            raise questions.mixed(parent, splits, unclear, self._taught(), self._params)
        if "train" not in splits.values():
            raise questions.no_train(parent, in_order, self._params)
        labelled = {split for _, split in self._classes}
        for folder in (*others, *(folder for folder in in_order if splits[folder.name] not in labelled)):
            self._notes.append(f"The folder '{folder.name}' has no class folders, so its images are left out.")
        used = {folder.name: splits[folder.name] for folder in in_order if splits[folder.name] in labelled}
        shown = (name if name == split else f"{name} ({split})" for name, split in used.items())
        self._steps.append(f"in {', '.join(shown)}")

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
            self._steps.append(f"inside {names_of(folders)}")
            return folders
        is_named = matcher(self._source.names)
        if self._params.literal or all(is_named(folder.name) for folder in folders):
            return None
        if vocabulary.are_parts([folder.name for folder in folders]):
            if not all(folder.pictured for folder in folders):
                raise self._no_classes(f"In {parent.path}, {names_of(folders)} are parts of the data, not classes.")
            self._steps.append(f"in the parts {names_of(folders)}")
            return folders
        if shared := repeats.shared_folders(folders):
            self._notes += questions.check_alike(parent, folders, shared, self._params, in_a_split=bool(split))
            return None
        if gathering := repeats.gathering(folders):
            raise questions.gathered_copies(gathering, self._params)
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
            self._notes.append(
                f"The classes are in '{found[0].name}', so the images in {names_of(others)} are left out."
            )
            return found[:1]
        raise questions.data_set_among_classes(parent, found, others)

    def _no_classes(self, cause: str, may_be_classes: bool = True) -> UnclearData:
        return questions.no_classes(cause, self._tree, self._source, may_be_classes)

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
