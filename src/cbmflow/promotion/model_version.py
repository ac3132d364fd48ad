"""A version as it is compared with another: its model, the data that it was made from, and its settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from cbmflow.data.dataset import Dataset, Item
from cbmflow.edits import Edit, in_force
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import digest, digest_of_many
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import Params

Features = Callable[[EncoderSpec, Sequence[str]], Iterator[tuple[Sequence[str], np.ndarray]]]
"""From content hashes to blocks of (hashes, features), in any order. An image that is not at hand is left out."""

UNRELATED = ("runner", "dask", "promotion", "schedule", "registry")
"""Sections of the settings that change neither a model nor its audit."""


def model_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """Those that decide a model's weights, by dotted key. One that did not yet exist has its default."""
    known = Params().flat()
    others = *UNRELATED, "audit", "unknown"
    return {key: params.get(key, known[key]) for key in known if key.partition(".")[0] not in others}


class ModelVersion:
    """`key` stands for all of it. `dataset` is None if its manifest is not at hand."""

    def __init__(
        self,
        key: str,
        number: int | None,
        model: tuple[EncoderSpec, Bottleneck],
        dataset: Dataset | None,
        params: Mapping[str, Any],
        shortcuts: Sequence[Mapping[str, Any]],
        edits: Sequence[Edit] = (),
        pool: str | None = None,
    ) -> None:
        """`pool` is the version of its raw concepts."""
        self.edits, self.edit_log, self._pool = in_force(edits), list(edits), pool
        self.key, self.number, self.dataset, self.params = key, number, dataset, params
        self.backbone, self.bottleneck = model
        self.classes = self.bottleneck.classes
        self.critical = {(s["label"], s["kind"]): s["what"] for s in shortcuts if s["severity"] == "critical"}
        """Shortcuts are the only findings that can be critical and that rest on train and val alone."""

    @cached_property
    def basis(self) -> str:
        """All that it is made from, but for its edits."""
        images = digest_of_many(map(attrgetter(*Item.__match_args__), self.dataset.images if self.dataset else ()))
        rest = self.dataset and self.dataset.model_dump(exclude={"images"})
        return digest(images, rest, self._pool, self.backbone.fingerprint, model_settings(self.params))

    @property
    def spent(self) -> set[str]:
        """The content hashes of the images that its edits were made on."""
        return {sha256 for edit in self.edits for sha256 in edit.spent}

    def logits(self, items: Sequence[Item], features: Features) -> Iterator[tuple[str, np.ndarray]]:
        """The content hash and the logits of each image that is at hand."""
        for hashes, rows in features(self.backbone, sorted({item.sha256 for item in items})):
            yield from zip(hashes, self.bottleneck.logits(rows), strict=True)

    def named_share(self, items: Sequence[Item], features: Features) -> float:
        """The share of its decisions that rests on confirmed or supported names."""
        blocks = features(self.backbone, sorted({item.sha256 for item in items}))
        shares = self.bottleneck.evidence_share(rows for _, rows in blocks)
        return shares["confirmed"] + shares["supported"]

    def answers(self, items: Sequence[Item], features: Features) -> dict[str, str]:
        """The predicted class by content hash."""
        return {sha256: self.classes[logits.argmax()] for sha256, logits in self.logits(items, features)}
