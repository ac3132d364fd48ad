"""What a run starts from. Everything here is quick, and refuses bad input before any model is loaded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal

from cbmflow import files
from cbmflow.concepts import filters
from cbmflow.concepts.labels.table import LabelTable, read_label_table
from cbmflow.concepts.names import check_meaningful
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.concepts.sources.file import FileSource, matching
from cbmflow.concepts.sources.registry import open_sources
from cbmflow.data.addresses import check_url, is_url
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.listing import Listing
from cbmflow.data.readers.archive import opened
from cbmflow.data.readers.registry import list_data, list_incoming
from cbmflow.data.sample import draw_sample
from cbmflow.data.survey import check_each_class_opens
from cbmflow.data.unpacked import Origin, is_packed
from cbmflow.edits import in_force
from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.params import DataParams, Params, flatten, paths_among
from cbmflow.report.inspection import class_lines
from cbmflow.stores import dvc, edit_log
from cbmflow.stores.layout import LEDGER, RAW_CONCEPTS
from cbmflow.stores.workspace import Workspace

_FROM_SNAPSHOT = "from-snapshot"
_ABOUT_ANSWERS = ("concepts.labels", "concepts.judge")


Source = Literal["live", "clone", "snapshot"]
"""Where the images come from: the user's data; the snapshot, for want of that data; or the snapshot on request."""


class Inputs:
    """Not a dataclass, as Prefect would search all its parts."""

    def __init__(
        self,
        workspace: Workspace,
        params: Params,
        counts: dict[str, int],
        listing: Listing | None,
        sources: list[ConceptSource],
    ) -> None:
        """Without a `listing`, the snapshot is used. Without `sources`, concepts/raw.json is. `counts` are by class."""
        self.params, self.counts, self.listing, self.sources = params, counts, listing, sources
        self.classes = sorted(counts)
        self.settings_digest, self.edits = workspace.settings_digest(), edit_log.read(workspace.root)
        self.label_table: LabelTable | None = None
        self.has_second_round = bool(sources and params.concepts.second_round)

    def announce(self) -> None:
        """Say what will be trained on, while it still costs nothing to stop."""
        log.info("%s", "\n".join(class_lines(self.counts)))
        for note in (note for part in (self.listing, self.label_table) if part for note in part.notes):
            log.warning("%s", note)

    def own_file(self, item: Item) -> Path | None:
        """The user's file, if it has one of its own."""
        listed = self.listing.files if self.listing else []
        return next((image.file for image in listed if image.path == item.path and not image.cell), None)


def _is_at_hand(workspace: Workspace, data: str) -> bool:
    return workspace.addresses.has(data) if is_url(data) else workspace.path_of(data).exists()


def lacking(data: str | None) -> str:
    """What a clone is without, in words."""
    return f"the private part of {data}" if data and is_url(data) else f"the data folder {data}"


def source_for(workspace: Workspace, params: Params) -> Source:
    """Only a clone that has never had the data goes without it. Anywhere else, its absence is a failure."""
    if not params.data.path or _is_at_hand(workspace, params.data.path) or not (workspace.root / "dvc.lock").exists():
        return "live"
    has_run = workspace.store.exists() or (workspace.private / "mlflow" / "artifacts").exists()
    return "clone" if not has_run or (workspace.private / _FROM_SNAPSHOT).exists() else "live"


def _from_snapshot(workspace: Workspace, params: Params, source: Source) -> Inputs:
    root = workspace.require().root
    if not all(path.exists() for path in (workspace.snapshot.manifest, root / LEDGER, root / RAW_CONCEPTS)):
        lacks = "the snapshot" if source == "snapshot" else f"both {lacking(params.data.path)} and the snapshot"
        raise UserError(f"{root} lacks {lacks}. Fetch it with: dvc pull")
    workspace.create()
    if not workspace.store.exists():
        (workspace.private / _FROM_SNAPSHOT).touch()
    images = Dataset.read(workspace.snapshot.manifest).images
    counts = dict(sorted(Counter(item.label for item in images).items()))
    if source == "snapshot":
        return Inputs(workspace, params, counts, None, [])
    locked = Params().flat() | dict(flatten(dvc.locked_stage((root / dvc.LOCK).read_bytes())["params"]))
    settings = {key: value for key, value in params.flat().items() if key.startswith(("concepts.", "llm.model"))}
    settings = {key: value for key, value in settings.items() if not key.startswith(_ABOUT_ANSWERS)}
    named = [workspace.path_of(setting) for setting in paths_among(settings).values()]
    if all(value == locked[key] for key, value in settings.items()) and not (named and all(map(matching, named))):
        return Inputs(workspace, params, counts, None, [])
    return Inputs(workspace, params, counts, None, open_sources(params, workspace.path_of))


