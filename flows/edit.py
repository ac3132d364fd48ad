"""The editing flow: a version's own data and settings, trained again with a person's edits."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from prefect import flow
from prefect.states import Completed, State

from cbmflow import files
from cbmflow.audit import changes
from cbmflow.audit.edits import records
from cbmflow.audit.versions import Version, model_settings
from cbmflow.data.snapshot import ImageFiles
from cbmflow.edits import Act, Applied, Edit, Editing, Effect, edits_version
from cbmflow.errors import UserError
from cbmflow.flows import webhook
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.fit import Basis, fit
from cbmflow.flows.outcomes import EditOutcome
from cbmflow.flows.recall import recall, training_data
from cbmflow.flows.release import Candidate, release
from cbmflow.flows.watching import show, watched
from cbmflow.model import read_applied, read_folder
from cbmflow.params import parse, render
from cbmflow.stores import edit_log, versions
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.registry import Registry
from cbmflow.stores.shelf import Shelf
from cbmflow.stores.workspace import PARAMS, RAW_CONCEPTS, Workspace
from cbmflow.tasks import record
from cbmflow.tasks.cache import File, journal
from cbmflow.tasks.cluster import cluster_for
from cbmflow.tasks.ingest import splits_of

_ARTIFACT = "cbmflow-edit"


def _basis(workspace: Workspace, registry: Registry, number: int) -> tuple[Basis, dict[str, Path], File]:
    """With the files of its images, and its dvc.lock. Settings that decide no model are the workspace's own."""
    file = workspace.params_file()
    recalled = recall(workspace, file.params(), str(number))
    dataset, held = training_data(workspace, recalled)
    if not dataset:
        raise UserError(
            f"DVC's cache lacks the data of version {number}. Fetch it with: dvc fetch --all-commits. Or edit a newer "
            "version, with --model."
        )
    for key, value in model_settings(recalled.params).items():
        file.set(key, value)
    workspace.addresses.hide(file.tree)
    with registry.attached(number, [RAW_CONCEPTS, "dvc.lock"]) as attached:
        raw = File.store(workspace, Path(RAW_CONCEPTS).name, (attached / RAW_CONCEPTS).read_bytes())
        lock = File.store(workspace, "dvc.lock", _without_addresses(workspace, attached / "dvc.lock"))
    # Under the name that a run gives it, the steps that read it are cached.
    described, own = files.json_bytes(dataset), workspace.snapshot.manifest
    current = own.exists() and own.read_bytes() == described
    manifest = File.write(workspace, own, described) if current else File.store(workspace, own.name, described)
    encoders = recalled.subject.backbone.plain, recalled.subject.teacher.plain
    return Basis(dataset, manifest, splits_of(workspace, dataset), raw, *encoders, file.params()), held, lock


def _without_addresses(workspace: Workspace, lock: Path) -> bytes:
    """An earlier release left a query in the settings that a dvc.lock records."""
    tree = parse(text := lock.read_bytes())
    settings = tree.get("stages", {}).get(versions.STAGE, {}).get("params", {}).get(PARAMS, {})
    return render(tree) if workspace.addresses.hide(settings) else text


def _parent(shelf: Shelf, number: int, earlier: list[Edit]) -> Version:
    """The version that already has the `earlier` edits, if one was made from the same basis. It may be held."""
    chosen, tags = shelf.open(number), shelf.registry.tags(number)
    wanted = tags["data_version"], edits_version(earlier).get("edits_version")
    if tags.get("edits_version") != wanted[1]:
        for entry in reversed(shelf.registry.listed()):
            alike = (entry.tags.get("data_version"), entry.tags.get("edits_version")) == wanted
            if alike and (found := shelf.open(entry.version)).basis == chosen.basis:
                return found
    return chosen


def _with(earlier: list[Edit], changed: list[Edit]) -> list[Edit]:
    return list({edit.id: edit for edit in earlier + changed}.values())


def _measured(act: Act, compared: changes.Changes) -> Act:
    effect = Effect(images=compared.compared, fixed=compared.flipped["fixed"], broken=compared.flipped["broken"])
    now = datetime.now(UTC).replace(microsecond=0)
    return Act(reason=act.reason, by=act.by, at=now, parent=compared.before, effect=effect)


