"""A private copy of the user's images, named by content. Every later step reads this copy, never the live folder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby
from pathlib import Path

from cbmflow import files
from cbmflow.data.dataset import Skipped
from cbmflow.data.decode import UnreadableImage, decode
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import signature
from cbmflow.data.listing import Found, Listing
from cbmflow.data.splits import Seen
from cbmflow.errors import UserError

MAX_FILE_BYTES = 512 * 2**20
READ_ERROR = "read error"
_THUMBNAIL_FROM = 336


def _batches(listing: Listing) -> Iterator[Sequence[tuple[Found, bytes | None]]]:
    """Each image, with its bytes if they lie in a table."""
    if not listing.files[0].cell:
        yield [(found, None) for found in listing.files]
        return

    from cbmflow.data.parquet import contents

    for _, images in groupby(listing.files, key=lambda found: found.file):
        yield from contents(list(images))


class Snapshot:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"

    def file(self, sha256: str) -> Path:
        return self.root / "images" / sha256[:2] / sha256

    def take(self, listing: Listing, ledger: Ledger, tick: Callable[[], object]) -> tuple[list[Seen], list[Skipped]]:
        """Hash and copy every readable image. The bytes that are hashed are the bytes that are copied."""
        seen = []
        skipped = [Skipped(path=path, reason=reason) for path, reason in listing.stray.items()]
        with ThreadPoolExecutor(4) as pool:
            results = (
                pool.map(lambda pair: self._take(pair[0], pair[1], ledger), batch) for batch in _batches(listing)
            )
            for result in chain.from_iterable(results):
                if isinstance(result, Seen):
                    seen.append(result)
                else:
                    skipped.append(result)
                tick()
        return seen, skipped

    def _take(self, found: Found, stored: bytes | None, ledger: Ledger) -> Seen | Skipped:
        if found.cell and not stored:
            return Skipped(path=found.path, reason="its row holds no image bytes")
        try:
            if (len(stored) if stored else found.file.stat().st_size) > MAX_FILE_BYTES:
                return Skipped(path=found.path, reason=f"larger than {MAX_FILE_BYTES >> 20} MB")
            data = stored or found.file.read_bytes()
            sha256 = files.sha256(data)
            known = ledger.entries.get(sha256)
            likeness = known.signature if known else signature(decode(data, least_side=_THUMBNAIL_FROM))
        except UnreadableImage as error:
            return Skipped(path=found.path, reason=error.reason)
        except (FileNotFoundError, PermissionError) as error:
            return Skipped(path=found.path, reason=str(error.strerror))
        except OSError as error:
            return Skipped(path=found.path, reason=f"{READ_ERROR}: {error.strerror}")
        files.write(self.file(sha256), data)
        return Seen(found.path, found.label, sha256, likeness, found.split)

    def keep_only(self, hashes: Iterable[str]) -> None:
        wanted = {self.file(sha256) for sha256 in hashes}
        for file in self._files():
            if file not in wanted:
                file.unlink()

    def stamp(self) -> str:
        """Changes when a copy is added, removed or written to."""
        return files.digest([(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in self._files()])

    def _files(self) -> list[Path]:
        return sorted(self.root.glob("images/*/*"))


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