def check(workspace: Workspace, params: Params, source: Source = "live") -> Inputs:
    """For a caller that does not hold the lock, and whose settings may not be saved yet."""
    if params.schedule.audit_data and is_url(params.schedule.audit_data):
        check_url(params.schedule.audit_data)
    is_archive = source == "live" and params.data.path and is_packed(workspace.origin_of(params.data.path))
    with workspace.locked() if is_archive else nullcontext():
        return _read(workspace, params, source)


def check_names(workspace: Workspace, inputs: Inputs) -> None:
    if inputs.has_second_round or any(source.needs_class_names for source in inputs.sources):
        names = workspace.class_names(inputs.params.data).giving(inputs.classes, inputs.params.data.names_start)
        check_meaningful(inputs.classes, set(names.values()))


def current_inputs(workspace: Workspace, source: Source, checked: Inputs | None = None) -> Inputs:
    """From the saved settings, which are then fit to be recorded. What was `checked` is used if it has those too."""
    workspace.hide_addresses()  # a person may have written one since the lock was taken
    settings_digest, params = workspace.settings_digest(), workspace.params_file().params()
    hidden = workspace.addresses.hidden
    if not checked or hidden(checked.params.flat()) != hidden(params.flat()):
        checked = _read(workspace, params, source)
        checked.announce()
    inputs = Inputs(workspace, params, checked.counts, checked.listing, checked.sources)
    inputs.settings_digest, inputs.label_table = settings_digest, checked.label_table
    check_names(workspace, inputs)
    return inputs


def _read(workspace: Workspace, params: Params, source: Source) -> Inputs:
    """List the data and read the concept file. The workspace is made only once the user's data has passed."""
    if source != "live":
        inputs = _from_snapshot(workspace, params, source)
        if source == "clone" and params.concepts.labels and workspace.path_of(params.concepts.labels).exists():
            inputs.label_table = read_label_table(
                workspace.path_of(params.concepts.labels), inputs.classes, params.data
            )
        return inputs
    sources = open_sources(params, workspace.path_of)
    if params.data.path is None:
        manifest = workspace.snapshot.manifest
        if manifest.exists() and not Dataset.read(manifest).synthetic:
            raise UserError(
                f"{workspace.root} was trained on your images, but its params.yaml names no data.path. Give the "
                "folder, as in: cbmflow run photos"
            )
        workspace.create()
        listing = list_data(_sample(workspace))
    else:
        origin, names = workspace.origin_of(params.data.path), workspace.class_names(params.data)
        workspace.check_apart_from(origin)
        with opened(origin, params.data, workspace.unpacked("training")) as (root, within):
            listing = list_data(root, params.data, names, within)
            check_each_class_opens(listing)
    inputs = Inputs(workspace, params, listing.counts, listing, sources)
    if params.concepts.labels:
        inputs.label_table = read_label_table(workspace.path_of(params.concepts.labels), inputs.classes, params.data)
    is_all = len(sources) == 1 and not inputs.label_table and not in_force(inputs.edits, "add", "pin")
    if is_all and isinstance(own := sources[0], FileSource):
        filters.survivors(own.concepts, filters.by_wording(own.concepts, listing.classes, params.filters))
    workspace.create()
    (workspace.private / _FROM_SNAPSHOT).unlink(missing_ok=True)
    return inputs


@contextmanager
def new_images(workspace: Workspace, origin: Origin, params: DataParams) -> Iterator[Listing]:
    """For an audit. If they are in an archive, the caller holds the lock, and they go with the block."""
    try:
        with opened(origin, params, workspace.unpacked("audit"), training=False) as (root, within):
            listing = list_incoming(root, params, within)
        yield listing
    finally:
        if is_packed(origin):
            files.remove(workspace.unpacked("audit").home)


def _sample(workspace: Workspace) -> Path:
    folder = workspace.private / "sample"
    with workspace.setting_up():
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            draw_sample(partial)
            partial.rename(folder)
    return folder
