"""The training flow: from a workspace's settings to a registered, audited model, and the gate's ruling on it."""

from dataclasses import replace
from typing import Any

from prefect import flow
from prefect.states import Completed, State

from cbmflow.audit.lineage import Lineage
from cbmflow.concepts.sources import choose_llm
from cbmflow.data.dataset import Dataset
from cbmflow.data.snapshot import ImageFiles
from cbmflow.flows import webhook
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.examine import examine, write_report
from cbmflow.flows.fit import fit
from cbmflow.flows.inputs import Inputs, Source, gather
from cbmflow.flows.judge import judge
from cbmflow.flows.outcomes import Outcome
from cbmflow.flows.watching import show, watched
from cbmflow.logs import log
from cbmflow.params import FilterParams
from cbmflow.stores import garbage, recipes
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.registry import CHAMPION, KEY_TAG, Registry
from cbmflow.stores.shelf import Shelf
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks import compare, record
from cbmflow.tasks.cache import File, Journal, journal, software
from cbmflow.tasks.cluster import cluster_for
from cbmflow.tasks.concepts import RawConcepts, generate_concepts, listed_concepts, recorded_concepts
from cbmflow.tasks.encoders import pin_backbone, pin_encoder
from cbmflow.tasks.filter import filter_text
from cbmflow.tasks.ingest import Ingested, adopt_snapshot, ingest

_ARTIFACT = "cbmflow-train"
_RESTARTS = 2


# Prefect stores the exception of a failed run in any case. A pickle of one could hold a request, and so a key.
@flow(name="cbmflow-train", persist_result=False, result_serializer="json")
def train(root: str, source: Source = "live") -> State:
    """The state's name is the gate's ruling; Reverted, if the result is an earlier version; or Unchanged."""
    workspace = Workspace.at(root)
    with watched(workspace, _ARTIFACT), journal() as tasks:
        for _ in range(_RESTARTS):
            try:
                return _attempt(workspace, source, tasks)
            except record.Disturbed as error:
                log.warning("%s changed during the run, so it starts again from what is cached.", error.what)
        return _attempt(workspace, source, tasks)


def _attempt(workspace: Workspace, source: Source, tasks: Journal) -> State:
    settings = record.settings_digest(workspace)
    inputs = gather(workspace, workspace.params_file().params(), source)
    promotions = Promotions(workspace, Registry(workspace, inputs.params.registry.name))
    promotions.registry.aliases()  # a server that is down is better found before the training than after it
    with cluster_for(inputs.params) as cluster:
        embedder = Embedder(workspace, ImageFiles(workspace.snapshot), cluster)
        outcome, news = _train(embedder, inputs, settings, promotions)
    outcome = replace(outcome, computed=tasks.computed())

    show(_ARTIFACT, outcome.summary())
    ruled = webhook.announce(promotions, outcome, news)
    recipes.write_missing(workspace, promotions.registry)
    if record.settings_digest(workspace) == settings:
        garbage.note_in_use(workspace, tasks.used, embedder.encoders)
        workspace.commit(f"Record model version {outcome.version}")
    return Completed(name=ruled.capitalize(), message=outcome.headline(), data=outcome)


def _take_in(workspace: Workspace, inputs: Inputs) -> tuple[Ingested, File]:
    """The images, and the raw concept pool."""
    params = inputs.params
    if inputs.listing:
        for name in inputs.listing.empty:
            log.warning("The folder '%s' is empty, so it is not a class.", name)
        ingested = ingest(workspace, inputs.listing, params.data, params.seed)
    else:
        ingested = adopt_snapshot(workspace, workspace.snapshot.stamp())
    if inputs.recorded_pool:
        return ingested, recorded_concepts(workspace)
    if inputs.concepts:
        return ingested, listed_concepts(workspace, inputs.concepts)
    return ingested, generate_concepts(workspace, inputs.classes, choose_llm(params.llm), params.concepts, params.seed)


