"""Unpack zip and tar archives. Only plain files are ever made, so no name or link can lead outside the folder."""

import lzma
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from gzip import BadGzipFile
from pathlib import Path
from typing import IO, Any, Self

from cbmflow import limits
from cbmflow.data.listing import printable
from cbmflow.data.sheets import is_table
from cbmflow.data.walking import is_clutter
from cbmflow.errors import UserError

_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_BLOCK = 4096
"""What the smallest file costs on disk."""
_LINK_DEPTH = 40
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, BadGzipFile, EOFError, zlib.error, lzma.LZMAError, UnicodeError)


class _Refused(Exception):
    pass


def is_archive(path: Path) -> bool:
    if not path.is_file() or is_table(path):
        return False
    with path.open("rb") as file:
        start = file.read(512)
    return path.name.lower().endswith(_SUFFIXES) or start.startswith(b"PK\x03\x04") or start[257:262] == b"ustar"


def unpack(archive: Path, folder: Path, name: str) -> None:
    """Into an empty `folder`. `name` is what the user calls the archive."""
    writer = _Writer(folder, archive.stat().st_size)
    try:
        with archive.open("rb") as file:
            read = _unzip if file.read(2) == b"PK" and zipfile.is_zipfile(file) else _untar
            file.seek(0)
            read(file, writer)
        writer.copy_links()
    except _Refused as error:
        raise UserError(f"{name} {error}") from None
    except NotImplementedError:
        raise UserError(f"{name} is compressed in a way that Python lacks. Unpack it, and give the folder.") from None
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault; bzip2 reports damage without a number
            raise
        raise UserError(
            f"{name} is damaged, cut short, or no zip or tar archive. Copy or download it again; an address must be "
            "whole, and lead to the file itself, not to a page about it."
        ) from None


def _unzip(file: IO[bytes], writer: "_Writer") -> None:
    with zipfile.ZipFile(file) as archive:
        writer.reserve(sum(max(info.file_size, _BLOCK) for info in archive.infolist()))
        for info in archive.infolist():
            if info.flag_bits & _ENCRYPTED:
                raise _Refused("has a password. Unpack it, and give the folder.")
            name = info.filename.replace("\\", "/")  # as PowerShell writes them
            if not info.flag_bits & _UTF8_NAME:
                with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
                    name = name.encode("cp437").decode()
            if stat.S_ISLNK(info.external_attr >> 16):
                with archive.open(info) as link:
                    target = posixpath.join(posixpath.dirname(name), link.read(_BLOCK).decode())
                writer.link(name, target)
            elif not name.endswith("/"):
                writer.write(name, partial(archive.open, info))


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile takes a damaged or missing header for the end, and the images after it would be lost unnoticed."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None


def _untar(file: IO[bytes], writer: "_Writer") -> None:
    with tarfile.open(fileobj=file, tarinfo=_Header) as archive:
        for info in archive:
            writer.reserve(max(info.size, _BLOCK))
            if info.issym() or info.islnk():
                start = posixpath.dirname(info.name) if info.issym() else ""
                writer.link(info.name, posixpath.join(start, info.linkname))
            elif info.isfile():
                writer.write(info.name, partial(archive.extractfile, info))
        archive.fileobj.read(2**20)  # the checksum of a compressed one lies at its very end


def _place(name: str) -> str | None:
    """Where a member goes within the folder. None for clutter."""
    place = posixpath.normpath(name)
    if re.match(r"/|[A-Za-z]:/", place) or ".." in re.split(r"[\\/]", name):
        raise _Refused(f"holds '{printable(name)}', which lies outside it. Pack the folder from its parent.")
    return None if any(map(is_clutter, place.split("/"))) else place


class _Writer:
    def __init__(self, folder: Path, packed: int) -> None:
        self._folder, self._packed, self._free, self._reserved = folder, packed, shutil.disk_usage(folder).free, 0
        self._links: dict[str, str] = {}

    def reserve(self, size: int) -> None:
        """Sizes are as the headers give them, and neither library reads past that."""
        self._reserved += size
        if self._reserved > limits.UNPACKED_BYTES:
            problem = (
                f"the limit is {limits.size(limits.UNPACKED_BYTES)}. If it is sound, unpack it and give the folder"
            )
        elif self._reserved > max(limits.ANY_EXPANSION_BYTES, limits.EXPANSION * self._packed):
            problem = (
                f"the limit is {limits.EXPANSION} times its own size. If it is sound, unpack it and give the folder"
            )
        elif self._reserved > self._free:
            problem = f"the disk has {limits.size(self._free)} free. Free some, or unpack it elsewhere"
        else:
            return
        raise _Refused(f"unpacks to {limits.size(self._reserved)} or more, and {problem}.")

    def write(self, name: str, content: Callable[[], Any]) -> None:
        if place := _place(name):
            with content() as source, self._created(place) as target:
                shutil.copyfileobj(source, target)

    def link(self, name: str, target: str) -> None:
        """`target` is from the top of the archive."""
        if place := _place(name):
            self._links[place] = posixpath.normpath(target)

    def _created(self, name: str) -> IO[bytes]:
        try:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            return (self._folder / name).open("wb")
        except OSError as error:
            raise _Refused(f"holds '{printable(name):.200}', which cannot be unpacked: {error.strerror}.") from None

    def copy_links(self) -> None:
        for name, target in self._links.items():
            for _ in range(_LINK_DEPTH):
                target = self._links.get(target, target)
            if target.startswith(("/", "../")) or not (file := self._folder / target).is_file():
                raise _Refused(
                    f"holds the link '{printable(name)}', which leads to no file inside it. Pack the files themselves, "
                    "as tar -h does."
                )
            self.reserve(file.stat().st_size)
            self.write(name, partial(file.open, "rb"))