def _refuse_idle(changed: list[Edit], outcomes: list[Applied]) -> None:
    applied = {each.id: each for each in outcomes}
    for edit in changed:
        # A ban with nothing to remove may still guard against later data.
        if not edit.undone and edit.kind != "ban" and applied[edit.id].status != "applied":
            raise UserError(f"Cannot {edit}. {applied[edit.id].detail} Nothing was changed.")


@flow(name="cbmflow-edit", persist_result=False, result_serializer="json")
def edit(
    root: str, number: int, changed: list[Edit], image: str | None, act: Act, dry_run: bool, photos: bool
) -> State:
    """`changed` are new entries of edits.yaml, or undone ones. `image` is a correction's, named by its hash."""
    workspace = Workspace.at(root)
    with watched(workspace, _ARTIFACT), journal() as tasks:
        registry = Registry(workspace, workspace.params_file().params().registry.name)
        if not dry_run:
            registry.check_ready()
        shelf, earlier = Shelf(workspace, registry), edit_log.read(workspace.root)
        basis, held, lock = _basis(workspace, registry, number)
        held |= edit_log.images(workspace, earlier) | ({Path(image).name: Path(image)} if image else {})
        with cluster_for(basis.params) as cluster:
            embedder = Embedder(workspace, ImageFiles(workspace.snapshot, held), cluster)
            fitted = fit(embedder, basis, edits := _with(earlier, changed))
            folder = workspace.root / fitted.trained.model.folder
            _refuse_idle(changed, applied := read_applied(folder))

            new = Version("", None, read_folder(folder), basis.dataset, basis.params.flat(), [], edits)
            compared = changes.compare(_parent(shelf, number, earlier), new, shelf.features, splits=["val"])
            act = _measured(act, compared)
            changed = [edit.model_copy(update={"undone" if edit.undone else "made": act}) for edit in changed]
            outcome = EditOutcome.of(changed, compared, records(edits := _with(earlier, changed), applied))
            if dry_run:
                outcome = _preview(shelf, outcome, compared, photos and basis.params.audit.photos)
            else:
                if image:
                    edit_log.keep_image(workspace, Path(image).read_bytes())
                edit_log.save(workspace, changed)
                if (own_lock := workspace.root / "dvc.lock").exists():
                    files.write(own_lock, _without_addresses(workspace, own_lock))
                editing = Editing(**dict(act), ids=outcome.ids, what=outcome.what, undoes=bool(changed[0].undone))
                version = partial(record.version_beside, workspace, lock, basis.raw, fitted.filtered)
                outcome = _register(embedder, Candidate(basis, edits, fitted, version, editing), registry, outcome)
        show(_ARTIFACT, outcome.summary())
    return Completed(name=outcome.state(), message=outcome.headline(), data=replace(outcome, computed=tasks.computed()))


def _preview(shelf: Shelf, outcome: EditOutcome, compared: changes.Changes, photos: bool) -> EditOutcome:
    from cbmflow.report.pages import preview_page

    own = [entry for entry in outcome.edits if entry["id"] in outcome.ids or not entry["undone"]]
    shown = {
        "changes": json.loads(files.json_bytes(compared)),
        "edits": own,
        "ids": outcome.ids,
        "summary": outcome.effect_line(),
    }
    page = preview_page(shown, shelf.locate if photos else None)
    files.write(report := shelf.workspace.reports("edits") / f"v{outcome.parent}-{files.sha256(page)[:8]}.html", page)
    return replace(outcome, report=report)


def _register(embedder: Embedder, candidate: Candidate, registry: Registry, outcome: EditOutcome) -> EditOutcome:
    workspace = embedder.workspace
    released, news = release(embedder, candidate, promotions := Promotions(workspace, registry))
    webhook.announce(promotions, released, news)
    promotions.remember()
    workspace.commit(f"Record model version {released.version}, an edit of version {outcome.parent}")
    shared = ("version", "promoted", "champion", "gate", "accuracy", "verdict", "findings", "report")
    return replace(outcome, **{name: getattr(released, name) for name in shared})
