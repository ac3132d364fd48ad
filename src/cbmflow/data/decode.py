"""The one path from a file to pixels, shared by training, prediction and the report."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cbmflow.errors import UserError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")

ImageSource = str | Path | bytes | Image.Image


class UnreadableImage(UserError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Cannot read {name}: {reason}. Give a whole image, such as a JPEG or PNG file.")
        self.reason = reason


def decode(source: ImageSource, least_side: float = 0) -> Image.Image:
    """Return the RGB image that a viewer shows: upright, 16 bits scaled to 8, transparency over white.

    Given `least_side`, a JPEG file is decoded at a half, a quarter or an eighth of its size, if it stays that large.
    """
    name = str(source) if isinstance(source, str | Path) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as image:
            if least_side:
                image.draft(None, (round(least_side),) * 2)
            return _as_shown(image)
    except UnidentifiedImageError:
        raise UnreadableImage(name, "not an image in a supported format") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
        raise UnreadableImage(name, getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
