"""One class for each label of a table, however it is spelled."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from cbmflow.data.labels import same_numbers, with_several
from cbmflow.data.readers.table_rows import ImageRow
from cbmflow.errors import Remedy, UnclearData, UserError

_LEAST_LETTERS = 3
"""In shorter labels, such as A and a, the case may be the very difference."""
_FEW_CLASHES = 0.2
"""Up to this share of images under several labels, they are mistakes, which the audit reports."""
_ONE_CLASS = "A model gives each image one class, so keep one label for each, or leave those images out."


def check_one_each(rows: Sequence[ImageRow], named: Collection[str]) -> None:
    several = set(with_several({row.image.label for row in rows})) - set(named)
    for row in rows:
        if row.image.label in several:
            raise UnclearData(
                f"A cell in row {row.place} holds several labels: '{row.image.label:.80}'. {_ONE_CLASS}",
                Remedy("each such cell is a class of its own", {"literal": "true"}),
            )
    labels = defaultdict(set)
    for row in rows:
        labels[row.image.path].add(row.image.label.casefold())
    clashing = [path for path, some in labels.items() if len(some) > 1]
    if len(clashing) > max(1, _FEW_CLASHES * len(labels)):
        raise UserError(
            f"In {rows[0].table.path}, {len(clashing)} of {len(labels)} images have several labels, in rows of their "
            f"own. One is {clashing[0]}. {_ONE_CLASS}"
        )


def spellings(rows: Sequence[ImageRow], named: Collection[str], literal: bool) -> dict[str, str]:
    """For each label, the commonest of those that differ from it only in case, or the plainest of equal numbers."""
    counts, alike = Counter(row.image.label for row in rows), defaultdict(list)
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        alike[label.casefold()].append(label)
    spelling: dict[str, str] = {}
    for labels in alike.values():
        listed = [label for label in labels if label in named]
        if len(labels) > max(1, len(listed)) and (listed[1:] or sum(map(str.isalpha, labels[0])) < _LEAST_LETTERS):
            row = next(row for row in rows if row.image.label == labels[-1])
            raise UserError(
                f"In {row.table.path}, the label '{labels[-1]}' (row {row.number}) differs from '{labels[0]}' only in "
                "case. Spell them alike or, if they are two classes, give each a name in data.names."
            )
        spelling |= {label: label if label in listed else (listed or labels)[0] for label in labels}
    return spelling if literal else spelling | same_numbers(counts)
