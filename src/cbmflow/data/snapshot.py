"""A private copy of the user's images, named by content. Every later step reads this copy, never the live folder."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby
from pathlib import Path

from cbmflow import files
from cbmflow.data.dataset import Skipped
from cbmflow.data.decode import UnreadableImage, decode
from cbmflow.data.known import KnownFiles
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import signature
from cbmflow.data.listing import Found, Listing
from cbmflow.data.splits import Seen
from cbmflow.errors import UserError
from cbmflow.matrices import spans

MAX_FILE_BYTES = 512 * 2**20
READ_ERROR = "read error"
THUMBNAIL_FROM = 336


def _batches(images: list[Found]) -> Iterator[Sequence[tuple[Found, bytes | None]]]:
    """Each image, with its bytes if they lie in a table."""
    if not any(found.cell for found in images):
        yield from ([(found, None) for found in images[some]] for some in spans(len(images), 1024))
        return

    from cbmflow.data.parquet import contents

    for _, together in groupby(images, key=lambda found: found.file):
        yield from contents(list(together))


def _stamp(path: str | Path) -> str:
    try:
        stat = os.stat(path)  # noqa: PTH116 - making a Path of each costs more than the call
    except FileNotFoundError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns}"


class Snapshot:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"

    def file(self, sha256: str) -> Path:
        return self.root / _place(sha256)

    def take(
        self, listing: Listing, ledger: Ledger, tick: Callable[[], object], known: KnownFiles | None = None
    ) -> tuple[list[Seen], list[Skipped]]:
        """Hash and copy every readable image but the `known`. The bytes that are hashed are those that are copied."""
        results = {found: result for found in listing.files if known and (result := self._recall(found, ledger, known))}
        for _ in results:
            tick()

        def take(pair: tuple[Found, bytes | None]) -> tuple[Found, Seen | Skipped]:
            return pair[0], self._take(*pair, ledger, known)

        with ThreadPoolExecutor(4) as pool:
            batches = _batches([found for found in listing.files if found not in results])
            for found, taken in chain.from_iterable(pool.map(take, batch) for batch in batches):
                results[found] = taken
                tick()
        ordered = [results[found] for found in listing.files]
        skipped = [Skipped(path=path, reason=reason) for path, reason in listing.stray.items()]
        return [r for r in ordered if isinstance(r, Seen)], skipped + [r for r in ordered if isinstance(r, Skipped)]

    def _recall(self, found: Found, ledger: Ledger, known: KnownFiles) -> Seen | Skipped | None:
        match finding := known.recall(found):
            case [reason]:
                result: Seen | Skipped = Skipped(path=found.path, reason=reason)
            case [sha256, copy] if sha256 in ledger.entries and copy == _stamp(f"{self.root}/{_place(sha256)}"):
                result = Seen(found.path, found.label, sha256, ledger.entries[sha256].signature, found.split)
            case _:
                return None
        known.remember(found, finding)
        return result

    def _take(self, found: Found, stored: bytes | None, ledger: Ledger, known: KnownFiles | None) -> Seen | Skipped:
        if found.cell and not stored:
            return Skipped(path=found.path, reason="its row holds no image bytes")
        try:
            if (len(stored) if stored else found.file.stat().st_size) > MAX_FILE_BYTES:
                return Skipped(path=found.path, reason=f"larger than {MAX_FILE_BYTES >> 20} MB")
            data = stored or found.file.read_bytes()
            sha256 = files.sha256(data)
            entry = ledger.entries.get(sha256)
            likeness = entry.signature if entry else signature(decode(data, least_side=THUMBNAIL_FROM))
        except UnreadableImage as error:
            if known:
                known.remember(found, [error.reason])
            return Skipped(path=found.path, reason=error.reason)
        except (FileNotFoundError, PermissionError) as error:
            return Skipped(path=found.path, reason=str(error.strerror))
        except OSError as error:
            return Skipped(path=found.path, reason=f"{READ_ERROR}: {error.strerror}")
        files.write(copy := self.file(sha256), data)
        if known:
            known.remember(found, [sha256, _stamp(copy)])
        return Seen(found.path, found.label, sha256, likeness, found.split)

    def keep_only(self, hashes: Iterable[str]) -> None:
        wanted = set(map(_place, hashes))
        for name in self._names():
            if name not in wanted and (name.startswith("images/") or name.endswith(files.PARTIAL)):
                (self.root / name).unlink()

    def stamp(self) -> str:
        """Changes when a file is added, removed or written to."""
        return files.digest([(name, _stamp(f"{self.root}/{name}")) for name in self._names()])

    def _names(self) -> list[str]:
        start = len(str(self.root)) + 1
        return sorted(f"{folder}/{name}"[start:] for folder, _, names in os.walk(self.root) for name in names)


def _place(sha256: str) -> str:
    return f"images/{sha256[:2]}/{sha256}"


def check_readable(listing: Listing, seen: Sequence[Seen], skipped: Sequence[Skipped]) -> None:
    for label in sorted(set(listing.classes) - {image.label for image in seen}):
        paths = {found.path for found in listing.files if found.label == label}
        example = next(entry for entry in skipped if entry.path in paths)
        raise UserError(
            f"Class '{label}' has no readable image ({example.path}: {example.reason}). Give it JPEG or PNG files, or "
            "move its folder out of the data."
        )


class ImageFiles:
    """Finds an image by its content hash: among those `elsewhere`, or else in a snapshot."""

    key = "images"
    """As the argument of a cached step: where an image lies changes no result."""

    def __init__(self, snapshot: Snapshot, elsewhere: Mapping[str, Path] | None = None) -> None:
        self._snapshot, self._elsewhere = snapshot, elsewhere or {}

    def file(self, sha256: str) -> Path:
        return self._elsewhere.get(sha256) or self._snapshot.file(sha256)
