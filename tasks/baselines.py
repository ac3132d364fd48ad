"""The classifiers that the audit compares a model with. None is given a test image."""

import numpy as np
from pydantic import BaseModel

from cbmflow.audit import baselines
from cbmflow.audit.baselines import Linear
from cbmflow.audit.nuisance_search import WATERMARK_TEXTS
from cbmflow.concepts import domain
from cbmflow.encoders import text
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.matrices import UnitRows, spans
from cbmflow.method import rarity
from cbmflow.method.layer import ConceptLayer
from cbmflow.method.probe import fit_dense_probe
from cbmflow.params import HeadParams
from cbmflow.runtime.artifacts import File, TrainingRows
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext


class Prompts(BaseModel):
    zero_shot: File
    watermark: File
    """The direction in which a watermark moves the teacher's embedding."""


class ShortcutScope(BaseModel):
    """The images to search for shortcuts, and the hashes of those that the teacher looks for watermarks in."""

    items: File
    watched: File
    teacher: str
    direction: File

    def watermark_scores(self, run: RunContext) -> dict[str, float]:
        hashes, direction = run.strings(self.watched), run.texts(self.direction)
        embeddings = run.database.matrix(self.teacher, hashes)
        scores = np.concatenate([UnitRows(embeddings)[rows] @ direction for rows in spans(len(hashes))])
        return dict(zip(hashes, scores.tolist(), strict=True))


@step("prompts")
def embed_prompts(run: RunContext, teacher: EncoderSpec, classes: list[str]) -> Prompts:
    marked, plain, *names = text.clip_embeddings(teacher, [*WATERMARK_TEXTS, *baselines.class_prompts(classes)])
    return Prompts(
        zero_shot=_save(run, Linear(np.stack(names), np.zeros(len(classes), np.float32))),
        watermark=run.save_arrays("texts", texts=text.unit((marked - plain)[None])[0]),
    )


@step("prompts")
def embed_scenes(run: RunContext, teacher: EncoderSpec) -> File:
    """Phrases for pictures of all kinds."""
    return run.save_arrays("texts", texts=text.clip_embeddings(teacher, domain.PROMPTS))


@step("words")
def embed_words(run: RunContext, teacher: EncoderSpec, zero_shot: File, count: int, contrast: bool, seed: int) -> File:
    texts = baselines.irrelevant_words(teacher, run.arrays(zero_shot)["coef"], count, seed)
    return run.save_arrays("texts", texts=texts - texts.mean(axis=0) if contrast and count > 1 else texts)


@step("probe")
def train_probe(run: RunContext, rows: TrainingRows, class_weight: str) -> File:
    """It favours small classes as the model does, so that the two are compared fairly."""
    train, val = run.labelled(rows, rows.train), run.labelled(rows, rows.val)
    coef, intercept = fit_dense_probe(train, val)
    return _save(run, Linear(coef, rarity.lifted(intercept, train[1], class_weight)))


@step("control", "Training a control")
def train_control(
    run: RunContext, rows: TrainingRows, columns: File | int | None, params: HeadParams, seed: int
) -> File:
    """The model's head on other `columns`: a trained layer's, so many random directions, or the features themselves."""
    train, val = run.labelled(rows, rows.train), run.labelled(rows, rows.val)
    if isinstance(columns, File):
        layer = ConceptLayer(**run.arrays(columns))
    else:
        layer = baselines.blind_layer(train[0], columns, seed)
    return _save(run, baselines.control(layer, train, val, params))


def _save(run: RunContext, linear: Linear) -> File:
    return run.save_arrays(
        "linear", **{name: np.ascontiguousarray(array) for name, array in vars(linear).items() if array is not None}
    )
