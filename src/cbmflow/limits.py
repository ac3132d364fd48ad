"""How much input is taken. Each limit lies well above real use, and is checked before the work that it bounds."""

from pathlib import Path

from cbmflow.errors import UserError

PIXELS = 250_000_000
PIXELS_IN_FLIGHT = 90_000_000
"""Of the images that one process holds decoded for its encoders. One that is larger is decoded alone."""
ELONGATION = 500
"""An image's long side over its short one. A backbone scales the short side up, and the long one with it."""
IMAGE_BYTES = 512 * 2**20
UNPACKED_BYTES = 2**40
EXPANSION = 100
"""An archive's unpacked size over its own, once that is past `ANY_EXPANSION_BYTES`. Images hardly compress."""
ANY_EXPANSION_BYTES = 2**30
TABLE_BYTES = 512 * 2**20
LIST_BYTES = 32 * 2**20
PARAMS_BYTES = 2**20
REQUEST_BYTES = 128 * 2**20
CLASSES = 10_000
CLASS_NAME = 255
CONCEPTS = 30_000


def size(count: float) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(count, "B", 1024))


def check_bytes(path: Path, count: int, limit: int) -> None:
    if count > limit:
        raise UserError(f"{path} holds {size(count)}, and the limit is {size(limit)}. Check that it is the right file.")


def check_classes(count: int) -> None:
    if count > CLASSES:
        raise UserError(
            f"The data has {count:,} classes, and the limit is {CLASSES:,}. Check that its labels are classes, and not "
            "one for each image."
        )


def check_concepts(count: int, source: str, fix: str) -> None:
    if count > CONCEPTS:
        raise UserError(f"{source} has over {CONCEPTS:,} concepts, which is the limit. {fix}")
