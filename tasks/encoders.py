"""Pin a model's name to its weights. Cached, because importing the model libraries takes seconds."""

from pydantic import BaseModel

from cbmflow.audit.record import AuditRecord
from cbmflow.encoders import own, packed
from cbmflow.encoders.spec import PACKED, EncoderSpec, resolve, timm_classifies
from cbmflow.params import BackboneParams
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.stores.model_versions import read_model_into


class PinnedEncoder(BaseModel):
    spec: EncoderSpec
    file: File | None = None
    """Of a packed backbone."""


class HasClassifier(BaseModel):
    answer: bool


def pin_encoders(run: RunContext, inputs: Inputs) -> tuple[EncoderSpec, EncoderSpec]:
    """The backbone and the teacher."""
    backbone = _pin_backbone(run, inputs.params.backbone, len(inputs.classes))
    return backbone, _pin(run, inputs.params.teacher.model, "teacher.model").spec


def teacher_of(run: RunContext, record: AuditRecord, backbone: EncoderSpec) -> EncoderSpec:
    """Of a trained model. Without a lineage, only its name is known."""
    if record.lineage:
        return record.lineage.teacher
    teacher = _pin(run, record.teacher, "teacher.model").spec
    return backbone if teacher.fingerprint == backbone.plain.fingerprint else teacher


@step("encoder", holds=lambda _, pinned: pinned.spec.is_current())
def _pin(run: RunContext, name: str, setting: str) -> PinnedEncoder:
    return PinnedEncoder(spec=resolve(name, setting))


# Nothing short of calling a factory tells which code and files it uses.
@step("encoder", "Reading the backbone", holds=lambda _, pinned: pinned.spec.library != "python")
def _pack(run: RunContext, params: BackboneParams, contents: list[str], classes: int) -> PinnedEncoder:
    spec, data = own.pack(params, run.workspace.root, classes)
    return PinnedEncoder(spec=spec, file=run.save(PACKED, data))


def _pin_backbone(run: RunContext, params: BackboneParams, classes: int) -> EncoderSpec:
    if params.is_stock:
        return _pin(run, params.model, "backbone.model").spec
    if params.model.startswith(own.FROM_MODEL):
        return read_model_into(run.workspace, own.model_folder(params, run.workspace.root)).backbone.plain
    contents = own.local_files(params, run.workspace.root)
    if params.model.startswith(("timm:", "open_clip:")) and not params.checkpoint:
        contents.append(_pin(run, params.model, "backbone.model").spec.sha256)
    settings = params.model_copy(update={"precision": "auto"})
    spec = _pack(run, settings, contents, classes if params.model.startswith("python:") else 0).spec
    return spec.kept_at(run.workspace.cached_file(spec.sha256, PACKED))


@step("encoder")
def _timm_classifies(run: RunContext, architecture: str) -> HasClassifier:
    return HasClassifier(answer=timm_classifies(architecture))


def has_classifier(run: RunContext, spec: EncoderSpec) -> bool:
    if spec.is_packed:
        return packed.has_classifier(spec)
    return spec.library == "timm" and _timm_classifies(run, spec.architecture).answer
