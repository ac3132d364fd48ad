"""Names and counts as they stand in a sentence."""

from collections.abc import Sequence

_NAMED = 5


def quoted(names: Sequence[str], most: int = _NAMED) -> str:
    """The first few of `names`, for a sentence."""
    parts = [f"'{name}'" for name in names[:most]]
    if len(names) > most:
        parts.append(f"{len(names) - most} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"
