"""The one path from a file to pixels, shared by training, prediction, serving and the report."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from cbmflow import limits
from cbmflow.data import depth
from cbmflow.data.colour import to_srgb
from cbmflow.data.unsupported import conversion_for, why_garbled, why_unsupported
from cbmflow.errors import UserError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"it has over {limits.PIXELS // 10**6} million pixels"

ImageSource = str | Path | bytes | Image.Image

pillow_heif.register_heif_opener()
# Pillow warns from its limit and refuses from twice that, which is less than some phones take.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)
logging.getLogger("PIL").addHandler(logging.NullHandler())  # or it prints its own words for a file that is refused
# A large image in one block goes back to the system when it is freed. Of smaller blocks, each thread keeps its own.
Image.core.set_block_size(2**30)


class UnreadableImage(UserError):
    def __init__(self, name: str, reason: str, fix: str | None = None) -> None:
        fix = fix or conversion_for(reason) or "Give a whole image, such as a JPEG or PNG file."
        super().__init__(f"Cannot read {name}: {reason}. {fix}")
        self.reason, self.fix = reason, fix


def decode(
    source: ImageSource,
    least_side: float = 0,
    make_room: Callable[[int, int], object] | None = None,
    bit_depth: int | None = None,
) -> Image.Image:
    """Return the sRGB image that a viewer shows: upright, 16 bits scaled to 8, transparency over white.

    Given `least_side`, a JPEG file is decoded at a half, a quarter or an eighth of its size, if it stays that large.
    `make_room` is called before any pixel is decoded, with the width and height that the decoder will hold.
    A file of 16 or 32 bits is scaled from `bit_depth`, which is that of its data set or model. Without one, it is
    scaled from the fewest bits that hold it, so that the result depends on its content alone.
    """
    with _opened(source) as image:
        whole = image.size
        # Only a JPEG's draft reads all of the file. A HEIC's is its thumbnail, which says nothing of the image.
        if least_side and image is not source and image.format in ("JPEG", "MPO"):
            image.draft(None, (round(least_side),) * 2)
        if make_room:
            make_room(*(whole if image.info.get("progressive") else image.size))
        return _as_shown(image, bit_depth)


def size_of(source: ImageSource) -> tuple[int, int]:
    with _opened(source) as image:
        return image.size


def is_deep(source: ImageSource) -> bool:
    """Whether its pixels depend on a bit depth. This reads only its header, and refuses what that shows to be wrong."""
    with _opened(source) as image:
        return depth.is_deep(image)


def needed_depth(source: ImageSource) -> int | None:
    """The fewest bits that hold its levels, if it `is_deep`."""
    with _opened(source) as image:
        if depth.has_deep_colours(image):
            return depth.least_depth(depth.colour_levels(image))
        return depth.least_depth(depth.grey_levels(image)) if depth.is_deep(image) else None


def has_thumbnail(source: ImageSource) -> bool:
    """Whether it is a HEIC file with a thumbnail, which decoding once took in place of the image."""
    with suppress(UnreadableImage), _opened(source) as image:
        return image.format == "HEIF" and bool(image.info.get("thumbnails"))
    return False


def was_misread(path: Path) -> bool:
    """Whether decoding gave other pixels before it applied colour profiles, and a TIFF's levels and orientation."""
    with suppress(UnreadableImage), _opened(path) as image:
        turned = image.format == "TIFF" and _turn(image) is not None
        own_levels = image.mode.startswith("I") and bool(depth.declared_depth(image) or depth.is_white_at_zero(image))
        return turned or own_levels or to_srgb(image) is not None
    return False


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    name = str(source) if isinstance(source, str | Path) else "the image"
    try:
        if isinstance(source, Image.Image):
            yield _within_limits(source, name)
            return
        # Not by name: Pillow would map a plain TIFF into memory, and scramble one that lies on its side.
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            if not (length := file.seek(0, io.SEEK_END)):
                raise UnreadableImage(name, "the file is empty")
            if length > limits.IMAGE_BYTES:
                raise UnreadableImage(name, f"larger than {limits.size(limits.IMAGE_BYTES)}", "Scale it down.")
            try:
                image = Image.open(file, formats=FORMATS)
            except UnidentifiedImageError:
                raise UnreadableImage(name, why_unsupported(file)) from None
            with image:
                if reason := why_garbled(image):
                    raise UnreadableImage(name, reason)
                yield _within_limits(image, name)
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(name, _TOO_LARGE, "Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
        raise UnreadableImage(name, getattr(error, "strerror", None) or str(error).strip().rstrip(".")) from None


def _within_limits(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > limits.PIXELS:
        raise UnreadableImage(name, _TOO_LARGE, "Scale it down.")
    if max(image.size) > limits.ELONGATION * min(image.size):
        raise UnreadableImage(name, f"one side is over {limits.ELONGATION} times the other", "Crop it.")
    return image


def _as_shown(image: Image.Image, bit_depth: int | None) -> Image.Image:
    colours = None
    if depth.has_deep_colours(image):
        colours = _shallow_colours(image, bit_depth)
        image = depth.opened_again(image)  # a caller's own image must keep its low bytes
    image.load()
    transform, turn, alpha = to_srgb(image), _turn(image), None
    if colours:
        image = colours
    elif image.mode[0] in "IF":
        image = _eight_bit_grey(image, bit_depth)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    shown = transform.apply(image.convert(transform.input_mode)) if transform else image.convert("RGB")
    if alpha:
        shown.putalpha(alpha)
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    shown.info = {}  # so that decoding it again changes nothing
    return shown if turn is None else shown.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """``ImageOps.exif_transpose`` also writes the other tags back, and fails on many a camera's."""
    with suppress(Exception):  # a viewer shows a photo whose EXIF is damaged
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _shallow_colours(image: Image.Image, bit_depth: int | None) -> Image.Image | None:
    """None at the full depth, where Pillow's own reading is right."""
    if bit_depth == depth.FULL_DEPTH:
        return None
    levels = depth.colour_levels(image)
    bit_depth = bit_depth or depth.least_depth(levels)
    return Image.fromarray(depth.eight_bits(levels, bit_depth)) if bit_depth < depth.FULL_DEPTH else None


def _eight_bit_grey(image: Image.Image, bit_depth: int | None) -> Image.Image:
    levels = depth.grey_levels(image)
    bit_depth = depth.declared_depth(image) or bit_depth or depth.least_depth(levels)
    scaled = depth.eight_bits(levels, bit_depth, inverted=depth.is_white_at_zero(image))
    if (clear := image.info.get("transparency")) is not None:
        scaled[levels == clear] = 255
    return Image.fromarray(scaled)
