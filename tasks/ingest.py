"""Hash, copy and split the images."""

from pydantic import BaseModel

from cbmflow import files
from cbmflow.data import intake
from cbmflow.data.dataset import Dataset
from cbmflow.data.details import Details
from cbmflow.data.known import KnownFiles
from cbmflow.data.ledger import Ledger
from cbmflow.data.listing import Listing
from cbmflow.data.snapshot import READ_ERROR, ImageFiles, Snapshot
from cbmflow.params import DataParams
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.runtime.software import code_version
from cbmflow.stores import dvc, edit_log, migrations
from cbmflow.stores.layout import LEDGER


class SnapshotFiles(BaseModel):
    manifest: File
    ledger: File
    stamp: str
    read_errors: bool
    """These may pass without any file changing."""


class DataVersion:
    """A manifest, with what the steps take of it. Not a dataclass, as Prefect would search all its images."""

    def __init__(self, run: RunContext, dataset: Dataset, snapshot: SnapshotFiles | None = None) -> None:
        self.dataset, self.snapshot = dataset, snapshot
        self.manifest = run.save(
            "manifest.json", run.path(snapshot.manifest).read_bytes() if snapshot else files.long_json_bytes(dataset)
        )
        self.train, self.val = (run.save_split(dataset.split(name)) for name in ("train", "val"))


def ingest(run: RunContext, inputs: Inputs) -> DataVersion:
    workspace, listing = run.workspace, inputs.listing
    run.images = ImageFiles(workspace.snapshot, edit_log.images(workspace, inputs.edits))
    migrations.forget_misread_images(run.database, workspace.snapshot)
    if listing:
        if not listing.root.is_relative_to(unpacked := workspace.unpacked("training").home):
            files.remove(unpacked)
        snapshot = take_snapshot(run, listing, inputs.params.data, inputs.params.seed)
        run.just_grouped = snapshot.manifest.sha256
    else:
        snapshot = adopt_snapshot(run, workspace.snapshot.stamp())
    return DataVersion(run, run.dataset(snapshot.manifest), snapshot)


def _is_still_there(run: RunContext, taken: SnapshotFiles) -> bool:
    return not taken.read_errors and run.workspace.snapshot.stamp() == taken.stamp


@step("ingest", "Reading the images", holds=_is_still_there)
def take_snapshot(run: RunContext, listing: Listing, params: DataParams, seed: int) -> SnapshotFiles:
    workspace, path = run.workspace, run.workspace.root / LEDGER
    ledger = Ledger.read(path if path.exists() else dvc.recorded_ledger(workspace.root) or path)
    known = KnownFiles(workspace.cache / "known-files.json", listing, code_version())
    details = Details(workspace.cache, workspace.snapshot.file)
    dataset, ledger = intake.take_in(listing, workspace.snapshot, ledger, known, details, params, seed)
    dataset = migrations.with_recorded_reasons(dataset, workspace.snapshot)
    files.write_pieces(path, ledger.pieces())
    return _write(run, dataset, files.long_json_bytes(dataset))


@step("ingest", "Checking the snapshot")
def adopt_snapshot(run: RunContext, stamp: str) -> SnapshotFiles:
    """The data as DVC has checked it out, in place of the user's folder."""
    snapshot = run.workspace.snapshot
    return _write(run, intake.verified(snapshot), snapshot.manifest.read_bytes())


def _write(run: RunContext, dataset: Dataset, manifest: bytes) -> SnapshotFiles:
    return SnapshotFiles(
        ledger=File(path=LEDGER, sha256=files.file_sha256(run.workspace.root / LEDGER)),
        manifest=run.write(run.workspace.snapshot.manifest, manifest),
        stamp=run.workspace.snapshot.stamp(),
        read_errors=any(file.reason.startswith(READ_ERROR) for file in dataset.skipped),
    )


def take_in_new_images(
    run: RunContext, listing: Listing, classes: list[str], copies: Snapshot, params: DataParams
) -> tuple[Dataset, dict[str, int]]:
    """As a test split, with the count under each name that is not in `classes`."""
    workspace = run.workspace
    names = workspace.class_names(params).giving(classes, params.names_start)
    listing.files, unknown = intake.with_classes(listing, classes, names)
    details = Details(workspace.cache, copies.file, workspace.snapshot.file)
    return intake.as_test_split(listing, copies, Ledger.read(workspace.root / LEDGER), details, params), unknown
