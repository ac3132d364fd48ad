"""The built-in sample: synthetic road signs of known shape, colour and symbol, on varied backgrounds."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

from cbmflow import files

_SIZE = 224
_CANVAS = 400
_COLOURS = {"red": "#c8141e", "blue": "#1450b4", "yellow": "#fac814", "white": "#f5f5f5"}
# shape: (sides, rotation in degrees)
_SHAPES = {"octagon": (8, 0), "circle": (64, 0), "triangle": (3, 180), "diamond": (4, 45)}


@dataclass(frozen=True)
class Sign:
    shape: str
    colour: str
    border: str
    symbol: str | None


SIGNS = {
    "give way sign": Sign("triangle", "white", "red", None),
    "no entry sign": Sign("circle", "red", "white", "bar"),
    "stop sign": Sign("octagon", "red", "white", "letters"),
    "turn right sign": Sign("circle", "blue", "white", "arrow"),
    "warning sign": Sign("diamond", "yellow", "black", "exclamation mark"),
}


def draw_sample(folder: Path, per_class: int = 40, seed: int = 0) -> None:
    """Fill `folder` with class folders. A larger `per_class` adds images and leaves the others as they were."""
    for index, (label, sign) in enumerate(SIGNS.items()):
        for n in range(per_class):
            out = io.BytesIO()
            draw_scene(sign, np.random.default_rng([seed, index, n])).save(out, "JPEG", quality=90)
            files.write(folder / label / f"{n:03}.jpg", out.getvalue())


def draw_scene(sign: Sign, rng: np.random.Generator) -> Image.Image:
    scene = _background(rng)
    side = int(rng.uniform(0.45, 0.8) * _SIZE)
    face = _face(sign).rotate(rng.uniform(-10, 10), Image.Resampling.BICUBIC)
    face = face.resize((int(side * rng.uniform(0.85, 1)), side), Image.Resampling.LANCZOS)
    left, top = int(rng.integers(_SIZE - face.width)), int(rng.integers(_SIZE - side))
    middle = left + face.width // 2
    ImageDraw.Draw(scene).rectangle((middle - 3, top + side // 2, middle + 3, _SIZE), fill="#777c80")
    scene.paste(face, (left, top), face)
    return ImageEnhance.Brightness(scene).enhance(rng.uniform(0.7, 1.1))


def _background(rng: np.random.Generator) -> Image.Image:
    def near(*colours: tuple[int, int, int]) -> tuple[int, ...]:
        return tuple((rng.choice(colours) + rng.integers(-20, 20, 3)).clip(0, 255).tolist())

    sky = near((130, 180, 235), (190, 195, 200), (235, 190, 150), (60, 75, 110))
    scene = Image.new("RGB", (_SIZE, _SIZE), sky)
    draw = ImageDraw.Draw(scene)
    horizon = int(rng.uniform(0.5, 0.85) * _SIZE)
    for _ in range(rng.integers(2, 7)):
        x, width, height = rng.integers((-20, 25, 20), (_SIZE, 70, 110)).tolist()
        if rng.random() < 0.5:
            draw.rectangle((x, horizon - height, x + width, horizon), fill=near((140, 130, 125), (170, 150, 120)))
        else:
            draw.ellipse((x, horizon - height, x + width, horizon + 10), fill=near((50, 105, 55)))
    draw.rectangle((0, horizon, _SIZE, _SIZE), fill=near((85, 85, 90), (95, 140, 70), (190, 170, 125)))
    return Image.fromarray((np.asarray(scene) + rng.normal(0, 4, (_SIZE, _SIZE, 3))).clip(0, 255).astype(np.uint8))


def _face(sign: Sign) -> Image.Image:
    face = Image.new("RGBA", (_CANVAS, _CANVAS))
    draw = ImageDraw.Draw(face)
    centre = (_CANVAS // 2, _CANVAS // 2)
    sides, rotation = _SHAPES[sign.shape]
    inner = 125 if sign.shape == "triangle" else 182
    for radius, colour in ((196, sign.border), (inner, sign.colour)):
        draw.regular_polygon((*centre, radius), sides, rotation, fill=_COLOURS.get(colour, colour))
    if sign.symbol == "bar":
        draw.rectangle((60, 168, 340, 232), fill="white")
    elif sign.symbol == "arrow":
        draw.polygon([(75, 172), (220, 172), (220, 110), (340, 200), (220, 290), (220, 228), (75, 228)], fill="white")
    elif sign.symbol:
        text, size, ink = ("STOP", 112, "white") if sign.symbol == "letters" else ("!", 230, "black")
        draw.text(centre, text, ink, ImageFont.load_default(size), anchor="mm", stroke_width=4)
    return face
