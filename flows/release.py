"""From an audited model to a registered version, with the gate's ruling carried out and announced."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from cbmflow.audit.record import Lineage
from cbmflow.concepts.pool import Pool
from cbmflow.edits import Edit, EditCommand, records_of
from cbmflow.files import digest
from cbmflow.flows.concepts import TrainingInputs
from cbmflow.flows.evaluate import Evaluation
from cbmflow.flows.fit import FitResult
from cbmflow.params import PromotionParams
from cbmflow.promotion.gate import Ruling
from cbmflow.promotion.model_version import ModelVersion
from cbmflow.promotion.status import CHAMPION
from cbmflow.results import RunResult
from cbmflow.runtime import webhook
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.run_state import subflow
from cbmflow.runtime.software import software
from cbmflow.stores.mlflow.tags import name_of, version_tags
from cbmflow.tasks import gate, record
from cbmflow.tasks.report import ReportFiles, write_report


@dataclass(frozen=True)
class Candidate:
    training: TrainingInputs
    edits: list[Edit]
    fitted: FitResult
    evaluation: Evaluation
    in_dvc: record.DvcRecord
    command: EditCommand | None = None
    """What a person has just asked for, if that is why it was made."""


@subflow("cbmflow-release")
def release(run: RunContext, candidate: Candidate) -> tuple[RunResult, str]:
    """With how the run ended: the gate's ruling; "reverted", if the model is an earlier version; or "unchanged"."""
    training, edits, evaluation = candidate.training, candidate.edits, candidate.evaluation
    params, dataset, audit, model = training.params, training.data.dataset, evaluation.audit, evaluation.target.model
    in_dvc, folder = record.with_edits(run, candidate.in_dvc, edits), run.open_model(model)

    # A version is one model with one audit, on one data and concept version. None is registered twice.
    identity = digest(model.model_id, audit.data.sha256, params.audit, in_dvc.versions, params.registry.name)
    known, pool = run.registry.find(identity), in_dvc.versions["raw_concept_version"]
    weights, settings = (folder.backbone, folder.bottleneck), params.flat()
    new = ModelVersion(digest(identity, settings), known, weights, dataset, settings, audit.shortcuts, edits, pool)
    ruling, changes, is_news = _judge(
        run, new, in_dvc.versions | {"model_id": model.model_id}, params.promotion, candidate.command
    )

    edit_records = records_of(edits, folder.edit_statuses)
    status = run.promotions.statuses()[known] if known else None
    verdict = ruling.qualify(audit.verdict) if ruling and not (status and status.has_served) else audit.verdict
    trained = (status.created if status and status.created else datetime.now(UTC)).date()

    def pages_of(number: int) -> ReportFiles:
        lineage = _lineage(run, candidate, in_dvc).model_copy(update={"version": number, "trained": trained})
        since = {"lineage": lineage, "verdict": verdict, "gate": ruling, "changes": changes, "edits": edit_records}
        return write_report(run, audit.data, model, evaluation.measured, since, params.audit, run.registry.external)

    pages = pages_of(number := known or run.promotions.next_number())
    if not known:
        parts = evaluation.target, evaluation.metrics, pages, in_dvc, candidate.fitted.priors
        given = record.register(run, identity, *parts, version_tags(ruling, candidate.command), params).number
        if given != number:  # another workspace has used the same registry meanwhile
            pages = pages_of(number := given)
            run.registry.attach(number, {name: run.path(file) for name, file in record.audit_files(pages).items()})
    report_name = run.workspace.report_name(run.registry.is_own, name_of(number, identity))
    tables = training.data.manifest, candidate.fitted.head.filtered, evaluation.measured.predictions
    published = record.publish(run, number, report_name, *tables, pages)

    before = run.registry.aliases().get(CHAMPION)
    if ruling and is_news:
        ruling = run.promotions.carry_out(number, ruling)
    champion = run.registry.aliases().get(CHAMPION)
    result = RunResult(
        version=number,
        model_id=model.model_id,
        registered=not known,
        promoted=champion == number and before != number,
        champion=champion,
        gate=ruling,
        changes=changes,
        edits=edit_records,
        classes=dataset.classes,
        images=dataset.counts(),
        embedded=sum(item.sha256 in run.embedded for item in dataset.images),
        teacher_images=len(run.strings(candidate.fitted.concepts.sample.train)),
        report=run.path(published.page),
        example=run.images.file(dataset.split("test")[0].sha256),
        synthetic=dataset.synthetic,
        data_version=in_dvc.versions["data_version"],
        concept_version=in_dvc.versions["concept_version"],
        metrics=evaluation.metrics,
        verdict=verdict,
        findings=audit.findings,
        skipped=dataset.skipped,
        computed=run.computed(),
        domain=run.read(training.pool, Pool).domain(params.concepts.domain),
    )
    state = webhook.announce(run.promotions, result, is_news)
    run.promotions.remember()
    return result, state


def _judge(
    run: RunContext, new: ModelVersion, tags: dict[str, str], params: PromotionParams, command: EditCommand | None
) -> tuple[Ruling | None, dict[str, Any] | None, bool]:
    """The ruling, what changed, and whether the ruling has yet to be carried out and announced.

    A version is judged once. It is judged again only if the gate's settings change while it is the newest, and has
    never been the champion. So no later run undoes a rollback.
    """
    if new.number is None:
        ruling = gate.judge(run, new, tags, params, command)
        old = run.versions.first_readable(command.parent if command else None, ruling.champion, run.promotions.newest())
        if not old or (old.dataset and new.dataset and old.dataset.synthetic != new.dataset.synthetic):
            return ruling, None, True
        return ruling, run.read(gate.describe_changes(run, old, new), dict[str, Any]), True
    status, changes = run.promotions.statuses()[new.number], run.versions.audit_record(new.number).changes
    if not status.gate:  # it was registered without one, and a person may have chosen against it since
        return None, changes, False
    if status.has_served or new.number != run.promotions.newest() or status.gate.settings == params:
        return status.gate, changes, not status.announced
    ruling = gate.judge(run, new, tags, params, status.edit)
    run.promotions.record(new.number, ruling)
    return ruling, changes, True


def _lineage(run: RunContext, candidate: Candidate, in_dvc: record.DvcRecord) -> Lineage:
    params, target = candidate.training.params, candidate.evaluation.target
    return Lineage(
        versions=in_dvc.versions | {"code_version": software()["code_version"]},
        backbone=target.backbone,
        teacher=target.teacher,
        # A server's address is of no use to a reader, and may be private.
        concept_source=run.read(candidate.training.pool, Pool).source.partition(" at ")[0],
        params=params.flat(),
        intended_use=params.audit.intended_use,
        audit_seed=params.seed,
        audited_with=software(),
    )
