"""What the gate makes of a person's edits."""

from collections.abc import Iterator, Sequence

from cbmflow.edits import EditCommand
from cbmflow.promotion.gate import UNDECIDED, GateCheck
from cbmflow.promotion.model_version import ModelVersion

_ABOUT_THE_MODEL = ("accuracy", "collapse", "comparable", "evidence", "findings", UNDECIDED)


def unapproved(new: ModelVersion, champion: ModelVersion, editing: EditCommand | None) -> Iterator[GateCheck]:
    """An edit, or its undoing, reaches the champion only in the version that is made for it, or through a person."""
    ours, theirs = ({edit.wish: edit for edit in version.edits} for version in (new, champion))
    asked = {edit.wish for edit in new.edit_log if editing and edit.id in editing.ids}
    for has, these, those in (("has", ours, theirs), ("lacks", theirs, ours)):
        for edit in (edit for wish, edit in these.items() if wish not in those and wish not in asked):
            message = f"Unlike the champion, it {has} edit {edit.id} ({edit}), and nobody has approved that."
            yield GateCheck(kind="edit", result="hold", message=message)


def for_an_edit(checks: Sequence[GateCheck], champion: int | None, restored: int | None) -> Iterator[GateCheck]:
    """The gate's checks of a version that a person has asked for: it is never rejected, and any loss holds it.

    `restored` is a former champion whose weights an undoing brings back, which needs no further proof.
    """
    if restored:
        yield GateCheck(kind="restored", result="pass", message=f"It has the weights of version {restored} again.")
    for check in checks:
        costs = check.against == champion and check.lead and check.lead.value < 0
        if restored and check.kind in _ABOUT_THE_MODEL:
            yield check.model_copy(update={"result": "pass" if check.result == "pass" else "skip", "lead": None})
        elif costs:
            message = f"{check.message} Whether the edit is worth that loss is for a person to decide."
            yield check.model_copy(update={"result": "hold", "message": message})
        elif check.kind == UNDECIDED and check.lead and check.lead.value >= 0:
            message = f"{check.message} A person asked for it, and it loses no accuracy."
            yield check.model_copy(update={"kind": "accuracy", "result": "pass", "message": message})
        else:
            yield check.model_copy(update={"result": "hold"}) if check.result == "fail" else check
