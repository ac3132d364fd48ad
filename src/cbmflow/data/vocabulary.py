"""What the names that publishers give to folders and files say about them."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from cbmflow.data.listing import SPLIT_NAMES, matcher

_EITHER = "val or test"
_SPLIT_WORDS = SPLIT_NAMES | {"trainval": "train", "dev": "val", "holdout": "test", "heldout": "test"}
_SPLIT_WORDS |= dict.fromkeys(("eval", "evaluation"), _EITHER)
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "photo", "photos", "pic", "pics", "picture", "pictures"}
_FILLERS = IMAGE_WORDS | {"data", "dataset", "set", "files", "folder", "dir", "split"}
_PART_WORDS = {"part", "batch", "shard", "chunk", "vol", "volume", "disk", "fold", "archive", "upload", "zip"}
_RENDITION_WORDS = {
    *("color", "colour", "colored", "coloured", "rgb", "gray", "grey", "grayscale", "greyscale", "bw", "segmented"),
    *("original", "originals", "orig", "raw", "processed", "preprocessed", "augmented", "aug", "resized", "cropped"),
    *("full", "thumbnails", "thumbs", "highres", "lowres", "jpg", "jpeg", "png", "tif", "tiff", "px", "x"),
}
_UNLABELLED = re.compile(r"(un|not|non|to|tobe)(labell?ed|annotated)|(no|without|missing|to)(labels?|class)")
_TO_PREDICT = {"pred", "predict", "prediction", "predictions", "inference"}
_JOINED = re.compile(rf"({'|'.join(_SPLIT_WORDS)})({'|'.join(_FILLERS)}|labels|list)")


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case: ``TrainImages_2`` and ``trainimages2`` are both train, images and 2."""
    found = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    parted = (joined.groups() if (joined := _JOINED.fullmatch(word)) else [word] for word in found)
    return tuple(chain.from_iterable(parted))


def _telling(name: str) -> list[str]:
    return [word for word in words(name) if word not in _FILLERS and not word.isdecimal()]


class SplitName(NamedTuple):
    split: str
    rest: tuple[str, ...]
    """Its other words, but for numbers and such as "set". The splits of one data set share them."""
    includes_val: bool


def split_name(name: str) -> SplitName | None:
    """Whether the name is of a split also depends on the names beside it: a test tube is none."""
    splits = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    both = splits == {"train", "val"}
    if len(splits) != 1 and not both:
        return None
    rest = tuple(word for word in _telling(name) if word not in _SPLIT_WORDS)
    return SplitName("train" if both else splits.pop(), rest, both or "trainval" in words(name))


def is_split_word(name: str) -> bool:
    return name.lower() in _SPLIT_WORDS


def splits_of(names: Iterable[str], own: Mapping[str, str]) -> dict[str, str]:
    """For each name that means one, train, val or test. `own` is data.split_names.

    "eval" is the test split, as Hugging Face has it, unless that leaves two of those and no validation split.
    """
    listed, names = matcher(own), list(names)
    chosen = {name: own[key] for name in names if (key := listed(name))}
    usual = {name: found.split for name in names if name not in chosen and (found := split_name(name))}
    taken = {*usual.values(), *chosen.values()}
    either = "val" if "test" in taken and "val" not in taken else "test"
    usual = {name: either if split == _EITHER else split for name, split in usual.items()}
    return {name: own.get(split, split) for name, split in usual.items()} | chosen


def of_one_data_set(names: Collection[str], own: Mapping[str, str]) -> dict[str, str]:
    """`splits_of` those that go together, as seg_train and seg_test do. Empty without train and another."""
    splits, listed = splits_of(names, own), matcher(own)
    rest = {name: found.rest for name in splits if not listed(name) and (found := split_name(name))}
    families = [
        {name: split for name, split in splits.items() if rest.get(name, shared) == shared}
        for shared in sorted({(), *rest.values()})
    ]
    whole = [family for family in families if len(family) > 1 and "train" in family.values()]
    return max(whole, key=len, default={})


def is_generic(name: str) -> bool:
    """Such as images, data or JPEGImages, which says nothing of what is in it."""
    return bool(words(name)) and set(words(name)) <= _FILLERS


def are_parts(names: Collection[str]) -> bool:
    """Such as pics_part_1 and pics_part_2, or images_001 and images_002."""
    stems = {re.sub(r"\d+|(?<= )[a-z]$", "#", " ".join(words(name))) for name in names}
    if len(names) < 2 or len(stems) > 1 or "#" not in (stem := stems.pop().split()):
        return False
    return bool(_PART_WORDS.intersection(stem)) or is_generic(" ".join(stem))


def is_rendition(name: str) -> bool:
    """Such as grayscale, original_images or 224x224."""
    if telling := _telling(name):
        return set(telling) <= _RENDITION_WORDS
    return is_generic(name) or any(word.isdecimal() and len(word.lstrip("0")) > 2 for word in words(name))


def is_original(name: str) -> bool:
    return not {"original", "originals", "orig", "raw", "color", "colour", "rgb"}.isdisjoint(words(name))


def says_unlabelled(name: str) -> bool:
    return bool(_UNLABELLED.fullmatch("".join(_telling(name))))


def says_paperwork(name: str) -> bool:
    """Such a file may name every image, and labels none."""
    return bool(re.search("licen[cs]e|credit|attribution|readme|copyright|checksum|md5|sha[0-9]", name.lower()))


def says_labels(name: str) -> bool:
    return bool(split_name(name) or re.search(r"label|class|annotation|truth|list|\bgt\b", " ".join(words(name))))


def says_predictions(name: str) -> bool:
    """Images that await an answer, or a table of answers."""
    return not _TO_PREDICT.isdisjoint(words(name)) or "submission" in name.lower()
