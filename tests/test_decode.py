"""Each file shows one picture, and must decode to it."""

import io
import struct
import zlib
from pathlib import Path

import needs
import numpy as np
import pytest
from conftest import saved
from PIL import Image, ImageCms, ImageOps

from cbmflow.data.decode import UnreadableImage, decode
from cbmflow.data.ledger import Ledger, LedgerEntry
from cbmflow.data.readers.folder import scan
from cbmflow.files import sha256, write
from cbmflow.stores.duckdb import Database, shard_bytes
from cbmflow.stores.migrations import forget_misread_images
from cbmflow.stores.workspace import Workspace

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"]
COLOURS = [[(200, 40, 40), (40, 160, 60), (250, 250, 250)], [(40, 60, 200), (128, 128, 128), (230, 200, 40)]]
PICTURE = Image.fromarray(np.uint8(COLOURS)).resize((96, 64), Image.Resampling.NEAREST)
GREY = PICTURE.convert("L")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged, so that the right answer is known without a colour engine.
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
PRESS = Path("/usr/share/color/icc/ghostscript/default_cmyk.icc")


def shows(data, picture, within=6):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", picture.size) and decode(image).tobytes() == image.tobytes()
    centres = np.s_[16::32, 16::32]
    assert abs(np.asarray(image, int) - np.asarray(picture.convert("RGB")))[centres].max() <= within


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_read_under_any_name(kind, tmp_path):
    (tmp_path / "photo.JPG").write_bytes(saved(PICTURE, kind))
    shows(tmp_path / "photo.JPG", PICTURE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_is_applied_once(kind, tmp_path):
    for orientation in range(1, 9):
        exif, reference = Image.Exif(), PICTURE.copy()
        exif[0x0112] = reference.getexif()[0x0112] = orientation
        (tmp_path / "photo").write_bytes(saved(PICTURE, kind, exif=exif.tobytes()))
        shows(tmp_path / "photo", ImageOps.exif_transpose(reference))
    (tmp_path / "photo").write_bytes(saved(GREY, kind, exif=exif.tobytes()))
    shows(tmp_path / "photo", GREY.transpose(Image.Transpose.ROTATE_90))


def test_scaling_and_transparency_are_exact():
    assert decode(saved(Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)))).getpixel((0, 0)) == (128, 128, 128)
    assert decode(saved(Image.new("RGBA", (4, 4), (255, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)


def test_damaged_exif_does_not_hide_the_photo():
    shows(saved(PICTURE, "PNG", exif=b"Exif\0\0garbage!"), PICTURE)
    # Orientation 6, and an XResolution of the wrong type.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"ab", 0)
    shows(saved(PICTURE, "WEBP", exif=b"II*\0\x08\0\0\0" + tags), PICTURE.transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM", "HEIF"])
def test_16_bits_are_scaled(kind):
    shows(saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257), kind), GREY, within=3)


def test_a_tiff_in_which_zero_is_white():
    import tifffile

    tifffile.imwrite(out := io.BytesIO(), 65535 - np.asarray(GREY, np.uint16) * 257, photometric="miniswhite")
    shows(out.getvalue(), GREY, within=0)


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("LA", "PNG"), ("1", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG")]
)
def test_other_modes(mode, kind):
    image = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    shows(saved(image, kind), image if mode in ("L", "LA", "1") else PICTURE)


def test_what_is_transparent_is_white():
    expected, clear = PICTURE.copy(), PICTURE.convert("RGBA")
    expected.paste("white", (0, 0, 32, 32))
    clear.paste((0, 0, 0, 0), (0, 0, 32, 32))
    for kind in ("PNG", "WEBP", "TIFF", "GIF", "AVIF", "HEIF"):
        shows(saved(clear, kind), expected)
    shows(saved(PICTURE, transparency=COLOURS[0][0]), expected)
    deep = Image.fromarray(np.asarray(GREY, np.uint16) * 257)
    shows(saved(deep, transparency=deep.getpixel((0, 0))), expected.convert("L"))
    assert decode(saved(Image.new("RGBA", (4, 4), (0, 0, 0, 128)))).getpixel((0, 0)) == (127, 127, 127)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    shows(saved(PICTURE, kind, save_all=True, append_images=[ImageOps.invert(PICTURE)]), PICTURE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_applied(kind):
    shows(saved(Image.merge("RGB", PICTURE.split()[::-1]), kind, icc_profile=SWAPPED), PICTURE)


@pytest.mark.parametrize("profile", [SRGB, b"damaged"])
def test_a_profile_with_nothing_to_say_changes_no_pixel(profile):
    assert decode(saved(PICTURE, icc_profile=profile)).tobytes() == PICTURE.tobytes()


def test_a_print_file_is_shown_through_its_profile():
    muted = Image.blend(PICTURE, Image.new("RGB", PICTURE.size, "grey"), 0.5)  # within what a press can print
    inks = ImageCms.profileToProfile(muted, io.BytesIO(SRGB), str(needs.file(PRESS)), outputMode="CMYK")
    shows(saved(inks, "JPEG", quality=95, icc_profile=PRESS.read_bytes()), muted, within=12)
    assert abs(np.asarray(inks.convert("RGB"), int) - np.asarray(muted)).max() > 20


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(kind):
    data = saved(Image.effect_noise((64, 64), 50).convert("RGB"), kind)
    with pytest.raises(UnreadableImage):
        decode(data[: len(data) * 3 // 4])


def claiming(width, height):
    data = bytearray(saved(GREY))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"text", "not an image"),
        (claiming(16_000, 16_000), "over 250 million pixels"),
        (claiming(16_320, 12_240), "truncated|data stream"),  # a phone's 200 megapixels are within the limit
        (claiming(1, 100_000), "over 500 times"),
        (saved(GREY.convert("F"), "TIFF"), "no fixed range"),
        (saved(Image.fromarray(np.full((4, 4), 10**6, np.int32)), "TIFF"), "no fixed range"),
    ],
    ids=range(7),
)
def test_a_refusal_says_why(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(data)


def test_an_earlier_store_loses_only_the_embeddings_that_a_profile_changes(tmp_path):
    workspace, images = Workspace(tmp_path), {"aa": SRGB, "bb": SWAPPED, "cc": None}
    workspace.pending.mkdir(parents=True)
    for name, profile in images.items():
        workspace.snapshot.file(name).parent.mkdir(parents=True)
        workspace.snapshot.file(name).write_bytes(saved(PICTURE, icc_profile=profile))
    database, hashes = Database(workspace), [*images, "elsewhere"]
    with database._changing() as connection:
        connection.execute("DELETE FROM meta WHERE key = 'colour_profiles'")
    for missing in (["bb"], []):  # and only once
        (workspace.pending / "shard.parquet").write_bytes(shard_bytes("encoder", hashes, np.ones((4, 2), "f4")))
        database.load_shards()
        forget_misread_images(database, workspace.snapshot)
        assert database.missing("encoder", hashes) == missing


def heic_with_thumbnail(damaged):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8)).resize((1024, 1024))
    data = saved(noise, "HEIF", thumbnails=[512])
    start = data.index(b"mdat") + 4  # the main image comes first
    return data[:start] + b"\xff" * 200 + data[start + 200 :] if damaged else data


def test_a_heic_file_is_read_from_its_main_image():
    assert decode(heic_with_thumbnail(damaged=False), least_side=336).size == (1024, 1024)
    with Image.open(io.BytesIO(damaged := heic_with_thumbnail(damaged=True))) as image:
        image.draft(None, (336, 336))
        assert np.asarray(image).shape == (512, 512, 3)  # its thumbnail is whole
    with pytest.raises(UnreadableImage):
        decode(damaged, least_side=336)


def test_a_heic_file_that_was_read_from_its_thumbnail_is_read_again(tmp_path):
    workspace, images = Workspace(tmp_path), {"a": heic_with_thumbnail(damaged=True), "b": saved(PICTURE, "HEIF")}
    hashes = [sha256(data) for data in images.values()]
    for (label, data), name in zip(images.items(), hashes, strict=True):
        write(tmp_path / "photos" / label / "1.heic", data)
        write(workspace.snapshot.file(name), data)
    write(workspace.pending / "shard.parquet", shard_bytes("encoder", hashes, np.ones((2, 2), "f4")))
    with (database := Database(workspace))._changing() as connection:
        connection.execute("DELETE FROM meta WHERE key = 'heic_main_images'")
    forget_misread_images(database, workspace.snapshot)
    assert database.missing("encoder", hashes) == hashes[:1]
    ledger = Ledger({name: LedgerEntry("train", name, bytes(432)) for name in hashes})
    seen, skipped = workspace.snapshot.take(scan(tmp_path / "photos"), ledger, lambda: None)
    assert [image.path for image in seen] == ["b/1.heic"] and [file.path for file in skipped] == ["a/1.heic"]
