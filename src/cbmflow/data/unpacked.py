"""The contents of one archive, kept for as long as that archive stays the same."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cbmflow import files
from cbmflow.data.addresses import public_name
from cbmflow.data.download import Unreachable, download
from cbmflow.data.listing import printable, stamp_of
from cbmflow.data.unpacking import is_archive, unpack
from cbmflow.logs import log

Origin = Path | str
"""Where data comes from: a path, or the whole address of an archive."""


def is_packed(origin: Origin) -> bool:
    return isinstance(origin, str) or is_archive(origin)


def name_of(origin: Origin) -> str:
    return public_name(origin) if isinstance(origin, str) else printable(str(origin))


class UnpackedArchive:
    """`home` is its own, and only the holder of the workspace's lock may use it."""

    def __init__(self, home: Path) -> None:
        self.home, self.folder, self._note = home, home / "files", home / "note.json"

    def update(self, origin: Origin) -> None:
        name, key = name_of(origin), files.sha256(os.fsencode(origin))  # addresses may share a name
        held = self._held(key)
        files.write(self.home / ".gitignore", b"*\n")
        with tempfile.TemporaryDirectory(files.PARTIAL, ".", self.home) as scratch:
            archive, folder = Path(scratch, "archive") if isinstance(origin, str) else origin, Path(scratch, "files")
            try:
                version = download(origin, archive, held) if isinstance(origin, str) else files.digest(stamp_of(origin))
            except Unreachable:
                if not held:
                    raise
                log.warning("%s cannot be reached, so the copy that was last downloaded is used.", name)
                return
            if version == held:
                return
            log.info("Unpacking %s", name)
            folder.mkdir()
            unpack(archive, folder, name)
            files.remove(self.folder)
            folder.rename(self.folder)
        note = {"origin": key, "version": version, "stamp": files.tree_stamp(self.folder)}
        files.write(self._note, files.json_bytes(note), private=True)  # a short password can be found from its hash

    def _held(self, key: str) -> str | None:
        """The version of that archive which is here, whole."""
        with suppress(OSError, ValueError, KeyError):
            note = json.loads(self._note.read_bytes())
            if note["origin"] == key and self.folder.exists() and note["stamp"] == files.tree_stamp(self.folder):
                return note["version"]
        return None
