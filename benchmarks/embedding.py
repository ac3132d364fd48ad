"""Embedding on the CPU beside a plain PyTorch loop, decoding included. The two take turns, as machines drift.

    python benchmarks/embedding.py DATA

The time for all of CIFAR-100 is extrapolated from samples.
"""

import io
import os
from dataclasses import replace

import numpy as np
import open_clip
import pyarrow.parquet as pq
import torch
from common import Cifar, data, flower_photos, timed
from PIL import Image

from cbmflow import ConceptBottleneck
from cbmflow.audit.fidelity import centred_cosine
from cbmflow.encoders.image import Encoder, reduced_precision
from cbmflow.encoders.spec import resolve
from cbmflow.flows.embed import worth_doubling
from cbmflow.params import Params
from cbmflow.runtime.precision import FIRST_TEACHER_IMAGES, JPEG_HEADROOM

TURNS, BATCH = 3, 32
CIFAR_IMAGES = 60_000


def compare(name: str, images: list[bytes], precisions: list[str]) -> dict[str, float]:
    """Images a second, for the plain loop and at each precision."""
    model, _, transform = open_clip.create_model_and_transforms(f"{name}-quickgelu", pretrained="openai")
    model.eval()

    @torch.inference_mode()
    def plain(some: list[bytes]) -> np.ndarray:
        return model.encode_image(
            torch.stack([transform(Image.open(io.BytesIO(i)).convert("RGB")) for i in some])
        ).numpy()

    spec = replace(resolve(f"open_clip:{name}/openai", "backbone.model"), jpeg_headroom=JPEG_HEADROOM)
    encoders = {precision: Encoder(replace(spec, precision=precision)) for precision in precisions}
    for encoder in encoders.values():
        list(encoder.embed_all(images[:BATCH]))
    plain(images[:2])
    seconds, features, exact = dict.fromkeys(["plain", *encoders], 0.0), {}, []
    for turn in range(TURNS):
        took, batch = timed(plain, images[turn * BATCH :][:BATCH])
        seconds["plain"] += took / BATCH
        exact.append(batch)
        for precision, encoder in encoders.items():
            took, batches = timed(list, encoder.embed_all(images))
            seconds[precision] += took / len(images)
            features[precision] = np.concatenate(batches)[: TURNS * BATCH]
    rates = {key: TURNS / value for key, value in seconds.items()}
    for precision in encoders:
        cosine = centred_cosine(features[precision], np.vstack(exact))
        print(
            f"  {name:9} {precision}  {rates[precision]:5.1f} images a second, plain {rates['plain']:4.1f}, ratio "
            f"{rates[precision] / rates['plain']:.1f}, cosine {cosine:.4f}"
        )
    return rates


def enlarged(photo: bytes) -> bytes:
    """12 megapixels, with the grain that makes a camera's file about 2.5 MB."""
    pixels = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((4032, 3024)), dtype=np.int16)
    pixels = pixels + np.random.default_rng(0).integers(-6, 7, (3024, 4032, 1), dtype=np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=90)
    return out.getvalue()


def teacher_images() -> int:
    """How many a run gives the teacher: its rule, replayed on the CIFAR-100 embeddings."""
    lessons, count, before = Cifar.load().lessons, FIRST_TEACHER_IMAGES, -1.0
    while count <= lessons.features.shape[0]:
        some = replace(lessons, features=lessons.features[:count], teacher=lessons.teacher[:count])
        reached = ConceptBottleneck(steps=0, enough_agreement=1).fit_layer(some.features, some).agreement.mean()
        print(f"  with the teacher on {count} images, agreement starts at {reached:.3f}")
        if not worth_doubling(before, reached, Params()):
            break
        count, before = 2 * count, reached
    return count + len(lessons.held_out_teacher)


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    reduced = reduced_precision() or "fp32"
    photos = [photo for files in flower_photos().values() for photo in files][::11][:192]
    print("The default backbone on flower photos")
    compare("ViT-B-32", photos, sorted({"fp32", reduced}))
    print("The same on 12-megapixel JPEGs")
    compare("ViT-B-32", [enlarged(photo) for photo in photos[::8]] * 4, [reduced])

    print("CIFAR-100")
    rows = pq.ParquetFile(min(data("cifar100").glob("train-*.parquet"))).read_row_group(0).to_pylist()[: TURNS * BATCH]
    images = [row["image"]["bytes"] for row in rows]
    # RN50 fails the fidelity check in bf16.
    backbone, teacher = compare("RN50", images, ["fp32"]), compare("ViT-B-16", images, [reduced])
    plain = CIFAR_IMAGES / backbone["plain"] + CIFAR_IMAGES / teacher["plain"]
    ours = CIFAR_IMAGES / backbone["fp32"] + teacher_images() / teacher[reduced]
    print(f"  all of it: {ours / 60:.0f} minutes, plain {plain / 60:.0f}, ratio {plain / ours:.1f}")


if __name__ == "__main__":
    main()
