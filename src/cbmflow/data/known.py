"""What was found in each data file when it was last read, so that an unchanged file is not read again."""

import json
import time
from contextlib import suppress
from pathlib import Path

from cbmflow import files
from cbmflow.data.listing import ListedImage, Listing

_SECOND = 10**9


class KnownFiles:
    """A finding holds while its file's stamp does. `reader` names the code, as a later one may read more formats."""

    def __init__(self, path: Path, listing: Listing, reader: str) -> None:
        self._path, self._stamps, self._reader = path, listing.stamps, reader
        self._before: dict[str, list[str]] = {}
        self._now: dict[str, list[str]] = {}
        with suppress(OSError, ValueError, KeyError):
            self._before = json.loads(path.read_bytes())[reader]
        _outwait_the_clock(max((stamp.changed for stamp in self._stamps.values() if stamp), default=0))

    def _key(self, found: ListedImage) -> str:
        return f"{found.path} {found.cell} {tuple(self._stamps[found.location] or ())}"

    def recall(self, found: ListedImage) -> list[str] | None:
        return self._before.pop(self._key(found), None)

    def remember(self, found: ListedImage, finding: list[str]) -> None:
        if self._stamps[found.location]:
            self._now[self._key(found)] = finding

    def save(self) -> None:
        """It then knows nothing more."""
        files.write(self._path, json.dumps({self._reader: self._now}).encode())
        self._before, self._now = {}, {}


def _outwait_the_clock(changed: int) -> None:
    """Two writes within one tick of the file system's clock leave one stamp, so read only once that tick is over."""
    tick = 0.02 if changed % _SECOND else 2.02
    time.sleep(min(tick, max(0, changed / _SECOND + tick - time.time())))
