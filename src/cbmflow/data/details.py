"""A closer look at an image than its signature gives. Only images that resemble another get one."""

import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile
from zlib import crc32

import numpy as np
import scipy
from PIL import Image

from cbmflow import files
from cbmflow.data.decode import FORMATS, UnreadableImage, decode
from cbmflow.data.likeness import THUMBNAIL_FROM, thumbnail

SIDE = 64
_CACHE_FILE = "details-2.npz"  # the number is its format
_LIGHT = 13
_ALONE = 1.8


@dataclass(frozen=True)
class Detail:
    relief: np.ndarray
    """(SIDE, SIDE): each cell's brightness less that of its surroundings, which leaves out the lighting."""
    colours: np.ndarray
    """(2, SIDE / 2, SIDE / 2): the same of its chroma, of which files keep less."""
    side: int
    """The image's shorter side, as decoded."""
    make: int
    """Equal for files of one size, format and JPEG quality, as one camera's are."""


def _detail(image: Image.Image, encoding: object) -> Detail:
    cells = np.asarray(image.convert("F").resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    relief = (cells - scipy.ndimage.uniform_filter(cells, _LIGHT)).astype(np.float16)
    small = image.resize((SIDE // 2, SIDE // 2), Image.Resampling.BILINEAR).convert("YCbCr")
    chroma = np.asarray(small, dtype=np.float32).transpose(2, 0, 1)[1:]
    colours = (
        (chroma - scipy.ndimage.uniform_filter(chroma, (1, _LIGHT, _LIGHT))).round().clip(-127, 127).astype(np.int8)
    )
    return Detail(relief, colours, min(image.size), crc32(repr((image.size, encoding)).encode()))


def detail_of(data: bytes) -> Detail:
    image = decode(data, THUMBNAIL_FROM)
    with Image.open(io.BytesIO(data), formats=FORMATS) as header:
        return _detail(image, (header.size, header.format, getattr(header, "quantization", None)))


def could_be_copies(one: Detail, other: Detail, crowded: bool) -> bool:
    """Whether saving one again explains how the other differs. It is `crowded` where many images show this view."""
    a, b = one.relief.astype(np.float32), other.relief.astype(np.float32)
    gain = np.clip((np.linalg.norm(a) + 1) / (np.linalg.norm(b) + 1), 0.9, 1.1)
    difference = abs(a - gain * b)
    # Errors average out over a cell's pixels. Each bound below is in levels of 255.
    pixel = SIDE / min(one.side, other.side)
    if crowded and one.make == other.make:
        # Saving with the same settings adds less noise than a sensor does, though more if the image was brightened.
        noise = min(0.35 + 40 * abs(gain - 1), 0.9) * pixel
        if np.median(difference) > noise or difference.max() > 16 * pixel:
            return False
    # Compression blurs an edge, and resizing also moves it by part of a pixel.
    at_edges = 0.06 if one.side == other.side else 0.06 + 0.7 * pixel
    leeway = 1 if crowded else _ALONE
    if _has_a_spot(a, gain * b, 0.7 + 4 * pixel, at_edges, leeway):
        return False
    if not (one.colours.any() and other.colours.any()):  # a copy may be grey
        return True
    a, b = one.colours.astype(np.float32), other.colours.astype(np.float32)
    return not _has_a_spot(a, gain * b, 2 + 8 * pixel, at_edges + 0.1, leeway)


def _has_a_spot(a: np.ndarray, b: np.ndarray, anywhere: float, at_edges: float, leeway: float) -> bool:
    """Whether one cell differs by much more than the rest. `at_edges` is a share of the contrast around it."""
    difference = abs(a - b)
    spans = [
        scipy.ndimage.maximum_filter(cells, 5, axes=(-2, -1)) - scipy.ndimage.minimum_filter(cells, 5, axes=(-2, -1))
        for cells in (a, b)
    ]
    return bool((difference > leeway * (anywhere + 4 * difference.mean() + at_edges * np.minimum(*spans))).any())


class Details:
    """By content hash. The folder `cache` holds those of earlier runs, and `places` say where an image may lie."""

    def __init__(self, cache: Path | None = None, *places: Callable[[str], Path]) -> None:
        self._file, self._places = cache / _CACHE_FILE if cache else None, places
        self._known: dict[str, Detail] = {}
        self._grown = False
        if self._file:
            with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(self._file) as stored:
                sides, makes = stored["sides"].tolist(), stored["makes"].tolist()
                details = map(Detail, stored["reliefs"], stored["colours"], sides, makes)
                self._known = dict(zip(stored["hashes"].tolist(), details, strict=True))

    def of(self, signatures: Mapping[str, bytes]) -> Sequence[Detail]:
        """Where the file is gone, the signature is all that is left to look at."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._read, signatures.keys() - self._known.keys()))
        return [self._known.get(sha256) or _detail(thumbnail(small), None) for sha256, small in signatures.items()]

    def _read(self, sha256: str) -> None:
        for place in self._places:
            with suppress(FileNotFoundError, UnreadableImage):
                self._known[sha256] = detail_of(place(sha256).read_bytes())
                self._grown = True
                return

    def save(self) -> None:
        if self._file and self._grown:
            details = self._known.values()
            np.savez(
                out := io.BytesIO(),
                hashes=list(self._known),
                reliefs=[detail.relief for detail in details],
                colours=[detail.colours for detail in details],
                sides=[detail.side for detail in details],
                makes=[detail.make for detail in details],
            )
            files.write(self._file, out.getvalue())
