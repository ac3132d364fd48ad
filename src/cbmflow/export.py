"""Write a model, backbone included, as a folder that stands alone."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torchvision import transforms

from cbmflow import files
from cbmflow.encoders import packed, preprocessing
from cbmflow.encoders.graph import Untraceable
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.spec import PACKED, EncoderSpec
from cbmflow.errors import UserError
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.module import BottleneckModule
from cbmflow.model_folder import CARD, MODEL_FILES, WEIGHTS, ModelFolder, folder_files

ONNX = "model.onnx"
_MOST_ONNX_BYTES = 2 * 10**9
_OWN_FILES = (*MODEL_FILES, PACKED, ONNX)


class _WithConcepts(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, bottleneck: Bottleneck) -> None:
        super().__init__()
        self.network, self.bottleneck = network, BottleneckModule(bottleneck)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.bottleneck(self.network(pixels))


def check_destination(folder: Path) -> None:
    """An earlier export is replaced, also one that was cut short. Nothing else is."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} if folder.is_dir() else set()
    if folder.is_file() or (names and WEIGHTS not in names):
        raise UserError(f"{folder} is in use. Name a new or empty folder, or that of an earlier export.")


def _pack(encoder: Encoder) -> tuple[EncoderSpec, bytes]:
    spec, standardise = encoder.spec, encoder.standardise
    if spec.is_packed:
        if "graphs" not in packed.contents(spec):
            raise UserError(
                f"{spec.name} could not be recorded as a graph, and an export holds no code. `cbmflow run` says why: "
                "change that in the network, or use the model from its registry."
            )
        return spec, spec.packed_file().read_bytes()
    scale = {"mean": standardise.get_buffer("mean"), "std": standardise.get_buffer("deviation")}
    exact = {name: values.flatten().tolist() for name, values in scale.items()}
    own = transforms.Compose([encoder.view, transforms.functional.to_pil_image, transforms.ToTensor()])
    preprocess = preprocessing.describe(own) | exact
    try:
        data = packed.as_graphs({"features": encoder.network}, preprocess)
    except Untraceable as error:
        raise UserError(f"Cannot export {spec.name}: {error}. Use the model from its registry.") from None
    return replace(spec, filename=PACKED, sha256=files.sha256(data), preprocess=preprocess), data


def _onnx(encoder: Encoder, bottleneck: Bottleneck, spec: EncoderSpec) -> bytes:
    pixels = packed.trial_pixels(preprocessing.rebuilt(spec.preprocess))
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithConcepts(encoder.network, bottleneck).eval(),
                (pixels,),
                input_names=["pixels"],
                output_names=["logits", "concepts", *(["unknown"] if bottleneck.familiarity else [])],
                dynamic_shapes=({0: "images"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"ONNX cannot express {spec.name} ({reason}). Export it without --onnx.") from None
    assert program
    for node in program.model.graph.all_nodes():  # their stack traces name this machine's folders
        node.metadata_props.clear()
    described = {
        "classes": bottleneck.classes,
        "concepts": bottleneck.concepts,
        "evidence": bottleneck.evidence,
        "preprocess": spec.preprocess,
        "bit_depth": spec.bit_depth,
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in described.items()})
    return program.model_proto.SerializeToString()


def export(model: ModelFolder, folder: Path, onnx: bool) -> list[str]:
    """Returns the names of the files."""
    encoder, bottleneck = Encoder(model.backbone).cpu(), model.bottleneck
    spec, backbone = _pack(encoder)
    contents = model.contents | folder_files(spec, bottleneck) | {PACKED: backbone}
    if onnx:
        if len(backbone) > _MOST_ONNX_BYTES:
            raise UserError(f"{spec.name} is over ONNX's 2 GB for one file. Export it without --onnx.")
        contents[ONNX] = _onnx(encoder, bottleneck, spec)
    # Without its card the folder does not load, so nobody gets half of one model and half of another.
    for name in (CARD, *(set(_OWN_FILES) - contents.keys())):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(contents, key=lambda name: (name == CARD, name != WEIGHTS)):
        files.write(folder / name, contents[name])
    return sorted(contents)
