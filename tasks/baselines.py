"""The classifiers that the audit compares a model with. None is given a test image."""

import numpy as np
from pydantic import BaseModel

from cbmflow.audit import controls
from cbmflow.audit.controls import Linear
from cbmflow.audit.shortcuts import WATERMARK_TEXTS
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.encoders.text import clip_embeddings, unit
from cbmflow.estimators.bottleneck import ConceptBottleneck
from cbmflow.method import rarity
from cbmflow.method.probe import fit_dense_probe
from cbmflow.params import HeadParams
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.filter import store_texts
from cbmflow.tasks.head import labelled_rows
from cbmflow.tasks.ingest import Split
from cbmflow.tasks.layer import read_layer


class Prompts(BaseModel):
    zero_shot: File
    watermark: File
    """The direction in which a watermark moves the teacher's embedding."""


@step("prompts")
def embed_prompts(workspace: Workspace, teacher: EncoderSpec, classes: list[str]) -> Prompts:
    marked, plain, *names = clip_embeddings(teacher, [*WATERMARK_TEXTS, *controls.class_prompts(classes)])
    zero_shot = Linear(np.stack(names), np.zeros(len(classes), np.float32))
    return Prompts(
        zero_shot=_store(workspace, zero_shot), watermark=store_texts(workspace, unit((marked - plain)[None])[0])
    )


@step("words")
def embed_words(workspace: Workspace, teacher: EncoderSpec, zero_shot: File, count: int, seed: int) -> File:
    return store_texts(
        workspace, controls.irrelevant_words(teacher, read_linear(workspace, zero_shot).coef, count, seed)
    )


@step("probe")
def train_probe(
    workspace: Workspace, train: Split, val: Split, classes: list[str], backbone: str, class_weight: str
) -> File:
    """It favours small classes as the model does, so that the two are compared fairly."""
    with (
        labelled_rows(workspace, train, backbone, classes) as fitting,
        labelled_rows(workspace, val, backbone, classes) as held_out,
    ):
        coef, intercept = fit_dense_probe(fitting, held_out)
    return _store(workspace, Linear(coef, rarity.lifted(intercept, fitting[1], class_weight)))


@step("control", "Training a control")
def train_control(
    workspace: Workspace,
    train: Split,
    val: Split,
    classes: list[str],
    backbone: str,
    columns: File | int | None,
    params: HeadParams,
    seed: int,
) -> File:
    """The model's head on other `columns`: a trained layer's, so many random directions, or the features themselves."""
    with (
        labelled_rows(workspace, train, backbone, classes) as fitting,
        labelled_rows(workspace, val, backbone, classes) as held_out,
    ):
        if isinstance(columns, File):
            layer = read_layer(workspace, columns)
        else:
            layer = controls.blind_layer(fitting[0], columns, seed)
        head = ConceptBottleneck(**params.for_estimator()).fit_head(*fitting, layer, [], held_out).head_
    coef = (head.coef_ @ layer.weight).astype(np.float32)
    curve = np.array([(point.nec, point.accuracy) for point in head.curve_])
    return _store(workspace, Linear(coef, head.intercept_ - coef @ layer.centre, curve))


def _store(workspace: Workspace, linear: Linear) -> File:
    return File.store(workspace, "linear.safetensors", linear.to_bytes())


def read_linear(workspace: Workspace, file: File) -> Linear:
    return Linear.from_bytes(file.at(workspace).read_bytes())
