"""A private copy of the user's images, named by content. Every later step reads this copy, never the live folder."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

from cbmflow import files, limits
from cbmflow.data.dataset import SkippedFile
from cbmflow.data.decode import UnreadableImage, decode, has_thumbnail, needed_depth
from cbmflow.data.known import KnownFiles
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import THUMBNAIL_FROM, signature
from cbmflow.data.listing import ListedImage, Listing
from cbmflow.data.splits import HashedImage
from cbmflow.data.unsupported import UNKNOWN_FORMAT, conversion_for
from cbmflow.data.walking import DOCUMENT_SUFFIXES, IMAGE_SUFFIXES
from cbmflow.errors import UserError
from cbmflow.matrices import spans

READ_ERROR = "read error"
EMPTY_ROW = "its row holds no image bytes"
_LISTED = 10
_WORTH_A_THREAD = 8192
"""In bytes. On smaller files, threads mostly wait for each other."""


def batches(images: list[ListedImage]) -> Iterator[Sequence[tuple[ListedImage, bytes | None]]]:
    """Each image, with its bytes if they lie in a table."""
    if not any(found.cell for found in images):
        yield from ([(found, None) for found in images[some]] for some in spans(len(images), 1024))
        return

    from cbmflow.data.readers.parquet_rows import contents

    for _, together in groupby(images, key=lambda found: found.location):
        yield from contents(list(together))


class Snapshot:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"

    def file(self, sha256: str) -> Path:
        return self.root / _place(sha256)

    def take(
        self, listing: Listing, ledger: Ledger, tick: Callable[[], object], known: KnownFiles | None = None
    ) -> tuple[list[HashedImage], list[SkippedFile]]:
        """Hash and copy every readable image but the `known`. The bytes that are hashed are those that are copied."""
        results = {found: result for found in listing.files if known and (result := self._recall(found, ledger, known))}
        for _ in results:
            tick()

        def take(pair: tuple[ListedImage, bytes | None]) -> tuple[ListedImage, HashedImage | SkippedFile]:
            return pair[0], self._take(*pair, ledger, known)

        with ThreadPoolExecutor(4) as pool:
            for batch in batches([found for found in listing.files if found not in results]):
                size = sum(len(data) if data else _size(listing, found) for found, data in batch)
                for found, taken in pool.map(take, batch) if size > _WORTH_A_THREAD * len(batch) else map(take, batch):
                    results[found] = taken
                    tick()
        ordered = [results[found] for found in listing.files]
        skipped = [SkippedFile(path=path, reason=reason) for path, reason in listing.stray.items()]
        return [r for r in ordered if isinstance(r, HashedImage)], skipped + [
            r for r in ordered if isinstance(r, SkippedFile)
        ]

    def _recall(self, found: ListedImage, ledger: Ledger, known: KnownFiles) -> HashedImage | SkippedFile | None:
        match finding := known.recall(found):
            case [reason]:
                result: HashedImage | SkippedFile = SkippedFile(path=found.path, reason=reason)
            case [sha256, copy] if sha256 in ledger.entries and copy == files.stamp(f"{self.root}/{_place(sha256)}"):
                result = _hashed(found, sha256, ledger.entries[sha256].signature, None)
            case [sha256, copy, depth, likeness] if copy == files.stamp(f"{self.root}/{_place(sha256)}"):
                result = _hashed(found, sha256, bytes.fromhex(likeness), int(depth))
            case _:
                return None
        known.remember(found, finding)
        return result

    def _take(
        self, found: ListedImage, stored: bytes | None, ledger: Ledger, known: KnownFiles | None
    ) -> HashedImage | SkippedFile:
        if found.cell and not stored:
            return SkippedFile(path=found.path, reason=EMPTY_ROW)
        try:
            file = found.file
            if (len(stored) if stored else file.stat().st_size) > limits.IMAGE_BYTES:
                return SkippedFile(path=found.path, reason=f"larger than {limits.size(limits.IMAGE_BYTES)}")
            data = stored or file.read_bytes()
            sha256, depth = files.sha256(data), needed_depth(data)
            # An earlier release may have checked only a HEIC file's thumbnail, or seen a deep image as black.
            if sha256 in ledger.entries and not depth and not has_thumbnail(data):
                likeness = ledger.entries[sha256].signature
            else:
                likeness = signature(decode(data, least_side=THUMBNAIL_FROM))
        except UnreadableImage as error:
            if known:
                known.remember(found, [error.reason])
            return SkippedFile(path=found.path, reason=error.reason)
        except (FileNotFoundError, PermissionError) as error:
            return SkippedFile(path=found.path, reason=str(error.strerror))
        except OSError as error:
            return SkippedFile(path=found.path, reason=f"{READ_ERROR}: {error.strerror}")
        files.write(copy := self.file(sha256), data)
        if known:
            known.remember(found, [sha256, files.stamp(copy), *([str(depth), likeness.hex()] if depth else [])])
        return _hashed(found, sha256, likeness, depth)

    def keep_only(self, hashes: Iterable[str]) -> None:
        wanted = set(hashes)
        for name in files.names_in(self.root):
            is_wanted = (sha256 := name.rpartition("/")[2]) in wanted and name == _place(sha256)
            if not is_wanted and (name.startswith("images/") or name.endswith(files.PARTIAL)):
                (self.root / name).unlink()

    def stamp(self) -> str:
        return files.tree_stamp(self.root)


def _hashed(found: ListedImage, sha256: str, likeness: bytes, depth: int | None) -> HashedImage:
    return HashedImage(found.path, found.label, sys.intern(sha256), likeness, found.split, found.cohort, depth)


def _size(listing: Listing, found: ListedImage) -> int:
    return stamp.size if (stamp := listing.stamps[found.location]) else 0


def _place(sha256: str) -> str:
    return f"images/{sha256[:2]}/{sha256}"


def unreadable_class(label: str, example: SkippedFile) -> UserError:
    fix = conversion_for(example.reason) or "Give it JPEG or PNG files, or take it out of the data."
    return UserError(f"Class '{label}' has no readable image ({example.path}: {example.reason}). {fix}")


def check_readable(
    listing: Listing, seen: Sequence[HashedImage | ListedImage], skipped: Sequence[SkippedFile], most: float
) -> None:
    """`most` is the share of the files that may be lost."""
    for label in sorted(set(listing.classes) - {image.label for image in seen}):
        paths = {found.path for found in listing.files if found.label == label}
        raise unreadable_class(label, next(entry for entry in skipped if entry.path in paths))
    if not skipped and not listing.missing:
        return
    photos = {name for image in seen for name in (image.path, image.path.rpartition(".")[0])}

    def is_metadata(entry: SkippedFile) -> bool:
        """A document, or a sidecar such as 1.xmp or 1.jpg.json beside 1.jpg. No photo is lost with it."""
        stem, _, suffix = entry.path.rpartition(".")
        if entry.reason == UNKNOWN_FORMAT and f".{suffix.lower()}" in DOCUMENT_SUFFIXES:
            return True
        return stem in photos and f".{suffix.lower()}" not in IMAGE_SUFFIXES

    unread = [entry for entry in skipped if entry.path not in listing.stray and not is_metadata(entry)]
    if (lost := len(unread) + listing.missing) > most * (total := lost + len(seen)):
        conversions = sorted({advice for entry in unread if (advice := conversion_for(entry.reason))})
        raise UserError(
            f"{lost} of {total} files ({lost / total:.0%}) cannot be read, and data.max_skipped allows {most:.0%}. "
            "Repair or remove them, or raise that setting to train without them. Among them:"
            + "".join(f"\n  {entry.path}: {entry.reason}" for entry in unread[:_LISTED])
            + "".join(f"\n{advice}" for advice in conversions)
        )


class ImageFiles:
    """Finds an image by its content hash: among those `elsewhere`, or else in a snapshot."""

    key = "images"
    """As the argument of a cached step: where an image lies changes no result."""

    def __init__(self, snapshot: Snapshot, *elsewhere: Mapping[str, Path]) -> None:
        self._snapshot, self._elsewhere = snapshot, elsewhere

    def file(self, sha256: str) -> Path:
        for paths in self._elsewhere:
            if path := paths.get(sha256):
                return path
        return self._snapshot.file(sha256)
