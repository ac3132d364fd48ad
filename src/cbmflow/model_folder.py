"""The folder that holds a trained model. docs/formats.md describes its files."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy

from cbmflow.concepts.filters import Fate, FilteredConcepts
from cbmflow.data.depth import FULL_DEPTH
from cbmflow.edits import EditStatus
from cbmflow.encoders.spec import PACKED, EncoderSpec
from cbmflow.errors import UserError, check_format
from cbmflow.files import json_bytes
from cbmflow.method.bottleneck import Bottleneck

FORMAT = 6
CARD = "model.json"
WEIGHTS = "bottleneck.safetensors"
FATES = "concepts.json"
GROUPS = "groups.json"
EDIT_STATUSES = "edits.json"
MODEL_FILES = (CARD, WEIGHTS, FATES, GROUPS, EDIT_STATUSES)
"""Beside these lies the backbone's file, if it is packed."""


class ModelFolder:
    """The files of a model in memory, by name. `where` is for messages."""

    def __init__(self, contents: Mapping[str, bytes], where: Path | str = "the model") -> None:
        self.contents, self._where = dict(contents), where
        try:
            card = json.loads(contents[CARD])
            check_format(card["format"], FORMAT, f"The model in {where}")
            self.backbone = EncoderSpec(**card["backbone"])
            parts = card["classes"], card["concepts"], safetensors.numpy.load(contents[WEIGHTS])
            self.bottleneck = Bottleneck(*parts, card.get("rules") == "sensible", card.get("evidence"))
        except (ValueError, KeyError, safetensors.SafetensorError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{where} is not a whole cbmflow model ({problem}). Give a folder with {CARD} and {WEIGHTS} in it."
            ) from None

    @classmethod
    def read(cls, path: Path) -> "ModelFolder":
        folder = cls({name: (path / name).read_bytes() for name in MODEL_FILES if (path / name).is_file()}, path)
        folder.backbone = folder.backbone.kept_at(path / PACKED)
        return folder

    @property
    def fates(self) -> list[Fate]:
        """Of every concept that was proposed."""
        return self.filtered.concepts

    @property
    def filtered(self) -> FilteredConcepts:
        try:
            return FilteredConcepts.model_validate_json(self.contents[FATES])
        except (KeyError, ValueError):
            raise UserError(f"{self._where} has no {FATES}, or a damaged one. Copy the whole model folder.") from None

    @property
    def groups(self) -> list[list[str]] | None:
        """The concepts that are correlated on the training images, if the folder records them."""
        return json.loads(self.contents[GROUPS]) if GROUPS in self.contents else None

    @property
    def edit_statuses(self) -> list[EditStatus]:
        """What came of each edit that was in force when the model was made."""
        return [EditStatus(**entry) for entry in json.loads(self.contents.get(EDIT_STATUSES, b"[]"))]


def folder_files(backbone: EncoderSpec, bottleneck: Bottleneck) -> dict[str, bytes]:
    """The two files that every model folder has."""
    needed = 3 if backbone.is_packed else 2  # the earliest that can describe it, so that equal models stay equal
    card = {"format": needed, "classes": bottleneck.classes, "concepts": bottleneck.concepts, "backbone": backbone}
    if bottleneck.rectified or set(bottleneck.evidence) != {"unsupported"}:
        card |= {"format": 4, "rules": "sensible" if bottleneck.rectified else "free", "evidence": bottleneck.evidence}
    if backbone.bit_depth != FULL_DEPTH:
        card["format"] = 5
    if bottleneck.familiarity:
        card["format"] = 6
    return {CARD: json_bytes(card), WEIGHTS: safetensors.numpy.save(bottleneck.arrays())}
