"""Fetch an archive from its address, and keep any secret in that address out of what is stored and shown."""

import re
import shutil
from netrc import NetrcParseError
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

from cbmflow import files, limits
from cbmflow.errors import CbmflowError, UserError

# A parameter of a query, by its name or by a value that nobody could guess.
_SECRET = re.compile(
    r"(x-(amz|goog)-[^=]*|[^=]*(sig|signature|token|key|key-?(pair-)?id|secret|pass|password|pwd|auth|authorization"
    r"|access|credentials?|session|jwt|hmac|policy|expires|code))=.*|.*([a-z\d%+]{16}|[\da-f-]{32}).*",
    re.IGNORECASE,
)
_SECONDS = 60


class Unreachable(CbmflowError):
    pass


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


def public(url: str) -> str:
    """Without a user and password, and without any part of its query that may be a signature or a token."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError("The address of the data must be as in https://example.org/photos.zip. Or give a local copy.")
    query = parts.query.split("&")
    kept = [parameter for parameter in query if not _SECRET.fullmatch(parameter)]
    if kept == query and "@" not in parts.netloc:
        return url.partition("#")[0]
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "&".join(kept), ""))


def download(url: str, file: Path, held: str | None) -> str:
    """Return the version that the server has now. `file` is written unless the server shows that to be `held`."""
    import httpx

    from cbmflow.progress import progress

    name, passwords = public(url), Path.home() / ".netrc"
    try:
        with httpx.stream(
            "GET",
            url,
            headers={"Accept-Encoding": "identity"},
            auth=httpx.NetRCAuth(str(passwords)) if passwords.is_file() and "@" not in urlsplit(url).netloc else None,
            follow_redirects=True,
            timeout=_SECONDS,
        ) as response:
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
            f"The server refused {name} (HTTP {status}). A password or signature in an address is never saved, so give "
            "the whole address again, or put the password in ~/.netrc."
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
