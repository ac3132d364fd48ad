"""Pictures that lie in more than one split, or under more than one label."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import numpy as np

from cbmflow.audit.checks.base import CheckResult, DataCheck
from cbmflow.audit.evidence import DataEvidence
from cbmflow.audit.findings import Finding
from cbmflow.audit.similar import SimilarRows
from cbmflow.data.dataset import Item
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies
from cbmflow.data.ledger import Ledger, recorded_signatures
from cbmflow.data.likeness import THUMBNAIL_FROM, Signatures, signature
from cbmflow.data.listing import SPLITS
from cbmflow.data.overlap import share_pixels
from cbmflow.matrices import Matrix
from cbmflow.prose import counted, quoted

_LEAST_COSINE = 0.96
_CLOSER_THAN_USUAL = 0.2
_NEIGHBOURS = 8
_FRAMES_OF_A_VIEW = 3
_CRITICAL_SHARE = 0.05
_NOTABLE_SHARE = 0.01

SignaturesOf = Callable[[set[str]], Mapping[str, bytes]]
"""By content hash."""


@dataclass(frozen=True)
class Pair:
    image: Item
    other: Item
    likeness: Literal["exact", "copy", "near"]
    """The same bytes; the same picture, saved again or resized; or alike to the backbone, with shared pixels."""


@dataclass(frozen=True)
class CopySearch:
    leaks: list[Pair]
    """One for each held-out image that an earlier split, in `other`, has too."""
    clashes: list[Pair]
    """One for each picture with several labels."""
    exact: bool = False
    """Whether only equal files were looked for."""


def _pair(image: Item, other: Item) -> Pair:
    return Pair(image, other, "exact" if image.sha256 == other.sha256 else "copy")


def _are_frames(signatures: Sequence[bytes], cosines: np.ndarray) -> bool:
    """Whether the first image is near the rest, at those `cosines`, only because one fixed camera took them."""
    shared, patterned = Signatures(signatures).backdrops(0, np.arange(1, len(signatures)))
    if not shared[0] or shared.sum() < _FRAMES_OF_A_VIEW:
        return False
    # Unrelated photos may share a plain backdrop. Among those, a duplicate is much nearer than the others.
    return patterned.sum() >= _FRAMES_OF_A_VIEW or 1 - cosines[0] > _CLOSER_THAN_USUAL * (1 - cosines[shared][-1])


def _near_duplicates(
    items: Sequence[Item],
    earlier: SimilarRows,
    rows: np.ndarray,
    group_of: Callable[[Item], str],
    signatures_of: SignaturesOf | None,
) -> Iterator[tuple[int, Item]]:
    nearest, cosines = earlier.nearest(rows, _NEIGHBOURS)
    # Where all the images are much alike, a near duplicate has to be nearer still.
    least = max(_LEAST_COSINE, 1 - _CLOSER_THAN_USUAL * (1 - np.median(cosines[:, 1])))
    close, nearest = np.flatnonzero(cosines[:, 0] >= least), nearest[:, : len(earlier)]
    involved = {items[row].sha256 for row in np.union1d(rows[close], nearest[close])}
    signatures = signatures_of(involved) if signatures_of and involved else None
    for n in close:
        others = [items[other] for other in nearest[n]]
        groups = list(map(group_of, others))
        distinct = sorted(set(map(groups.index, groups)))
        images = [items[rows[n]], *(others[k] for k in distinct)]
        if not (signatures and _are_frames([signatures[image.sha256] for image in images], cosines[n, distinct])):
            yield int(rows[n]), others[0]


def check_copies(
    items: Sequence[Item],
    features: Matrix,
    held_out: Sequence[str],
    group_of: Callable[[Item], str] = attrgetter("group"),
    signatures_of: SignaturesOf | None = None,
    exact: bool = False,
    confirm: Callable[[Item, Item], bool] = lambda one, other: True,
) -> CopySearch:
    """Look for each image of the splits in `held_out` in the splits before it. `features` has a row for each item.

    Signatures tell a fixed camera's frames from near duplicates. With `exact`, near duplicates are not looked for. Each
    must pass `confirm`.
    """
    sizes, groups = Counter(map(group_of, items)), defaultdict[str, list[Item]](list)
    for item in items:
        if sizes[group_of(item)] > 1:
            groups[group_of(item)].append(item)
    ranks, earlier = np.array([SPLITS.index(item.split) for item in items]), SimilarRows(features)
    found: dict[str, list[Pair]] = {split: [] for split in held_out}
    for rank, split in enumerate(SPLITS):
        earlier.add(np.flatnonzero(ranks == rank - 1))
        rows = np.flatnonzero(ranks == rank)
        if split not in held_out or not len(earlier) or not len(rows):
            continue
        near = {} if exact else dict(_near_duplicates(items, earlier, rows, group_of, signatures_of))
        leaks = found[split]
        for row in rows.tolist():
            image = items[row]
            if copies := [copy for copy in groups.get(group_of(image), ()) if SPLITS.index(copy.split) < rank]:
                leaks.append(_pair(image, next((copy for copy in copies if copy.sha256 == image.sha256), copies[0])))
            elif row in near and confirm(image, near[row]):
                leaks.append(Pair(image, near[row], "near"))
    clashes = []
    for copies in groups.values():
        labelled = list({item.label: item for item in copies if item.label}.values())
        if len(labelled) > 1 and ("val" in held_out or any(item.split in held_out for item in copies)):
            clashes.append(_pair(*labelled[:2]))
    return CopySearch([pair for pairs in found.values() for pair in pairs], clashes, exact)


def findings(check: CopySearch, labelled: int | None, audited: int, new: bool) -> Iterator[Finding]:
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


class CopyCheck(DataCheck):
    def run(self, evidence: DataEvidence) -> CheckResult:
        items = [item for split in SPLITS for item in evidence.dataset.split(split)]
        exact = evidence.exact_copies

        def signatures_of(hashes: set[str]) -> dict[str, bytes]:
            recorded = recorded_signatures(evidence.ledger_file, hashes)
            others = hashes - recorded.keys()
            return recorded | {each: signature(decode(evidence.image_file(each), THUMBNAIL_FROM)) for each in others}

        regrouped = {}
        if not evidence.just_grouped:  # the manifest may be that of a model trained under another setting
            details = Details(evidence.cache, evidence.image_file)
            regrouped = group_copies(signatures_of({item.sha256 for item in items}), Ledger(), details, not exact)[0]

        def group_of(item: Item) -> str:
            return regrouped.get(item.sha256, item.group)

        features = evidence.embeddings(evidence.backbone, items) if evidence.new else evidence.features

        def on_the_pixels(*pair: Item) -> bool:
            return share_pixels(*(decode(evidence.image_file(item.sha256), THUMBNAIL_FROM) for item in pair))

        held_out = ["test"] if evidence.new else ["test", "val"]
        found = check_copies(items, features, held_out, group_of, signatures_of, exact, on_the_pixels)
        labelled = int(evidence.known.sum())
        result = CheckResult(findings(found, labelled, len(evidence.test), evidence.new), data={"copies": found})
        if evidence.new and not evidence.dataset.split("train"):
            result.not_checked = [
                "Whether the model was trained on any of these images: its training data is not at hand."
            ]
        return result
