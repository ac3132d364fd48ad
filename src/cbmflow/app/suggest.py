"""Suggest corrections for a version: chosen on its training images, and scored on its validation images."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cbmflow.data.dataset import Item
from cbmflow.editing import suggestions
from cbmflow.editing.suggestions import Score
from cbmflow.errors import UserError
from cbmflow.files import file_sha256
from cbmflow.promotion.model_version import ModelVersion
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.model_versions import ModelVersions
from cbmflow.stores.workspace import Workspace

_MOST_IMAGES = 50_000


@dataclass(frozen=True)
class ScoredSuggestion:
    image: Path
    label: str
    predicted: str
    concept: str
    activation: float
    change: float
    confused: int
    gain: int
    """With `confused`, on the training images."""
    validation: Score
    evidence: str


@dataclass(frozen=True)
class Advice:
    version: int
    chosen_on: int
    suggestions: list[ScoredSuggestion]
    together: Score | None


def _rows(
    versions: ModelVersions, version: ModelVersion, items: list[Item]
) -> tuple[list[Item], np.ndarray, np.ndarray]:
    blocks = versions.features(version.backbone, sorted({item.sha256 for item in items[:_MOST_IMAGES]}))
    model = version.bottleneck
    z = {h: row for hashes, rows in blocks for h, row in zip(hashes, model.counted(model.transform(rows)), strict=True)}
    if not (items := [item for item in items if item.sha256 in z]):
        raise UserError(f"The images of version {version.number} are not at hand. Use: dvc fetch --all-commits")
    number = {label: k for k, label in enumerate(version.classes)}
    return items, np.stack([z[item.sha256] for item in items]), np.array([number[item.label] for item in items])


def _file(versions: ModelVersions, version: ModelVersion, item: Item) -> Path:
    """The user's own file, if it is still that image."""
    live = versions.workspace.path_of(version.params.get("data.path") or ".") / item.path
    return live if live.is_file() and file_sha256(live) == item.sha256 else versions.locate(item.sha256) or live


def advise(workspace: Workspace, reference: str, count: int) -> Advice:
    versions = ModelVersions(workspace, Registry.of(workspace))
    number = versions.registry.resolve(reference)
    version = versions.open(number)
    if not version.dataset:
        raise UserError(f"DVC's cache lacks the data of version {number}. Fetch it with: dvc fetch --all-commits")
    dataset, model = version.dataset.without_held_out(version.spent), version.bottleneck
    items, z, labels = _rows(versions, version, dataset.split("train"))
    held_out, held_z, held_labels = _rows(versions, version, dataset.split("val"))
    (coef, intercept), classes = model.head(), model.classes
    score = partial(suggestions.score, held_z, held_labels, coef, intercept, units=dataset.units(held_out))
    # A class that has a ban of its own gets no new weight, as that might be on a stand-in.
    barred = (coef == 0) & np.isin(classes, [e.label for e in version.edits if e.kind == "ban" and e.label])[:, None]
    listed, together = [], coef
    class_weight = version.params["head.class_weight"]
    for found in suggestions.suggest(z, labels, coef, intercept, count, barred, class_weight):
        made, together = found.correction, found.correction.applied(together)
        names = classes[made.label], classes[made.predicted], model.concepts[made.concept]
        figures = float(z[found.row, made.concept]), made.change, found.confused, found.gain
        scored = score(made.applied(coef))
        listed.append(
            ScoredSuggestion(
                _file(versions, version, items[found.row]),
                names[0],
                names[1],
                names[2],
                *figures,
                scored,
                model.evidence[made.concept],
            )
        )
    overall = score(together) if listed else None
    return Advice(number, len(items), listed, overall)
