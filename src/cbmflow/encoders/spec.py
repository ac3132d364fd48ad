"""From a model's name to the exact weights and preprocessing that it stands for."""

import json
import os
import time
from contextlib import suppress
from dataclasses import field, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_cache_path
from pydantic import Field
from pydantic.dataclasses import dataclass

from cbmflow import hub
from cbmflow.data.depth import FULL_DEPTH
from cbmflow.errors import UserError, suggest
from cbmflow.files import digest, file_sha256, json_bytes, write

# Raise this when a change to decoding or preprocessing changes any embedding.
_PIXELS_VERSION = 1
EXAMPLES = (
    "Write it as open_clip:ViT-B-32/openai, hf-hub:imageomics/bioclip, timm:resnet18.a1_in1k, "
    "hf:facebook/dinov2-small, torchvision:resnet50 or python:module:factory."
)
SAME_TEACHERS = "teacher.second is the teacher itself, so it could test nothing. Set it to auto."
FROM_HUB = "hf-hub"
"""As `architecture`, of an open_clip model that its own repository describes."""
_CLIP_CONFIG = "open_clip_config.json"
_CLIP_WEIGHTS = ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"]
_SETTLED_SECONDS = 2
"""Two writes within one tick of the file system's clock leave one stamp."""
_WORTH_A_NOTE = 64 * 2**20
PACKED = "backbone.safetensors"
CLASSIFIER = "(classifier)"
"""The `layer` at which a network gives its own scores for classes."""


class MissingBackbone(UserError):
    """The arguments are a message and the spec."""

    def __str__(self) -> str:
        return self.args[0]


@dataclass(frozen=True)
class EncoderSpec:
    """All that is needed to rebuild an encoder on another machine, and to tell if it is the same one."""

    name: str
    library: str
    architecture: str
    repo: str
    revision: str
    filename: str
    sha256: str
    preprocess: dict[str, Any]
    layer: str = "pooled"
    precision: str = "fp32"
    """fp32; int8 or bf16, which are OpenVINO's on a CPU; or fp16, which is PyTorch's on CUDA."""
    jpeg_headroom: float = 0.0
    """A JPEG may be decoded at a fraction of its size that leaves this many times the network's. 0: never."""
    tokenizer: Annotated[str, Field(exclude_if=lambda pin: not pin)] = ""
    """``repo@commit``, for a CLIP model whose tokenizer is on the hub."""
    bit_depth: Annotated[int, Field(exclude_if=lambda depth: depth == FULL_DEPTH)] = FULL_DEPTH
    """What it scales files of 16 or 32 bits from."""
    file: Annotated[Path | None, Field(exclude=True)] = field(default=None, compare=False)
    """Where a packed backbone lies on this machine. It is never stored."""

    def kept_at(self, file: Path) -> "EncoderSpec":
        return replace(self, file=file.absolute()) if self.is_packed else self

    def at_depth(self, bit_depth: int) -> "EncoderSpec":
        return replace(self, bit_depth=bit_depth)

    @property
    def plain(self) -> "EncoderSpec":
        """The same network without the shortcuts that make it fast."""
        return replace(self, precision="fp32", jpeg_headroom=0.0)

    @property
    def fingerprint(self) -> str:
        parts = self.library, self.architecture, self.sha256, self.layer, self.preprocess, self.precision
        headroom = [self.jpeg_headroom] if self.jpeg_headroom else []
        depth = [f"{self.bit_depth} bits"] if self.bit_depth != FULL_DEPTH else []
        return digest(*parts, _PIXELS_VERSION, *headroom, *depth)[:16]

    @property
    def is_packed(self) -> bool:
        """Whether it travels with the model, as no hub holds it."""
        return self.filename == PACKED

    def packed_file(self) -> Path:
        if self.file and self.file.is_file() and current_sha256(self.file) == self.sha256:
            return self.file
        message = f"The model's {PACKED} is missing, or is not the one that it was trained with. Copy the whole folder."
        raise MissingBackbone(message, self)

    def is_current(self) -> bool:
        """Whether the name still stands for these weights in the hub's local cache."""
        return current_sha256(hub.weights_file(self.repo, [self.filename])) == self.sha256

    def weights(self) -> Path:
        path = hub.weights_file(self.repo, [self.filename], self.revision)
        if current_sha256(path) != self.sha256:
            raise UserError(
                f"{path} is not the weights file that this model was trained with. Delete {path.resolve()} and try "
                "again, to download it anew."
            )
        return path


