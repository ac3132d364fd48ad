"""The audit flow: any model, on its own test split or on new images."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from prefect.states import State

from cbmflow.audit.record import AuditRecord, Lineage
from cbmflow.data.dataset import Dataset
from cbmflow.data.listing import Listing
from cbmflow.data.snapshot import ImageFiles
from cbmflow.edits import records_of
from cbmflow.errors import UserError
from cbmflow.files import digest
from cbmflow.flows.embed import embed
from cbmflow.flows.evaluate import evaluate
from cbmflow.model_folder import ModelFolder, folder_files
from cbmflow.params import Params
from cbmflow.results import AuditResult
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.precision import Precisions
from cbmflow.runtime.run_state import completed, main_flow
from cbmflow.runtime.software import software
from cbmflow.stores.model_versions import RegisteredVersion, read_model_into
from cbmflow.stores.workspace import as_model_folder
from cbmflow.tasks.audit import AuditTarget
from cbmflow.tasks.encoders import teacher_of
from cbmflow.tasks.ingest import DataVersion, take_in_new_images
from cbmflow.tasks.report import write_report


@main_flow("cbmflow-audit")
def audit(run: RunContext, listing: Listing | None = None, model: str = "champion", photos: bool = True) -> State:
    """`model` is a version, an alias or a model folder. The state's name is the verdict."""
    workspace, params = run.workspace, run.workspace.params_file().params()
    version, folder, record = _open(run, model, params)
    target = _target(run, version, folder, record)
    name = f"{run.registry.name}, version {version.number}" if version else model
    dataset = version.dataset if version and version.has_images() else None

    # Copies, as the files may change meanwhile. They are no data version, so they stay out of the snapshot.
    with workspace.incoming() as copies:
        run.images, arrival, new_data = ImageFiles(copies, version.images if version and dataset else {}), None, None
        if listing:
            arrived, unknown = take_in_new_images(run, listing, target.classes, copies, params.data)
            used = [item for item in dataset.images if item.split != "test"] if dataset else []
            dataset = arrived.model_copy(update={"images": used + arrived.images}).at_depth(target.backbone.bit_depth)
            arrival, new_data = record.arrival(unknown), digest(arrived.images)[:32]
        elif not dataset:
            raise UserError(
                f"DVC's cache in {workspace.root} lacks the data that {name} was trained on. Fetch it with: dvc fetch "
                "--all-commits. Or give new images, as in: cbmflow audit photos"
            )
        target = _as_run_here(run, target, dataset)
        embed(run, target.backbone, [item.sha256 for item in dataset.images])
        evaluation = evaluate(run, target, DataVersion(run, dataset), params, arrival)

        trained_with = workspace.addresses.hidden(version.params) if version else {}
        status = run.promotions.statuses()[version.number] if version else None
        held = status.gate if status and not status.has_served else None
        verdict = held.qualify(evaluation.audit.verdict) if held else evaluation.audit.verdict
        lineage = Lineage(
            version=status.version if status else None,
            trained=status.created.date() if status and status.created else None,
            audited=datetime.now(UTC).date() if listing else None,
            registered=name if version else None,
            versions=version.versions if version else {},
            backbone=target.backbone,
            teacher=target.teacher,
            concept_source=record.lineage.concept_source if record.lineage else None,
            params=trained_with,
            intended_use=params.audit.intended_use or trained_with.get("audit.intended_use"),
            new_data=new_data,
            audit_seed=params.seed,
            audited_with=software(),
        )
        edits = records_of(version.edit_log if version else [], folder.edit_statuses)
        since = {"lineage": lineage, "verdict": verdict, "gate": held, "edits": edits}
        shown = params.audit.model_copy(update={"photos": photos and params.audit.photos})
        outside = run.registry.external if version else None
        pages = write_report(run, evaluation.audit.data, target.model, evaluation.measured, since, shown, outside)

    number, tag = (
        version.number if version else None,
        f"{'new' if listing else 'test'}-{digest(pages.data, shown.photos)[:8]}",
    )
    reports = workspace.reports(f"audit-{f'v{number}' if number else target.model.model_id}-{tag}")
    run.copy(pages.data, reports / "audit.json")
    if number:
        attached = {"audit.html": pages.registry_page, "audit.json": pages.data}
        run.registry.attach(number, {f"audits/{tag}/{key}": run.path(file) for key, file in attached.items()})
    result = AuditResult(
        model=name,
        version=number,
        new_data=bool(listing),
        images=dataset.counts()["test"],
        labelled=sum(bool(item.label) for item in dataset.split("test")),
        verdict=verdict,
        findings=evaluation.audit.findings,
        metrics=evaluation.metrics,
        report=run.path(run.copy(pages.page, reports / "audit.html")),
    )
    return completed(result.verdict.level, result, result.verdict.headline)


def _open(run: RunContext, model: str, params: Params) -> tuple[RegisteredVersion | None, ModelFolder, AuditRecord]:
    if path := as_model_folder(model):
        folder = read_model_into(run.workspace, path)
        _ = folder.fates  # a folder without them is refused before any work
        return None, folder, AuditRecord(teacher=params.teacher.model)
    run.open_registry()
    version = run.versions.open(run.registry.resolve(model))
    return version, version.folder, version.record


def _target(
    run: RunContext, version: RegisteredVersion | None, folder: ModelFolder, record: AuditRecord
) -> AuditTarget:
    stored = run.versions.baselines(version) if version else {}
    baselines = {name: run.save("linear.safetensors", data) for name, data in stored.items()}
    teacher = teacher_of(run, record, folder.backbone)
    classes = folder.bottleneck.classes
    return AuditTarget(run.save_model(folder.contents), classes, folder.backbone, teacher, record.training(), baselines)


def _as_run_here(run: RunContext, target: AuditTarget, dataset: Dataset) -> AuditTarget:
    """In fp32, as it predicts here, if its own precision cannot be had."""
    backbone, teacher = Precisions(run, dataset, partial(embed, run)).for_audit(target.backbone, target.teacher)
    folder = run.open_model(target.model)
    if backbone != target.backbone:
        changed = run.save_model(folder.contents | folder_files(backbone, folder.bottleneck))
        target = replace(target, model=target.model.model_copy(update={"files": changed.files}))
    return replace(target, backbone=backbone, teacher=teacher)
