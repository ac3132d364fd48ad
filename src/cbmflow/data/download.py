"""Fetch an archive from its address."""

import shutil
from netrc import NetrcParseError
from pathlib import Path
from urllib.parse import urlsplit

from cbmflow import files, limits, logs
from cbmflow.data.addresses import public_name
from cbmflow.errors import CbmflowError, UserError

_SECONDS = 60


class Unreachable(CbmflowError):
    pass


def download(url: str, file: Path, held: str | None) -> str:
    """Return the version that the server has now. `file` is written unless the server shows that to be `held`."""
    import httpx

    from cbmflow.progress import progress

    name, passwords = public_name(url), Path.home() / ".netrc"
    try:
        auth = httpx.NetRCAuth(str(passwords)) if passwords.is_file() and "@" not in urlsplit(url).netloc else None
        plain = {"Accept-Encoding": "identity"}
        with (
            logs.without_requests(),
            httpx.stream("GET", url, headers=plain, auth=auth, follow_redirects=True, timeout=_SECONDS) as response,
        ):
            _check_status(name, response.status_code)
            headers, size = response.headers, int(response.headers.get("content-length", 0))
            # A time counts in seconds, so a file that is less than one old could change again unnoticed.
            modified = None if headers.get("last-modified") == headers.get("date") else headers.get("last-modified")
            version = (headers.get("etag") or modified) and files.digest(headers.get("etag"), modified, size)
            if version and version == held:
                return version
            room = min(limits.UNPACKED_BYTES, shutil.disk_usage(file.parent).free)
            _check_room(name, size, room)
            with file.open("wb") as out, progress("downloaded", size or None, "B") as bar:
                for chunk in response.iter_bytes():
                    bar.update(out.write(chunk))
                    _check_room(name, out.tell(), room)
    except NetrcParseError as error:
        raise UserError(f"Line {error.lineno} of {passwords} cannot be read. Correct it.") from None
    except (httpx.InvalidURL, httpx.HTTPError) as error:  # its own text may quote the whole address
        raise Unreachable(
            f"Cannot download {name} ({type(error).__name__}). Check the address and the network, or give a local copy."
        ) from None
    return version or files.file_sha256(file)


def _check_status(name: str, status: int) -> None:
    if status in (401, 403):
        raise UserError(
            f"The server refused {name} (HTTP {status}). Its password or signature may be missing, wrong or expired. "
            "Give the whole address with a valid one, in quotes, or put the password in ~/.netrc."
        )
    if status != 200:
        kind = UserError if status < 500 else CbmflowError
        raise kind(f"The server did not send {name} (HTTP {status}). Check the address, or try again later.")


def _check_room(name: str, size: int, room: int) -> None:
    if size > room:
        raise UserError(
            f"{name} holds {limits.size(size)} or more, and there is room for {limits.size(room)}. Unpack it "
            "elsewhere, and give the folder."
        )
