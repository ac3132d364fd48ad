"""Give each image a split that it keeps as the data changes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import scipy

from cbmflow.data.dataset import Item
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies, regrouped
from cbmflow.data.ledger import Ledger, LedgerEntry
from cbmflow.data.listing import SPLITS
from cbmflow.errors import UserError
from cbmflow.files import digest
from cbmflow.params import DataParams


@dataclass(frozen=True, slots=True)
class HashedImage:
    path: str
    label: str
    sha256: str
    signature: bytes
    given: str | None = None
    """The split that the user put it in."""
    cohort: str = ""
    needed_depth: int | None = None
    """For a file of 16 or 32 bits, the fewest that hold its levels."""


def assign(
    images: Sequence[HashedImage], ledger: Ledger, params: DataParams, seed: int, details: Details | None = None
) -> tuple[list[Item], Ledger]:
    """Split `images`, and return them with the ledger that remembers it.

    In order of precedence an image goes to: the user's val or test folder; the split that the ledger has for its
    content, for a copy of it, or for the file that it overwrote; the split of its class that is furthest below its
    share. The splits that the user did not provide are carved from their train folder. A cohort goes to one
    split as a whole: if the ledger has its images in several, it is placed afresh.

    Images that the ledger has apart and that now count as copies meet in the earliest of their splits. Those that no
    longer do stay where they are, unless a split of their class then has under half its share.
    """
    given = {image.given for image in images}
    carved = {split: getattr(params, split) for split in ("val", "test") if split not in given}
    shares = {"train": 1 - sum(carved.values()), **carved}
    totals = Counter(image.label for image in images if image.given not in ("val", "test"))
    targets = {(label, split): share * total for label, total in totals.items() for split, share in shares.items()}

    signatures = {image.sha256: image.signature for image in images}
    group_of, origin = group_copies(signatures, ledger, details or Details(), params.copies == "similar")
    recorded = {sha256: ledger.entries[known].split for sha256, known in origin.items()}
    groups, changed = _inseparable(images, group_of), regrouped(group_of, ledger)

    split_of: dict[HashedImage, str] = {}
    undecided, loose = [], []
    for group, members in groups.items():
        split_of |= {image: image.given for image in members if image.given in ("val", "test")}
        free = _free(members)
        is_changed = any(image.sha256 in changed for image in members)
        homes = _homes(members, free, recorded, ledger, shares, is_changed)
        split_of |= homes
        if free and not homes:
            undecided.append(group)
        elif is_changed and len(free) == len(members):
            loose.append(group)

    def in_turn(names: list[str]) -> list[list[HashedImage]]:
        """The images that are free to move, the largest groups first."""
        names = sorted(names, key=lambda group: (-len(groups[group]), digest(seed, group)))
        return [_free(groups[group]) for group in names]

    sizes = Counter((image.label, split) for image, split in split_of.items())
    split_of |= _fill(in_turn(undecided), list(shares), sizes, targets)
    starved = {label for (label, split), target in targets.items() if sizes[label, split] < target / 2}
    ample = {(label, split) for (label, split), target in targets.items() if sizes[label, split] > target}
    spare = [
        some for some in in_turn(loose) if any(i.label in starved and (i.label, split_of[i]) in ample for i in some)
    ]
    sizes.subtract((image.label, split_of[image]) for some in spare for image in some)
    split_of |= _fill(spare, list(shares), sizes, targets)

    items = [
        Item(path=i.path, label=i.label, sha256=i.sha256, split=split_of[i], group=group_of[i.sha256]) for i in images
    ]
    _check_every_class_in_every_split(items, sizes, given, groups)
    entries = dict(ledger.entries)
    # Where the user put one file in two splits, what was carved for it is the part to remember.
    for image in sorted(images, key=lambda image: image.given not in ("val", "test")):
        entry = LedgerEntry(split_of[image], group_of[image.sha256], image.signature)
        if entry != entries.get(image.sha256):  # or both ledgers would hold a copy
            entries[image.sha256] = entry
    return items, Ledger(entries, ledger.paths | {image.path: image.sha256 for image in images})


def _free(members: list[HashedImage]) -> list[HashedImage]:
    """Those that the user has not held out."""
    free = [image for image in members if image.given not in ("val", "test")]
    return members if len(free) == len(members) else free


def _homes(
    members: list[HashedImage],
    free: list[HashedImage],
    recorded: Mapping[str, str],
    ledger: Ledger,
    splits: Collection[str],
    changed: bool,
) -> dict[HashedImage, str]:
    """Where the past puts those `members` of a group that are `free` of the user's val and test; empty if nowhere."""

    def allowed(split: str) -> str:
        return split if split in splits else "train"

    known = [recorded[image.sha256] for image in members if image.sha256 in recorded]
    overwritten = [ledger.entries[ledger.paths[image.path]].split for image in free if image.path in ledger.paths]
    if len(free) < len(members):  # a copy is held out by the user; a third split must not get one too
        known = ["train"]
    homes = set(map(allowed, known or overwritten))
    if not homes or (len(homes) > 1 and any(image.cohort for image in members)):
        return {}
    home = min(homes, key=SPLITS.index)
    if changed or any(image.cohort for image in members):
        return dict.fromkeys(free, home)
    return {image: allowed(recorded.get(image.sha256, home)) for image in free}


