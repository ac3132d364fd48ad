"""What a check may look at. Each part is read or computed only when a check asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from cbmflow.audit import measures
from cbmflow.audit.measures import Accuracy
from cbmflow.audit.record import Arrival, Training
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.decode import ImageSource
from cbmflow.data.listing import SPLITS
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.matrices import Matrix, Subset, spans
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.model_folder import ModelFolder
from cbmflow.params import AuditParams

if TYPE_CHECKING:
    from cbmflow.audit.backgrounds import BackgroundTest, Survey
    from cbmflow.audit.baselines import Linear


@dataclass(frozen=True, slots=True)
class Prediction:
    path: str
    sha256: str
    label: str
    predicted: str
    probability: float
    margin: float
    """The lead of the first logit over the second."""
    unknown: bool = False
    """Whether the model declines the image. `predicted` is then its nearest class."""


def predictions_for(model: Bottleneck, items: Sequence[Item], features: Matrix) -> Iterator[Prediction]:
    for some in spans(len(items), 2048):
        block = features[some]
        logits, declined = model.logits(block).astype(np.float64), model.declines(block)
        probabilities = scipy.special.softmax(logits, axis=1).max(axis=1)
        columns = (each.tolist() for each in (logits.argmax(axis=1), probabilities, measures.margins(logits), declined))
        for item, k, probability, margin, unknown in zip(items[some], *columns, strict=True):
            yield Prediction(item.path, item.sha256, item.label, model.classes[k], probability, margin, unknown)


@dataclass(kw_only=True)
class DataEvidence:
    dataset: Dataset
    classes: list[str]
    """The model's."""
    new: bool
    """Whether the test split is new images, which may lack labels."""
    settings: AuditParams
    exact_copies: bool
    seed: int
    backbone: str
    embeddings: Callable[[str, Sequence[Item]], Matrix]
    """From the fingerprint of an encoder, such as `backbone`, and images that it has embedded."""
    image_file: Callable[[str], Path]
    """From a content hash."""
    ledger_file: Path
    cache: Path
    just_grouped: bool = False
    """Whether the groups of copies are known to be those that these settings give."""
    judge: Callable[[np.ndarray], np.ndarray] | None = None
    """For new images, from features to the logits of a classifier that has seen none of them."""

    @cached_property
    def items(self) -> list[Item]:
        """The images that the audit is about. The test split comes last."""
        return self.test if self.new else [item for split in SPLITS for item in self.dataset.split(split)]

    @cached_property
    def features(self) -> Matrix:
        """The backbone's, for `items`."""
        return self.embeddings(self.backbone, self.items)

    @cached_property
    def test(self) -> list[Item]:
        return self.dataset.split("test")

    @cached_property
    def test_features(self) -> Matrix:
        return Subset(self.features, np.arange(len(self.items) - len(self.test), len(self.items)))

    def numbers(self, items: Sequence[Item]) -> np.ndarray:
        """The number of each one's class, or -1 if it has no label."""
        number = {label: k for k, label in enumerate(self.classes)}
        return np.array([number.get(item.label, -1) for item in items])

    @cached_property
    def truth(self) -> np.ndarray:
        """This and the arrays below follow `test`."""
        return self.numbers(self.test)

    @cached_property
    def known(self) -> np.ndarray:
        return self.truth >= 0

    @cached_property
    def units(self) -> np.ndarray:
        return self.dataset.units(self.test)


@dataclass(kw_only=True)
class Evidence(DataEvidence):
    model: ModelFolder
    teacher: EncoderSpec
    training: Training
    arrival: Arrival | None
    predictions: list[Prediction]
    baselines: dict[str, Linear]
    zero_shot: Linear
    seen_by_teacher: int
    """How many of the first images of `test`."""
    searched: list[Item]
    """The images to look for shortcuts in."""
    found_clean: Path
    """A file in the cache, which exists once a search of their pixels has found no shortcut."""
    watermark_scores: dict[str, float]
    own_classifier: str | None
    """The fingerprint of the backbone up to its own classifier, if it has one."""
    embed_images: Callable[[Sequence[ImageSource]], np.ndarray]
    """The backbone's features of any images."""
    examples: list[dict[str, Any]]
    backgrounds: Survey
    background_tests: list[BackgroundTest]
    found: dict[str, Any] = field(default_factory=dict)
    """The `data` of the checks before this one, as JSON."""

    @cached_property
    def answers(self) -> np.ndarray:
        number = {label: k for k, label in enumerate(self.classes)}
        return np.array([number[row.predicted] for row in self.predictions])

    @cached_property
    def confidence(self) -> np.ndarray:
        return np.array([row.probability for row in self.predictions])

    @cached_property
    def right(self) -> np.ndarray:
        return self.answers == self.truth

    def accuracy(self, among: np.ndarray | bool = True) -> Accuracy | None:
        """On those test images that are marked, and have a label."""
        rows = self.known & among
        return measures.accuracy(self.right[rows], self.units[rows]) if rows.any() else None

    def logits_of(self, images: Sequence[ImageSource]) -> np.ndarray:
        """The model's, for any images."""
        return self.model.bottleneck.logits(self.embed_images(images))
