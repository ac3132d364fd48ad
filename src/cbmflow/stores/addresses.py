"""The whole addresses that a workspace's settings name, in a file that only their owner can read."""

import json
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cbmflow import files
from cbmflow.data.addresses import check_url, is_url, lacks_private_part, public_name, without_fragment
from cbmflow.errors import UserError, check_format

FORMAT = 1
_COMMANDS = {"data.path": "cbmflow run 'URL'", "schedule.audit_data": "cbmflow schedule --audit-data 'URL'"}
"""The settings that may be an address, each with the command that sets it."""


def _addresses_in(tree: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The section and key of each address in a tree of settings."""
    for setting in _COMMANDS:
        section, _, key = setting.partition(".")
        if isinstance(values := tree.get(section), dict) and is_url(str(values.get(key))):
            yield values, key


class Addresses:
    """A name is random, so it tells nothing of its address, and it never comes to stand for another."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _read(self) -> dict[str, str]:
        if not self.path.exists():
            return {}
        try:
            stored = json.loads(self.path.read_bytes())
            check_format(stored["format"], FORMAT, str(self.path))
            return dict(stored["addresses"])
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{self.path} is damaged. Delete it, and give the data's whole address again.") from None

    def has(self, url: str) -> bool:
        """Whether it is whole, or is the name of one that is kept here."""
        return not lacks_private_part(self._looked_up(url))

    def _looked_up(self, url: str) -> str:
        return self._read().get(without_fragment(url), url) if lacks_private_part(url) else url

    def whole(self, url: str, setting: str) -> str:
        """The address to fetch, for a `url` that may be a name."""
        check_url(url)
        if not self.has(url):
            raise UserError(
                f"This workspace lacks the private part of {public_name(url)}, which git does not carry. Give the "
                f"whole address once, as in: {_COMMANDS[setting]}"
            )
        return without_fragment(self._looked_up(url))

    def name_of(self, url: str) -> str:
        """One that is not kept here gets a name that stands for no address."""
        if public_name(url) == without_fragment(url):
            return public_name(url)
        names = {whole: name for name, whole in self._read().items()}
        return names.get(without_fragment(url), public_name(url))

    def hide(self, tree: Mapping[str, Any]) -> bool:
        """Put names in the place of the addresses in a tree of settings, and say whether that changed it."""
        changed = False
        for section, key in _addresses_in(tree):
            if (name := self.name_of(section[key])) != section[key]:
                section[key], changed = name, True
        return changed

    def hidden(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The same for settings by dotted key."""
        urls = {key: value for key in _COMMANDS if is_url(value := str(settings.get(key)))}
        return dict(settings) | {key: self.name_of(url) for key, url in urls.items()}

    def keep(self, tree: Mapping[str, Any]) -> None:
        """Give a name to each address in a tree of settings that needs one. The caller keeps other writers out."""
        for section, key in _addresses_in(tree):
            url = without_fragment(section[key])
            if public_name(url) != url and url not in (known := self._read()).values():
                known[public_name(url, secrets.token_hex(8))] = url
                files.write(self.path, files.json_bytes({"format": FORMAT, "addresses": known}), private=True)
