"""The steps of an audit, in order: the same for a model just trained and for a registered one on new images."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cbmflow.audit.cases import choose_examples
from cbmflow.audit.lineage import Lineage
from cbmflow.audit.summary import Arrival, Training
from cbmflow.concepts.names import meaningless
from cbmflow.data.dataset import Dataset, Item
from cbmflow.encoders.spec import CLASSIFIER, EncoderSpec
from cbmflow.files import json_bytes
from cbmflow.flows.embedding import FIRST_TEACHER_IMAGES, Embedder
from cbmflow.method.layer import HELD_OUT_ROWS
from cbmflow.model import read_applied
from cbmflow.params import AuditParams
from cbmflow.progress import progress
from cbmflow.stores.registry import Registry
from cbmflow.tasks import checks
from cbmflow.tasks.audit import Audited, Evidence, Example, audit
from cbmflow.tasks.baselines import embed_prompts
from cbmflow.tasks.cache import File
from cbmflow.tasks.cases import Prediction, explain_example, predict
from cbmflow.tasks.encoders import has_classifier
from cbmflow.tasks.head import Stored
from cbmflow.tasks.report import Reported, report

_CASES_AT_ONCE = 64
_MATCHED_IMAGES = 500
_CLASSIFIED_IMAGES = 1000


@dataclass(frozen=True)
class Subject:
    """A model, with what was made and learned in training it."""

    model: Stored
    classes: list[str]
    backbone: EncoderSpec
    teacher: EncoderSpec
    training: Training
    baselines: dict[str, File]


@dataclass(frozen=True)
class Examined:
    evidence: Evidence
    audited: Audited


def _sample_size(backbone: EncoderSpec, teacher: EncoderSpec) -> int | None:
    """A teacher other than the backbone sees only a sample, which for the most part it has seen in training."""
    return None if teacher.fingerprint == backbone.fingerprint else FIRST_TEACHER_IMAGES


def _to_search(
    embedder: Embedder, inspected: list[Item], watched: list[Item], teacher: EncoderSpec, classes: list[str]
) -> tuple[File, checks.Watched]:
    workspace, hashes = embedder.workspace, [item.sha256 for item in watched]
    embedder.embed(teacher, hashes)
    seen = File.store(workspace, "images.json", json_bytes(hashes))
    direction = embed_prompts(workspace, teacher.plain, classes).watermark
    items = File.store(workspace, "items.json", json_bytes(inspected))
    return items, checks.Watched(teacher=teacher.fingerprint, images=seen, direction=direction)


def searched(
    embedder: Embedder, dataset: Dataset, backbone: EncoderSpec, teacher: EncoderSpec
) -> tuple[File, checks.Watched]:
    """Where to look for shortcuts in the data that trains a model."""
    train, val, limit = dataset.split("train"), dataset.split("val"), _sample_size(backbone, teacher)
    watched = train[:limit] + val[: limit and HELD_OUT_ROWS]
    return _to_search(embedder, sorted(train + val, key=lambda item: item.sha256), watched, teacher, dataset.classes)


def examine(
    embedder: Embedder,
    subject: Subject,
    dataset: Dataset,
    manifest: File,
    arrival: Arrival | None,
    params: AuditParams,
    seed: int,
) -> Examined:
    """The backbone has embedded all of `dataset`. A test image that an edit was made on is left out."""
    workspace, model, backbone, new = embedder.workspace, subject.model, subject.backbone.fingerprint, bool(arrival)
    train, whole = dataset.split("train"), dataset
    spent = {sha256 for edit in read_applied(workspace.root / model.folder) for sha256 in edit.spent}
    if spent and (dataset := dataset.without_held_out(spent, ["test"])) != whole:
        manifest = File.store(workspace, "manifest.json", json_bytes(dataset))
    test, predictions = dataset.split("test"), predict(workspace, model, manifest)
    rows = predictions.read(workspace, list[Prediction])

    labelled, sampled = any(item.label for item in test), test[: _sample_size(subject.backbone, subject.teacher)]
    embedder.embed(subject.teacher, [item.sha256 for item in sampled])
    prompts = embed_prompts(workspace, subject.teacher.plain, subject.classes)
    if new:
        guessed = [item.model_copy(update={"label": row.predicted}) for item, row in zip(test, rows, strict=True)]
        inspected = [item for item in test if item.label] if labelled else guessed
        items, watched = _to_search(embedder, inspected, sampled, subject.teacher, subject.classes)
    else:
        items, watched = searched(embedder, dataset, subject.backbone, subject.teacher)
    shortcuts = checks.check_shortcuts(workspace, model, items, new, watched, embedder.images)
    judge = subject.baselines.get("dense", model) if new else None
    exact = workspace.params_file().params().data.copies == "exact"
    evidence = Evidence(
        predictions=predictions,
        baselines=subject.baselines,
        zero_shot=prompts.zero_shot,
        zero_shot_images=len(sampled) * (labelled and 2 * len(meaningless(subject.classes)) <= len(subject.classes)),
        shortcuts=shortcuts,
        labels=checks.check_labels(workspace, manifest, new, subject.classes, backbone, judge),
        copies=checks.check_copies(workspace, manifest, new, backbone, exact, embedder.images),
        classifier=_own_classifier(embedder, subject, train, rows, dataset.units(test)),
        examples=_examples(embedder, model, rows, params, seed),
    )
    return Examined(
        evidence, audit(workspace, model, subject.training, subject.teacher, manifest, arrival, evidence, seed)
    )


def _own_classifier(
    embedder: Embedder, subject: Subject, train: list[Item], rows: list[Prediction], units: np.ndarray
) -> File | None:
    workspace = embedder.workspace
    if not train or not has_classifier(workspace, subject.backbone):
        return None
    spec = replace(subject.backbone, layer=CLASSIFIER, precision="fp32")
    some = train[: max(_MATCHED_IMAGES, 6 * len(subject.classes))], rows[:_CLASSIFIED_IMAGES]
    embedder.embed(spec, [image.sha256 for images in some for image in images])
    matched, tested = (File.store(workspace, "images.json", json_bytes(images)) for images in some)
    return checks.check_classifier(
        workspace, spec.fingerprint, subject.classes, matched, tested, units[:_CLASSIFIED_IMAGES].tolist()
    )


def _examples(
    embedder: Embedder, model: Stored, rows: list[Prediction], params: AuditParams, seed: int
) -> list[Example]:
    labels, predicted = [row.label for row in rows], [row.predicted for row in rows]
    chosen = choose_examples(labels, predicted, np.array([row.margin for row in rows]), params.examples, seed)
    workspace, images, cluster, examples = embedder.workspace, embedder.images, embedder.cluster, []

    def explain(row: int) -> Example:
        case = explain_example(workspace, model, rows[row].sha256, params.lime_samples, seed, images, cluster)
        return Example(row=row, kind=chosen[row], explained=case)

    # The delay keeps the bar away when every example is cached.
    with progress("explained", len(chosen), "images", delay=1) as bar:
        for example in cluster.spread(explain, list(chosen), _CASES_AT_ONCE) if cluster else map(explain, chosen):
            examples.append(example)
            bar.update()
    return examples


def write_report(
    embedder: Embedder,
    examined: Examined,
    lineage: Lineage,
    params: AuditParams,
    registry: Registry | None,
    since: dict[str, Any],
) -> Reported:
    """`since` may hold the `gate`'s ruling, the `changes` since an earlier version, and the `edits`."""
    workspace, pixels = embedder.workspace, [example.explained.pixels for example in examined.evidence.examples]
    in_registry = params.remote_photos or not (registry and registry.external)
    context = File.store(workspace, "context.json", json_bytes({"lineage": lineage, **since}))
    return report(workspace, examined.audited.data, pixels, context, params.photos, in_registry, embedder.images)
