"""Embedding on CUDA beside plain fp16 loops, decoding included.

    python benchmarks/gpu.py

Speed does not depend on the weights or on what the pictures show, so both are made up and nothing is downloaded.
"""

import io
import os
from dataclasses import replace

import numpy as np
import open_clip
import torch
from common import timed
from PIL import Image

from cbmflow.audit.fidelity import centred_cosine
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders.image import COMPILE_FROM_IMAGES, Encoder
from cbmflow.encoders.spec import EncoderSpec

IMAGES, BATCH = 10_240, 256


def photos() -> list[bytes]:
    """JPEGs of ImageNet's usual size."""
    files = []
    for n in range(BATCH):
        scene = draw_scene(list(SIGNS.values())[n % len(SIGNS)], np.random.default_rng(n))
        scene.resize((500, 375)).save(out := io.BytesIO(), "JPEG", quality=90)
        files.append(out.getvalue())
    return files * (IMAGES // BATCH)


def compare(name: str, images: list[bytes]) -> None:
    model, _, transform = open_clip.create_model_and_transforms(name)
    model.cuda().eval()

    def collate(some: list[bytes]) -> torch.Tensor:
        return torch.stack([transform(Image.open(io.BytesIO(image)).convert("RGB")) for image in some])

    @torch.inference_mode()
    def plain(some: list[bytes], workers: int) -> np.ndarray:
        loader = torch.utils.data.DataLoader(some, BATCH, num_workers=workers, collate_fn=collate, pin_memory=True)
        with torch.autocast("cuda", torch.float16):
            return torch.cat([model.encode_image(batch.cuda()).float().cpu() for batch in loader]).numpy()

    spec = EncoderSpec(name, "open_clip", name, "", "", "", "", {}, precision="fp16")
    encoder, exact = (Encoder(replace(spec, precision=p), (model.visual, transform)) for p in ("fp16", "fp32"))

    def ours(some: list[bytes]) -> np.ndarray:
        return np.concatenate(list(encoder.embed_all(some)))

    cosine = centred_cosine(ours(images[:BATCH]), np.concatenate(list(exact.embed_all(images[:BATCH]))))
    plain(images[:BATCH], 0)
    workers = min(8, os.cpu_count() or 1)
    loop = 8 * BATCH / timed(plain, images[: 8 * BATCH], 0)[0]
    rates = {f"a DataLoader with {workers} workers": IMAGES / timed(plain, images, workers)[0]}
    rates["cbmflow"] = IMAGES / timed(ours, images)[0]
    encoder.expect(COMPILE_FROM_IMAGES)
    compiling = timed(ours, images[:BATCH])[0]
    rates[f"cbmflow, compiled in {compiling:.0f} s"] = IMAGES / timed(ours, images)[0]
    print(f"{name}: the plain loop embeds {loop:.0f} images a second; fp16's cosine to fp32 is {cosine:.4f}")
    for label, rate in rates.items():
        print(f"  {label:32} {rate:6.0f}, ratio {rate / loop:.1f}")


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores, torch {torch.__version__}")
    images = photos()
    for name in ("ViT-B-32-quickgelu", "ViT-L-14-quickgelu"):
        compare(name, images)


if __name__ == "__main__":
    main()
