"""The manifest of a data version: which images it holds, with their labels and splits."""

from collections import Counter
from collections.abc import Collection
from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

from cbmflow.data.listing import SPLITS


class Item(BaseModel, frozen=True):
    path: str
    label: str
    sha256: str
    split: str
    group: str
    """Shared by the copies of one picture."""


class Skipped(BaseModel, frozen=True):
    path: str
    reason: str


class Dataset(BaseModel, frozen=True):
    format: Literal[1] = 1
    synthetic: bool = False
    images: list[Item]
    skipped: list[Skipped]
    # These are left out when empty, so that the same data keeps its version.
    untaught: dict[str, int] = Field(default={}, exclude_if=not_)
    """For each class that only held-out splits have, how many of the skipped files it has."""
    columns: dict[str, dict[str, str]] = Field(default={}, exclude_if=not_)
    """Each further column of a table, by path."""
    grouped_by: str | None = Field(default=None, exclude_if=not_)
    """The one of them whose values never span splits."""

    @property
    def classes(self) -> list[str]:
        return sorted({item.label for item in self.images})

    def split(self, name: str) -> list[Item]:
        """In an order that does not depend on file names, so that moving a file does not change the model."""
        items = (item for item in self.images if item.split == name)
        return sorted(items, key=lambda item: (item.sha256, item.label, item.path))

    def without_held_out(self, hashes: Collection[str], splits: Collection[str] = ("val", "test")) -> "Dataset":
        """Without these images and their copies in those splits, unless a split would then be empty."""
        groups = {item.group for item in self.images if item.sha256 in hashes}
        thinned = {item.split for item in self.images if item.group not in groups} & set(splits)
        images = [item for item in self.images if item.group not in groups or item.split not in thinned]
        return self.model_copy(update={"images": images})

    def counts(self) -> dict[str, int]:
        sizes = Counter(item.split for item in self.images)
        return {name: sizes[name] for name in SPLITS} | {"skipped": len(self.skipped)}
