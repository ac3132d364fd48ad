"""An archive is unpacked, and the other readers then take what it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cbmflow.data.listing import SPLIT_NAMES
from cbmflow.data.sheets import is_list_or_table
from cbmflow.data.unpacked import Origin, UnpackedArchive, is_packed, name_of
from cbmflow.data.walking import children
from cbmflow.errors import Remedy, UnclearData, UserError
from cbmflow.params import DataParams


@contextmanager
def opened(
    origin: Origin, params: DataParams, unpacked: UnpackedArchive, training: bool = True
) -> Iterator[tuple[Path, Path | None]]:
    """The data as a path and, if it comes from an archive, the folder that it must stay within."""
    if not is_packed(origin):
        yield Path(origin), None
        return
    unpacked.update(origin)
    top = unpacked.folder

    def in_archive(remedy: Remedy) -> Remedy:
        inside = {"inside": remedy.data.relative_to(top).as_posix()} if remedy.data else {}
        return replace(remedy, settings={**inside, **remedy.settings}, data=None)

    try:
        yield _inside(top, params.inside, training), top.resolve()
    except UnclearData as error:
        cause = error.cause.replace(str(top), name_of(origin))
        raise UnclearData(cause, *map(in_archive, error.remedies)) from None
    except UserError as error:
        message = str(error).replace(str(top), name_of(origin))
        raise UserError(f"{message} To change its files, unpack the archive yourself.") from None


def _inside(top: Path, inside: str | None, training: bool) -> Path:
    """An archive of new images need not have what data.inside names."""
    for start in (top, _unwrapped(top)) if inside else ():
        path = start / str(inside).replace("\\", "/")
        if path.exists() and path.resolve().is_relative_to(top.resolve()):
            return path
    if inside and training:
        raise UnclearData(
            f"{top} holds no '{inside}', which data.inside names.", Remedy("all of it is meant", {"inside": "null"})
        )
    return _unwrapped(top)


def _unwrapped(folder: Path) -> Path:
    """Down through folders that hold just one other and no table, unless that is a split, or holds just images."""
    entries = children(folder)
    inner = [entry for entry in entries if entry.is_dir()]
    if len(inner) != 1 or inner[0].name.lower() in SPLIT_NAMES:
        return folder
    if any(is_list_or_table(entry) or entry.suffix.lower() == ".parquet" for entry in entries):
        return folder
    holds_more = any(entry.is_dir() or is_list_or_table(entry) for entry in children(inner[0]))
    return _unwrapped(inner[0]) if holds_more else folder