def _train(embedder: Embedder, inputs: Inputs, settings: str, promotions: Promotions) -> tuple[Outcome, bool]:
    """The outcome, and whether its ruling is news."""
    workspace, registry, params, seed = embedder.workspace, promotions.registry, inputs.params, inputs.params.seed
    backbone = pin_backbone(workspace, params.backbone, len(inputs.classes))
    teacher = pin_encoder(workspace, params.teacher.model, "teacher.model").spec
    ingested, raw = _take_in(workspace, inputs)
    dataset = ingested.manifest.read(workspace, Dataset)
    text_filters = FilterParams(**params.filters.model_dump(exclude={"presence", "agreement"}))
    standing = filter_text(workspace, raw, inputs.classes, teacher, params.teacher.template, text_filters)

    fitted = fit(embedder, dataset, ingested, raw, standing, (backbone, teacher), params)
    subject, filtered = fitted.subject, fitted.filtered
    examined = examine(embedder, subject, dataset, ingested.manifest, None, params.audit, seed)
    audited, metrics = examined.audited, examined.audited.metrics | fitted.trained.diagnostics
    versioned = record.version(
        workspace,
        record.Origin(ingested.manifest, ingested.ledger, settings, ingested.snapshot_stamp),
        raw,
        filtered,
        metrics,
    )

    identity = record.identity(subject.model, audited.data, params, versioned)
    known = registry.find(identity)
    new = compare.challenger(workspace, identity, known, subject.model, dataset, params, examined.evidence.shortcuts)
    judged = judge(new, subject.model.model_id, promotions, Shelf(workspace, registry), params.promotion)
    lineage = Lineage(
        versions=versioned.versions | {"code_version": software()["code_version"]},
        backbone=subject.backbone,
        teacher=subject.teacher,
        # A server's address is of no use to a reader, and may be private.
        concept_source=raw.read(workspace, RawConcepts).source.partition(" at ")[0],
        params=params.flat(),
        intended_use=params.audit.intended_use,
        audit_seed=seed,
        audited_with=software(),
    )
    since: dict[str, Any] = {"gate": judged.ruling, "changes": judged.changes}
    reported = write_report(embedder, examined, lineage, params.audit, registry, since)
    number = known or (
        record.register(
            workspace, identity, subject.model, subject.baselines, metrics, reported, versioned, judged.ruling, params
        ).version
    )

    folder = workspace.report_name(registry.is_own, recipes.name_of(number, {KEY_TAG: identity}))
    published = record.publish(
        workspace, number, folder, ingested.manifest, filtered, examined.evidence.predictions, reported
    )
    before = registry.aliases().get(CHAMPION)
    ruling = promotions.carry_out(number, judged.ruling) if judged.open and judged.ruling else judged.ruling
    champion = registry.aliases().get(CHAMPION)

    tested = dataset.split("test")[0]
    live = (f.file for f in (inputs.listing.files if inputs.listing else []) if f.path == tested.path and not f.cell)
    outcome = Outcome(
        version=number,
        model_id=subject.model.model_id,
        registered=not known,
        promoted=champion == number != before,
        champion=champion,
        gate=ruling,
        changes=judged.changes,
        accuracy=audited.metrics["accuracy"],
        nec=audited.metrics["nec"],
        concepts=int(audited.metrics["concepts_kept"]),
        classes=inputs.classes,
        images=dataset.counts(),
        embedded=sum(item.sha256 in embedder.done for item in dataset.images),
        teacher_images=fitted.teacher_images,
        report=published.page.at(workspace),
        example=next(live, workspace.snapshot.file(tested.sha256)),
        synthetic=dataset.synthetic,
        data_version=versioned.versions["data_version"],
        concept_version=versioned.versions["concept_version"],
        metrics=metrics,
        verdict=audited.verdict,
        findings=audited.findings,
        skipped=dataset.skipped,
        computed={},
    )
    return outcome, judged.open
