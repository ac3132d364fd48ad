"""From a listing of files to a manifest, by way of copies in a snapshot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.depth import depth_notes, depth_of_data
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies
from cbmflow.data.known import KnownFiles
from cbmflow.data.ledger import Ledger
from cbmflow.data.listing import ListedImage, Listing, matcher, namer
from cbmflow.data.snapshot import Snapshot, check_readable
from cbmflow.data.splits import assign
from cbmflow.data.unsupported import conversion_for
from cbmflow.errors import UserError
from cbmflow.files import file_sha256
from cbmflow.logs import log
from cbmflow.params import DataParams
from cbmflow.progress import progress


def take_in(
    listing: Listing,
    snapshot: Snapshot,
    ledger: Ledger,
    known: KnownFiles,
    details: Details,
    params: DataParams,
    seed: int,
) -> tuple[Dataset, Ledger]:
    """Training data, split. The snapshot then holds these images alone."""
    with progress("hashed", len(listing.files), "files") as bar:
        images, skipped = snapshot.take(listing, ledger, bar.update, known)
    known.save()
    check_readable(listing, images, skipped, params.max_skipped)
    needed = {image.path: image.needed_depth for image in images if image.needed_depth}
    for note in depth_notes(needed, params.bit_depth):
        log.warning("%s", note)
    items, updated = assign(images, ledger, params, seed, details)
    details.save()
    if moved := sum(entry.split != updated.entries[sha256].split for sha256, entry in ledger.entries.items()):
        log.warning(
            "Your splits or groups, or a change in which images count as copies, move %d image(s) to another split "
            "than earlier versions had them in.",
            moved,
        )
    snapshot.keep_only(item.sha256 for item in items)
    table = {
        "untaught": dict(sorted(listing.untaught.items())),
        "columns": listing.columns,
        "grouped_by": listing.grouped_by,
    }
    dataset = Dataset.model_validate({"synthetic": params.path is None, "images": items, "skipped": skipped, **table})
    return dataset.at_depth(depth_of_data(needed.values(), params.bit_depth)), updated


def verified(snapshot: Snapshot) -> Dataset:
    """The manifest of a snapshot that DVC has checked out."""
    dataset = Dataset.read(snapshot.manifest)
    for item in dataset.images:
        if not (copy := snapshot.file(item.sha256)).is_file() or file_sha256(copy) != item.sha256:
            raise UserError(
                f"The snapshot's copy of {item.path} is missing or damaged. Restore it with: dvc pull --force"
            )
    snapshot.keep_only(item.sha256 for item in dataset.images)
    return dataset


def with_classes(
    listing: Listing, classes: Sequence[str], names: Mapping[str, str]
) -> tuple[list[ListedImage], dict[str, int]]:
    """Each new image with the class that it names, or none; and how many lie under each name that is no class."""
    class_of, name_of = matcher(classes), namer(names)
    images, unknown = [], Counter[str]()
    for image in listing.files:
        parts = image.label.split("/") if listing.labels_are_folders else [image.label]
        label = next(filter(None, (class_of(name_of(part)) or class_of(part) for part in parts)), "")
        if image.label and not label:
            unknown[parts[0]] += 1
        images.append(replace(image, label=label))
    return images, dict(unknown.most_common())


def as_test_split(listing: Listing, copies: Snapshot, ledger: Ledger, details: Details, params: DataParams) -> Dataset:
    """New images for an audit. A copy of an image in the ledger joins that image's group."""
    with progress("hashed", len(listing.files), "files") as bar:
        images, skipped = copies.take(listing, ledger, bar.update)
    if not images:
        fix = conversion_for(skipped[-1].reason) or "Give JPEG or PNG files."
        raise UserError(f"Found no readable image ({skipped[-1].path}: {skipped[-1].reason}). {fix}")
    group_of = group_copies({i.sha256: i.signature for i in images}, ledger, details, params.copies == "similar")[0]
    items = [Item(path=i.path, label=i.label, sha256=i.sha256, split="test", group=group_of[i.sha256]) for i in images]
    return Dataset(images=items, skipped=skipped, columns=listing.columns)
