"""Train the concept layer. It is given no label and no test image."""

from dataclasses import asdict

from pydantic import BaseModel

from cbmflow.encoders.text import unit
from cbmflow.estimators.bottleneck import ConceptBottleneck
from cbmflow.matrices import UnitRows
from cbmflow.method.layer import Lessons
from cbmflow.params import LayerParams
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext


class TeacherSample(BaseModel):
    """The two encoders' fingerprints, and the images that the teacher has embedded."""

    backbone: str
    teacher: str
    train: File
    val: File


class NamedLayer(BaseModel):
    """A concept layer, with the names of its concepts and the teacher's embeddings of them."""

    weights: File
    names: File
    texts: File


class LayerTrial(BaseModel):
    agreement: float


def lessons_of(run: RunContext, sample: TeacherSample, texts: File) -> Lessons:
    database, train, val = run.database, run.strings(sample.train), run.strings(sample.val)
    held_out = database.embeddings(sample.backbone, val), unit(database.embeddings(sample.teacher, val))
    features = database.matrix(sample.backbone, train)
    teacher = database.matrix(sample.teacher, train)
    return Lessons(features, UnitRows(teacher), *held_out, run.texts(texts))


@step("teacher-gain")
def try_layer(run: RunContext, sample: TeacherSample, texts: File) -> LayerTrial:
    """The held-out agreement of the closed-form start."""
    lessons = lessons_of(run, sample, texts)
    layer = ConceptBottleneck(steps=0, enough_agreement=1).fit_layer(lessons.features, lessons)
    return LayerTrial(agreement=float(layer.agreement.mean()))


@step("layer", "Training a concept layer")
def train_layer(
    run: RunContext, train: File, sample: TeacherSample, texts: File, params: LayerParams, seed: int
) -> File:
    model = ConceptBottleneck(
        layer=params.recipe, steps=params.steps, enough_agreement=params.enough_agreement, seed=seed
    )
    lessons = lessons_of(run, sample, texts)
    features = run.database.matrix(sample.backbone, run.strings(train))
    return run.save_arrays("layer", **asdict(model.fit_layer(features, lessons)))
