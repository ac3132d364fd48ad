"""Decide what a run's model is: a version that the registry has already, or a challenger for the gate."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cbmflow.audit import edits, gate
from cbmflow.audit.gate import Check, Ruling
from cbmflow.audit.versions import Version
from cbmflow.edits import Editing
from cbmflow.errors import CbmflowError
from cbmflow.logs import log
from cbmflow.params import PromotionParams
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.shelf import Shelf
from cbmflow.stores.standings import rolled_back
from cbmflow.tasks import compare


@dataclass(frozen=True)
class Judged:
    ruling: Ruling | None
    changes: dict[str, Any] | None
    open: bool
    """Whether the ruling has yet to be carried out and announced."""


def judge(
    new: Version, model_id: str, promotions: Promotions, shelf: Shelf, params: PromotionParams, editing: Editing | None
) -> Judged:
    """`new` has a number if it is registered.

    A version is judged once, and again only if the gate's settings change before it has ever been the champion or been
    followed by another. So no later run undoes a rollback.
    """
    if new.number is None:
        return _challenge(new, model_id, promotions, shelf, params, editing)
    standings, changes = promotions.standings(), shelf.record(new.number)[0].get("changes")
    standing = standings[new.number]
    if not standing.gate:  # it was registered without one, and a person may have chosen against it since
        return Judged(None, changes, open=False)
    if standing.has_served or new.number < max(standings) or standing.gate.settings == params:
        return Judged(standing.gate, changes, open=not standing.announced)
    ruling = _challenge(new, model_id, promotions, shelf, params, standing.edit).ruling
    assert ruling
    promotions.record(new.number, ruling)
    return Judged(ruling, changes, open=True)


def _challenge(
    new: Version, model_id: str, promotions: Promotions, shelf: Shelf, params: PromotionParams, editing: Editing | None
) -> Judged:
    workspace, numbers = shelf.workspace, promotions.rivals()
    champion, best = (_open(shelf, number) for number in numbers)
    if lost := [number for number, found in zip(numbers, (champion, best), strict=True) if number and not found]:
        checks = [
            Check(kind="comparable", result="hold", message=f"The files of version {lost[0]} are missing or damaged.")
        ]
    elif not champion and (absent := _absent_champion(model_id, promotions)):
        checks = absent
    else:
        checks = compare.judge(workspace, new, champion, best, params, shelf).checks
    if champion and editing:
        same = [s.version for s in promotions.standings().values() if s.has_served and s.model_id == model_id]
        restored = same[-1] if same and editing.undoes and new.basis == champion.basis else None
        checks = list(edits.for_an_edit(checks, champion.number, restored))
    checks += [
        *(edits.unapproved(new, champion, editing) if champion else []),
        *_withdrawn(new, model_id, champion, promotions, shelf),
        *(promotions.missing().checks(model_id) if numbers[0] else []),
    ]
    ruling = gate.rule(checks, numbers[0], params)
    parent = _open(shelf, editing.parent) if editing else None
    old = parent or champion or _open(shelf, max(promotions.standings(), default=None))
    if new.number or not old or (old.dataset and new.dataset and old.dataset.synthetic != new.dataset.synthetic):
        return Judged(ruling, None, open=True)
    return Judged(ruling, compare.describe_changes(workspace, old, new, shelf).read(workspace, dict[str, Any]), True)


def _absent_champion(model_id: str, promotions: Promotions) -> list[Check]:
    """Empty if there has never been a champion, so that this is truly the first model."""
    if checks := list(promotions.missing().checks(model_id)):
        return checks
    if served := [standing.version for standing in promotions.standings().values() if standing.has_served]:
        message = (
            "The champion's alias was removed outside cbmflow, so there is nothing to compare it with. Choose a "
            f"champion, as in: cbmflow promote {served[-1]}"
        )
        return [Check(kind="comparable", result="hold", message=message)]
    return []


def _withdrawn(
    new: Version, model_id: str, champion: Version | None, promotions: Promotions, shelf: Shelf
) -> Iterator[Check]:
    if number := promotions.withdrawn(model_id):
        yield Check(
            kind="withdrawn",
            result="hold",
            message=f"It has the weights of version {number}, which a person rolled back.",
        )
    elif champion and new.edit_log and (basis := new.basis) != champion.basis:
        for standing in rolled_back(promotions.standings()):
            if (old := _open(shelf, standing.version)) and old.basis == basis:
                message = f"But for its edits it is version {old.number}, which a person rolled back."
                yield Check(kind="withdrawn", result="hold", message=message)
                return


def _open(shelf: Shelf, number: int | None) -> Version | None:
    try:
        return shelf.open(number) if number else None
    except (CbmflowError, FileNotFoundError, KeyError) as error:
        shelf.registry.aliases()  # an outage is no reason to hold a model
        log.warning("Cannot open version %d: %s", number, error)
        return None
