"""A table's own splits: which column has them, and what its values mean."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cbmflow.data.listing import SPLIT_NAMES, SPLITS, matcher, whole_number
from cbmflow.data.sheets import Sheet, key
from cbmflow.data.vocabulary import is_split_word, split_name, splits_of
from cbmflow.errors import Remedy, UnclearData
from cbmflow.params import DataParams
from cbmflow.prose import quoted

_TRUE = {"1", "1.0", "true", "yes", "y", "t", "x"}
_NUMBERED = re.compile(r".*split|partition|subset")
"""Names of a column whose few values are splits, whatever they are."""
_MOST_VALUES = 12


def _flagged_split(name: str) -> str | None:
    """For a column such as is_test."""
    return SPLIT_NAMES.get(key(name).removeprefix("is").removesuffix("image"))


def split_column(path: Path, sheet: Sheet, taken: set[int]) -> int | None:
    """Its place, if there is one. It must not be passed over, or the user's test images would be trained on."""
    assert sheet.header
    by_values, by_name = [], []
    for place, name in enumerate(sheet.header):
        if place in taken or not (values := Counter(cells[place].lower() for _, cells in sheet.rows if cells[place])):
            continue
        splits = sum(count for value, count in values.items() if is_split_word(value))
        if splits > values.total() / 2 and any(SPLIT_NAMES.get(value) in ("train", "test") for value in values):
            by_values.append(place)
        elif _flagged_split(name) or (1 < len(values) <= len(SPLITS) and _NUMBERED.fullmatch(key(name))):
            by_name.append(place)
    if len(found := by_values or by_name) > 1:
        names = [sheet.header[place] for place in found]
        raise UnclearData(
            f"Several columns of {path} hold splits.", *(Remedy(f"it is '{name}'", {"split": name}) for name in names)
        )
    return found[0] if found else None


def meanings(path: Path, column: str, values: Sequence[tuple[int, str]], params: DataParams) -> dict[str, str]:
    """The split for each value of the column. `values` are its cells, after the numbers of their rows."""
    counts = Counter(value for _, value in values if value)
    listed = matcher(params.own_splits)
    plain = (value for value in counts if listed(value) or ((named := split_name(value)) and not named.rest))
    known = splits_of(plain, params.own_splits)
    if not (unknown := [value for value in counts if value not in known]):
        return known
    number = next(number for number, value in values if value == unknown[0])
    cause = f"Row {number} of {path} has the split '{unknown[0]:.80}'. Write train, val or test."
    if key(column) != "split" and len(unknown) > len(known):
        cause = f"The column '{column}' of {path} looks like a split, but holds {quoted(unknown)}."
    remedies = [Remedy(f"'{column}' holds no splits, and they are to be made afresh", {"split": "none"})]
    if len(unknown) <= _MOST_VALUES and not any("," in value for value in unknown):
        guess = _guess(column, unknown, counts, set(known.values()))
        pairs = filter(None, (params.split_names, *(f"{value}:{split}" for value, split in guess.items())))
        when = ", ".join(f"{value} is {split}" for value, split in guess.items())
        remedies.insert(0, Remedy(when, {"split_names": ",".join(pairs)}))
    raise UnclearData(cause, *remedies)


def _guess(column: str, unknown: list[str], counts: Counter[str], taken: set[str]) -> dict[str, str]:
    """What to offer. The largest is train, and the last of the others are val and test."""
    values = sorted(unknown, key=lambda value: (whole_number(value) or 0, value))
    if flagged := _flagged_split(column):
        other = "test" if flagged == "train" else "train"
        return {value: flagged if value in _TRUE else other for value in values}
    guess = {value: SPLIT_NAMES[word] for value in values for word in difflib.get_close_matches(value, SPLIT_NAMES, 1)}
    guess |= splits_of(values, {})
    if "train" not in {*taken, *guess.values()}:
        guess[max(values, key=counts.__getitem__)] = "train"
    free = [split for split in ("test", "val") if split not in {*taken, *guess.values()}]
    guess |= dict(zip([value for value in reversed(values) if value not in guess], free, strict=False))
    return {value: guess.get(value, "train") for value in values}
