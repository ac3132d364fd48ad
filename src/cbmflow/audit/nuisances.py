"""Recognise borders, casts, fixed marks and poor quality in pixels, and copy them onto other images."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

from cbmflow.audit.outlines import Outline

SIDE = 224
_FAINTEST_DETAIL = 3
_DEEPEST_BORDER = SIDE // 4
_OFF_COLOUR = 24
_LAYOUTS = (0.5, 0.0, 1.0, None)
"""Where along its longer side a square is cut from an image. None stands for all of it, squeezed."""
_CONSISTENT = 4.0
_LEAST_MARK_PIXELS = 30


@dataclass(frozen=True)
class Look:
    """What the checks need of one image."""

    squares: np.ndarray
    """(layouts, SIDE, SIDE, 3). A mark may keep its distance from a corner, from the centre, or its relative place."""
    detail: np.ndarray
    """(layouts, SIDE, SIDE): 1 or -1 where a pixel is lighter or darker than its surroundings, or else 0."""
    border: list[int]
    """Its depth at the top, left, bottom and right, in pixels of the squeezed image."""
    levels: np.ndarray
    """(2, 2, 3): each channel's darkest and brightest level, away from the edges and in the corners."""
    side: int
    """The file's shorter side."""
    light: float
    """The level of its brightest parts, in their strongest colour."""
    sharpness: float
    corners: float
    """Their median level."""

    @property
    def has_border(self) -> bool:
        return sum(map(bool, self.border)) >= 2


def _box(image: Image.Image, layout: float | None) -> tuple[int, int, int, int]:
    if layout is None:
        return 0, 0, *image.size
    side = min(image.size)
    left, top = (int(layout * (length - side)) for length in image.size)
    return left, top, left + side, top + side


