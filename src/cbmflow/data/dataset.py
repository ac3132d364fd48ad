"""The manifest of a data version: which images it holds, with their labels and splits."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel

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

    @property
    def classes(self) -> list[str]:
        return sorted({item.label for item in self.images})

    def split(self, name: str) -> list[Item]:
        """In an order that does not depend on file names, so that moving a file does not change the model."""
        items = (item for item in self.images if item.split == name)
        return sorted(items, key=lambda item: (item.sha256, item.label, item.path))

    def counts(self) -> dict[str, int]:
        sizes = Counter(item.split for item in self.images)
        return {name: sizes[name] for name in SPLITS} | {"skipped": len(self.skipped)}
