"""Step 1: hash, copy and split the images."""

from pydantic import BaseModel

from cbmflow.data.dataset import Dataset
from cbmflow.data.folders import SPLITS, Listing
from cbmflow.data.ledger import Ledger
from cbmflow.data.splits import assign
from cbmflow.files import json_bytes
from cbmflow.params import DataParams
from cbmflow.stores import versions
from cbmflow.stores.workspace import LEDGER, Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.progress import progress


class Split(BaseModel):
    """Two lists in one order. They are apart so that a step which is given the images cannot see the labels."""

    images: File
    labels: File


class Ingested(BaseModel):
    manifest: File
    ledger: File
    splits: dict[str, Split]
    snapshot_stamp: str


@step("ingest", "Reading the images", holds=lambda workspace, done: workspace.snapshot.stamp() == done.snapshot_stamp)
def ingest(workspace: Workspace, listing: Listing, params: DataParams, seed: int) -> Ingested:
    path, snapshot = workspace.root / LEDGER, workspace.snapshot
    stored = path.read_bytes() if path.exists() else versions.recorded_ledger(workspace.root)
    ledger = Ledger() if stored is None else Ledger.from_bytes(stored)
    with progress("hashed", len(listing.files), "files") as bar:
        seen, skipped = snapshot.take(listing, ledger, bar.update)
    items, ledger = assign(seen, ledger, params, seed)
    dataset = Dataset(synthetic=params.path is None, images=items, skipped=skipped)
    snapshot.keep_only(item.sha256 for item in items)

    def split(name: str) -> Split:
        members = dataset.split(name)
        return Split(
            images=File.store(workspace, "images.json", json_bytes([item.sha256 for item in members])),
            labels=File.store(workspace, "labels.json", json_bytes([item.label for item in members])),
        )

    return Ingested(
        ledger=File.write(workspace, path, ledger.to_bytes()),
        manifest=File.write(workspace, snapshot.manifest, json_bytes(dataset)),
        splits={name: split(name) for name in SPLITS},
        snapshot_stamp=snapshot.stamp(),
    )
