"""Explain a few of the audited images in depth."""

import numpy as np
from pydantic import BaseModel

from cbmflow.audit.cases import Case, explain_case
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.remembered import RememberingEncoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.model_folder import ModelFolder
from cbmflow.runtime.artifacts import CachedModel, File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext


class CaseFiles(BaseModel):
    data: File
    pixels: File


class Example(BaseModel):
    row: int
    """In the test split."""
    kind: str
    case: CaseFiles


@step("case")
def explain_example(run: RunContext, model: CachedModel, sha256: str, samples: int, seed: int) -> CaseFiles:
    folder = run.open_model(model)
    given = folder.contents, run.images.file(sha256).read_bytes(), samples, seed
    if run.cluster:
        case = run.cluster.call("case-on-worker", _explain_on_worker, folder.backbone, *given)
    else:
        with run.remembering(folder.backbone, sha256) as encoder:
            case = _explain(encoder, *given)
    pixels = run.save_arrays("case", view=case.view.copy(), segments=case.segments.astype(np.int16))
    return CaseFiles(data=run.save("case.json", case.data), pixels=pixels)


def _explain(encoder: RememberingEncoder, model: dict[str, bytes], image: bytes, samples: int, seed: int) -> Case:
    folder = ModelFolder(model)
    return explain_case(encoder, folder.bottleneck, folder.groups or [], image, samples, seed)


def _explain_on_worker(backbone: EncoderSpec, model: dict[str, bytes], image: bytes, samples: int, seed: int) -> Case:
    return _explain(RememberingEncoder(shared_encoder(backbone)), model, image, samples, seed)
