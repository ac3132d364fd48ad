"""Small photos. They are made from pixels alone, so they carry no metadata."""

import base64
import io

import numpy as np
from PIL import Image

from cbmflow.data.decode import ImageSource, decode


def data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def small_copy(source: ImageSource, side: int, bit_depth: int, kind: str, quality: int | None = None) -> bytes:
    image = decode(source, least_side=side, bit_depth=bit_depth)
    quality, out = quality or (60 if max(image.size) >= side else 80), io.BytesIO()
    image.thumbnail((side, side))
    Image.fromarray(np.asarray(image)).save(out, kind, quality=quality)
    return out.getvalue()


def thumbnail(source: ImageSource, side: int, bit_depth: int, kind: str = "webp") -> str:
    return data_uri(kind, small_copy(source, side, bit_depth, kind))
