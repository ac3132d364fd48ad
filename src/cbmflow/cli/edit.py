"""``cbmflow edit``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cbmflow.cli.common import Output, command, photos_option, to_type
from cbmflow.errors import UserError

if TYPE_CHECKING:
    from cbmflow.editing.suggestions import Score
    from cbmflow.stores.workspace import Workspace

_USES = "--image with --label and --concept; --ban, --add, --pin or --rename; --undo; --suggest; --list"


@command
@click.option("--image", type=click.Path(path_type=Path), help="An image that the model gets wrong.")
@click.option("--label", help="Its true class; or the one class that a ban is for.")
@click.option("--concept", help="The concept that should tell it apart.")
@click.option(
    "--ban",
    metavar="CONCEPT",
    multiple=True,
    help="Remove it and its stand-ins. Also: watermark, logo, border, background, 'colour cast'.",
)
@click.option("--erase", is_flag=True, help="With --ban, also remove it from every other concept.")
@click.option("--add", metavar="CONCEPT", multiple=True, help="Add a concept to the pool.")
@click.option("--pin", metavar="CONCEPT", multiple=True, help="Add or keep a concept that no filter may drop.")
@click.option("--rename", metavar="OLD NEW", nargs=2, multiple=True, help="Name a pattern, or rename a concept.")
@click.option(
    "--undo",
    metavar="[ID]",
    type=click.IntRange(min=0),
    is_flag=False,
    flag_value=0,
    help="Take back an edit.  [default: the last]",
)
@click.option(
    "--suggest",
    metavar="[N]",
    type=click.IntRange(1, 100),
    is_flag=False,
    flag_value=5,
    help="Rank corrections for the commonest confusions.  [default: 5]",
)
@click.option("--list", "listing", is_flag=True, help="Show the edits in edits.yaml.")
@click.option("--dry-run", is_flag=True, help="Only show the validation images that it would fix and break.")
@click.option("--reason", default="", help="Why, for the record.")
@click.option("--by", help="Who decided.  [default: your git identity, or login name]")
@click.option(
    "--model", default="champion", show_default=True, help="The version or alias whose data and settings are used."
)
@photos_option
def edit(
    workspace: Workspace,
    suggest: int | None,
    listing: bool,
    dry_run: bool,
    reason: str,
    by: str | None,
    model: str,
    no_photos: bool,
    **request: Any,
) -> Output:
    """Correct a model by hand. An edit makes a new version, and carries over to every retrain until it is undone."""
    corrects = request["image"] or request["concept"] is not None
    changes_concepts = any(request[name] for name in ("ban", "add", "pin", "rename"))
    uses = [corrects, changes_concepts, request["undo"] is not None, suggest, listing]
    if sum(map(bool, uses)) != 1:
        raise UserError(f"Give one of these: {_USES}.")
    if corrects and not all(request[name] for name in ("image", "label", "concept")):
        raise UserError("A correction takes all of --image, --label and --concept.")
    if request["label"] is not None and not (request["label"] and (corrects or request["ban"])):
        raise UserError("--label names a class, and goes with --image or --ban.")
    if request["erase"] and (request["label"] or not request["ban"]):
        raise UserError("--erase goes with --ban, and without --label, as all classes share the concepts.")
    if listing:
        return _list(workspace.require())
    if suggest:
        return _suggest(workspace.require(), model, suggest)

    from cbmflow.app.edit import edit
    from cbmflow.editing.request import EditRequest

    result = edit(workspace, EditRequest(**request), model, reason, by, dry_run, photos=not no_photos)
    if dry_run:
        return Output(result, f"\n{result.summary()}")
    steps = [] if result.version == result.champion else [["promote", str(result.version), "--reason", "why"]]
    steps += [["edit", "--undo", str(e["id"])] for e in result.edits if e["id"] in result.ids and not e["undone"]]
    advice = ["", "Next, open the report, or use:", *(f"  {to_type(workspace, *words)}" for words in steps)]
    return Output(result, "\n".join(["", result.summary(), *(advice if steps else [])]))


def _list(workspace: Workspace) -> Output:
    from cbmflow.stores import edit_log

    edits, lines = edit_log.read(workspace.root), []
    for entry in edits:
        lines.append(f"{entry.id:<4} {entry}{f' ({entry.image})' if entry.image else ''}")
        for verb, act in (("Made", entry.made), ("Undone", entry.undone)):
            if act:
                effect = f" From version {act.parent}, it {act.effect}." if act.effect else ""
                lines.append(f"     {verb}{f' by {act.by}' if act.by else ''}.{effect} {act.reason}".rstrip())
    return Output(edits, "\n".join(lines) or "There is no edit yet.")


def _scored(score: Score) -> str:
    lead = score.lead
    return (
        f"fixes {score.fixed} and breaks {score.broken}: {100 * lead.value:+.2f} points (95% interval "
        f"{100 * lead.low:+.2f} to {100 * lead.high:+.2f})"
    )


def _suggest(workspace: Workspace, model: str, count: int) -> Output:
    from cbmflow.app.suggest import advise
    from cbmflow.method.standing import shown_as

    advice = advise(workspace, model, count)
    if not advice.together:
        return Output(advice, f"No correction gains anything on the {advice.chosen_on} training images.")
    lines = [f"Ranked on {advice.chosen_on} training images, and scored on {advice.together.images} validation images."]
    for rank, found in enumerate(advice.suggestions, 1):
        phrase = f"NOT {found.concept}" if found.activation < 0 else found.concept
        words = "--image", str(found.image), "--label", found.label, "--concept", found.concept
        lines += [
            f"\n{rank}. '{found.label}' is taken for '{found.predicted}' {found.confused} times. Use "
            f"{shown_as(repr(phrase), found.evidence)}: {found.gain:+} in training.",
            f"   In validation it {_scored(found.validation)}.",
            f"   {to_type(workspace, 'edit', *words, '--model', str(advice.version), '--dry-run')}",
        ]
    sure = "That is a gain beyond chance." if advice.together.lead.low > 0 else "That is no sure gain."
    return Output(advice, "\n".join([*lines, f"\nThe whole list {_scored(advice.together)}. {sure}"]))
