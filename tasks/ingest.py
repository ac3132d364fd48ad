"""Step 1: hash, copy and split the images."""

from pydantic import BaseModel

from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies
from cbmflow.data.incoming import with_classes
from cbmflow.data.known import KnownFiles
from cbmflow.data.ledger import Ledger
from cbmflow.data.listing import SPLITS, Listing
from cbmflow.data.snapshot import READ_ERROR, Snapshot, check_readable
from cbmflow.data.splits import assign
from cbmflow.errors import UserError
from cbmflow.files import file_sha256, json_bytes
from cbmflow.logs import log
from cbmflow.params import DataParams
from cbmflow.progress import progress
from cbmflow.stores import versions
from cbmflow.stores.workspace import LEDGER, Workspace
from cbmflow.tasks.cache import File, code_version, step


class Split(BaseModel):
    """Two lists in one order. They are apart so that a step which is given the images cannot see the labels."""

    images: File
    labels: File


class Ingested(BaseModel):
    manifest: File
    ledger: File
    splits: dict[str, Split]
    snapshot_stamp: str
    read_errors: bool
    """These may pass without any file changing."""


def _still_true(workspace: Workspace, done: Ingested) -> bool:
    return not done.read_errors and workspace.snapshot.stamp() == done.snapshot_stamp


@step("ingest", "Reading the images", holds=_still_true)
def ingest(workspace: Workspace, listing: Listing, params: DataParams, seed: int) -> Ingested:
    path, snapshot = workspace.root / LEDGER, workspace.snapshot
    stored = path.read_bytes() if path.exists() else versions.recorded_ledger(workspace.root)
    ledger = Ledger() if stored is None else Ledger.from_bytes(stored)
    known = KnownFiles(workspace.cache / "known-files.json", listing, code_version())
    with progress("hashed", len(listing.files), "files") as bar:
        seen, skipped = snapshot.take(listing, ledger, bar.update, known)
    known.save()
    check_readable(listing, seen, skipped, params.max_skipped)
    before, details = ledger.entries, Details(workspace.cache, snapshot.file)
    items, ledger = assign(seen, ledger, params, seed, details)
    details.save()
    if moved := sum(entry.split != ledger.entries[sha256].split for sha256, entry in before.items()):
        log.warning(
            "Your splits or groups, or a change in which images count as copies, move %d image(s) to another split "
            "than earlier versions had them in.",
            moved,
        )
    dataset = Dataset(
        synthetic=params.path is None,
        images=items,
        skipped=skipped,
        untaught=dict(sorted(listing.untaught.items())),
        columns=listing.columns,
        grouped_by=listing.grouped_by,
    )
    snapshot.keep_only(item.sha256 for item in items)
    recorded = File.write(workspace, path, ledger.to_bytes())
    return _ingested(workspace, dataset, File.write(workspace, snapshot.manifest, json_bytes(dataset)), recorded)


@step("ingest", "Checking the snapshot")
def adopt_snapshot(workspace: Workspace, stamp: str) -> Ingested:
    """The data as DVC has checked it out, in place of the user's folder."""
    snapshot, paths = workspace.snapshot, (workspace.snapshot.manifest, workspace.root / LEDGER)
    manifest, ledger = (File.write(workspace, path, path.read_bytes()) for path in paths)
    dataset = manifest.read(workspace, Dataset)
    for item in dataset.images:
        if not (copy := snapshot.file(item.sha256)).is_file() or file_sha256(copy) != item.sha256:
            raise UserError(
                f"The snapshot's copy of {item.path} is missing or damaged. Restore it with: dvc pull --force"
            )
    snapshot.keep_only(item.sha256 for item in dataset.images)
    return _ingested(workspace, dataset, manifest, ledger)


def splits_of(workspace: Workspace, dataset: Dataset) -> dict[str, Split]:
    def split(name: str) -> Split:
        members = dataset.split(name)
        return Split(
            images=File.store(workspace, "images.json", json_bytes([item.sha256 for item in members])),
            labels=File.store(workspace, "labels.json", json_bytes([item.label for item in members])),
        )

    return {name: split(name) for name in SPLITS}


def _ingested(workspace: Workspace, dataset: Dataset, manifest: File, ledger: File) -> Ingested:
    return Ingested(
        manifest=manifest,
        ledger=ledger,
        splits=splits_of(workspace, dataset),
        snapshot_stamp=workspace.snapshot.stamp(),
        read_errors=any(file.reason.startswith(READ_ERROR) for file in dataset.skipped),
    )


def take_in(
    workspace: Workspace, listing: Listing, classes: list[str], copies: Snapshot, params: DataParams
) -> tuple[Dataset, dict[str, int]]:
    """New images for an audit, as a test split, with the count under each name that is not in `classes`.

    A copy of an image in the ledger joins that image's group. The ledger is only read.
    """
    ledger = Ledger.read(workspace.root / LEDGER)
    listing.files, unknown = with_classes(listing, classes, workspace.class_names(params))
    with progress("hashed", len(listing.files), "files") as bar:
        seen, skipped = copies.take(listing, ledger, bar.update)
    if not seen:
        raise UserError(f"Found no readable image ({skipped[0].path}: {skipped[0].reason}). Give JPEG or PNG files.")
    details = Details(workspace.cache, copies.file, workspace.snapshot.file)
    group_of = group_copies({i.sha256: i.signature for i in seen}, ledger, details, params.copies == "similar")[0]
    items = [Item(path=i.path, label=i.label, sha256=i.sha256, split="test", group=group_of[i.sha256]) for i in seen]
    return Dataset(images=items, skipped=skipped, columns=listing.columns), unknown
