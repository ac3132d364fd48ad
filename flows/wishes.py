"""From what a person typed to entries of edits.yaml. It is quick, and refuses bad input before anything is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cbmflow import files
from cbmflow.concepts.filters import FILTERS, Fate, FilteredConcepts, stems_of
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import THUMBNAIL_FROM, signature
from cbmflow.data.listing import printable
from cbmflow.data.sheets import tidied
from cbmflow.edits import NUISANCES, Act, Edit, in_force
from cbmflow.errors import UserError, among
from cbmflow.model import read_folder
from cbmflow.stores import edit_log
from cbmflow.stores.workspace import LEDGER, Workspace

LAST = 0
"""To undo: the newest edit that is in force."""
_LISTING = "List all with: cbmflow concepts"


@dataclass(frozen=True)
class Wishes:
    image: Path | None
    label: str | None
    concept: str | None
    ban: Sequence[str]
    erase: bool
    add: Sequence[str]
    pin: Sequence[str]
    undo: int | None


def _undoing(edits: list[Edit], number: int) -> Edit:
    if not (live := in_force(edits)):
        raise UserError("No edit is in force, so there is nothing to undo.")
    if not (found := [edit for edit in live if number in (LAST, edit.id)]):
        listed = "; ".join(f"{edit.id} ({edit})" for edit in live)
        raise UserError(f"No edit {number} is in force. Give the id of one of these, not its version: {listed}.")
    return found[-1].model_copy(update={"undone": Act()})


def _kept(typed: str, fates: dict[str, Fate]) -> str:
    dropped = {name.casefold(): fate for name, fate in fates.items() if not fate.kept}
    kept = [name for name, fate in fates.items() if fate.kept]
    if typed not in kept and (fate := dropped.get(tidied(typed).casefold())):
        raise UserError(
            f"'{typed}' is not in the model, as it is {FILTERS[str(fate.dropped_by)]}. Choose another. {_LISTING}"
        )
    return among(typed, kept, "concept", _LISTING)


def _bannable(typed: str, names: list[str]) -> str:
    nuisance = {stems_of(name): name for name in NUISANCES}.get(stems_of(typed.lower().replace("color", "colour")))
    return nuisance if nuisance and typed not in names else among(typed, [*names, *NUISANCES], "concept", _LISTING)


def _check_against(edit: Edit, others: list[Edit]) -> None:
    for other in others:
        if other.wish == edit.wish:
            raise UserError(f"That is edit {other.id} already. If it has no version yet, make one with: cbmflow run")
        opposed = {edit.kind, other.kind} in ({"ban", "pin"}, {"ban", "add"}) and not (edit.label or other.label)
        relabelled = edit.sha256 and edit.sha256 == other.sha256 and edit.label != other.label
        if relabelled or (opposed and edit.concept == other.concept):
            raise UserError(f"That contradicts edit {other.id} ({other}). First use: cbmflow edit --undo {other.id}")


def _copy_of(workspace: Workspace, image: Path, sha256: str) -> str | None:
    ledger, similar = Ledger.read(workspace.root / LEDGER), workspace.params_file().params().data.copies == "similar"
    if sha256 in ledger.entries:
        return None
    details = Details(workspace.cache, lambda wanted: image if wanted == sha256 else workspace.snapshot.file(wanted))
    origins = group_copies({sha256: signature(decode(image, THUMBNAIL_FROM))}, ledger, details, similar)[1]
    return origins.get(sha256)


def changes(workspace: Workspace, wishes: Wishes, folder: Path) -> list[Edit]:
    """The entries to add to the file, or the one to mark undone. `folder` is the model that they are meant for."""
    edits = edit_log.read(workspace.root)
    if wishes.undo is not None:
        return [_undoing(edits, wishes.undo)]
    fates = {
        f.concept: f for f in FilteredConcepts.model_validate_json((folder / "concepts.json").read_bytes()).concepts
    }
    label = wishes.label and among(wishes.label, read_folder(folder)[1].classes, "class", "")
    live, entries = in_force(edits), []
    # The model may be older than an edit that brought a concept in.
    brought = {e.concept: Fate(e.concept, [], [], True, None, 0, None, None) for e in in_force(edits, "add", "pin")}
    if wishes.image and wishes.concept:
        sha256 = files.file_sha256(wishes.image)
        image = {
            "image": printable(str(wishes.image)),
            "sha256": sha256,
            "copy_of": _copy_of(workspace, wishes.image, sha256),
        }
        entries.append({"kind": "correct", "concept": _kept(wishes.concept, fates | brought), "label": label, **image})
    for typed in wishes.ban:
        concept = _bannable(typed, [*fates, *brought])
        entries.append({"kind": "ban", "concept": concept, "label": label, "erase": wishes.erase})  # type: ignore[dict-item]
    for kind, typed in [*(("add", typed) for typed in wishes.add), *(("pin", typed) for typed in wishes.pin)]:
        if not (concept := tidied(typed)) or not concept.isprintable():
            raise UserError(f"--{kind} needs a short phrase, such as 'a long green stem'.")
        concept = next(
            (name for name in (concept, *fates) if name in fates and name.casefold() == concept.casefold()), concept
        )
        if kind == "add" and concept in fates and fates[concept].kept:
            raise UserError(f"The model has '{concept}' already. To keep it in every retrain, use --pin.")
        entries.append({"kind": kind, "concept": concept})
    made: list[Edit] = []
    for number, entry in enumerate(entries, max((edit.id for edit in edits), default=0) + 1):
        _check_against(edit := Edit.model_validate({"id": number, **entry}), live + made)
        made.append(edit)
    return made
