"""The manifest of a data version: which images it holds, with their labels and splits."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from operator import attrgetter, not_
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import scipy
from pydantic import BaseModel, Field

from cbmflow.data.depth import FULL_DEPTH
from cbmflow.data.listing import SPLITS


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    label: str
    sha256: str
    split: str
    group: str
    """Shared by the copies of one picture."""


def read_with_items(path: Path) -> Any:
    """A JSON file, with an `Item` for each image. Their text is shared with every other list of the same images."""

    def convert(members: dict[str, Any]) -> Any:
        if tuple(members) == Item.__match_args__:
            with suppress(TypeError):  # the model's validation says what is wrong
                return Item(*map(sys.intern, members.values()))
        return members

    return json.loads(path.read_bytes(), object_hook=convert)


class SkippedFile(BaseModel, frozen=True):
    path: str
    reason: str


class Dataset(BaseModel, frozen=True):
    format: Literal[1, 2] = 1
    """The earliest that can describe it. Format 2 adds `bit_depth`."""
    synthetic: bool = False
    images: list[Item]
    skipped: list[SkippedFile]
    # These are left out when empty, so that the same data keeps its version.
    untaught: dict[str, int] = Field(default={}, exclude_if=not_)
    """For each class that only held-out splits have, how many of the skipped files it has."""
    columns: dict[str, dict[str, str]] = Field(default={}, exclude_if=not_)
    """Each further column of a table, by path."""
    grouped_by: str | None = Field(default=None, exclude_if=not_)
    """The one of them whose values never span splits."""
    bit_depth: int = Field(default=FULL_DEPTH, exclude_if=lambda depth: depth == FULL_DEPTH)
    """What its files of 16 or 32 bits are scaled from."""

    @classmethod
    def read(cls, manifest: Path) -> "Dataset":
        return cls.model_validate(read_with_items(manifest))

    @property
    def classes(self) -> list[str]:
        return sorted({item.label for item in self.images})

    def at_depth(self, bit_depth: int) -> "Dataset":
        return self.model_copy(update={"bit_depth": bit_depth, "format": 1 if bit_depth == FULL_DEPTH else 2})

    def split(self, name: str) -> list[Item]:
        """In an order that does not depend on file names, so that moving a file does not change the model."""
        return list(self._splits[name])

    @cached_property
    def _splits(self) -> dict[str, list[Item]]:
        splits = defaultdict(list)
        in_order = sorted(self.images, key=attrgetter("path"))
        for field in ("label", "sha256"):  # one at a time, as a key of all three would take more than the items
            in_order.sort(key=attrgetter(field))
        for item in in_order:
            splits[item.split].append(item)
        return splits

    def model_copy(self, **options: Any) -> Self:
        """The copy may have other images."""
        vars(copied := super().model_copy(**options)).pop("_splits", None)
        return copied

    def units(self, items: Sequence[Item]) -> np.ndarray:
        """A number for each item, shared by those that are no independent evidence of each other.

        Those are the copies of one picture, and the images of one of the user's groups.
        """
        cohorts = self.columns.get(self.grouped_by, {}) if self.grouped_by else {}
        if not cohorts:
            return np.unique([item.group for item in items], return_inverse=True)[1]
        joined, first = scipy.cluster.hierarchy.DisjointSet(item.group for item in items), dict[str, str]()
        for item in items:
            if cohort := cohorts.get(item.path, "").casefold():
                joined.merge(first.setdefault(cohort, item.group), item.group)
        return np.unique([joined[item.group] for item in items], return_inverse=True)[1]

    def without_held_out(self, hashes: Collection[str], splits: Collection[str] = ("val", "test")) -> "Dataset":
        """Without these images and their copies in those splits, unless a split would then be empty."""
        if not hashes:
            return self
        groups = {item.group for item in self.images if item.sha256 in hashes}
        thinned = {item.split for item in self.images if item.group not in groups} & set(splits)
        images = [item for item in self.images if item.group not in groups or item.split not in thinned]
        return self.model_copy(update={"images": images})

    def evenly(self, split: str, count: int) -> list[Item]:
        """Up to `count` images of a split, taken from the classes in turn."""
        by_class = defaultdict(list)
        for item in self.split(split):
            by_class[item.label].append(item)
        return list(islice(filter(None, chain.from_iterable(zip_longest(*by_class.values()))), count))

    def counts(self) -> dict[str, int]:
        sizes = Counter(item.split for item in self.images)
        return {name: sizes[name] for name in SPLITS} | {"skipped": len(self.skipped)}
