"""Pin a model's name to its weights. Cached, because importing the model libraries takes seconds."""

from pydantic import BaseModel

from cbmflow.encoders import own, packed
from cbmflow.encoders.spec import PACKED, EncoderSpec, resolve, timm_classifies
from cbmflow.params import BackboneParams
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step


class Pinned(BaseModel):
    spec: EncoderSpec
    file: File | None = None
    """Of a packed backbone."""


class Classifies(BaseModel):
    answer: bool


@step("encoder", holds=lambda _, pinned: pinned.spec.is_current())
def pin_encoder(workspace: Workspace, name: str, setting: str) -> Pinned:
    return Pinned(spec=resolve(name, setting))


# Nothing short of calling a factory tells which code and files it uses.
@step("encoder", "Reading the backbone", holds=lambda _, pinned: pinned.spec.library != "python")
def _pack(workspace: Workspace, params: BackboneParams, contents: list[str], classes: int) -> Pinned:
    spec, data = own.pack(params, workspace.root, classes)
    return Pinned(spec=spec, file=File.store(workspace, PACKED, data))


def pin_backbone(workspace: Workspace, params: BackboneParams, classes: int) -> EncoderSpec:
    if params.is_stock:
        return pin_encoder(workspace, params.model, "backbone.model").spec
    if params.model.startswith(own.FROM_MODEL):
        return keep_backbone(workspace, own.of_model(params, workspace.root))
    settings = params.model_copy(update={"precision": "auto"})
    contents = own.local_files(params, workspace.root)
    if params.model.startswith(("timm:", "open_clip:")) and not params.checkpoint:
        contents.append(pin_encoder(workspace, params.model, "backbone.model").spec.sha256)
    pinned = _pack(workspace, settings, contents, classes if params.model.startswith("python:") else 0)
    assert pinned.file
    packed.offer(pinned.spec.sha256, pinned.file.at(workspace))
    return pinned.spec


def keep_backbone(workspace: Workspace, spec: EncoderSpec) -> EncoderSpec:
    """Copy a packed backbone into the cache, from a model folder that may not last."""
    if spec.is_packed:
        packed.offer(spec.sha256, File.store(workspace, PACKED, packed.find(spec.sha256).read_bytes()).at(workspace))
    return spec


@step("encoder")
def _classifies(workspace: Workspace, architecture: str) -> Classifies:
    return Classifies(answer=timm_classifies(architecture))


def has_classifier(workspace: Workspace, spec: EncoderSpec) -> bool:
    if spec.is_packed:
        return packed.has_classifier(spec)
    return spec.library == "timm" and _classifies(workspace, spec.architecture).answer
