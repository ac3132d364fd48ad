"""Name the kinds of image that cannot be read, and say how to convert them."""

from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image, TiffImagePlugin

UNKNOWN_FORMAT = "not an image in a supported format"
_DICOM, _TIFF = "it is a DICOM file", "it is a TIFF of"
_CONVERSIONS = {
    _DICOM: "Convert DICOM to PNG first, as DCMTK does with: dcmj2pnm --write-png --min-max-window in.dcm out.png",
    _TIFF: (
        "Save one band or three, of 8 or 16 bits, as GDAL does with: gdal_translate -b 1 -b 2 -b 3 -ot UInt16 in.tif "
        "out.png"
    ),
}


def why_unsupported(file: IO[bytes]) -> str:
    """For a file that Pillow does not open."""
    file.seek(0)
    start = file.read(132)
    if start[128:] == b"DICM":
        return _DICOM
    with suppress(Exception):  # it is no TIFF, or a damaged one
        is_big = start[2] == 43
        tags = TiffImagePlugin.ImageFileDirectory_v2(start[: 16 if is_big else 8])
        file.seek(tags.next)
        tags.load(file)
        bands, bits = tags.get(ExifTags.Base.SamplesPerPixel, 1), tags[ExifTags.Base.BitsPerSample][0]
        return f"{_TIFF} {bands} band(s) of {bits} bits, which is not read as a grey or colour picture"
    return UNKNOWN_FORMAT


def why_garbled(image: Image.Image) -> str | None:
    """For a file that Pillow opens, and would read as if its planes had 8 bits."""
    tags = getattr(image, "tag_v2", {})
    bits, is_plain = tags.get(ExifTags.Base.BitsPerSample, ()), tags.get(ExifTags.Base.Compression, 1) == 1
    if is_plain and tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1 and 16 in bits:
        return f"{_TIFF} {len(image.getbands())} bands of 16 bits, each in an uncompressed plane of its own"
    return None


def conversion_for(reason: str) -> str | None:
    """The advice that goes with a reason from this module."""
    return next((advice for start, advice in _CONVERSIONS.items() if reason.startswith(start)), None)
