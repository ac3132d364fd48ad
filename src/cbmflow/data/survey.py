"""A quick look at listed images, mostly at their headers, to tell what a run would make of them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cbmflow.data.dataset import SkippedFile
from cbmflow.data.decode import UnreadableImage, decode, is_deep, needed_depth
from cbmflow.data.depth import depth_notes, depth_of_data
from cbmflow.data.listing import ListedImage, Listing, stamp_of
from cbmflow.data.snapshot import EMPTY_ROW, batches, check_readable, unreadable_class
from cbmflow.params import DataParams
from cbmflow.progress import progress

_ENDINGS = {b"\xff\xd8": b"\xff\xd9", b"\x89P": b"IEND"}
"""How a whole JPEG and a whole PNG begin and end."""
_TAIL = 64
_FALSE_ALARMS = 8
"""Some cameras append data to every photo. After so many whole ones, a missing ending is taken to mean nothing."""
_DEEP_BYTES, _LEAST_DEEP = 24 * 2**20, 8


@dataclass(frozen=True)
class Survey:
    listing: Listing
    """Without the files that cannot be read."""
    skipped: list[SkippedFile]
    bit_depth: int | None
    """None if no image has over 8 bits."""
    notes: list[str]


def sources(images: list[ListedImage]) -> Iterator[tuple[ListedImage, Path | bytes]]:
    """Each image with its file, or with its bytes if they lie in a table."""
    for batch in batches(images):
        yield from ((image, (stored or b"") if image.cell else image.file) for image, stored in batch)


def _lacks_its_ending(source: Path | bytes) -> bool:
    if isinstance(source, bytes):
        start, end = source[:2], source[-_TAIL:]
    else:
        with source.open("rb") as file:
            start = file.read(2)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            end = file.read()
    return _ENDINGS.get(start, b"") not in end


def survey(listing: Listing, params: DataParams) -> Survey:
    """It refuses what a run would. Damage in the middle of a file shows only to a run, which decodes every one."""
    reasons, deep, false_alarms = dict[ListedImage, str](), list[ListedImage](), 0
    with progress("looked at", len(listing.files), "files", delay=2) as bar:
        for image, source in sources(listing.files):
            try:
                is_one_of_the_deep = is_deep(source)
                if false_alarms < _FALSE_ALARMS and _lacks_its_ending(source):
                    decode(source, least_side=1)
                    false_alarms += 1
                if is_one_of_the_deep:
                    deep.append(image)
            except UnreadableImage as error:
                reasons[image] = EMPTY_ROW if source == b"" else error.reason
            bar.update()

    needed, tried = dict[str, int](), _some(deep)
    for image, source in sources(tried):
        try:
            needed[image.path] = needed_depth(source) or 0
        except UnreadableImage as error:
            reasons[image] = error.reason
    notes = depth_notes(needed, params.bit_depth)
    if len(tried) < len(deep) and not params.bit_depth:
        notes.append(f"The bit depth is that of {len(tried):,} of {len(deep):,} images. A run reads them all.")

    readable = [image for image in listing.files if image not in reasons]
    lost = [(image.path, reasons[image]) for image in listing.files if image in reasons]
    skipped = [SkippedFile(path=path, reason=reason) for path, reason in (*listing.stray.items(), *lost)]
    check_readable(listing, readable, skipped, params.max_skipped)
    left = listing.with_files(readable)
    left.check_sizes()
    left.check_splits(params.split_names)
    return Survey(left, skipped, depth_of_data(needed.values(), params.bit_depth) if deep else None, notes)


def _some(deep: list[ListedImage]) -> list[ListedImage]:
    """Spread evenly, and as many as can be decoded in a moment."""
    sizes = {file: stamp.size for file in {image.file for image in deep} if (stamp := stamp_of(file))}
    step = -(-sum(sizes.values()) // _DEEP_BYTES)
    return deep[:: max(1, min(step, len(deep) // _LEAST_DEEP))]


def by_class(images: Sequence[ListedImage]) -> dict[str, list[ListedImage]]:
    found = defaultdict(list)
    for image in images:
        found[image.label].append(image)
    return dict(sorted(found.items()))


def check_each_class_opens(listing: Listing) -> None:
    """Data of a kind that cannot be read is refused before any model is fetched. This opens one file of each class."""
    for label, images in by_class([image for image in listing.files if not image.cell]).items():
        lost = []
        for image in images:
            try:
                is_deep(image.file)
                break
            except UnreadableImage as error:
                lost.append(SkippedFile(path=image.path, reason=error.reason))
        else:
            raise unreadable_class(label, lost[0])
