"""A trained model."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from cbmflow.data.decode import ImageSource
from cbmflow.encoders.image import Encoder
from cbmflow.method.bottleneck import Bottleneck, Decision
from cbmflow.method.flips import Flips
from cbmflow.method.module import BottleneckModule
from cbmflow.model_folder import ModelFolder

Images = Iterable[ImageSource] | ImageSource
Overrides = Mapping[str, float] | None


class ConceptModel(torch.nn.Module):
    """A backbone with a concept bottleneck on top, as `cbmflow.load` returns it.

    An image may be a path, the contents of a file or a PIL image. Where a method takes `concepts`, those are
    activations to use in place of an image's own, in standard deviations from the training average.

    >>> len(model.classes), model.concepts[0]
    (5, 'a blue circle')
    """

    def __init__(self, encoder: Encoder, bottleneck: Bottleneck) -> None:
        super().__init__()
        self.encoder = encoder
        self.bottleneck = bottleneck
        self.top = BottleneckModule(bottleneck).to(encoder.device)
        self.classes = bottleneck.classes
        self.concepts = bottleneck.concepts
        self.evidence = bottleneck.evidence
        self.eval()

    def preprocess(self, images: Iterable[ImageSource]) -> torch.Tensor:
        """Return the batch that calling the model takes.

        >>> model.preprocess(["stop.jpg"]).shape
        torch.Size([1, 3, 224, 224])
        """
        return self.encoder.normalise([self.encoder.view(image) for image in images])

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return logits, in the order of `classes`.

        >>> model(model.preprocess(["stop.jpg"])).shape
        torch.Size([1, 5])
        """
        return self.top(self.encoder(pixels))[0]

    def _with(self, concepts: Overrides) -> Bottleneck:
        return self.bottleneck.overridden(concepts) if concepts else self.bottleneck

    def _batches(self, images: Images) -> Iterator[np.ndarray]:
        return self.encoder.embed_all([images] if isinstance(images, ImageSource) else images)

    def activations(self, images: Images) -> np.ndarray:
        """Return (images, concepts), in standard deviations from the training average, before any threshold.

        >>> model.activations(["stop.jpg"]).shape == (1, len(model.concepts))
        True
        """
        blocks = [self.bottleneck.transform(features) for features in self._batches(images)]
        return np.concatenate([np.zeros((0, len(self.concepts)), np.float32), *blocks])

    def decide(self, images: Images, top: int | None = None, concepts: Overrides = None) -> list[Decision]:
        """Return each image's class with the `top` contributions behind it, or all of them.

        >>> [(decision.label, len(decision.contributions)) for decision in model.decide(["stop.jpg"], top=2)]
        [('stop sign', 2)]
        """
        bottleneck = self._with(concepts)
        return [decision for features in self._batches(images) for decision in bottleneck.decide(features, top)]

    def predict(self, images: Images, concepts: Overrides = None) -> list[str | None]:
        """Return each image's class name, or None if it is unlike the training images.

        >>> model.predict(["stop.jpg"])
        ['stop sign']
        """
        bottleneck = self._with(concepts)
        return [
            None if unknown else self.classes[k]
            for features in self._batches(images)
            for k, unknown in zip(
                bottleneck.logits(features).argmax(axis=1), bottleneck.declines(features), strict=True
            )
        ]

    def explain(self, image: ImageSource, top: int | None = None, concepts: Overrides = None) -> Decision:
        """Return one image's decision, which a notebook shows as a table of contributions.

        >>> model.explain("stop.jpg").contributions[0].concept in model.concepts
        True
        """
        return self.decide([image], top, concepts)[0]

    def flips(self, image: ImageSource, concepts: Overrides = None) -> Flips:
        """Return the smallest changes of concepts that would change the decision.

        >>> model.flips("stop.jpg").smallest.label != "stop sign"
        True
        """
        return self._with(concepts).flips(self.encoder.embed([self.encoder.view(image)])[0])


def model_in(folder: ModelFolder) -> ConceptModel:
    return ConceptModel(Encoder(folder.backbone), folder.bottleneck)
