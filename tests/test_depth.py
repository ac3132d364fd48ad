"""Images of 8 to 14 bits in files of 16 or 32, and kinds of image that are refused by name."""

import io
import json
import re
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from conftest import saved
from drawn import draw, inspected, photo, refused
from PIL import Image

from cbmflow.data import intake
from cbmflow.data.dataset import Dataset
from cbmflow.data.decode import UnreadableImage, decode, needed_depth
from cbmflow.data.details import Details
from cbmflow.data.known import KnownFiles
from cbmflow.data.ledger import Ledger
from cbmflow.data.readers.registry import list_data
from cbmflow.data.snapshot import Snapshot
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import as_json, json_bytes, write
from cbmflow.params import DataParams
from cbmflow.stores.migrations import with_recorded_reasons

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

COLOURS = np.asarray(photo("colours").resize((24, 16)))
DICOM = bytes(128) + b"DICM\x02\x00\x00\x00UL"


def deep(pixels, bits):
    return (np.asarray(pixels) / 255 * (2**bits - 1)).round().astype(np.uint16)


def tiff(levels, **options):
    tifffile.imwrite(out := io.BytesIO(), levels, **options)
    return out.getvalue()


def colour_png(levels):
    """Pillow cannot write one of 16 bits."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, bands = levels.shape
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[bands], 0, 0, 0))
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


GREY_FILES = [
    lambda levels: saved(Image.fromarray(levels)),
    lambda levels: tiff(levels, byteorder=">"),
    lambda levels: tiff(levels.astype(np.int32)),
    lambda levels: tiff(levels.astype(np.uint32), compression="zlib"),
]
COLOUR_FILES = [
    colour_png,
    lambda levels: colour_png(np.dstack([levels, np.full(levels.shape[:2], 65535, np.uint16)])),
    lambda levels: tiff(levels, photometric="rgb", rowsperstrip=4),
    lambda levels: tiff(levels, photometric="rgb", byteorder=">", compression="zlib"),
]


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_grey_and_colour_are_scaled_from_their_depth(bits):
    for pixels, writers in ((COLOURS[..., 0], GREY_FILES), (COLOURS, COLOUR_FILES)):
        shown = np.asarray(Image.fromarray(pixels).convert("RGB"))
        for data in (writer(deep(pixels, bits)) for writer in writers):
            assert needed_depth(data) == bits
            opened = Image.open(io.BytesIO(data))
            for source in (data, opened, opened):
                assert np.array_equal(decode(source, bit_depth=bits), shown)


def test_the_data_sets_depth_holds_for_a_dark_image_and_for_one_too_bright():
    data = saved(Image.fromarray(np.uint16([[0, 200], [4095, 9000]])))
    assert np.asarray(decode(data, bit_depth=12))[..., 0].tolist() == [[0, 12], [255, 255]]
    assert needed_depth(saved(photo("ordinary"))) is None


def in_bits(bits):
    return lambda name: Image.fromarray(deep(photo(name).convert("L"), bits))


def taken_in(root, ledger=None, **settings):
    listing, snapshot = list_data(root / "data"), Snapshot(root / "snapshot")
    known, params = KnownFiles(root / "known.json", listing, "code"), DataParams(path="data", **settings)
    return intake.take_in(listing, snapshot, ledger or Ledger(), known, Details(None, snapshot.file), params, 0)


def test_one_depth_is_worked_out_for_the_data_set(tmp_path):
    draw(tmp_path / "data", {"moss/{1..4}.png": in_bits(8), "fern/{1..4}.png": in_bits(12)}, "fern/ordinary.jpg")
    dataset, ledger = taken_in(tmp_path)
    assert (dataset.bit_depth, dataset.format, inspected("data")["bit_depth"]) == (12, 2, 12)
    assert len({item.group for item in dataset.images}) == 9
    assert taken_in(tmp_path, ledger)[0] == dataset == Dataset.model_validate_json(json_bytes(dataset))
    assert taken_in(tmp_path, ledger, bit_depth=14)[0].bit_depth == 14


def test_signatures_that_were_taken_of_black_images_are_replaced(tmp_path):
    draw(tmp_path / "data", {"{moss,fern}/{1..4}.png": in_bits(8)})
    ledger = taken_in(tmp_path)[1]
    black = {sha256: replace(entry, signature=bytes(432)) for sha256, entry in ledger.entries.items()}
    assert taken_in(tmp_path, Ledger(black, ledger.paths))[1] == ledger


def test_one_bright_file_among_dark_ones_is_named(tmp_path):
    draw(tmp_path / "data", {"{moss,fern}/{1..6}.png": in_bits(12), "moss/odd.png": in_bits(16)})
    found = inspected("data")
    assert found["bit_depth"] == 16 and "moss/odd.png needs 16" in found["notes"][0]
    assert inspected("data", "bit_depth=12")["bit_depth"] == 12


def test_other_data_keeps_its_manifest_and_its_embeddings(tmp_path):
    draw(tmp_path / "data", {"moss/{1..4}.png": in_bits(16)}, "fern/{1..4}.png")
    assert list(json.loads(json_bytes(taken_in(tmp_path)[0])).items())[:2] == [("format", 1), ("synthetic", False)]
    assert b"bit_depth" not in json_bytes(taken_in(tmp_path)[0])
    spec = EncoderSpec("name", "timm", "net", "repo", "revision", "file", "0" * 64, {})
    assert "bit_depth" not in as_json(spec) and spec.fingerprint == "bb80a29c1c472149"
    assert len({spec.at_depth(bits).fingerprint for bits in (8, 12, 16)}) == 3
    assert EncoderSpec(**as_json(spec.at_depth(12))).plain.bit_depth == 12


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("{1..3}.dcm", DICOM, "DICOM.*dcmj2pnm"),
        ("IM{1..3}", DICOM, "DICOM.*dcmj2pnm"),
        ("{1..3}.tif", tiff(np.zeros((8, 8, 13), np.uint16), planarconfig="contig"), r"13 band\(s\) of 16 bits.*gdal"),
        (
            "{1..3}.tif",
            tiff(np.zeros((8, 8, 3), np.float32), photometric="rgb", bigtiff=True),
            r"3 band\(s\) of 32 bits",
        ),
        ("{1..3}.tif", tiff(np.zeros((3, 8, 8), np.uint16), photometric="rgb", planarconfig="separate"), "plane"),
    ],
    ids=range(5),
)
def test_a_refusal_names_the_kind_of_image_and_how_to_convert_it(name, data, words, tmp_path):
    with pytest.raises(UnreadableImage, match=words):
        decode(data)
    draw(tmp_path / "data", {f"{{moss,fern}}/{name}": data})
    assert re.search(words, refused("data")[0])


def test_dicom_is_named_from_a_table_of_ids_too(tmp_path):
    table = "id,label\n" + "".join(f"s{n},{'ab'[n % 2]}\n" for n in range(6))
    draw(tmp_path, {"data/scans/s{0..5}.dcm": DICOM, "data/t.csv": table})
    assert "DICOM" in refused("data")[0] and "DICOM" in refused("data/t.csv")[0]


def test_naming_a_skipped_dicom_makes_no_new_data_version(tmp_path):
    draw(tmp_path / "data", "{moss,fern}/{1..4}.png", {"moss/scan.dcm": DICOM})
    dataset, snapshot = taken_in(tmp_path)[0], Snapshot(tmp_path / "snapshot")
    assert "DICOM" in with_recorded_reasons(dataset, snapshot).skipped[0].reason
    earlier = json_bytes(dataset).replace(b"it is a DICOM file", b"not an image in a supported format")
    write(snapshot.manifest, earlier)
    assert json_bytes(with_recorded_reasons(dataset, snapshot)) == earlier
    draw(tmp_path / "data", "moss/new.png")
    assert "DICOM" in with_recorded_reasons(taken_in(tmp_path)[0], snapshot).skipped[0].reason
