"""Fit the user's names for classes to the labels of the data."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cbmflow.data.listing import matcher, whole_number
from cbmflow.errors import Remedy, UnclearData
from cbmflow.prose import quoted

_TITLE_LINES = 5


@dataclass(frozen=True)
class Reading:
    names: Mapping[str, str]
    """By label."""
    in_order: bool = False
    """Whether the file has no labels, so that the names are counted from 0."""

    def from_label(self, start: int | None) -> "Reading":
        numbered = {number: name for key, name in self.names.items() if (number := whole_number(key)) is not None}
        if start is None or not numbered:
            return self
        shift = start - min(numbered)
        return Reading({str(number + shift): name for number, name in numbered.items()}, self.in_order)

    def unnamed(self, labels: Iterable[str]) -> list[str]:
        """A label that is one of the names needs none."""
        is_key, is_name = matcher(self.names), matcher(set(self.names.values()))
        return [label for label in labels if not is_key(label) and not is_name(label)]


class ClassNames(Mapping[str, str]):
    """A file may have several readings, which only the labels decide between. As a mapping, this is the first."""

    def __init__(self, readings: Sequence[Reading], origin: str = "data.names") -> None:
        self._readings, self._origin = readings or [Reading({})], origin

    def __getitem__(self, label: str) -> str:
        return self._readings[0].names[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readings[0].names)

    def __len__(self) -> int:
        return len(self._readings[0].names)

    def giving(self, classes: Collection[str], start: int | None) -> dict[str, str]:
        """The names by label, as they were read when they gave these classes."""
        readings = [reading.from_label(start).names for reading in self._readings]
        given = [len(set(classes) & set(names.values())) for names in readings]
        best = [names for names, count in zip(readings, given, strict=True) if count == max(given)]
        return {label: name for names in reversed(best) for label, name in names.items()}

    def fitted(self, labels: Collection[str], start: int | None) -> tuple[Mapping[str, str], list[str]]:
        """The names by label, and the labels that stay as they are. A misfit is refused."""
        readings = [reading.from_label(start) for reading in self._readings]
        reading = min(readings, key=lambda each: (len(each.unnamed(labels)), not any(map(matcher(each.names), labels))))
        unnamed, is_key = reading.unnamed(labels), matcher(reading.names)
        used = {is_key(label) for label in labels}
        unused = [key for key in reading.names if key not in used]
        # A word may go without a name. A code like those that have one may not, nor a word while another is spare.
        wanted = {_shape(key) for key in reading.names if key in unused or _shape(key)}
        if len(unnamed) == len(labels) or any(_shape(label) in wanted for label in unnamed):
            raise self._misfit(reading, labels, unnamed, unused)
        if reading.in_order and start is None and unused and used != {None}:
            self._check_count(reading, labels, unused)
        return reading.names, unnamed

    def _misfit(self, reading: Reading, labels: Collection[str], unnamed: list[str], unused: list[str]) -> UnclearData:
        cause = f"{self._origin} does not fit the labels. It has no name for {quoted(unnamed)}"
        if unused:
            cause += f", and these go unused: {quoted([f'{key}: {reading.names[key]}' for key in unused])}"
        first = _least_number(labels)
        if first is not None and len(reading.from_label(first).unnamed(labels)) == 0:
            return UnclearData(f"{cause}.", _counting_from(first, reading))
        return UnclearData(f'{cause}. Write each label and its name on a line, as in "{unnamed[0]},goldfish".')

    def _check_count(self, reading: Reading, labels: Collection[str], unused: list[str]) -> None:
        """A spare name may be a title or a background class, and then every name is shifted."""
        first = _least_number(labels)
        if first == 1 or (first == 0 and len(unused) <= _TITLE_LINES and unused[0] == str(len(labels))):
            raise UnclearData(
                f"{self._origin} has {len(reading.names)} names for {len(labels)} labels, so each may be off by one. "
                f"Counted from 0, these go unused: {quoted([reading.names[key] for key in unused])}. Remove any title.",
                *(_counting_from(start, reading) for start in dict.fromkeys((first, 0))),
            )


def _counting_from(start: int, reading: Reading) -> Remedy:
    name = reading.from_label(start).names[str(start)]
    return Remedy(f"the names count from {start}, so that {start} is '{name}'", {"names_start": str(start)})


def _least_number(labels: Iterable[str]) -> int | None:
    return min((number for label in labels if (number := whole_number(label)) is not None), default=None)


def _shape(label: str) -> str:
    """What n0144 and n0153 have in common. Empty for a word."""
    if whole_number(label) is not None:
        return "0"
    return re.sub(r"\d+", "0", label.casefold()) if re.search(r"\d", label) else ""
