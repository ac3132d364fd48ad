"""Classes that are in the names of files, as in cat.12.jpg or american_bulldog_7.jpg."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from cbmflow.data.labels import NO_LABEL
from cbmflow.data.listing import SPLITS, ListedImage, Listing, printable
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.tree import Folder, is_image_name
from cbmflow.data.vocabulary import of_one_data_set
from cbmflow.errors import UserError


def label_in(file: Path) -> str:
    """The first words of its name, up to a number."""
    found = re.match(r"[\W\d_]*(.*?)[\W_]*(?:\d|$)", printable(file.stem))
    return found[1] if found else ""


def splits_by_folder(tree: Folder, files: Sequence[Path], own: Mapping[str, str]) -> dict[Path, str]:
    """Empty, unless each of the files lies in the folder of a split, and some in that of train."""
    folder = tree.core
    named = of_one_data_set([inner.name for inner in folder.pictured], own)
    splits = {file: named[inner.name] for inner in folder.pictured if inner.name in named for file in inner.all_files}
    return splits if all(file in splits for file in files) and "train" in map(splits.get, files) else {}


def classes_in_names(tree: Folder, source: DataSource) -> list[str]:
    """The labels of the training images, if the names of the files look as if they held classes."""
    counts = Counter(image.label for image in _images(tree, source) if image.split in (None, "train"))
    is_likely = len(counts) > 1 and "" not in counts and counts.total() >= len(SPLITS) * len(counts)
    return sorted(counts) if is_likely else []


def _images(tree: Folder, source: DataSource) -> list[ListedImage]:
    files = list(filter(is_image_name, tree.all_files))
    splits = splits_by_folder(tree, files, source.params.own_splits)
    return [ListedImage(file, tree.path_to(file), label_in(file), splits.get(file)) for file in files]


def list_by_names(tree: Folder, source: DataSource) -> Listing:
    images = _images(tree, source)
    taught = {image.label for image in images if image.split in (None, "train")} - {""}
    labelled = {image.split for image in images if image.label in taught}
    stray = {image.path: NO_LABEL for image in images if not image.label or image.split not in labelled}
    listing = Listing(tree.path, [image for image in images if image.path not in stray], stray, [])
    listing.layout = "classes in the names of the files"
    if len(listing.classes) < 2:
        raise UserError(
            f"The names of the files in {tree.path} show {len(listing.classes)} class(es). Start each with its class, "
            "as in daisy_1.jpg, or use --set data.classes_from=auto."
        )
    return listing
