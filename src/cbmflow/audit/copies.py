"""Pictures that lie in more than one split, or under more than one label."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from cbmflow.audit.findings import Finding, counted, quoted
from cbmflow.data.dataset import Item
from cbmflow.data.listing import SPLITS
from cbmflow.matrices import Matrix, spans
from cbmflow.method.algebra import product, read

_LEAST_COSINE = 0.96
_CLOSER_THAN_USUAL = 0.2
_CRITICAL_SHARE = 0.05
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Pair:
    image: Item
    other: Item
    likeness: Literal["exact", "copy", "near"]
    """The same bytes; the same picture, saved again or resized; or all but the same to the backbone."""


@dataclass(frozen=True)
class CopyCheck:
    leaks: list[Pair]
    """One for each held-out image that an earlier split, in `other`, has too."""
    clashes: list[Pair]
    """One for each picture with several labels."""


def _pair(image: Item, other: Item) -> Pair:
    return Pair(image, other, "exact" if image.sha256 == other.sha256 else "copy")


def _nearest(features: Matrix, rows: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`, the nearest of `among`, and the cosines (n, 2) to the nearest two, less the mean."""
    cpu, centre = torch.device("cpu"), torch.tensor(features[among[:: -(-len(among) // 4096)]].mean(axis=0))

    def unit(numbers: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.normalize(read(features, numbers, cpu) - centre)

    cosines, places = torch.full((len(rows), 2), -1.0), torch.zeros(len(rows), dtype=torch.int64)
    for some in spans(len(rows), 4096):
        queries = unit(rows[some])
        for block in spans(len(among), 4096):
            best = product(queries, unit(among[block]).T).topk(min(2, block.stop - block.start))
            places[some] = torch.where(
                best.values[:, 0] > cosines[some, 0], best.indices[:, 0] + block.start, places[some]
            )
            cosines[some] = torch.cat([cosines[some], best.values], dim=1).topk(2).values
    return among[places.numpy()], cosines.numpy()


def check_copies(items: Sequence[Item], features: Matrix, held_out: Sequence[str]) -> CopyCheck:
    """Look for each image of the splits in `held_out` in the splits before it. `features` has a row for each item."""
    groups: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    ranks, leaks = np.array([SPLITS.index(item.split) for item in items]), []
    for rank in map(SPLITS.index, held_out):
        rows, earlier = np.flatnonzero(ranks == rank), np.flatnonzero(ranks < rank)
        if not len(earlier):
            continue
        nearest, cosines = _nearest(features, rows, earlier)
        # Where all the images are much alike, a near duplicate has to be nearer still.
        least = max(_LEAST_COSINE, 1 - _CLOSER_THAN_USUAL * (1 - np.median(cosines[:, 1])))
        for row, other, cosine in zip(rows.tolist(), nearest.tolist(), cosines[:, 0].tolist(), strict=True):
            image = items[row]
            if copies := [copy for copy in groups[image.group] if SPLITS.index(copy.split) < rank]:
                leaks.append(_pair(image, next((copy for copy in copies if copy.sha256 == image.sha256), copies[0])))
            elif cosine >= least:
                leaks.append(Pair(image, items[other], "near"))
    clashes = []
    for copies in groups.values():
        labelled = list({item.label: item for item in copies if item.label}.values())
        if len(labelled) > 1 and ("val" in held_out or any(item.split in held_out for item in copies)):
            clashes.append(_pair(*labelled[:2]))
    return CopyCheck(leaks, clashes)


def findings(check: CopyCheck, labelled: int | None, audited: int, new: bool) -> Iterator[Finding]:
    """Of the `audited` images, which are `new` ones or the test split, accuracy is measured on the `labelled`."""
    if leaks := sorted(check.leaks, key=lambda pair: pair.likeness == "near"):
        scored = sum(pair.image.split == "test" and bool(pair.image.label or not labelled) for pair in leaks)
        share = scored / (labelled or audited)
        classes = [label for label, _ in Counter(pair.image.label or pair.other.label for pair in leaks).most_common()]
        slight = leaks[0].likeness == "near" and share < _NOTABLE_SHARE
        where = "the images that trained and tuned the model" if new else "another split"
        message = (
            f"{counted(len(leaks), 'picture has', 'pictures have')} a duplicate or near duplicate in {where}, among "
            f"those of {quoted(classes)}. One pair is {leaks[0].image.path} and {leaks[0].other.path}."
        )
        if scored:
            message += (
                f" This concerns {scored} of the {labelled or audited} images tested ({share:.1%}), so the model may "
                "look better than it is."
            )
        yield Finding(
            "split_leak",
            "critical" if share >= _CRITICAL_SHARE else "info" if slight else "warning",
            message,
            "Audit images that the model has not seen." if new else "Remove one picture of each pair, and train again.",
            classes,
        )
    if check.clashes:
        first = check.clashes[0]
        yield Finding(
            "label_error",
            "warning",
            f"{counted(len(check.clashes), 'picture has', 'pictures have')} more than one label, such as "
            f"{first.image.path} and {first.other.path}.",
            "Remove the copy whose label is wrong.",
            sorted({item.label for pair in check.clashes for item in (pair.image, pair.other)}),
        )
