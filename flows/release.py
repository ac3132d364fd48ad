"""From a trained model to a registered, audited version, with the gate's ruling carried out."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cbmflow.audit import edits as audited_edits
from cbmflow.audit.lineage import Lineage
from cbmflow.edits import Edit, Editing, edits_version
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.examine import examine, write_report
from cbmflow.flows.fit import Basis, Fitted, with_baselines
from cbmflow.flows.judge import judge
from cbmflow.flows.outcomes import Outcome
from cbmflow.model import read_applied
from cbmflow.stores import edit_log
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.registry import CHAMPION
from cbmflow.stores.shelf import Shelf
from cbmflow.stores.standings import EDIT_TAG, name_of, ruling_tags
from cbmflow.stores.workspace import EDITS
from cbmflow.tasks import compare, record
from cbmflow.tasks.cache import File, software
from cbmflow.tasks.concepts import RawConcepts


@dataclass(frozen=True)
class Candidate:
    basis: Basis
    edits: list[Edit]
    fitted: Fitted
    version: Callable[[dict[str, float]], record.Versioned]
    """Given its metrics, puts its data and concepts in DVC."""
    editing: Editing | None = None
    """What a person has just asked for, if that is why it was made."""


def _versioned(embedder: Embedder, candidate: Candidate, metrics: dict[str, float]) -> record.Versioned:
    versioned = candidate.version(metrics)
    if not candidate.edits:
        return versioned
    log = File.store(embedder.workspace, EDITS, edit_log.as_bytes(candidate.edits))
    return record.Versioned(
        versions=versioned.versions | edits_version(candidate.edits), files=versioned.files | {EDITS: log}
    )


def _short(editing: Editing) -> Editing:
    return editing.model_copy(update={"what": textwrap.shorten(editing.what, 1000)})  # MLflow limits a tag's length


def release(embedder: Embedder, candidate: Candidate, promotions: Promotions) -> tuple[Outcome, bool]:
    """The outcome, and whether its ruling is news."""
    basis, edits, fitted, editing = candidate.basis, candidate.edits, candidate.fitted, candidate.editing
    workspace, registry, params, dataset = embedder.workspace, promotions.registry, basis.params, basis.dataset
    subject = with_baselines(embedder, basis, fitted)
    model, examined = (
        subject.model,
        examine(embedder, subject, dataset, basis.manifest, None, params.audit, params.seed),
    )
    audited, metrics = examined.audited, examined.audited.metrics | fitted.trained.diagnostics
    versioned = _versioned(embedder, candidate, metrics)

    identity = record.identity(model, audited.data, params, versioned)
    known, pool = registry.find(identity), versioned.versions["raw_concept_version"]
    new = compare.challenger(
        workspace, identity, known, model, dataset, params, examined.evidence.shortcuts, edits, pool
    )
    judged = judge(new, model.model_id, promotions, Shelf(workspace, registry), params.promotion, editing)
    lineage = Lineage(
        versions=versioned.versions | {"code_version": software()["code_version"]},
        backbone=subject.backbone,
        teacher=subject.teacher,
        # A server's address is of no use to a reader, and may be private.
        concept_source=basis.raw.read(workspace, RawConcepts).source.partition(" at ")[0],
        params=params.flat(),
        intended_use=params.audit.intended_use,
        audit_seed=params.seed,
        audited_with=software(),
    )
    records = audited_edits.records(edits, read_applied(workspace.root / model.folder))
    since: dict[str, Any] = {"gate": judged.ruling, "changes": judged.changes, "edits": records}
    reported = write_report(embedder, examined, lineage, params.audit, registry, since)
    tags = ruling_tags(judged.ruling) if judged.ruling else {}
    tags |= {EDIT_TAG: _short(editing).model_dump_json(), "parent": str(editing.parent)} if editing else {}
    after = promotions.missing().last_number()
    number = known or (
        record.register(
            workspace, identity, model, subject.baselines, metrics, reported, versioned, tags, params, after
        ).version
    )

    folder = workspace.report_name(registry.is_own, name_of(number, identity))
    published = record.publish(
        workspace, number, folder, basis.manifest, fitted.filtered, examined.evidence.predictions, reported
    )
    before = registry.aliases().get(CHAMPION)
    ruling = promotions.carry_out(number, judged.ruling) if judged.open and judged.ruling else judged.ruling
    champion = registry.aliases().get(CHAMPION)
    outcome = Outcome(
        version=number,
        model_id=model.model_id,
        registered=not known,
        promoted=champion == number != before,
        champion=champion,
        gate=ruling,
        changes=judged.changes,
        edits=records,
        accuracy=audited.metrics["accuracy"],
        nec=audited.metrics["nec"],
        concepts=int(audited.metrics["concepts_kept"]),
        classes=dataset.classes,
        images=dataset.counts(),
        embedded=sum(item.sha256 in embedder.done for item in dataset.images),
        teacher_images=len(fitted.taught.train.read(workspace, list[str])),
        report=published.page.at(workspace),
        example=embedder.images.file(dataset.split("test")[0].sha256),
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
