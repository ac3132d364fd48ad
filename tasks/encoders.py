"""Pin a model's name to its weights. Cached, because importing the model libraries takes seconds."""

from dataclasses import dataclass

from pydantic import BaseModel

from cbmflow.audit.record import AuditRecord
from cbmflow.encoders import own, packed
from cbmflow.encoders.spec import PACKED, SAME_TEACHERS, EncoderSpec, resolve, timm_classifies
from cbmflow.errors import UserError
from cbmflow.params import CLIP, BackboneParams, Params
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.runtime.precision import for_a_few_images
from cbmflow.stores.model_versions import read_model_into


class PinnedEncoder(BaseModel):
    spec: EncoderSpec
    file: File | None = None
    """Of a packed backbone."""


class HasClassifier(BaseModel):
    answer: bool


@dataclass(frozen=True)
class Encoders:
    backbone: EncoderSpec
    teacher: EncoderSpec
    second: EncoderSpec | None
    """The teacher that tests the names."""

    @property
    def reader(self) -> EncoderSpec:
        """For comparing texts. The filters' thresholds suit OpenAI's CLIP."""
        teachers = (spec for spec in (self.teacher, self.second) if spec and spec.name.endswith("/openai"))
        return next(teachers, self.teacher).plain

    def at_depth(self, bit_depth: int) -> "Encoders":
        backbone, teacher = self.backbone.at_depth(bit_depth), self.teacher.at_depth(bit_depth)
        return Encoders(backbone, teacher, self.second.at_depth(bit_depth) if self.second else None)


def pin_encoders(run: RunContext, inputs: Inputs) -> Encoders:
    params = inputs.params
    backbone = _pin_backbone(run, params.backbone, len(inputs.classes))
    return with_second(
        run, backbone, _pin(run, params.teacher.model, "teacher.model", params.backbone.view).spec, params
    )


def with_second(run: RunContext, backbone: EncoderSpec, teacher: EncoderSpec, params: Params) -> Encoders:
    if not (name := params.teacher.second_model):
        return Encoders(backbone, teacher, None)
    second = _pin(run, name, "teacher.second", params.backbone.view).spec
    if second.sha256 == teacher.sha256:
        raise UserError(SAME_TEACHERS)
    return Encoders(backbone, teacher, second.at_depth(backbone.bit_depth))


def watermark_reader(run: RunContext, backbone: EncoderSpec, teacher: EncoderSpec) -> EncoderSpec:
    """The teacher, unless that is a SigLIP. It misses half of the watermarks that CLIP sees, and imagines others."""
    if "siglip" not in teacher.name.lower():
        return teacher
    return for_a_few_images(_pin(run, CLIP, "teacher.second", "auto").spec.at_depth(backbone.bit_depth), backbone)


def teacher_of(run: RunContext, record: AuditRecord, backbone: EncoderSpec) -> EncoderSpec:
    """Of a trained model. Without a lineage, only its name is known."""
    if record.lineage:
        return record.lineage.teacher
    view = "whole" if backbone.preprocess.get("resize_mode") == "squash" else "crop"
    teacher = _pin(run, record.teacher, "teacher.model", view).spec.at_depth(backbone.bit_depth)
    return backbone if teacher.fingerprint == backbone.plain.fingerprint else teacher


@step("encoder", holds=lambda _, pinned: pinned.spec.is_current())
def _pin(run: RunContext, name: str, setting: str, view: str) -> PinnedEncoder:
    return PinnedEncoder(spec=resolve(name, setting, view))


# Nothing short of calling a factory tells which code and files it uses.
@step("encoder", "Reading the backbone", holds=lambda _, pinned: pinned.spec.library != "python")
def _pack(run: RunContext, params: BackboneParams, contents: list[str], classes: int) -> PinnedEncoder:
    spec, data = own.pack(params, run.workspace.root, classes)
    return PinnedEncoder(spec=spec, file=run.save(PACKED, data))


def _pin_backbone(run: RunContext, params: BackboneParams, classes: int) -> EncoderSpec:
    if params.is_stock:
        return _pin(run, params.model, "backbone.model", params.view).spec
    if params.model.startswith(own.FROM_MODEL):
        return read_model_into(run.workspace, own.model_folder(params, run.workspace.root)).backbone.plain
    contents = own.local_files(params, run.workspace.root)
    if params.model.startswith(("timm:", "open_clip:", "hf-hub:")) and not params.checkpoint:
        contents.append(_pin(run, params.model, "backbone.model", "crop").spec.sha256)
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
