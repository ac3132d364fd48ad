"""Step 6: train the sparse head. It is given no test image."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.estimators.bottleneck import ConceptBottleneck
from cbmflow.explain import correlated_groups
from cbmflow.files import digest, json_bytes, sha256
from cbmflow.matrices import Matrix, spans
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.head import CurvePoint
from cbmflow.model import folder_files
from cbmflow.params import HeadParams
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.ingest import Split
from cbmflow.tasks.layer import read_layer

CORRELATED_ROWS = 5000


class Stored(BaseModel):
    """A model folder in the cache."""

    model_id: str
    folder: str
    files: dict[str, File]


class Trained(BaseModel):
    model: Stored
    concepts: int
    nec: float
    diagnostics: dict[str, float]
    curve: list[CurvePoint]
    converged: bool


def store_model(workspace: Workspace, contents: dict[str, bytes]) -> Stored:
    model_id = digest({name: sha256(data) for name, data in contents.items()})[:12]
    folder = workspace.cache / "files" / f"{model_id}-model"
    return Stored(
        model_id=model_id,
        folder=folder.relative_to(workspace.root).as_posix(),
        files={name: File.write(workspace, folder / name, data) for name, data in contents.items()},
    )


@contextmanager
def labelled_rows(
    workspace: Workspace, split: Split, backbone: str, classes: list[str]
) -> Iterator[tuple[Matrix, np.ndarray]]:
    index = {label: k for k, label in enumerate(classes)}
    with Database(workspace).matrix(backbone, split.images.read(workspace, list[str])) as features:
        yield features, np.array([index[label] for label in split.labels.read(workspace, list[str])])


def accuracy(bottleneck: Bottleneck, features: Matrix, labels: np.ndarray) -> float:
    right = sum((bottleneck.logits(features[rows]).argmax(axis=1) == labels[rows]).sum() for rows in spans(len(labels)))
    return float(right / len(labels))


@step("head", "Training the sparse head")
def train_head(
    workspace: Workspace,
    train: Split,
    val: Split,
    classes: list[str],
    backbone: EncoderSpec,
    layer: File,
    layer_concepts: File,
    filtered: File,
    params: HeadParams,
    barred: dict[str, list[str]],
) -> Trained:
    """`barred` lists, for some classes, the concepts that they may not use."""
    kept = [fate.concept for fate in filtered.read(workspace, FilteredConcepts).concepts if fate.kept]
    position = {name: j for j, name in enumerate(layer_concepts.read(workspace, list[str]))}
    concepts = read_layer(workspace, layer).select([position[c] for c in kept])
    model = ConceptBottleneck(**params.for_estimator())
    mask = np.array([np.isin(kept, barred.get(label, [])) for label in classes])
    with (
        labelled_rows(workspace, train, backbone.fingerprint, classes) as fitting,
        labelled_rows(workspace, val, backbone.fingerprint, classes) as held_out,
    ):
        head = model.fit_head(*fitting, concepts, kept, held_out, mask).head_
        arrays = {"centre": concepts.centre, "projection": concepts.weight}
        bottleneck = Bottleneck(classes, kept, arrays | {"coef": head.coef_, "intercept": head.intercept_})
        accuracies = {
            "train_accuracy": accuracy(bottleneck, *fitting),
            "val_accuracy": accuracy(bottleneck, *held_out),
        }
        together = correlated_groups(concepts.transform(fitting[0][:CORRELATED_ROWS]))

    groups = json_bytes([[kept[j] for j in group] for group in together if len(group) > 1])
    described = {"concepts.json": filtered.at(workspace).read_bytes(), "groups.json": groups}
    return Trained(
        model=store_model(workspace, folder_files(backbone, bottleneck) | described),
        concepts=len(kept),
        nec=bottleneck.nec,
        diagnostics=accuracies | {"head_lambda": head.lam_, "head_ridge": head.ridge_, "head_gap": head.gap_},
        curve=head.curve_,
        converged=head.converged_,
    )
