"""Read a folder. Its labels are in its tables, its class folders or its file names."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from cbmflow.data.listing import SPLIT_NAMES, ListedImage, Listing, printable
from cbmflow.data.readers.base import DataSource, Reader, left_out_by_folder
from cbmflow.data.readers.class_folders import list_class_folders
from cbmflow.data.readers.file_names import label_in, list_by_names
from cbmflow.data.readers.folder_tables import list_labelled, list_new_by_tables
from cbmflow.data.readers.masks import MASK, masks_among
from cbmflow.data.readers.tree import Folder, is_image_name
from cbmflow.data.walking import walk
from cbmflow.errors import UserError
from cbmflow.params import DataParams


def scan(root: Path) -> Listing:
    """List a folder of training data, with the default settings."""
    return FolderReader().read(DataSource(root, DataParams(), True, {}, None))


def _set_aside(files: Sequence[Path], source: DataSource) -> dict[Path, str]:
    """Why each of those is no image of the data, wherever the labels are."""
    top, params = Folder(source.root), source.params
    reasons = {file: why for file in files if params.ignore and (why := left_out_by_folder(top.path_to(file), params))}
    masks = set() if params.literal else masks_among(source.root, _without(files, reasons))
    if not reasons and not masks:
        return {}
    return {file: reasons.get(file, MASK) for file in files if file in reasons or file in masks}


def _without(files: Sequence[Path], others: Collection[Path]) -> Sequence[Path]:
    return [file for file in files if file not in others] if others else files


def _any_images(tree: Folder, source: DataSource) -> Iterator[ListedImage]:
    """A label is as yet just the folders above the image."""
    paths = {file: tree.path_to(file) for file in tree.all_files if file.parent != tree.path or is_image_name(file)}
    folders = [path.split("/")[:-1] for path in paths.values()]
    has_splits = any(len(parts) > 1 for parts in folders) and all(
        parts[0].lower() in SPLIT_NAMES for parts in folders if parts
    )
    for (file, path), parts in zip(paths.items(), folders, strict=True):
        label = "/".join(parts[1:] if has_splits else parts)
        yield ListedImage(file, path, label_in(file) if source.params.classes_from == "filenames" else label, None)


def _endings(path: str) -> list[str]:
    """A table's paths may start anywhere below the top."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _account_for(listing: Listing, tree: Folder, aside: dict[Path, str]) -> None:
    """Every image that the listing does not train on gets a reason."""
    listed = {image.location for image in listing.files}
    start = Folder(listing.root) if listing.root.is_dir() else None
    for file in [*aside, *tree.all_files]:
        if str(file) in listed or not is_image_name(file):
            continue
        if start and file in aside and file.is_relative_to(start.path):
            listing.stray[start.path_to(file)] = aside[file]
        elif start and file.is_relative_to(start.path):
            continue
        elif start or not any(path in listing.stray for path in _endings(tree.path_to(file))):
            listing.unlisted[tree.path_to(file)] = aside.get(file) or ("beside the data" if start else "in no table")
    if masks := [file for file, reason in aside.items() if reason == MASK and str(file) not in listed]:
        listing.notes.append(
            f"{len(masks)} file(s) are masks of other images, such as {tree.path_to(masks[0])}, so they are left out. "
            "If they are no masks, use --set data.literal=true."
        )
    for reason, count in Counter(listing.unlisted.values()).items():
        if reason not in aside.values():
            example = next(path for path, why in listing.unlisted.items() if why == reason)
            listing.notes.append(f"{count} image(s) are {reason}, such as {example}, so they are left out.")


class FolderReader(Reader):
    """It also says what is wrong with a path that no reader takes."""

    def accepts(self, source: DataSource) -> bool:
        return True

    def read(self, source: DataSource) -> Listing:
        root = source.root
        if not root.is_dir() and not source.training:
            return Listing(root, [ListedImage(root, printable(root.name), "", None)], {}, [])
        if not root.is_dir():
            problem = "is no folder, table, archive or Parquet file" if root.exists() else "does not exist"
            raise UserError(
                f"{root} {problem}. Give a folder of class folders, a table of paths and labels, or an archive."
            )
        files = list(walk(root))
        aside = _set_aside(files, source)
        tree = Folder.of(root, _without(files, aside))
        listing = self._labelled(tree, source) if source.training else self._new_images(tree, source)
        if source.training or listing.root.is_dir():
            _account_for(listing, tree, aside)
        return listing

    def _labelled(self, tree: Folder, source: DataSource) -> Listing:
        if source.params.classes_from == "filenames":
            return list_by_names(tree, source)
        if source.params.classes_from != "auto":
            return list_class_folders(tree, source)
        return list_labelled(tree, source)

    def _new_images(self, tree: Folder, source: DataSource) -> Listing:
        if source.params.classes_from == "auto" and (listing := list_new_by_tables(tree, source)):
            return listing
        listing = Listing(tree.path, list(_any_images(tree, source)), {}, [])
        listing.labels_are_folders = True
        return listing
