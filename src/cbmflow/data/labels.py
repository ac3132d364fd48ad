"""Labels that are no class, that are one class written in two ways, or that are several."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from cbmflow.data.listing import matcher, whole_number
from cbmflow.data.vocabulary import says_unlabelled
from cbmflow.params import DataParams

NO_LABEL = "no label"
IGNORED = "left out by data.ignore"
_NO_NUMBER = {"nan", "na", "n/a", "<na>", "null", "none", "?"}
_MAYBE_NO_CLASS = {"unknown", "unsorted", "unclassified", "nan", "null", "n/a", "?", "todo", "tbd"}
_LIST = re.compile(r"\[(.*)\]")


def non_classes(labels: Collection[str], params: DataParams, names: Mapping[str, str]) -> dict[str, str]:
    """Why each of those is left out. A label that has one of the `names` is a class."""
    ignored, named = matcher(params.ignored), matcher(names)
    reasons = {label: IGNORED for label in labels if ignored(label)}
    if params.literal:
        return reasons
    numbers = {number for label in labels if (number := whole_number(label)) is not None}
    words = [label for label in labels if whole_number(label) is None and label not in reasons]
    none = [label for label in words if says_unlabelled(label)]
    if len(numbers) > 1 and all(label.lower() in _NO_NUMBER or label in none for label in words):
        none = words
    # Two classes are often -1 and 1, and a scale may run through -1.
    if min(numbers, default=0) == -1 and (numbers != {-1, 1} or words):
        none += [label for label in labels if whole_number(label) == -1]
    return {label: NO_LABEL for label in none if not named(label)} | reasons


def label_notes(labels: Collection[str], left_out: Mapping[str, str], params: DataParams) -> Iterator[str]:
    for label in sorted(labels):
        if left_out.get(label) == NO_LABEL:
            yield f"'{label}' is taken to mean no label. If it is a class, use --set data.literal=true."
        elif label not in left_out and label.lower() in _MAYBE_NO_CLASS and not params.literal:
            yield f"'{label}' is taken as a class. If it means no label, add it to data.ignore."


def same_numbers(labels: Collection[str]) -> dict[str, str]:
    """From 1.0 to 1, where both are among the labels. Zeros in front still tell labels apart."""
    alike = defaultdict(list)
    for label in labels:
        if number := re.fullmatch(r"(-?\d+)(?:\.0+|,00?)?", label):
            alike[number[1]].append(label)
    return {label: plain for plain, some in alike.items() if len(some) > 1 for label in some}


def unlisted(cell: str) -> str:
    """``["moss"]`` is moss, and ``[]`` is no label. A longer list stays as it is."""
    listed = _LIST.fullmatch(cell)
    if listed and (only := re.fullmatch(r"""\s*(?:"([^"]*)"|'([^']*)'|(\d*))\s*""", listed[1])):
        return next(filter(None, only.groups()), "")
    return cell


def with_several(labels: Collection[str]) -> list[str]:
    """Those that join several labels. A comma or a space is often part of one name, so that takes more to show."""
    alone = set(labels)
    found = [label for label in labels if _LIST.fullmatch(label) and "," in label]

    def cut(marks: str) -> dict[str, list[str]]:
        parts = {label: [part for part in map(str.strip, re.split(marks, label)) if part] for label in labels}
        return {label: some for label, some in parts.items() if len(some) > 1}

    joined = cut("[|;,+&/]")
    uses = Counter(part for parts in joined.values() for part in set(parts))
    found += [label for label, parts in cut("[|;]").items() if alone.intersection(parts)]
    found += [label for label, parts in cut("[|]").items() if any(uses[part] > 1 for part in parts)]
    orders = Counter(frozenset(parts) for parts in {tuple(parts) for parts in joined.values()})
    for label, parts in joined.items():
        known = all(part in alone or uses[part] > 1 for part in parts)
        if known and (alone.intersection(parts) or orders[frozenset(parts)] > 1):
            found.append(label)

    spaced = cut(" ")
    found += [label for label, parts in spaced.items() if all(map(str.isdecimal, parts))]
    mixtures = [label for label, parts in spaced.items() if alone.issuperset(parts)]
    tags = {part for parts in spaced.values() for part in parts}
    if 5 * len(mixtures) >= len(labels):
        found += mixtures
    elif len(spaced) > 1.5 * len(tags) and len({len(parts) for parts in spaced.values()}) > 2:
        found += spaced
    return list(dict.fromkeys(found))
