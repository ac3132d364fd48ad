"""From what a person typed to entries of edits.yaml. It is quick, and refuses bad input before anything is trained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cbmflow import files
from cbmflow.concepts.filters import Fate, stems_of
from cbmflow.concepts.patterns import is_pattern
from cbmflow.data.listing import printable
from cbmflow.data.sheets import tidied
from cbmflow.edits import NUISANCES, Act, Edit, EditStatus, in_force
from cbmflow.errors import UserError, among

if TYPE_CHECKING:
    from cbmflow.model_folder import ModelFolder

LAST = 0
"""To undo: the newest edit that is in force."""
_LONGEST_REASON = 2000
"""MLflow limits the length of the tag that holds it."""
_LONGEST_PHRASE = 200
_LISTING = "List all with: cbmflow concepts"


@dataclass(frozen=True)
class EditRequest:
    image: Path | None = None
    label: str | None = None
    concept: str | None = None
    ban: Sequence[str] = ()
    erase: bool = False
    add: Sequence[str] = ()
    pin: Sequence[str] = ()
    rename: Sequence[tuple[str, str]] = ()
    undo: int | None = None


def check_record(reason: str, by: str | None) -> None:
    if len(reason) + len(by or "") > _LONGEST_REASON:
        raise UserError(f"The reason is over {_LONGEST_REASON} characters. Shorten it.")


def pending(edits: list[Edit]) -> list[Edit]:
    """Those that were made on the review page, and that no retrain from it has taken in yet."""
    return [edit for edit in in_force(edits) if edit.made.parent and not edit.made.effect]


def _phrase(typed: str, option: str) -> str:
    if not (phrase := tidied(typed)) or not phrase.isprintable() or len(phrase) > _LONGEST_PHRASE:
        raise UserError(f"--{option} needs a short phrase, such as 'a long green stem'.")
    if is_pattern(phrase):
        raise UserError(f"'{phrase}' is how patterns are named. Give a phrase for what can be seen.")
    return phrase


def _renaming(typed: str, new: str, fates: dict[str, Fate], classes: Sequence[str]) -> dict[str, str | None]:
    concept, name = _kept(typed, fates), _phrase(new, "rename")
    if name in fates and (fates[name].kept or fates[name].dropped_by in ("rename", "ban")):
        raise UserError(f"The name '{name}' is taken. Choose another, or first undo the edit that uses it.")
    if label := next((label for label in classes if stems_of(label) == stems_of(name)), None):
        raise UserError(f"'{label}' is a class, and so would explain nothing. Give a phrase for what can be seen.")
    return {"kind": "rename", "concept": concept, "name": name}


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
        raise UserError(f"'{typed}' is not in the model, as it is {fate.reason}. Choose another. {_LISTING}")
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
        renamed = edit.name and other.name and (edit.concept == other.concept or edit.name == other.name)
        if relabelled or renamed or (opposed and edit.concept == other.concept):
            raise UserError(f"That contradicts edit {other.id} ({other}). First use: cbmflow edit --undo {other.id}")


def entries_for(request: EditRequest, edits: list[Edit], model: ModelFolder, copy_of: str | None) -> list[Edit]:
    """The entries to add to `edits`, or the one to mark undone. `copy_of` is as in `Edit`."""
    if request.undo is not None:
        return [_undoing(edits, request.undo)]
    fates = {fate.concept: fate for fate in model.fates}
    label = request.label and among(request.label, model.bottleneck.classes, "class", "")
    live, entries = in_force(edits), []
    # The model may be older than an edit that brought a concept in.
    names = (edit.name or edit.concept for edit in in_force(edits, "add", "pin", "rename"))
    brought = {name: Fate(name, [], [], True, None, 0, None, None) for name in names}
    if request.image and request.concept:
        image = {
            "image": printable(str(request.image)),
            "sha256": files.file_sha256(request.image),
            "copy_of": copy_of,
        }
        entries.append({"kind": "correct", "concept": _kept(request.concept, fates | brought), "label": label, **image})
    for typed in request.ban:
        concept = _bannable(typed, [*fates, *brought])
        if concept == "background" and label and concept not in fates:
            raise UserError("Backgrounds are banned for all classes or none, as they are swapped. Leave out --label.")
        entries.append({"kind": "ban", "concept": concept, "label": label, "erase": request.erase})  # type: ignore[dict-item]
    for kind, typed in [*(("add", typed) for typed in request.add), *(("pin", typed) for typed in request.pin)]:
        concept = _phrase(typed, kind)
        concept = next(
            (name for name in (concept, *fates) if name in fates and name.casefold() == concept.casefold()), concept
        )
        if kind == "add" and concept in fates and fates[concept].kept:
            raise UserError(f"The model has '{concept}' already. To keep it in every retrain, use --pin.")
        entries.append({"kind": kind, "concept": concept})
    entries += [_renaming(old, new, fates | brought, model.bottleneck.classes) for old, new in request.rename]
    made: list[Edit] = []
    for number, entry in enumerate(entries, max((edit.id for edit in edits), default=0) + 1):
        _check_against(edit := Edit.model_validate({"id": number, **entry}), live + made)
        made.append(edit)
    return made


def updated(edits: list[Edit], changed: list[Edit]) -> list[Edit]:
    return list({edit.id: edit for edit in edits + changed}.values())


def refuse_idle(changed: list[Edit], statuses: list[EditStatus]) -> None:
    """A ban with nothing to remove is let through, as it may guard against later data."""
    status_of = {status.id: status for status in statuses}
    for edit in changed:
        if not edit.undone and edit.kind != "ban" and status_of[edit.id].status != "applied":
            raise UserError(f"Cannot {edit}. {status_of[edit.id].detail} Nothing was changed.")
