"""The training flow: from a workspace's settings to a registered, audited model, and the gate's ruling on it."""

from dataclasses import replace
from functools import partial

from prefect import flow
from prefect.states import Completed, State

from cbmflow import files
from cbmflow.data.dataset import Dataset
from cbmflow.data.snapshot import ImageFiles
from cbmflow.edits import Edit
from cbmflow.flows import pool, webhook
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.fit import Basis, fit
from cbmflow.flows.inputs import Inputs, Source, check_names, gather
from cbmflow.flows.release import Candidate, release
from cbmflow.flows.watching import show, watched
from cbmflow.logs import log
from cbmflow.stores import edit_log, garbage
from cbmflow.stores.database import Database
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.registry import Registry
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks import record
from cbmflow.tasks.cache import Journal, journal
from cbmflow.tasks.cluster import cluster_for
from cbmflow.tasks.encoders import pin_backbone, pin_encoder
from cbmflow.tasks.ingest import Ingested, adopt_snapshot, ingest

_ARTIFACT = "cbmflow-train"
_RESTARTS = 2


# Prefect stores the exception of a failed run in any case. A pickle of one could hold a request, and so a key.
@flow(name="cbmflow-train", persist_result=False, result_serializer="json")
def train(root: str, source: Source = "live", download: bool = True) -> State:
    """The state's name is the gate's ruling; Reverted, if the result is an earlier version; or Unchanged.

    A caller that has just fetched the data from its address can spare the `download`.
    """
    workspace = Workspace.at(root)
    with watched(workspace, _ARTIFACT), journal() as tasks:
        for _ in range(_RESTARTS):
            try:
                return _attempt(workspace, source, download, tasks)
            except record.Disturbed as error:
                log.warning("%s changed during the run, so it starts again from what is cached.", error.what)
        return _attempt(workspace, source, download, tasks)


def _attempt(workspace: Workspace, source: Source, download: bool, tasks: Journal) -> State:
    settings = record.settings_digest(workspace)
    inputs, edits = gather(workspace, workspace.params_file().params(), source, download), edit_log.read(workspace.root)
    check_names(workspace, inputs)
    promotions = Promotions(workspace, Registry(workspace, inputs.params.registry.name))
    promotions.registry.check_ready()
    promotions.remember()  # while the registry and versions/ are as the last command left them
    with cluster_for(inputs.params) as cluster:
        embedder = Embedder(workspace, ImageFiles(workspace.snapshot, edit_log.images(workspace, edits)), cluster)
        candidate = _train(embedder, inputs, edits, settings)
        outcome, news = release(embedder, candidate, promotions)
    tested = candidate.basis.dataset.split("test")[0]
    live = (f.file for f in (inputs.listing.files if inputs.listing else []) if f.path == tested.path and not f.cell)
    outcome = replace(outcome, computed=tasks.computed(), example=next(live, outcome.example))

    show(_ARTIFACT, outcome.summary())
    ruled = webhook.announce(promotions, outcome, news)
    promotions.remember()
    if record.settings_digest(workspace) == settings:
        garbage.note_in_use(workspace, tasks.used, embedder.encoders)
        workspace.commit(f"Record model version {outcome.version}")
    return Completed(name=ruled.capitalize(), message=outcome.headline(), data=outcome)


def _take_in(workspace: Workspace, inputs: Inputs) -> Ingested:
    Database(workspace).forget_misread()
    if not inputs.listing:
        return adopt_snapshot(workspace, workspace.snapshot.stamp())
    for note in inputs.listing.notes:
        log.warning("%s", note)
    if not inputs.listing.root.is_relative_to(unpacked := workspace.unpacked("training").home):
        files.remove(unpacked)
    return ingest(workspace, inputs.listing, inputs.params.data, inputs.params.seed)


def _train(embedder: Embedder, inputs: Inputs, edits: list[Edit], settings: str) -> Candidate:
    workspace, params = embedder.workspace, inputs.params
    backbone = pin_backbone(workspace, params.backbone, len(inputs.classes))
    teacher = pin_encoder(workspace, params.teacher.model, "teacher.model").spec
    ingested = _take_in(workspace, inputs)
    dataset, raw = ingested.manifest.read(workspace, Dataset), pool.first_round(workspace, inputs)
    basis = Basis(dataset, ingested.manifest, ingested.splits, raw, backbone, teacher, params)
    if params.concepts.second_round and not inputs.recorded_pool:
        basis = replace(basis, raw=pool.second_round(embedder, basis))
    fitted = fit(embedder, basis, edits)
    origin = record.Origin(ingested.manifest, ingested.ledger, settings, ingested.snapshot_stamp)
    return Candidate(basis, edits, fitted, partial(record.version, workspace, origin, basis.raw, fitted.filtered))
