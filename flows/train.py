"""The training flow: from a workspace's settings to a registered, audited model."""

from dataclasses import dataclass
from pathlib import Path

from prefect import flow

from cbmflow.audit.findings import Finding, Verdict
from cbmflow.audit.lineage import Lineage
from cbmflow.concepts.sources import choose_llm
from cbmflow.data.dataset import Dataset, Skipped
from cbmflow.data.snapshot import ImageFiles
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.examine import examine, write_report
from cbmflow.flows.fit import fit
from cbmflow.flows.inputs import gather
from cbmflow.params import FilterParams, RegistryParams
from cbmflow.stores.registry import CHAMPION, Registry
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks import record
from cbmflow.tasks.cache import Journal, journal, log, software
from cbmflow.tasks.concepts import RawConcepts, generate_concepts, listed_concepts
from cbmflow.tasks.encoders import pin_encoder
from cbmflow.tasks.filter import filter_text
from cbmflow.tasks.ingest import ingest


@dataclass(frozen=True)
class Outcome:
    version: int
    registered: bool
    """Whether this run made the version."""
    promoted: bool
    champion: int
    accuracy: float
    nec: float
    concepts: int
    classes: list[str]
    images: dict[str, int]
    embedded: int
    teacher_images: int
    """How many of the training images the concept layer learned from."""
    report: Path
    example: Path
    """A test image to try the model on."""
    synthetic: bool
    data_version: str
    concept_version: str
    metrics: dict[str, float]
    verdict: Verdict
    findings: list[Finding]
    skipped: list[Skipped]
    computed: dict[str, float]
    """The steps that were not cached, with the seconds that each took."""


@flow(name="cbmflow-train", persist_result=False)
def train(root: str) -> Outcome:
    with journal() as tasks:
        return _train(Workspace.at(root), tasks)


def _train(workspace: Workspace, tasks: Journal) -> Outcome:
    inputs = gather(workspace, workspace.params_file().params())
    params, classes, seed = inputs.params, inputs.listing.classes, inputs.params.seed
    registry = Registry(workspace, params.registry.name)
    registry.aliases()  # a server that is down is better found before the training than after it
    backbone = pin_encoder(workspace, params.backbone.model, "backbone.model").spec
    teacher = pin_encoder(workspace, params.teacher.model, "teacher.model").spec

    for name in inputs.listing.empty:
        log.warning("The folder '%s' is empty, so it is not a class.", name)
    ingested = ingest(workspace, inputs.listing, params.data, seed)
    dataset = ingested.manifest.read(workspace, Dataset)

    if inputs.concepts:
        raw = listed_concepts(workspace, inputs.concepts)
    else:
        raw = generate_concepts(workspace, classes, choose_llm(params.llm), params.concepts, seed)
    text_filters = FilterParams(**params.filters.model_dump(exclude={"presence", "agreement"}))
    standing = filter_text(workspace, raw, classes, teacher, params.teacher.template, text_filters)

    embedder = Embedder(workspace, ImageFiles(workspace.snapshot))
    fitted = fit(embedder, dataset, ingested, raw, standing, (backbone, teacher), params)
    subject, filtered = fitted.subject, fitted.filtered
    examined = examine(embedder, subject, dataset, ingested.manifest, None, params.audit, seed)
    audited, metrics = examined.audited, examined.audited.metrics | fitted.trained.diagnostics

    versioned = record.version(
        workspace, ingested.manifest, ingested.ledger, raw, filtered, metrics, record.settings_digest(workspace)
    )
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
    reported = write_report(embedder, examined, lineage, params.audit, registry)
    registered = record.register(
        workspace, subject.model, subject.baselines, audited.data, metrics, reported, versioned, params
    )
    # Another registry counts its versions from 1 again, and its reports must not replace the workspace's.
    elsewhere = registry.external or params.registry != RegistryParams()
    folder = f"v{registered.version}" + (f"-{registered.identity[:8]}" if elsewhere else "")
    published = record.publish(
        workspace, registered.version, folder, ingested.manifest, filtered, examined.evidence.predictions, reported
    )
    workspace.commit(f"Record model version {registered.version}")

    computed = tasks.computed()
    tested = dataset.split("test")[0]
    example = next(found for found in inputs.listing.files if found.path == tested.path)
    return Outcome(
        version=registered.version,
        registered=registered.new and "register" in computed,
        promoted=registered.promoted and "register" in computed,
        champion=registry.aliases()[CHAMPION],
        accuracy=audited.metrics["accuracy"],
        nec=audited.metrics["nec"],
        concepts=int(audited.metrics["concepts_kept"]),
        classes=classes,
        images=dataset.counts(),
        embedded=sum(item.sha256 in embedder.done for item in dataset.images),
        teacher_images=fitted.teacher_images,
        report=published.page.at(workspace),
        example=workspace.snapshot.file(tested.sha256) if example.cell else example.file,
        synthetic=dataset.synthetic,
        data_version=versioned.versions["data_version"],
        concept_version=versioned.versions["concept_version"],
        metrics=metrics,
        verdict=audited.verdict,
        findings=audited.findings,
        skipped=dataset.skipped,
        computed=computed,
    )
