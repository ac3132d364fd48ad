"""Name each image's group of copies. The groups follow from the images and the setting; the ledger only lends names."""

from collections import defaultdict
from collections.abc import Mapping

from cbmflow.data.copies import copies_among
from cbmflow.data.details import Details
from cbmflow.data.ledger import Ledger


def group_copies(
    signatures: Mapping[str, bytes], ledger: Ledger, details: Details, similar: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """By content hash: each image's group, and the ledger's entry for it or for a copy of it that is gone."""
    pictures = copies_among(signatures, details) if similar else []
    alone = signatures.keys() - {sha256 for picture in pictures for sha256 in picture}
    origin = {sha256: sha256 for sha256 in signatures if sha256 in ledger.entries}
    forebears = {}
    if similar and len(origin) < len(signatures):
        forebears = _forebears(signatures, ledger, details)

    # A group keeps its name, so that the same data keeps its version. If it falls apart, only one part can.
    taken = set(map(_name, signatures))
    group_of: dict[str, str] = {}
    for picture in sorted([*pictures, *([sha256] for sha256 in alone)]):
        if not any(sha256 in origin for sha256 in picture):
            origin |= {sha256: forebears[sha256] for sha256 in picture if sha256 in forebears}
        own = set(map(_name, picture))
        earlier = {ledger.entries[origin[sha256]].group for sha256 in picture if sha256 in origin}
        name = min((name for name in earlier if name in own or name not in taken), default=min(own))
        taken.add(name)
        group_of |= dict.fromkeys(picture, name)
    return group_of, origin


def regrouped(group_of: Mapping[str, str], ledger: Ledger) -> set[str]:
    """The images that have parted from, or been joined to, one that the ledger also knows."""
    before = {sha256: ledger.entries[sha256].group for sha256 in group_of if sha256 in ledger.entries}
    renamed = {
        name for sha256, group in before.items() if group != group_of[sha256] for name in (group, group_of[sha256])
    }
    before = {sha256: group for sha256, group in before.items() if group in renamed or group_of[sha256] in renamed}
    became, came_from = defaultdict(set), defaultdict(set)
    for sha256, group in before.items():
        became[group].add(group_of[sha256])
        came_from[group_of[sha256]].add(group)
    return {sha256 for sha256, group in before.items() if len(became[group]) + len(came_from[group_of[sha256]]) > 2}


def _name(sha256: str) -> str:
    return sha256[:16]


def _forebears(signatures: Mapping[str, bytes], ledger: Ledger, details: Details) -> dict[str, str]:
    """For each new image that has one, a copy that only the ledger still knows."""
    gone = {sha256: entry.signature for sha256, entry in ledger.entries.items() if sha256 not in signatures}
    found: dict[str, str] = {}
    for picture in copies_among({**signatures, **gone}, details) if gone else []:
        if forebear := next((sha256 for sha256 in picture if sha256 in gone), None):
            found |= {sha256: forebear for sha256 in picture if sha256 not in ledger.entries}
    return found
