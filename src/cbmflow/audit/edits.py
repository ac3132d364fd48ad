"""What the audit and the gate make of a person's edits."""

from collections.abc import Iterator, Sequence
from typing import Any

from cbmflow.audit.findings import Finding
from cbmflow.audit.gate import UNDECIDED, Check
from cbmflow.audit.versions import Version
from cbmflow.edits import Applied, Edit, Editing

_ABOUT_THE_MODEL = ("accuracy", "collapse", "comparable", "findings", UNDECIDED)


def findings(applied: Sequence[Applied]) -> Iterator[Finding]:
    for edit in applied:
        if edit.status == "stale":
            yield Finding(
                "stale_edit",
                "warning",
                f"Edit {edit.id} ({edit.what}) no longer applies. {edit.detail}",
                f"Every run tries it again. To end that, use: cbmflow edit --undo {edit.id}",
            )


def records(edits: Sequence[Edit], applied: Sequence[Applied]) -> list[dict[str, Any]]:
    """Each edit with what came of it, as in audit.json. A model folder knows only the second."""
    outcomes = {each.id: each.model_dump(mode="json") for each in applied}
    if not edits:
        return [{"image": None, "made": None, "undone": None} | outcome for outcome in outcomes.values()]
    return [
        edit.model_dump(mode="json") | outcomes.get(edit.id, {"what": str(edit), "status": "undone", "detail": ""})
        for edit in edits
    ]


def unapproved(new: Version, champion: Version, editing: Editing | None) -> Iterator[Check]:
    """An edit, or its undoing, reaches the champion only in the version that is made for it, or through a person."""
    ours, theirs = ({edit.wish: edit for edit in version.edits} for version in (new, champion))
    asked = {edit.wish for edit in new.edit_log if editing and edit.id in editing.ids}
    for has, these, those in (("has", ours, theirs), ("lacks", theirs, ours)):
        for edit in (edit for wish, edit in these.items() if wish not in those and wish not in asked):
            message = f"Unlike the champion, it {has} edit {edit.id} ({edit}), and nobody has approved that."
            yield Check(kind="edit", result="hold", message=message)


def for_an_edit(checks: Sequence[Check], champion: int | None, restored: int | None) -> Iterator[Check]:
    """The gate's checks of a version that a person has asked for: it is never rejected, and any loss holds it.

    `restored` is a former champion whose weights an undoing brings back, which needs no further proof.
    """
    if restored:
        yield Check(kind="restored", result="pass", message=f"It has the weights of version {restored} again.")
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
