"""Step 6: train the sparse head, and the dense probe that it is measured against. Neither is given a test image."""

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import digest, sha256
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.head import Rows, fit_dense_probe, fit_head
from cbmflow.method.projection import ConceptLayer
from cbmflow.model import folder_files
from cbmflow.params import HeadParams
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.ingest import Split


class Trained(BaseModel):
    model_id: str
    folder: str
    files: dict[str, File]
    diagnostics: dict[str, float]


def _rows(workspace: Workspace, split: Split, backbone: str, classes: list[str]) -> Rows:
    index = {label: k for k, label in enumerate(classes)}
    features = Database(workspace).embeddings(backbone, split.images.read(workspace, list[str]))
    return features, np.array([index[label] for label in split.labels.read(workspace, list[str])])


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
) -> Trained:
    kept = [fate.concept for fate in filtered.read(workspace, FilteredConcepts).concepts if fate.kept]
    position = {name: j for j, name in enumerate(layer_concepts.read(workspace, list[str]))}
    concepts = ConceptLayer(**safetensors.numpy.load_file(layer.at(workspace))).select([position[c] for c in kept])
    (x, y), (val_x, val_y) = (_rows(workspace, split, backbone.fingerprint, classes) for split in (train, val))
    fitting, held_out = (concepts.transform(x), y), (concepts.transform(val_x), val_y)
    head = fit_head(fitting, held_out, params.nec, params.alpha)
    solution = head.solution
    arrays = {"centre": concepts.centre, "projection": concepts.weight}
    bottleneck = Bottleneck(classes, kept, arrays | {"coef": solution.coef, "intercept": solution.intercept})

    contents = folder_files(backbone, bottleneck) | {"concepts.json": filtered.at(workspace).read_bytes()}
    model_id = digest({name: sha256(data) for name, data in contents.items()})[:12]
    folder = workspace.cache / "files" / f"{model_id}-model"
    return Trained(
        model_id=model_id,
        folder=folder.relative_to(workspace.root).as_posix(),
        files={name: File.write(workspace, folder / name, data) for name, data in contents.items()},
        diagnostics={
            "train_accuracy": solution.accuracy(*fitting),
            "val_accuracy": solution.accuracy(*held_out),
            "head_lambda": head.lam,
            "head_ridge": head.ridge,
            "head_violation": solution.violation,
        },
    )


@step("probe")
def train_probe(workspace: Workspace, train: Split, val: Split, classes: list[str], backbone: str) -> File:
    probe = fit_dense_probe(_rows(workspace, train, backbone, classes), _rows(workspace, val, backbone, classes))
    arrays = {"coef": np.ascontiguousarray(probe.coef), "intercept": probe.intercept}
    return File.store(workspace, "probe.safetensors", safetensors.numpy.save(arrays))
