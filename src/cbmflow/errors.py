"""Errors that are shown as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class CbmflowError(Exception):
    """A failure whose message names the cause and what to do about it."""

    exit_code = 1


class UserError(CbmflowError):
    """Bad input or settings."""

    exit_code = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the choice nearest to `word`, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def check_format(found: object, known: int, what: str) -> None:
    """Refuse stored data in a format that this release cannot read, before anything writes to it."""
    if found not in range(1, known + 1):
        raise UserError(f"{what} has format {found}, and this cbmflow reads up to format {known}. Upgrade cbmflow.")
