"""Predict the audited images, and explain a few of them in depth."""

import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from scipy.special import softmax

from cbmflow.audit.cases import explain_case
from cbmflow.audit.measures import margins
from cbmflow.data.dataset import Dataset
from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import shared_encoder
from cbmflow.files import json_bytes
from cbmflow.matrices import spans
from cbmflow.model import ConceptModel, read_folder, read_groups
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.cluster import Cluster
from cbmflow.tasks.head import Stored


class Prediction(BaseModel):
    path: str
    sha256: str
    label: str
    predicted: str
    probability: float
    margin: float
    """The lead of the first logit over the second."""


class Explained(BaseModel):
    data: File
    pixels: File


@step("predict")
def predict(workspace: Workspace, model: Stored, manifest: File) -> File:
    """The test split, in order."""
    backbone, bottleneck = read_folder(workspace.root / model.folder)
    test, rows = manifest.read(workspace, Dataset).split("test"), []
    with Database(workspace).matrix(backbone.fingerprint, [item.sha256 for item in test]) as features:
        for some in spans(len(test), 2048):
            logits = bottleneck.logits(features[some]).astype(np.float64)
            answers = logits.argmax(axis=1), softmax(logits, axis=1).max(axis=1), margins(logits)
            for item, k, probability, margin in zip(test[some], *answers, strict=True):
                known = item.model_dump(include={"path", "sha256", "label"})
                rows.append(
                    Prediction(**known, predicted=bottleneck.classes[k], probability=probability, margin=margin)
                )
    return File.store(workspace, "predictions.json", json_bytes(rows))


@step("case")
def explain_example(
    workspace: Workspace,
    model: Stored,
    sha256: str,
    samples: int,
    seed: int,
    images: ImageFiles,
    cluster: Cluster | None,
) -> Explained:
    contents = {name: file.at(workspace).read_bytes() for name, file in model.files.items()}
    given = contents, images.file(sha256).read_bytes(), samples, seed
    data, pixels = cluster.call("case-on-worker", explain_contents, *given) if cluster else explain_contents(*given)
    return Explained(
        data=File.store(workspace, "case.json", data), pixels=File.store(workspace, "case.safetensors", pixels)
    )


def explain_contents(model: dict[str, bytes], image: bytes, samples: int, seed: int) -> tuple[bytes, bytes]:
    """From the files of a model folder and an image to those of its case."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in model.items():
            Path(folder, name).write_bytes(data)
        (backbone, bottleneck), groups = read_folder(Path(folder)), read_groups(Path(folder))
    case = explain_case(ConceptModel(shared_encoder(backbone), bottleneck), groups or [], image, samples, seed)
    pixels = safetensors.numpy.save({"view": case.view.copy(), "segments": case.segments.astype(np.int16)})
    return json_bytes(case.data), pixels
