"""Embedding on the CPU beside a plain PyTorch loop, decoding included. The two take turns, as machines drift.

The plain loop runs under bf16 autocast where the CPU has that, and in fp32 otherwise. With --isa, both sides' matrix
products are limited to an older instruction set, such as AVX2 or AVX2_VNNI.

python benchmarks/embedding.py DATA [--isa AVX2]
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import open_clip
import torch
from common import flower_photos, timed
from huggingface_hub import constants
from PIL import Image

from cbmflow.audit.fidelity import centred_cosine
from cbmflow.encoders.image import Encoder, reduced_precisions
from cbmflow.encoders.spec import resolve
from cbmflow.params import CLIP, BackboneParams
from cbmflow.runtime.precision import JPEG_HEADROOM

TURNS, BATCH = 3, 32


def compare(name: str, images: list[bytes], precisions: list[str]) -> None:
    spec = replace(resolve(name, "backbone.model"), jpeg_headroom=JPEG_HEADROOM)
    model, _, transform = open_clip.create_model_and_transforms(spec.architecture, name.rpartition("/")[2])
    model.eval()

    def plain(some: list[bytes], half: bool = "bf16" in precisions) -> np.ndarray:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=half):
            pixels = torch.stack([transform(Image.open(io.BytesIO(each)).convert("RGB")) for each in some])
            return model.encode_image(pixels).float().numpy()

    encoders = {precision: Encoder(replace(spec, precision=precision)) for precision in precisions}
    for encoder in encoders.values():
        list(encoder.embed_all(images[:BATCH]))
    exact, seconds, features = plain(images[:BATCH], half=False), dict.fromkeys(["plain", *encoders], 0.0), {}
    plain(images[:BATCH])
    for _ in range(TURNS):
        seconds["plain"] += timed(plain, images[:BATCH])[0] / BATCH
        for precision, encoder in encoders.items():
            took, batches = timed(list, encoder.embed_all(images))
            seconds[precision] += took / len(images)
            features[precision] = np.concatenate(batches)[:BATCH]
    print(f"{name}: plain in {'bf16' if 'bf16' in precisions else 'fp32'}, {TURNS / seconds['plain']:.1f} a second")
    for precision in encoders:
        rate, ratio = TURNS / seconds[precision], seconds["plain"] / seconds[precision]
        print(f"  {precision} {rate:6.1f}, ratio {ratio:.2f}, cosine {centred_cosine(features[precision], exact):.4f}")


def enlarged(photo: bytes) -> bytes:
    """12 megapixels, with the grain that makes a camera's file about 2.5 MB."""
    pixels = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((4032, 3024)), dtype=np.int16)
    pixels = pixels + np.random.default_rng(0).integers(-6, 7, (3024, 4032, 1), dtype=np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=90)
    return out.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--isa", choices=["AVX2", "AVX2_VNNI"])
    isa = parser.parse_args().isa
    if isa and os.environ.get("ONEDNN_MAX_CPU_ISA") != isa:  # the libraries read these as they load
        limits = {"ONEDNN_MAX_CPU_ISA": isa, "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
        with tempfile.TemporaryDirectory() as cache:
            own = {"XDG_CACHE_HOME": cache, "HF_HOME": constants.HF_HOME}
            subprocess.run([sys.executable, *sys.argv], env=os.environ | limits | own, check=True)
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    precisions = {"AVX2": ["fp32"], "AVX2_VNNI": ["int8"]}.get(isa) or reduced_precisions("cpu") or ["fp32"]
    photos = [photo for files in flower_photos().values() for photo in files][::17][: 4 * BATCH]
    compare(BackboneParams().model, photos[::2], precisions)
    compare(CLIP, photos, precisions)
    if not isa:
        print("12-megapixel JPEGs:")
        compare(CLIP, [enlarged(photo) for photo in photos[::8]] * 2, precisions)


if __name__ == "__main__":
    main()
