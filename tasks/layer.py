"""Step 5: train the concept layer. It is given no label and no test image."""

from dataclasses import asdict

import safetensors.numpy

from cbmflow.encoders.text import unit
from cbmflow.method.projection import fit_concept_layer
from cbmflow.params import LayerParams
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.filter import read_texts


@step("layer", "Training the concept layer")
def train_layer(
    workspace: Workspace,
    train: File,
    val: File,
    backbone: str,
    teacher: str,
    texts: File,
    params: LayerParams,
    seed: int,
) -> File:
    database = Database(workspace)
    train_images, val_images = train.read(workspace, list[str]), val.read(workspace, list[str])
    layer = fit_concept_layer(
        database.embeddings(backbone, train_images),
        unit(database.embeddings(teacher, train_images)),
        database.embeddings(backbone, val_images),
        unit(database.embeddings(teacher, val_images)),
        read_texts(workspace, texts),
        params.steps,
        params.enough_agreement,
        seed,
    )
    return File.store(workspace, "layer.safetensors", safetensors.numpy.save(asdict(layer)))
