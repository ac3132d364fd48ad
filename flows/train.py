"""The training flow: from a workspace's settings to a registered, audited model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prefect import flow

from cbmflow.audit.findings import Finding
from cbmflow.concepts.sources import choose_llm
from cbmflow.data.dataset import Dataset, Item, Skipped
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.inputs import gather
from cbmflow.params import FilterParams, RegistryParams
from cbmflow.stores.database import Database
from cbmflow.stores.registry import CHAMPION, Registry
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks import record
from cbmflow.tasks.audit import audit
from cbmflow.tasks.cache import Journal, journal, log
from cbmflow.tasks.concepts import generate_concepts, listed_concepts
from cbmflow.tasks.embed import SHARD_IMAGES, embed_shard, load_shard
from cbmflow.tasks.encoders import pin_encoder
from cbmflow.tasks.filter import filter_agreement, filter_presence, filter_text
from cbmflow.tasks.head import train_head, train_probe
from cbmflow.tasks.ingest import ingest
from cbmflow.tasks.layer import train_layer
from cbmflow.tasks.progress import progress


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
    report: Path
    example: Path
    """A test image to try the model on."""
    synthetic: bool
    data_version: str
    concept_version: str
    metrics: dict[str, float]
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
    fit, val = ingested.splits["train"], ingested.splits["val"]

    if inputs.concepts:
        raw = listed_concepts(workspace, inputs.concepts)
    else:
        raw = generate_concepts(workspace, classes, choose_llm(params.llm), params.concepts, seed)
    text_filters = FilterParams(**params.filters.model_dump(exclude={"presence", "agreement"}))
    standing = filter_text(workspace, raw, classes, teacher, params.teacher.template, text_filters)

    # Where the teacher is the backbone, its pass finds nothing left to do.
    embedded = _embed(workspace, backbone, dataset.images)
    embedded |= _embed(workspace, teacher, [item for item in dataset.images if item.split != "test"])

    standing = filter_presence(workspace, raw, standing, fit.images, teacher.fingerprint, params.filters.presence)
    layer = train_layer(
        workspace, fit.images, val.images, backbone.fingerprint, teacher.fingerprint, standing.texts, params.layer, seed
    )
    filtered = filter_agreement(workspace, raw, standing, layer, params.filters.agreement)
    trained = train_head(workspace, fit, val, classes, backbone, layer, standing.names, filtered, params.head)
    probe = train_probe(workspace, fit, val, classes, backbone.fingerprint)
    audited = audit(workspace, ingested.manifest, trained, probe, teacher.name, params.audit, seed)

    versioned = record.version(
        workspace, ingested.manifest, ingested.ledger, raw, filtered, audited, record.settings_digest(workspace)
    )
    registered = record.register(workspace, trained, audited, versioned, params)
    # Another registry counts its versions from 1 again, and its reports must not replace the workspace's.
    elsewhere = registry.external or params.registry != RegistryParams()
    folder = f"v{registered.version}" + (f"-{registered.identity[:8]}" if elsewhere else "")
    published = record.publish(workspace, registered.version, folder, ingested.manifest, filtered, audited)
    workspace.commit(f"Record model version {registered.version}")

    computed = tasks.computed()
    tested = dataset.split("test")[0].path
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
        embedded=sum(item.sha256 in embedded for item in dataset.images),
        report=published.page.at(workspace),
        example=next(found.file for found in inputs.listing.files if found.path == tested),
        synthetic=dataset.synthetic,
        data_version=versioned.versions["data_version"],
        concept_version=versioned.versions["concept_version"],
        metrics=audited.metrics,
        findings=audited.findings,
        skipped=dataset.skipped,
        computed=computed,
    )


def _embed(workspace: Workspace, spec: EncoderSpec, items: Sequence[Item]) -> set[str]:
    """Embed what the database lacks, and return the hashes of that."""
    missing = Database(workspace).missing(spec.fingerprint, [item.sha256 for item in items])
    if missing:
        log.info("Embedding %d distinct images with %s", len(missing), spec.name)
        with progress("embedded", len(missing), "images") as bar:
            done = 0
            while done < len(missing):
                shard = embed_shard(workspace, spec, missing[done : done + SHARD_IMAGES])
                load_shard(workspace, shard)
                done += shard.images
                bar.update(shard.images)
    return set(missing)
