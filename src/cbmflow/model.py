"""A trained model, and the folder that holds one."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from cbmflow.data.decode import ImageSource
from cbmflow.edits import Applied
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.packed import offered
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.errors import UserError, check_format
from cbmflow.files import json_bytes
from cbmflow.method.bottleneck import Bottleneck, Decision
from cbmflow.method.flips import Flips

FORMAT = 3
MODEL_FILES = ("model.json", "bottleneck.safetensors", "concepts.json", "groups.json", "edits.json")
"""Beside these lies the backbone's file, if it is packed."""

Images = Iterable[ImageSource] | ImageSource
Overrides = Mapping[str, float] | None
"""Activations to use in place of an image's own, in standard deviations from the training average."""


class ConceptModel(torch.nn.Module):
    """A backbone with a concept bottleneck on top. Images may be paths, file contents or PIL images."""

    def __init__(self, encoder: Encoder, bottleneck: Bottleneck) -> None:
        super().__init__()
        self.encoder = encoder
        self.bottleneck = bottleneck.to(encoder.device)
        self.classes = bottleneck.classes
        self.concepts = bottleneck.concepts
        self.eval()

    @classmethod
    def load(cls, folder: Path) -> "ConceptModel":
        backbone, bottleneck = read_folder(folder)
        return cls(Encoder(backbone), bottleneck)

    def preprocess(self, images: Iterable[ImageSource]) -> torch.Tensor:
        """The batch that calling the model takes."""
        return self.encoder.normalise([self.encoder.view(image) for image in images])

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Logits, in the order of `classes`."""
        return self.bottleneck(self.encoder(pixels))

    def _with(self, concepts: Overrides) -> Bottleneck:
        return self.bottleneck.overridden(concepts) if concepts else self.bottleneck

    def _batches(self, images: Images) -> Iterator[np.ndarray]:
        return self.encoder.embed_all([images] if isinstance(images, ImageSource) else images)

    def decide(self, images: Images, top: int | None = None, concepts: Overrides = None) -> list[Decision]:
        """Each image's class with the concept contributions behind it."""
        bottleneck = self._with(concepts)
        return [decision for features in self._batches(images) for decision in bottleneck.decide(features, top)]

    def predict(self, images: Images, concepts: Overrides = None) -> list[str]:
        """Each image's class name."""
        return [
            self.classes[k]
            for logits in map(self._with(concepts).logits, self._batches(images))
            for k in logits.argmax(axis=1)
        ]

    def explain(self, image: ImageSource, top: int | None = None, concepts: Overrides = None) -> Decision:
        return self.decide([image], top, concepts)[0]

    def flips(self, image: ImageSource, concepts: Overrides = None) -> Flips:
        """The smallest changes of concepts that would change the decision."""
        return self._with(concepts).flips(self.encoder.embed([self.encoder.view(image)])[0])


def folder_files(backbone: EncoderSpec, bottleneck: Bottleneck) -> dict[str, bytes]:
    """The contents of a model folder, by file name, but for a packed backbone."""
    needed = FORMAT if backbone.is_packed else 2  # the earliest that can describe it, so that equal models stay equal
    card = {"format": needed, "classes": bottleneck.classes, "concepts": bottleneck.concepts, "backbone": backbone}
    arrays = {name: tensor.cpu().numpy() for name, tensor in bottleneck.state_dict().items()}
    return {"model.json": json_bytes(card), "bottleneck.safetensors": safetensors.numpy.save(arrays)}


def read_folder(folder: Path) -> tuple[EncoderSpec, Bottleneck]:
    try:
        card = json.loads((folder / "model.json").read_bytes())
        check_format(card["format"], FORMAT, f"The model in {folder}")
        arrays = safetensors.numpy.load_file(folder / "bottleneck.safetensors")
        return offered(EncoderSpec(**card["backbone"]), folder), Bottleneck(card["classes"], card["concepts"], arrays)
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{folder} is not a whole cbmflow model ({error}). Give a folder with model.json and "
            "bottleneck.safetensors in it."
        ) from None


def read_groups(folder: Path) -> list[list[str]] | None:
    """The groups of concepts that are correlated on the training images, if the folder records them."""
    path = folder / "groups.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def read_applied(folder: Path) -> list[Applied]:
    """What came of each edit that was in force when the model was made."""
    path = folder / "edits.json"
    return [Applied(**entry) for entry in json.loads(path.read_bytes())] if path.exists() else []
