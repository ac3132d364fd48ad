"""Step 5: train the concept layer. It is given no label and no test image."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import safetensors.numpy
from pydantic import BaseModel

from cbmflow.encoders.text import unit
from cbmflow.estimators.bottleneck import ConceptBottleneck
from cbmflow.matrices import UnitRows
from cbmflow.method.layer import ConceptLayer, Lessons
from cbmflow.params import LayerParams
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.filter import read_texts


class Taught(BaseModel):
    """The two encoders' fingerprints, and the images that the teacher has embedded."""

    backbone: str
    teacher: str
    train: File
    val: File


class Tried(BaseModel):
    agreement: float


@contextmanager
def lessons_of(workspace: Workspace, taught: Taught, texts: File) -> Iterator[Lessons]:
    database = Database(workspace)
    train, val = taught.train.read(workspace, list[str]), taught.val.read(workspace, list[str])
    held_out = database.embeddings(taught.backbone, val), unit(database.embeddings(taught.teacher, val))
    with database.matrix(taught.backbone, train) as features, database.matrix(taught.teacher, train) as teacher:
        yield Lessons(features, UnitRows(teacher), *held_out, read_texts(workspace, texts))


@step("teacher-gain")
def try_layer(workspace: Workspace, taught: Taught, texts: File) -> Tried:
    """The held-out agreement of the closed-form start."""
    with lessons_of(workspace, taught, texts) as lessons:
        layer = ConceptBottleneck(steps=0, enough_agreement=1).fit_layer(lessons.features, lessons)
    return Tried(agreement=float(layer.agreement.mean()))


@step("layer", "Training a concept layer")
def train_layer(workspace: Workspace, train: File, taught: Taught, texts: File, params: LayerParams, seed: int) -> File:
    model = ConceptBottleneck(
        layer=params.recipe, steps=params.steps, enough_agreement=params.enough_agreement, seed=seed
    )
    with (
        lessons_of(workspace, taught, texts) as lessons,
        Database(workspace).matrix(taught.backbone, train.read(workspace, list[str])) as features,
    ):
        layer = model.fit_layer(features, lessons)
    return File.store(workspace, "layer.safetensors", safetensors.numpy.save(asdict(layer)))


def read_layer(workspace: Workspace, layer: File) -> ConceptLayer:
    return ConceptLayer(**safetensors.numpy.load_file(layer.at(workspace)))
