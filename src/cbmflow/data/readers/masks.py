"""Tell segmentation masks from photos. A mask is named after a photo, and has far fewer colours than that."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cbmflow.data.decode import UnreadableImage, decode
from cbmflow.data.readers.tree import is_image_name
from cbmflow.data.vocabulary import IMAGE_WORDS, words

MASK = "a mask of another image"
_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "gts", "ground", "truth", "groundtruth"),
    *("trimap", "trimaps", "label", "labels", "annotation", "annotations", "ann", "matte", "mattes", "alpha"),
}
_PHOTO_WORDS = IMAGE_WORDS | {"jpeg", "rgb", "raw", "original", "originals", "input", "inputs"}
_ANY_WORD = "|".join(sorted(_MASK_WORDS | _PHOTO_WORDS, key=len, reverse=True))
_AFFIX = re.compile(rf"(?:(?<=\d)|(?<=.)[\W_]+)({_ANY_WORD})(?:[\W_]+\d\d?)?$|^({_ANY_WORD})(?:[\W_]+|(?=\d))")
_ENDING = re.compile(r"(.+)[\W_]([a-z]+)")
_PAIRS_TRIED, _LEAST_UNNAMED = 5, 3
_SIDE, _FEW_COLOURS, _MOST_PIXELS, _RINGING = 64, 12, 0.9, 32


class _Name(NamedTuple):
    place: tuple[str, ...]
    stem: str
    """These two are without the words for masks and photos, so a photo and its mask share them."""
    folder_words: tuple[str, ...]
    word: str
    """These two are the words for masks that were taken out."""
    file: Path

    @property
    def rank(self) -> tuple[int, bool]:
        """The lowest among namesakes is the photo."""
        return len(self.folder_words) + bool(self.word), self.file.suffix.lower() in (".png", ".gif", ".bmp")


def _names(root: Path, files: Iterable[Path]) -> list[_Name]:
    @cache
    def of_folders(folders: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        place = (" ".join(w for w in words(name) if w not in _MASK_WORDS | _PHOTO_WORDS) for name in folders)
        return tuple(filter(None, place)), tuple(w for name in folders for w in words(name) if w in _MASK_WORDS)

    names = []
    for file in filter(is_image_name, files):
        place, folder_words = of_folders(file.parts[len(root.parts) : -1])
        stem, word = file.stem.lower().rstrip(")]"), ""
        if affix := _AFFIX.search(stem):
            stem, word = stem[: affix.start()] + stem[affix.end() :], affix[1] or affix[2]
        names.append(_Name(place, stem, folder_words, word if word in _MASK_WORDS else "", file))
    return names


def masks_among(root: Path, files: Iterable[Path]) -> set[Path]:
    """Files that are named in the same way are judged together, by a few of them."""
    names = sorted(_names(root, files), key=lambda name: name.rank)
    namesake = {(name.place, name.stem): name for name in reversed(names)}
    photos = [name for name in names if not name.rank[0]]
    by_stem, by_place = {name.stem: name for name in photos}, {name.place: name for name in photos}

    suspects: dict[tuple[object, ...], list[tuple[Path, Path]]] = defaultdict(list)
    for name in names:
        photo: _Name | None = namesake[name.place, name.stem]
        own_word = None
        if photo is name and name.rank[0]:
            photo = by_stem.get(name.stem) or (by_place.get(name.place) if name.folder_words else None)
        elif photo is name:  # it may be named with a word of the publisher's own
            ending = _ENDING.fullmatch(name.stem)
            photo = namesake.get((name.place, ending[1])) if ending else None
            own_word = ending[2] if ending and photo else name.file.parent.name
            if not photo and len(name.place) > 1:
                photo = namesake.get((name.place[:-1], name.stem))
        if photo:
            way = (name.folder_words, name.word, len(name.file.parts)) if own_word is None else ((), own_word, 0)
            suspects[*way, name.file.suffix].append((name.file, photo.file))

    masks = set()
    for (*_, depth, _), pairs in suspects.items():
        tried = pairs[:: max(1, len(pairs) // _PAIRS_TRIED)][:_PAIRS_TRIED]
        if (depth or len(pairs) >= _LEAST_UNNAMED) and sum(_is_mask_of(*pair) for pair in tried) > len(tried) / 2:
            masks |= {mask for mask, _ in pairs}
    return masks


class _Look(NamedTuple):
    colours: int
    is_grey: bool
    is_flat: bool


def _look(file: Path) -> _Look:
    pixels = np.asarray(decode(file, _SIDE).resize((_SIDE, _SIDE), Image.Resampling.NEAREST), int).reshape(-1, 3)
    counts = np.sort(np.unique(pixels @ (1 << 16, 1 << 8, 1), return_counts=True)[1])
    is_grey = bool((pixels == pixels[:, :1]).all())
    # A mask that was saved as JPEG is only nearly black and white.
    is_two_tone = is_grey and (np.minimum(pixels, 255 - pixels) < _RINGING).mean() >= _MOST_PIXELS
    return _Look(len(counts), is_grey, bool(is_two_tone or counts[-_FEW_COLOURS:].sum() >= _MOST_PIXELS * len(pixels)))


def _is_mask_of(mask_file: Path, photo_file: Path) -> bool:
    try:
        if not (mask := _look(mask_file)).is_flat:
            return False
        photo = _look(photo_file)
    except UnreadableImage:
        return False
    return not photo.is_flat or (mask.is_grey and not photo.is_grey) or 1.5 * mask.colours <= photo.colours
