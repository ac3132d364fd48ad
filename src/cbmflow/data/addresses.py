"""The address of an archive. Its query, user and password are private, whatever they look like."""

import re
from urllib.parse import urlsplit

from cbmflow.errors import UserError

_PARTS = re.compile(r"(?P<scheme>[^/]*//)(?P<user>[^/?#]*@)?(?P<place>[^?#]*)\??(?P<query>[^#]*)")
_MARK = "<private"
"""No real address has it, as a URL cannot hold a plain '<'."""


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError("The address of the data must be as in https://example.org/photos.zip. Or give a local copy.")


def lacks_private_part(url: str) -> bool:
    """Whether it is a name that `public_name` gave, or is made from one. Such an address must not be fetched."""
    return _MARK in url


def public_name(url: str, label: str = "") -> str:
    """What may be shown of an address. A mark with the `label` takes the place of any private part."""
    parts = _PARTS.match(url)
    assert parts
    name = parts["scheme"] + parts["place"]
    if not parts["user"] and not parts["query"]:
        return without_fragment(url)
    if not parts["user"] and re.fullmatch(rf"{_MARK}(-[0-9a-f]+)?>", parts["query"]):
        return without_fragment(url)
    return f"{name}?{_MARK}-{label}>" if label else f"{name}?{_MARK}>"


def without_fragment(url: str) -> str:
    """All that a server is sent."""
    return url.partition("#")[0]
