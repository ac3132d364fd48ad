"""Frames from made-up fixed cameras. Each kind draws frame `n` of a scene, whose class is `n % 3`."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Rng = np.random.Generator
Photos = Sequence[Image.Image]
"""The first is the scene's background, and the others lend it objects."""
Camera = Callable[[Photos, int, Rng], bytes]

_COLOURS = ("#c03028", "#3050b0", "#d8c040")


def saved(image: Image.Image, kind: str = "JPEG", **options: int) -> bytes:
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def _shot(scene: Image.Image, rng: Rng, noise: float, light: float, quality: int | None) -> bytes:
    """With sensor noise, in levels, and light that varies by a share. Without a JPEG quality, it is lossless."""
    pixels = np.asarray(scene, dtype=np.float32) * (1 + rng.uniform(-light, light))
    pixels += noise * rng.standard_normal((scene.height, scene.width, 1), dtype=np.float32)
    image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    return saved(image, quality=quality) if quality else saved(image, "PNG", compress_level=0)


def _with_shape(photos: Photos, n: int, rng: Rng, size: tuple[int, int], radius: int) -> Image.Image:
    scene = photos[0].resize(size)
    x, y = (int(rng.integers(radius, side - radius)) for side in size)
    ImageDraw.Draw(scene).regular_polygon((x, y, radius), (3, 4, 24)[n % 3], fill=_COLOURS[n % 3])
    return scene


def small_objects(photos: Photos, n: int, rng: Rng) -> bytes:
    return _shot(_with_shape(photos, n, rng, (320, 240), 7), rng, 3, 0.02, 90)


def large_objects(photos: Photos, n: int, rng: Rng) -> bytes:
    return _shot(_with_shape(photos, n, rng, (320, 240), 36), rng, 2, 0.05, 85)


def conveyor(photos: Photos, n: int, rng: Rng) -> bytes:
    """A washer that stops within a few pixels of one place: whole, scratched, or pitted."""
    scene = Image.new("RGB", (960, 720), "#303438")
    draw, (x, y) = ImageDraw.Draw(scene), rng.integers(-6, 7, 2) + np.array([480, 360])
    for top in (40, 640):
        draw.rectangle((0, top, 960, top + 40), fill="#80848a")
    draw.circle((x, y), 200, fill="#b0b4b8")
    draw.circle((x, y), 60, fill="#303438")
    angle, reach = rng.uniform(0, 2 * np.pi), rng.uniform(90, 170)
    x, y = x + reach * np.cos(angle), y + reach * np.sin(angle)
    if n % 3 == 1:
        draw.line((x, y, x + rng.uniform(-20, 20), y + 20), fill="#707070", width=3)
    elif n % 3 == 2:
        draw.circle((x, y), 6, fill="#606060")
    return _shot(scene.reduce(2), rng, 2, 0.01, None)


def plain_belt(photos: Photos, n: int, rng: Rng) -> bytes:
    """One part anywhere on a belt that has no pattern."""
    return _shot(_with_shape([Image.new("RGB", (1, 1), "#505458")], n, rng, (256, 256), 30), rng, 2, 0.02, 90)


def camera_trap(photos: Photos, n: int, rng: Rng) -> bytes:
    """Nothing, a small animal or a large one, from dawn to noon."""
    scene = photos[0].resize((480, 360))
    if n % 3:
        size = (int(rng.integers(14, 24)) * (n % 3) ** 2, int(rng.integers(10, 16)) * (n % 3) ** 2)
        ImageDraw.Draw(mask := Image.new("L", size)).ellipse((0, 0, *size), fill=255)
        scene.paste(photos[1 + n % 3].resize(size), (int(rng.integers(380)), int(rng.integers(150, 300))), mask)
    return _shot(scene, rng, 4, 0.25, 80)


def tiny_frames(photos: Photos, n: int, rng: Rng) -> bytes:
    return _shot(_with_shape(photos, n, rng, (64, 64), 3), rng, 2, 0.01, None)


def gauge(photos: Photos, n: int, rng: Rng) -> bytes:
    """A needle and a counter on a wall."""
    scene = photos[0].resize((400, 300))
    draw, angle = ImageDraw.Draw(scene), (n % 3 + rng.random()) * np.pi / 2
    draw.circle((200, 150), 70, fill="#e8e8e0", outline="black", width=3)
    draw.line((200, 150, 200 + 60 * np.cos(angle), 150 - 60 * np.sin(angle)), fill="black", width=2)
    draw.text((180, 185), f"{n:05}", "black", ImageFont.load_default(14))
    return _shot(scene, rng, 2, 0.03, int(rng.integers(70, 95)))


def night(photos: Photos, n: int, rng: Rng) -> bytes:
    """Grey, dark and noisy, with a shadow that wanders, and none, one or two pairs of eyes."""
    scene = photos[0].resize((640, 480)).convert("L").point(lambda level: level // 3).convert("RGB")
    for x, y in rng.integers(40, 440, (n % 3, 2)).tolist():
        for eye in (x, x + 10):
            ImageDraw.Draw(scene).circle((eye, y), 2, fill="white")
    shade = 1 - 0.1 * np.exp(-((np.linspace(0, 1, 640) - rng.random()) ** 2) * 10)
    return _shot(Image.fromarray((np.asarray(scene) * shade[:, None]).astype(np.uint8)), rng, 8, 0.05, 70)


def shaken(photos: Photos, n: int, rng: Rng) -> bytes:
    """A camera on a pole, which sways by up to a pixel."""
    scene = _with_shape(photos, n, rng, (400, 300), 10)
    sway = (1, 0, rng.uniform(0, 1), 0, 1, rng.uniform(0, 1))
    return _shot(scene.transform((396, 296), Image.Transform.AFFINE, sway, Image.Resampling.BILINEAR), rng, 2, 0, 90)


def shelf(photos: Photos, n: int, rng: Rng) -> bytes:
    """One to three of twenty places hold a box. There is no noise, and so no two frames may fill the same places."""
    scene = photos[0].resize((300, 224)).filter(ImageFilter.GaussianBlur(2))
    for place in rng.permutation(20)[: 1 + n % 3].tolist():
        box = photos[1 + n % (len(photos) - 1)].resize((14, 14)).rotate(n)
        scene.paste(box, (30 + 55 * (place % 5), 25 + 50 * (place // 5)))
    return _shot(scene, rng, 0, 0, 95)


TUNED_ON: list[Camera] = [small_objects, large_objects, conveyor, plain_belt, camera_trap, tiny_frames]
UNSEEN: list[Camera] = [gauge, night, shaken, shelf]
