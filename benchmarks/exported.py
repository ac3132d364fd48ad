"""What an exported model's prediction costs beside its backbone alone, in the same runtime.

python benchmarks/exported.py DATA
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import flower_photos, sixteen_bits, timed

import cbmflow
from cbmflow import export
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.spec import resolve
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.model_folder import ModelFolder, folder_files

BACKBONES = ("open_clip:ViT-B-32/openai", "timm:resnet18.a1_in1k")
HEADS = {"5 classes, 100 concepts": (5, 100), "1,000 classes, 4,500 concepts": (1000, 4500)}
ROUNDS = 25


def report(title: str, ours: Callable[[], object], alone: Callable[[], object]) -> None:
    """They take turns, so that a drift in the machine's speed falls on both."""
    times = np.array([[timed(run)[0] for run in (ours, alone, alone, ours)] for _ in range(ROUNDS + 1)])[1:]
    ratios = times[:, [0, 3]].sum(axis=1) / times[:, 1:3].sum(axis=1)
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    print(f"  {title:<28} {middle:.3f} ({low:.3f} to {high:.3f}) of {1000 * np.median(times[:, 1:3]):.0f} ms")


def measure(name: str, classes: int, concepts: int, photos: list[bytes], folder: Path) -> None:
    import onnx.utils
    import onnxruntime

    spec, rng = replace(resolve(name, "backbone.model"), precision=sixteen_bits()), np.random.default_rng(0)
    original = Encoder(spec)
    features = np.concatenate(list(original.embed_all(photos)))
    coef = rng.normal(size=(classes, concepts)) * (rng.random((classes, concepts)) < 30 / concepts)
    arrays = {"centre": features.mean(axis=0), "projection": rng.normal(size=(concepts, features.shape[1]))}
    names = (list(map(str, range(count))) for count in (classes, concepts))
    head = Bottleneck(*names, arrays | {"coef": coef, "intercept": np.zeros(classes)})
    export.export(ModelFolder(folder_files(spec, head)), folder / "out", onnx=True)
    model = cbmflow.load(folder / "out")
    print(f"  features differ by {abs(np.concatenate(list(model.encoder.embed_all(photos))) - features).max():.1g}")
    for some in (photos, photos[:1]):
        report(
            f"predict, {len(some)} at once", lambda s=some: model.predict(s), lambda s=some: list(original.embed_all(s))
        )

    with torch.inference_mode():
        report(
            "predict, 1; plain PyTorch",
            lambda: model.predict(photos[:1]),
            lambda: original(model.preprocess(photos[:1])),
        )

    whole = onnx.load(folder / "out" / export.ONNX)
    (centring,) = (node for node in whole.graph.node if "bottleneck.centre" in node.input)
    backbone = onnx.utils.Extractor(whole).extract_model(["pixels"], centring.input[:1])
    ours, alone = (
        onnxruntime.InferenceSession(graph.SerializeToString(), quiet(onnxruntime)) for graph in (whole, backbone)
    )
    for count in (8, 1):
        feed = {"pixels": model.preprocess(photos[:count]).numpy()}
        report(f"ONNX Runtime, {count} at once", lambda f=feed: ours.run(None, f), lambda f=feed: alone.run(None, f))


def quiet(onnxruntime: Any) -> Any:
    """An idle session's threads would spin, and slow the other."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def main() -> None:
    photos = [photo for some in flower_photos().values() for photo in some[:7]][:32]
    for name in BACKBONES:
        for title, sizes in HEADS.items():
            print(f"{name}; {title}")
            with tempfile.TemporaryDirectory() as folder:
                measure(name, *sizes, photos, Path(folder))


if __name__ == "__main__":
    main()
