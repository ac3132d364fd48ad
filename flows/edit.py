"""The editing flow: a version's own data and settings, trained again with a person's edits."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from prefect.states import State

from cbmflow.data.snapshot import ImageFiles
from cbmflow.editing.request import refuse_idle, updated
from cbmflow.edits import Act, Edit, EditCommand, Effect, records_of
from cbmflow.flows.concepts import TrainingInputs
from cbmflow.flows.evaluate import evaluate_trained
from cbmflow.flows.fit import fit
from cbmflow.flows.release import Candidate, release
from cbmflow.promotion import changes
from cbmflow.promotion.model_version import ModelVersion, model_settings
from cbmflow.results import EditResult
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.run_state import completed, main_flow
from cbmflow.stores import edit_log, migrations
from cbmflow.stores.model_versions import RegisteredVersion
from cbmflow.tasks import record
from cbmflow.tasks.encoders import teacher_of, with_second
from cbmflow.tasks.ingest import DataVersion
from cbmflow.tasks.labels import with_new_answers
from cbmflow.tasks.report import write_preview


@dataclass(frozen=True)
class Change:
    edits: list[Edit]
    """New entries of edits.yaml, or undone ones."""
    act: Act
    image: Path | None = None
    """A correction's, named by its hash."""
    from_review: bool = False
    """Whether the review page's answers come with it. Its edits are in edits.yaml already."""


@main_flow("cbmflow-edit")
def edit(run: RunContext, number: int, change: Change, dry_run: bool, photos: bool) -> State:
    changed, image = change.edits, change.image
    workspace, earlier = run.workspace, edit_log.read(run.workspace.root)
    run.open_registry()
    if not dry_run:
        run.registry.check_ready()
    chosen = run.versions.open(number)
    training, lock = _inputs_of(run, chosen)
    if change.from_review:
        training = replace(training, pool=with_new_answers(run, training.pool))
    corrected = edit_log.images(workspace, earlier) | ({image.name: image} if image else {})
    run.images = ImageFiles(workspace.snapshot, corrected, chosen.images)

    fitted = fit(run, training, edits := updated(earlier, changed))
    model = run.open_model(fitted.head.model)
    if not change.from_review:
        refuse_idle(changed, model.edit_statuses)
    new = ModelVersion("", None, (model.backbone, model.bottleneck), chosen.dataset, training.params.flat(), [], edits)
    compared = changes.compare(run.versions.with_edits(chosen, earlier), new, run.versions.features, splits=["val"])

    effect = Effect(images=compared.compared, fixed=compared.flipped["fixed"], broken=compared.flipped["broken"])
    measured = {"parent": compared.before, "effect": effect}
    act = change.act.model_copy(update=measured | {"at": datetime.now(UTC).replace(microsecond=0)})
    changed = [entry.signed(entry.made.model_copy(update=measured) if change.from_review else act) for entry in changed]
    edits = updated(earlier, changed)
    result = EditResult.of(changed, compared, records_of(edits, model.edit_statuses), change.from_review)
    if dry_run:
        report = write_preview(run, result, compared, photos and training.params.audit.photos, model.backbone.bit_depth)
        return completed("previewed", replace(result, report=report, computed=run.computed()))

    if image:
        edit_log.keep_image(workspace, image.read_bytes())
    if changed:
        edit_log.save(workspace, changed)
    migrations.hide_addresses_in_own_lock(workspace)
    evaluation = evaluate_trained(run, training, fitted)
    in_dvc = record.version_edit(run, lock, fitted.concepts.pool, fitted.head.filtered, evaluation.metrics)
    command = EditCommand(**dict(act), ids=result.ids, what=result.what, undoes=any(edit.undone for edit in changed))
    released, state = release(run, Candidate(training, edits, fitted, evaluation, in_dvc, command))
    workspace.commit(f"Record model version {released.version}, an edit of version {result.parent}")
    return completed(released.gate.outcome if released.gate else state, result.registered_as(released))


def _inputs_of(run: RunContext, version: RegisteredVersion) -> tuple[TrainingInputs, bytes]:
    """With its dvc.lock. Settings that decide no model are the workspace's own."""
    dataset, file = version.require_images(), run.workspace.params_file()
    for key, value in model_settings(version.params).items():
        file.set(key, value)
    run.workspace.addresses.hide(file.tree)
    pool, lock = run.versions.pool_and_lock(version)
    teacher = teacher_of(run, version.record, version.backbone).plain
    encoders = with_second(run, version.backbone.plain, teacher, file.params())
    return TrainingInputs(DataVersion(run, dataset), run.save("raw.json", pool), encoders, file.params()), lock