def look_at(image: Image.Image) -> Look:
    boxes = [_box(image, layout) for layout in _LAYOUTS]
    squares, details = {}, {}
    for box in set(boxes):
        square = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        grey = square.convert("L")
        contrast = np.asarray(grey, dtype=np.int16) - np.asarray(grey.filter(ImageFilter.BoxBlur(2)))
        squares[box] = np.asarray(square)
        details[box] = (contrast >= _FAINTEST_DETAIL).astype(np.int8) - (contrast <= -_FAINTEST_DETAIL)
    whole = squares[boxes[-1]]
    inner = whole[SIDE // 8 : -SIDE // 8 : 2, SIDE // 8 : -SIDE // 8 : 2]
    corners = [np.rot90(whole, turns)[: SIDE // 5 : 2, : SIDE // 5 : 2] for turns in range(4)]
    return Look(
        np.stack([squares[box] for box in boxes]),
        np.stack([details[box] for box in boxes]),
        [_border_depth(np.rot90(whole, -turns)) for turns in range(4)],
        np.stack([_levels(inner), _levels(np.stack(corners))]),
        image.info.get("side", min(image.size)),
        float(np.quantile(inner.max(axis=2), 0.99)),
        _sharpness(whole),
        float(np.median(corners)),
    )


def _sharpness(square: np.ndarray) -> float:
    """The steps from pixel to pixel at its strongest edges, as a share of those over six pixels."""
    lines = np.vstack([square[::4], square.transpose(1, 0, 2)[::4]]).astype(np.int16)
    near, far = (np.quantile(abs(lines[:, step:] - lines[:, :-step]), 0.9995) for step in (1, 6))
    return float(near / max(far, 1))


def blurred(image: Image.Image, sharpness: float) -> Image.Image:
    for radius in (0.7, 1, 1.5, 2, 3, 5):
        soft = image.filter(ImageFilter.GaussianBlur(radius * min(image.size) / SIDE))
        if _sharpness(np.asarray(soft.resize((SIDE, SIDE), Image.Resampling.BILINEAR))) <= sharpness:
            break
    return soft


def darkened(image: Image.Image, share: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(share)


def shrunk(image: Image.Image, side: float) -> Image.Image:
    return image.resize([max(1, round(length * side / min(image.size))) for length in image.size])


def _outline(image: Image.Image, layout: float | None, box: Sequence[float]) -> Outline:
    """`box` is in the pixels of that layout's square."""
    left, top, right, bottom = _box(image, layout)
    corners = np.reshape(box, (2, 2)) / SIDE * (right - left, bottom - top) + (left, top)
    return Outline(*image.size, tuple(corners.round().astype(int).ravel().tolist()))


def inside_border(image: Image.Image) -> Outline:
    top, left, bottom, right = look_at(image).border
    return _outline(image, None, (left, top, SIDE - right, SIDE - bottom))


def _levels(pixels: np.ndarray) -> np.ndarray:
    ordered = np.sort(pixels.reshape(-1, 3), axis=0, kind="stable")
    return ordered[[len(ordered) // 200, -1 - len(ordered) // 200]].astype(float)


def _border_depth(pixels: np.ndarray) -> int:
    """Of a band of one colour along the top that ends in a straight edge. A plain background ends in no such edge."""
    lines = pixels[: _DEEPEST_BORDER + 3, SIDE // 4 : -SIDE // 4 : 2].astype(np.int16)
    off = (abs(lines - np.median(lines[0], axis=0)).max(axis=2) > _OFF_COLOUR).mean(axis=1)
    depth = int((off > 0.1).argmax())
    return depth if 0 < depth <= _DEEPEST_BORDER and off[depth + 2] >= 0.5 else 0


def with_border(image: Image.Image, donor: Look) -> Image.Image:
    top, left, bottom, right = donor.border
    band = np.full((SIDE, SIDE), 255, dtype=np.uint8)
    band[top : SIDE - bottom, left : SIDE - right] = 0
    return _painted(image, donor.squares[-1], band, None)


def _painted(image: Image.Image, square: np.ndarray, mask: np.ndarray, layout: float | None) -> Image.Image:
    left, top, right, bottom = _box(image, layout)
    paint, where = (Image.fromarray(part).resize((right - left, bottom - top)) for part in (square, mask))
    image = image.copy()
    image.paste(paint, (left, top), where)
    return image


def with_text(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A made-up watermark, for when the real one has no fixed place to be copied from."""
    first, second = ("".join(rng.choice(list(string.ascii_lowercase + "aeiou" * 2), rng.integers(4, 9))) for _ in "ab")
    text = rng.choice([first.upper(), f"{first} {second}".title(), f"www.{first}.com", f"(c) {first.title()} 2020"])
    side, grey, layer = min(image.size), 255 * int(rng.random() < 0.8), Image.new("RGBA", image.size)
    x, y = np.array(image.size) / 2 + rng.uniform(-1, 1, 2) * side * (0.3, 0.45)
    font = ImageFont.load_default(max(6, side * rng.uniform(0.05, 0.18)))
    ImageDraw.Draw(layer).text((x, y), str(text), (grey, grey, grey, int(rng.integers(100, 256))), font, "mm")
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def tints(levels: np.ndarray) -> np.ndarray:
    """`levels` (..., 3) less their grey part. The darkest and brightest spots of most photos have next to none."""
    return levels - np.median(levels, axis=-1, keepdims=True)


def with_cast(image: Image.Image, shift: np.ndarray) -> Image.Image:
    """`shift` (2, 3) is added to black and to white, and in proportion to what lies between."""
    pixels = np.asarray(image, dtype=np.float32)
    return Image.fromarray((pixels + shift[0] + pixels / 255 * (shift[1] - shift[0])).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Mark:
    """Fine detail that many images share at the same pixels, as no natural scene does."""

    layout: int
    pattern: np.ndarray
    """(SIDE, SIDE), like a `Look`'s detail."""
    paint: np.ndarray
    """(SIDE, SIDE, 3): the images' average."""

    def match(self, look: Look) -> float:
        """From 1 for an image that has all of it, to about 0 for any other."""
        return float((look.detail[self.layout] * self.pattern).sum() / np.count_nonzero(self.pattern))

    def outline(self, image: Image.Image) -> Outline:
        rows, columns = np.quantile(np.nonzero(self.pattern), (0.005, 0.995), axis=1).T
        box = np.clip([columns[0] - 3, rows[0] - 3, columns[1] + 3, rows[1] + 3], 0, SIDE)
        return _outline(image, _LAYOUTS[self.layout], box.tolist())

    def on(self, image: Image.Image) -> Image.Image:
        return _painted(image, self.paint, (self.pattern != 0).astype(np.uint8) * 255, _LAYOUTS[self.layout])


def _pattern(votes: np.ndarray, voters: np.ndarray) -> np.ndarray:
    return np.sign(votes) * (votes**2 >= _CONSISTENT**2 * voters)


def shared_mark(looks: list[Look]) -> tuple[Mark, np.ndarray] | None:
    """The mark that `looks` share, if any, and how well each matches the mark that the others share."""
    details = np.stack([look.detail for look in looks])
    votes, voters = details.sum(axis=0, dtype=np.int16), abs(details).sum(axis=0, dtype=np.int16)
    patterns = _pattern(votes, voters)
    layout = int(abs(patterns * votes).sum(axis=(1, 2)).argmax())
    if np.count_nonzero(patterns[layout]) < _LEAST_MARK_PIXELS:
        return None
    own = details[:, layout]
    others = _pattern(votes[layout] - own, voters[layout] - abs(own))
    matches = (own * others).sum(axis=(1, 2)) / np.count_nonzero(others, axis=(1, 2)).clip(min=_LEAST_MARK_PIXELS)
    paint = np.mean([look.squares[layout] for look in looks], axis=0).round().astype(np.uint8)
    return Mark(layout, patterns[layout], paint), matches
