"""What was done to the files between two data versions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from cbmflow.data.dataset import Dataset, Item

KINDS = ("added", "removed", "moved", "relabelled", "overwritten")
# In order of precedence: what an old and a new image must share to be one, and what has then happened to it.
_MATCHES = (
    (("sha256", "label", "path"), None),
    (("sha256", "label"), "moved"),
    (("sha256",), "relabelled"),
    (("path",), "overwritten"),
)


@dataclass(frozen=True)
class Update:
    kind: str
    before: Item | None
    after: Item | None


def updates(old: Dataset, new: Dataset) -> Iterator[Update]:
    # Nearly all are unchanged, and a set takes the least memory to tell which.
    same = set(old.images).intersection(new.images)
    gone, come = ([item for item in dataset.images if item not in same] for dataset in (old, new))
    for fields, kind in _MATCHES:
        key, waiting, unmatched = attrgetter(*fields), defaultdict[object, list[Item]](list), []
        for item in gone:
            waiting[key(item)].append(item)
        for item in come:
            if not (earlier := waiting.get(key(item))):
                unmatched.append(item)
            elif (match := earlier.pop(0)) and kind:
                yield Update(kind, match, item)
        gone, come = [item for left in waiting.values() for item in left], unmatched
    yield from (Update("added", None, item) for item in come)
    yield from (Update("removed", item, None) for item in gone)
