"""The audit flow: any registered model, on its own test split or on new images."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

from prefect import flow
from prefect.states import Completed, State

from cbmflow import files
from cbmflow.audit.edits import records
from cbmflow.audit.lineage import Lineage
from cbmflow.data.incoming import list_incoming
from cbmflow.data.listing import Listing
from cbmflow.data.snapshot import ImageFiles, Snapshot
from cbmflow.data.sources import contents, opened
from cbmflow.errors import UserError
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.examine import examine, write_report
from cbmflow.flows.outcomes import AuditOutcome
from cbmflow.flows.precision import as_run_here
from cbmflow.flows.recall import Recalled, recall, training_data
from cbmflow.flows.watching import show, watched
from cbmflow.model import read_applied
from cbmflow.params import Params
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, software
from cbmflow.tasks.cluster import Cluster, cluster_for
from cbmflow.tasks.ingest import take_in

_ARTIFACT = "cbmflow-audit"


@flow(name="cbmflow-audit", persist_result=False, result_serializer="json")
def audit(
    root: str, data: str | None = None, model: str = "champion", photos: bool = True, unpacked: bool = False
) -> State:
    """The state's name is the verdict. If the caller has `unpacked` an archive, `data` is only its name."""
    workspace = Workspace.at(root)
    # Copies, as the files may change meanwhile. They are no data version, so they stay out of the snapshot.
    incoming = Snapshot(workspace.cache / "incoming")
    with watched(workspace, _ARTIFACT), ExitStack() as stack:
        stack.callback(shutil.rmtree, incoming.root, ignore_errors=True)
        stack.callback(files.remove, workspace.unpacked("audit").home)
        params = workspace.params_file().params()
        params = params.model_copy(
            update={"audit": params.audit.model_copy(update={"photos": photos and params.audit.photos})}
        )
        recalled, cluster = recall(workspace, params, model), stack.enter_context(cluster_for(params))
        listing = _listed(workspace, params, data, unpacked) if data else None
        outcome = _audit(workspace, params, recalled, listing, incoming, cluster)
        show(_ARTIFACT, outcome.summary())
    return Completed(name=outcome.verdict.level.capitalize(), message=outcome.verdict.headline, data=outcome)


def _listed(workspace: Workspace, params: Params, data: str, unpacked: bool) -> Listing:
    archive = workspace.unpacked("audit")
    if unpacked:
        source = contents(archive, data, params.data)
    else:
        source = opened(workspace.origin_of(data, "schedule.audit_data"), params.data, archive, ask=True)
    with source as (path, within):
        return list_incoming(path, params.data, within)


def _audit(
    workspace: Workspace,
    params: Params,
    recalled: Recalled,
    data: Listing | None,
    incoming: Snapshot,
    cluster: Cluster | None,
) -> AuditOutcome:
    subject, arrival, digest = recalled.subject, None, None
    dataset, held = training_data(workspace, recalled)
    if data:
        arrived, unknown = take_in(workspace, data, subject.classes, incoming, params.data)
        used = [item for item in dataset.images if item.split != "test"] if dataset else []
        dataset = arrived.model_copy(update={"images": used + arrived.images})
        arrival, digest = replace(recalled.arrival, unknown=unknown), files.digest(arrived.images)[:32]
    elif dataset is None:
        raise UserError(
            f"DVC's cache in {workspace.root} lacks the data that {recalled.name} was trained on. Fetch it with: dvc "
            "fetch --all-commits. Or give new images, as in: cbmflow audit photos"
        )

    embedder = Embedder(workspace, ImageFiles(incoming, held), cluster)
    subject = as_run_here(embedder, subject, dataset)
    embedder.embed(subject.backbone, [item.sha256 for item in dataset.images])
    manifest = File.store(workspace, "manifest.json", files.json_bytes(dataset))
    examined = examine(embedder, subject, dataset, manifest, arrival, params.audit, params.seed)
    lineage = Lineage(
        registered=recalled.name if recalled.version else None,
        versions=recalled.versions,
        backbone=subject.backbone,
        teacher=subject.teacher,
        concept_source=recalled.concept_source,
        params=recalled.params,
        intended_use=params.audit.intended_use or recalled.params.get("audit.intended_use"),
        new_data=digest,
        audit_seed=params.seed,
        audited_with=software(),
    )
    edits = records(recalled.edits, read_applied(workspace.root / subject.model.folder))
    reported = write_report(embedder, examined, lineage, params.audit, recalled.registry, {"edits": edits})

    name = f"{'new' if data else 'test'}-{files.digest(reported.data, params.audit.photos)[:8]}"
    folder = workspace.reports(f"audit-{f'v{recalled.version}' if recalled.version else subject.model.model_id}-{name}")
    reported.data.copy_to(workspace, folder / "audit.json")
    page = reported.page.copy_to(workspace, folder / "audit.html")
    if recalled.registry and recalled.version:
        attached = {"audit.html": reported.registry_page, "audit.json": reported.data}
        recalled.registry.attach(recalled.version, {f"audits/{name}/{n}": f.at(workspace) for n, f in attached.items()})
    audited = examined.audited
    return AuditOutcome(
        model=recalled.name,
        version=recalled.version,
        new_data=bool(data),
        accuracy=audited.metrics.get("accuracy"),
        images=dataset.counts()["test"],
        labelled=sum(bool(item.label) for item in dataset.split("test")),
        verdict=audited.verdict,
        findings=audited.findings,
        metrics=audited.metrics,
        report=page.at(workspace),
    )
