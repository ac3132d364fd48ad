"""Class names as words, and those that say nothing."""

import re
from collections.abc import Collection, Sequence

from cbmflow.errors import UserError

_NUMBERING = re.compile(r"^(\d+\.\s*|n\d{8}[-_ ]+)(?=[^\W\d])")
_PLACEHOLDER = re.compile(
    r"(class|label|category|type|group|cluster|folder|id|no)([\s#.-]*\d+|[\s-]+[a-z])|(?=.*\d)[\da-f-]{8,}",
    re.IGNORECASE,
)
_WORD = re.compile(r"[a-z]{2}|[^\W\d_a-z]", re.IGNORECASE)
"""Two letters, or one of a script in which that may be a word."""


def words(label: str) -> str:
    """A class folder's name as words: ``001.Black_footed_Albatross`` is "Black footed Albatross"."""
    return " ".join(_NUMBERING.sub("", label).replace("_", " ").split())


def meaningless(classes: Sequence[str]) -> list[str]:
    """Such as ``0``, ``n01440764`` and ``class_3``."""
    return [label for label in classes if _PLACEHOLDER.fullmatch(words(label)) or not _WORD.search(words(label))]


def check_meaningful(classes: Sequence[str], vouched: Collection[str]) -> None:
    """The names that a user has `vouched` for pass whatever they are."""
    if codes := [label for label in meaningless(classes) if label not in vouched]:
        listed = ", ".join(f"'{label}'" for label in codes[:3])
        if len(codes) > 3:
            listed += f" and {len(codes) - 3} more"
        raise UserError(
            f"Concepts are made from the class names, and these say nothing of their images: {listed}. Give a name "
            f'mapping: a CSV file with a line such as "{codes[0]},goldfish" for each, and --set data.names=names.csv. '
            "Or list your own concepts in concepts.file."
        )
