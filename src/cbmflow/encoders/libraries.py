"""Open a backbone in its own library, whole, with its own preprocessing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cbmflow import hub
from cbmflow.encoders import factories
from cbmflow.encoders.image import load_clip
from cbmflow.encoders.preprocessing import Transform
from cbmflow.encoders.spec import FROM_HUB, resolve, timm_config
from cbmflow.errors import UserError, describe, suggest
from cbmflow.logs import log

_KEY = "backbone.model"
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class LoadedNetwork:
    network: Any
    transform: Transform
    classifies: bool = False
    """Whether its library says that it ends in the scores of classes."""
    source: str = ""
    """The hub's commit, or a digest of the factory's file."""


def _timm(model: str, root: Path, pretrained: bool) -> LoadedNetwork:
    import timm

    config = timm_config(model, _KEY)
    local = {"file": str(resolve(f"timm:{model}", _KEY).weights()), "custom_load": False} if pretrained else {}
    # A checkpoint may bring a classifier where the published weights have none.
    width = {} if pretrained else {"num_classes": config.num_classes or 1000}
    network = timm.create_model(model, pretrained=pretrained, pretrained_cfg_overlay=local, **width)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config.to_dict()))
    return LoadedNetwork(network, transform, bool(network.num_classes))


def _open_clip(model: str, root: Path, pretrained: bool) -> LoadedNetwork:
    clip, transform = load_clip(spec := resolve(f"open_clip:{model}", _KEY))
    return LoadedNetwork(clip.visual, transform, source=spec.revision)


def _open_clip_from_hub(model: str, root: Path, pretrained: bool) -> LoadedNetwork:
    return _open_clip(f"{FROM_HUB}:{model}", root, pretrained)


def _torchvision(model: str, root: Path, pretrained: bool) -> LoadedNetwork:
    import torchvision

    architecture, _, tag = model.partition("/")
    known = torchvision.models.list_models(torchvision.models)
    if architecture not in known:
        raise UserError(f"torchvision has no classifier '{architecture}'.{suggest(architecture, known)}")
    choices = torchvision.models.get_model_weights(architecture).__members__
    if not (weights := choices.get(tag or "DEFAULT")):
        raise UserError(f"torchvision's {architecture} has no weights '{tag}'. It has {', '.join(choices)}.")
    options: dict[str, Any] = {}
    if architecture in ("googlenet", "inception_v3"):  # as torchvision builds them for its weights
        options = {"transform_input": True, "init_weights": False, "aux_logits": False}
    elif architecture.startswith("vit_"):
        options = {"image_size": weights.meta["min_size"][0]}
    if pretrained:
        try:  # torchvision's own loading would unpickle the file freely, so it must pass this first
            weights.get_state_dict(check_hash=True, weights_only=True)
        except Exception as error:  # the network and the file raise many kinds
            raise UserError(
                f"Could not get torchvision's weights for {architecture} ({describe(error)}). Check that this machine "
                "can reach download.pytorch.org, or give a file in backbone.checkpoint."
            ) from None
    network = torchvision.models.get_model(architecture, **({"weights": weights} if pretrained else options))
    return LoadedNetwork(network, weights.transforms(), True)


def local_folder(model: str, root: Path) -> Path | None:
    """The folder that ``hf:model`` names, if it is not on the hub."""
    return folder if (folder := root / Path(model).expanduser()).is_dir() else None


def hub_commit(repo: str) -> str:
    """The one that the hub's local cache has, which names its folder."""
    return hub.weights_file(repo, ["config.json"]).parent.name


def _hugging_face(model: str, root: Path, pretrained: bool) -> LoadedNetwork:
    import transformers

    name = str(local_folder(model, root) or model)
    safely: dict[str, Any] = {"trust_remote_code": False}
    config = hub.pretrained(transformers.AutoConfig.from_pretrained, name, **safely)
    processor = hub.pretrained(transformers.AutoImageProcessor.from_pretrained, name, [_PROCESSOR], **safely)
    classifies = any("ForImageClassification" in kind for kind in config.architectures or [])
    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    network, loading = hub.pretrained(
        kind.from_pretrained, name, [hub.WEIGHTS], dtype=torch.float32, output_loading_info=True, **safely
    )
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"The weights of hf:{model} lack '{missing[0]}'. Save the whole model with save_pretrained.")
    if loading["missing_keys"]:  # it would be random
        network.pooler = None

    def transform(image: Any) -> torch.Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    commit = "" if local_folder(model, root) else hub_commit(model)
    return LoadedNetwork(
        network if classifies else getattr(network, "vision_model", network), transform, classifies, commit
    )


def _python(model: str, root: Path, pretrained: bool) -> LoadedNetwork:
    factories.allowed[name := f"python:{model}"] = root
    network, transform, source = factories.build(name)
    if transform is None and hasattr(network, "pretrained_cfg"):
        import timm

        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    if transform is None:
        log.info("%s gives no preprocessing, so it gets ImageNet's. To change that, return (module, transform).", name)
        from torchvision import transforms

        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        transform = transforms.Compose(
            [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
        )
    return LoadedNetwork(network, transform, False, source)


OPENERS = {
    "timm": _timm,
    "open_clip": _open_clip,
    FROM_HUB: _open_clip_from_hub,
    "torchvision": _torchvision,
    "hf": _hugging_face,
    "python": _python,
}
"""Each takes the model's name, the workspace, and whether its published weights are wanted."""