def resolve(name: str, key: str, view: str = "crop") -> EncoderSpec:
    """Look up the model `name`, given in the setting `key`, and download its weights if they are not on disk.

    `view` is as in the setting backbone.view.
    """
    library, _, model = name.partition(":")
    if library == FROM_HUB or model.startswith(f"{FROM_HUB}:"):
        library, architecture, repo, filenames = "open_clip", FROM_HUB, name.rpartition(":")[2], _CLIP_WEIGHTS
        preprocess = _hub_config(repo).get("preprocess_cfg", {})
    elif library == "open_clip":
        architecture, repo, filenames, preprocess = _open_clip(model, key)
    elif key.startswith("teacher."):
        raise UserError(f"{key} '{name}' cannot read text. Use a CLIP model, such as open_clip:ViT-B-32/openai.")
    elif library == "timm":
        architecture, repo, filenames, preprocess = _timm(model, key)
    else:
        raise UserError(f"Unknown {key} '{name}'. {EXAMPLES}")
    if not repo:
        raise UserError(f"{key} '{name}' has no weights on the Hugging Face hub. Choose another model.")
    if library == "open_clip" and view != "crop":
        preprocess |= {"resize_mode": "squash"}
    elif view == "whole":
        preprocess |= {"crop_mode": "squash", "crop_pct": 1.0}
    path = hub.weights_file(repo, filenames)
    # The hub's cache keeps a file under snapshots/<commit>/.
    spec = EncoderSpec(name, library, architecture, repo, path.parent.name, path.name, current_sha256(path), preprocess)
    return replace(spec, tokenizer=pin_tokenizer(spec)) if key.startswith("teacher.") else spec


def _hub_config(repo: str, revision: str | None = None) -> dict[str, Any]:
    try:
        config = json.loads(hub.weights_file(repo, [_CLIP_CONFIG], revision).read_bytes())
        return config | {"model_cfg": dict(config["model_cfg"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"The {_CLIP_CONFIG} of '{repo}' describes no open_clip model. Choose another.") from None


def text_config(spec: EncoderSpec) -> dict[str, Any]:
    """How open_clip builds a model's text tower and tokenizer."""
    if spec.architecture == FROM_HUB:
        return _hub_config(spec.repo, spec.revision)["model_cfg"].get("text_cfg", {})
    import open_clip

    return open_clip.get_model_config(spec.architecture).get("text_cfg", {})


def pin_tokenizer(spec: EncoderSpec) -> str:
    """Empty, if open_clip has the tokenizer built in. As in open_clip, a hub model's own repository has it."""
    if not (repo := text_config(spec).get("hf_tokenizer_name")):
        return ""
    repo, revision = (spec.repo, spec.revision) if spec.architecture == FROM_HUB else (repo, None)
    return f"{repo}@{hub.tokenizer_folder(repo, revision).name}"


def _open_clip(model: str, key: str) -> tuple[str, str, list[str], dict[str, Any]]:
    import open_clip
    from open_clip.transform import PreprocessCfg

    architecture, _, tag = model.rpartition("/")
    config = open_clip.get_pretrained_cfg(architecture, tag)
    if not config:
        known = (f"open_clip:{name}/{weights}" for name, weights in open_clip.list_pretrained())
        raise UserError(f"Unknown {key} 'open_clip:{model}'.{suggest(f'open_clip:{model}', known) or ' ' + EXAMPLES}")
    if config.get("quick_gelu") and f"{architecture}-quickgelu" in open_clip.list_models():
        architecture += "-quickgelu"
    repo, _, filename = config.get("hf_hub", "").rpartition("/")
    filenames = [filename] if filename else _CLIP_WEIGHTS
    preprocess = {each.name: config[each.name] for each in fields(PreprocessCfg) if each.name in config}
    return architecture, repo, filenames, preprocess


def timm_config(model: str, key: str) -> Any:
    import timm

    try:
        return timm.models.get_pretrained_cfg(model, allow_unregistered=False)
    except RuntimeError:
        known = (f"timm:{name}" for name in timm.list_pretrained())
        raise UserError(f"Unknown {key} 'timm:{model}'.{suggest(f'timm:{model}', known) or ' ' + EXAMPLES}") from None


def timm_classifies(model: str) -> bool:
    """Whether the published weights end in classes. Others end in nothing, or in CLIP's projection."""
    import timm

    return bool(timm.data.infer_imagenet_subset(timm_config(model, "backbone.model").to_dict()))


def _timm(model: str, key: str) -> tuple[str, str, list[str], dict[str, Any]]:
    import timm

    config = timm_config(model, key)
    architecture = f"{config.architecture}.{config.tag}"
    filenames = [config.hf_hub_filename] if config.hf_hub_filename else ["model.safetensors", "pytorch_model.bin"]
    return architecture, config.hf_hub_id, filenames, timm.data.resolve_data_config(pretrained_cfg=config.to_dict())


def current_sha256(path: Path) -> str:
    """Hashing weights takes most of a second, so the result is kept for as long as nothing writes to the file."""
    stat = path.stat()
    if abs(time.time() - stat.st_ctime) < _SETTLED_SECONDS:
        return file_sha256(path)
    return _remembered_sha256(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


@cache
def _remembered_sha256(path: Path, size: int, *marks: int) -> str:
    note, stamp = user_cache_path("cbmflow") / "digests" / digest(os.fsencode(path).hex())[:32], [size, *marks]
    with suppress(OSError, ValueError, KeyError):
        if (known := json.loads(note.read_bytes()))["stamp"] == stamp:
            return known["sha256"]
    sha256 = file_sha256(path)
    if size >= _WORTH_A_NOTE:
        with suppress(OSError):  # a full or read-only disk only costs that second again
            write(note, json_bytes({"stamp": stamp, "sha256": sha256}))
    return sha256
