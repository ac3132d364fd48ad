"""Faults to plant in photos. They share no code or drawing with the audit's own trial marks."""

from collections.abc import Callable

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps

Fault = Callable[[Image.Image, np.random.Generator], Image.Image]


def _text(
    image: Image.Image, text: str, places: list[tuple[float, float]], size: int, alpha: int, anchor: str = "mm"
) -> Image.Image:
    layer = Image.new("RGBA", image.size, (255, 255, 255, 0))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Serif"), size)
    for place in places:
        ImageDraw.Draw(layer).text(place, text, (255, 255, 255, alpha), font, anchor)
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def _logo(image: Image.Image, _: np.random.Generator) -> Image.Image:
    image, left = image.copy(), (image.width - min(image.size)) // 2 + 12
    top = (image.height - min(image.size)) // 2 + 12
    ImageDraw.Draw(image).ellipse((left, top, left + 30, top + 30), "#2040c0", "white", 3)
    return image


def _caption(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    image = image.copy()
    ImageDraw.Draw(image).rectangle((0, image.height - 22, *image.size), "black")
    return _text(image, f"IMG {rng.integers(10_000):04}", [(image.width / 2, image.height - 11)], 14, 255)


def _border(colour: str, width: int) -> Fault:
    return lambda image, _: ImageOps.expand(ImageOps.crop(image, width), width, colour)


def _cast(gain: tuple[float, float, float], lift: tuple[float, float, float]) -> Fault:
    return lambda image, _: Image.fromarray((np.asarray(image) * gain + lift).clip(0, 255).astype(np.uint8))


FAULTS: dict[str, Fault] = {
    "watermark in a corner": lambda i, _: _text(i, "© Bloom Pics", [(i.width - 8, i.height - 8)], 20, 255, "rd"),
    "watermark, faint, central": lambda i, _: _text(i, "PROOF", [(i.width / 2, i.height / 2)], 44, 100),
    "watermark that moves": lambda i, rng: _text(i, "garden.example", [rng.uniform(0.3, 0.7, 2) * i.size], 22, 230),
    "watermark, tiled": lambda i, _: _text(
        i, "stock", [(x, y) for x in range(30, 500, 90) for y in range(20, 500, 60)], 18, 120
    ),
    "watermark, a small logo": _logo,
    "border, black": _border("black", 12),
    "border, thin white": _border("white", 4),
    "border, red": _border("red", 8),
    "cast, blue filter": _cast((0.75, 0.9, 1.25), (0, 0, 0)),
    "cast, red added": _cast((1, 1, 1), (35, 0, 0)),
    "cast, green haze": _cast((0.8, 0.8, 0.8), (0, 51, 0)),
    "cast, warm light": _cast((1.15, 1, 0.7), (0, 0, 0)),
    "cast, sepia": lambda i, _: Image.blend(i, ImageOps.colorize(i.convert("L"), "#20100a", "#ffe0a8"), 0.6),
    "cast, slight magenta": _cast((1.05, 0.88, 1.05), (0, 0, 0)),
}
# The audit's thresholds were set with the faults above in view, and without these.
UNSEEN: dict[str, Fault] = {
    "watermark, a caption bar": _caption,
    "watermark, small, top left": lambda i, _: _text(i, "photo: archive 12", [(6, 6)], 13, 200, "la"),
    "border, grey, of any width": lambda i, rng: _border("#909090", int(rng.integers(5, 25)))(i, rng),
    "cast, under water": _cast((0.6, 0.95, 1), (0, 10, 20)),
    "cast, faint yellow veil": lambda i, _: Image.blend(i, Image.new("RGB", i.size, "yellow"), 0.12),
}