def _inseparable(images: Sequence[HashedImage], group_of: dict[str, str]) -> dict[str, list[HashedImage]]:
    """The groups of copies, joined wherever they share a cohort. Each is named after the first of its groups."""
    in_cohorts = [image for image in images if image.cohort]
    joined = scipy.cluster.hierarchy.DisjointSet(group_of[image.sha256] for image in in_cohorts)
    first: dict[str, str] = {}
    for image in in_cohorts:
        joined.merge(first.setdefault(image.cohort, group_of[image.sha256]), group_of[image.sha256])
    name_of = {group: name for groups in joined.subsets() for name in [min(groups)] for group in groups}
    members: dict[str, list[HashedImage]] = defaultdict(list)
    for image in images:
        members[name_of.get(group := group_of[image.sha256], group)].append(image)
    return members


def _fill(
    groups: list[list[HashedImage]],
    splits: list[str],
    sizes: Counter[tuple[str, str]],
    targets: dict[tuple[str, str], float],
) -> dict[HashedImage, str]:
    """Place each group of copies, and count it in `sizes`. That and `targets` are by (label, split)."""
    left = Counter(label for members in groups for label in {image.label for image in members})

    def need(members: list[HashedImage], split: str) -> tuple[float, ...]:
        labels = sorted({image.label for image in members})
        empty = [label for label in labels if not sizes[label, split]]
        last_chance = sum(left[label] <= sum(not sizes[label, other] for other in splits) for label in empty)
        if any(image.cohort for image in members):  # where it takes its classes least beyond their shares
            counts = Counter(image.label for image in members)
            return last_chance, -sum(counts[k] * (sizes[k, split] + counts[k] / 2) / targets[k, split] for k in labels)
        # A held-out split should not be mostly one picture.
        fits = split == "train" or all(len(members) <= max(1, targets[label, split] / 2) for label in labels)
        return last_chance, fits, len(empty), sum(1 - sizes[label, split] / targets[label, split] for label in labels)

    placed: dict[HashedImage, str] = {}
    # Pictures under several labels go first, so that the others can still fill every split of each class.
    for members in sorted(groups, key=lambda members: -len({image.label for image in members})):
        split = max(splits, key=partial(need, members))
        placed |= dict.fromkeys(members, split)
        sizes.update((image.label, split) for image in members)
        left.subtract({image.label for image in members})
    return placed


def _check_every_class_in_every_split(
    items: list[Item], sizes: Counter[tuple[str, str]], given: set[str | None], together: dict[str, list[HashedImage]]
) -> None:
    for label in sorted({item.label for item in items}):
        for split in SPLITS:
            if sizes[label, split] or (split == "test" and split in given):  # the audit reports it as untested
                continue
            if split in given:
                raise UserError(
                    f"Class '{label}' has no readable image for your {split} split. Training needs every class there: "
                    f"add images of it under {split}, or remove the class from all splits."
                )
            holding = [some for some in together.values() if any(image.label == label for image in some)]
            if any(image.cohort for some in holding for image in some):
                raise UserError(
                    f"Class '{label}' has no image for {split}: it lies in {len(holding)} group(s), counting those "
                    "that share a picture as one, and a group never spans or leaves its split. Add images of it from "
                    "other groups, or take it out of the data."
                )
            members = [item for item in items if item.label == label]
            distinct = len({item.group for item in members})
            fix = "Add images to it, or take it out of the data."
            if distinct < len(SPLITS):
                cause = f"its {len(members)} readable image(s) show {distinct} distinct picture(s)"
            else:
                cause = "its images or their copies already belong to other splits, which they never leave"
                fix = "Add images to it, or split afresh in a new workspace with -w."
            if distinct < len({item.sha256 for item in members}):
                fix += " If they only look alike, use --set data.copies=exact."
            raise UserError(f"Class '{label}' is too small to split: none is left for {split}, as {cause}. {fix}")
