"""Errors that are shown as one message, without a traceback."""

import difflib
import re
import shlex
import shutil
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_NO_ROOM = ("No space left on device", "disk is full", "quota exceeded")
_LEAST_FREE_BYTES = 2**20
# An address that was taken for a path has one slash.
_USER_IN_URL = re.compile(r"(https?:/+)[^/?\s]*@", re.IGNORECASE)
_QUERY_IN_URL = re.compile(r"(https?:/[^?\s]*\?)(?!<private)\S*[^\s.,:;'\")]", re.IGNORECASE)


class CbmflowError(Exception):
    """A failure whose message names the cause and what to do about it."""

    exit_code = 1

    def __str__(self) -> str:
        """A message may quote what was typed, and goes on to logs and the webhook."""
        return _without_private_parts(super().__str__())


class UserError(CbmflowError):
    """Bad input or settings."""

    exit_code = 2


@dataclass(frozen=True)
class Remedy:
    """One way to read unclear data."""

    when: str
    """What must be so, as it would follow "If"."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """By their keys under `data`."""
    data: Path | None = None
    """What to give in the place of the data."""

    def options(self) -> list[str]:
        return [word for key, value in self.settings.items() for word in ("--set", f"data.{key}={value}")]


def _in_words(remedy: Remedy) -> str:
    parts = [f"give {remedy.data}"] if remedy.data else []
    if remedy.settings:
        parts.append(f"use {shlex.join(remedy.options())}")
    return " and ".join(parts)


class UnclearData(UserError):
    """Data that can be read in more than one way. A command line shows each remedy as a whole command."""

    def __init__(self, cause: str, *remedies: Remedy) -> None:
        self.cause, self.remedies = cause, remedies
        super().__init__(self.worded(_in_words))

    def worded(self, as_text: Callable[[Remedy], str]) -> str:
        return self.cause + "".join(f"\nIf {remedy.when}:\n  {as_text(remedy)}" for remedy in self.remedies)


class FullDisk(CbmflowError):
    pass


def _without_private_parts(text: str) -> str:
    return _QUERY_IN_URL.sub(r"\1<private>", _USER_IN_URL.sub(r"\1", text))


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the choice nearest to `word`, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def among(word: str, choices: Sequence[str], what: str, advice: str) -> str:
    """The choice that `word` is, whatever its case and spacing. Otherwise an error with the nearest ones."""
    plain = {" ".join(unicodedata.normalize("NFC", choice).casefold().split()): choice for choice in reversed(choices)}
    typed = " ".join(unicodedata.normalize("NFC", word).casefold().split())
    if word in choices or typed in plain:
        return word if word in choices else plain[typed]
    within = sorted((name for name in plain if len(typed) > 2 and typed in name), key=len)
    nearest = list(dict.fromkeys([*within[:2], *difflib.get_close_matches(typed, plain, cutoff=0)]))[:3]
    listed = ", ".join(f"'{plain[name]}'" for name in nearest)
    raise UserError(f"There is no {what} '{word}'. The nearest are {listed}. {advice}".strip())


def check_format(found: object, known: int, what: str) -> None:
    """Refuse stored data in a format that this release cannot read, before anything writes to it."""
    if found not in range(1, known + 1):
        raise UserError(f"{what} has format {found}, and this cbmflow reads up to format {known}. Upgrade cbmflow.")


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, CbmflowError | OSError) else f"{type(error).__name__}: {error}"
    return _without_private_parts(text)


@contextmanager
def naming_a_full_disk(workspace: Path) -> Iterator[None]:
    """Each library fails in its own way when the disk is full, and some do not say why."""
    try:
        yield
    except (UserError, FullDisk):
        raise
    except Exception as error:
        full = workspace.exists() and shutil.disk_usage(workspace).free < _LEAST_FREE_BYTES
        if not full and not any(words in str(error) for words in _NO_ROOM):
            raise
        raise FullDisk(
            f"The disk is full: that of {workspace}, or of the temporary folder. Finished work is kept, so free some "
            "space and run again. To see what the workspace can spare, use: cbmflow gc"
        ) from error
