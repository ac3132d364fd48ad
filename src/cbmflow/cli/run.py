"""``cbmflow init`` and ``cbmflow run``."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, finding_lines

if TYPE_CHECKING:
    from cbmflow.flows.train import Outcome
    from cbmflow.stores.workspace import Workspace

_LISTED = 10
_data = click.argument("data", required=False, type=click.Path(path_type=Path))


@command
@_data
def init(workspace: Workspace, data: Path | None) -> Result:
    """Make a workspace, with git and DVC set up, for the class folders in DATA."""
    from cbmflow.flows import launch

    launch.init(workspace, data)
    params = workspace.params_file().path
    text = f"The workspace is ready. Its settings are in {params}\nNext: {_to_type(workspace, 'run')}"
    return Result({"workspace": workspace.root, "params": params}, text)


@command
@_data
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting, and save it.")
def run(workspace: Workspace, data: Path | None, assignments: tuple[str, ...]) -> Result:
    """Train, audit and register a model on DATA: class folders, or Hugging Face image Parquet.

    Without DATA it uses the folder of the last run or, if there was none, a built-in synthetic sample. Steps whose
    inputs have not changed are not run again.
    """
    from cbmflow.flows import launch

    outcome = launch.run(workspace, data, assignments)
    return Result(outcome, _summary(workspace, outcome))


def _to_type(workspace: Workspace, *words: str) -> str:
    program = "cbmflow" if shutil.which("cbmflow") else str(Path(sys.executable).with_name("cbmflow"))
    where = [] if workspace.root == Path.cwd() else ["-w", str(workspace.root)]
    here = f"{Path.cwd()}/"
    return shlex.join(word.removeprefix(here) for word in (program, *words, *where))


def _summary(workspace: Workspace, outcome: Outcome) -> str:
    version, champion, metrics, images = outcome.version, outcome.champion, outcome.metrics, outcome.images
    state = f"Registered version {version}" if outcome.registered else f"Nothing new to register: version {version}"
    role = "It is the champion." if version == champion else f"The champion is still version {champion}."
    data = "synthetic road signs" if outcome.synthetic else "images"
    lines = [
        "",
        f"{state}. {role}",
        f"  Accuracy  {outcome.accuracy:.1%} on {images['test']} unseen {data} (95% interval "
        f"{metrics['accuracy_low']:.1%} to {metrics['accuracy_high']:.1%}); a dense probe gets "
        f"{metrics['dense_accuracy']:.1%}",
        f"  Concepts  {outcome.nec:.1f} per class, from {outcome.concepts} kept of "
        f"{metrics['concepts_proposed']:.0f} proposed",
        f"  Images    {images['train']} train, {images['val']} val, {images['test']} test, {images['skipped']} "
        f"skipped, in {len(outcome.classes)} classes; {outcome.embedded} embedded in this run",
        f"  Report    {outcome.report}",
    ]
    lines += ["", f"{outcome.verdict.headline}.", *finding_lines(outcome.findings)]
    lines += [f"  skipped {file.path}: {file.reason}" for file in outcome.skipped[:_LISTED]]
    model = [] if version == champion else ["--model", str(version)]
    lines += [
        "",
        "Next, open the report, or try:",
        f"  {_to_type(workspace, 'predict', str(outcome.example), *model)}",
        f"  {_to_type(workspace, 'explain', str(outcome.example), *model)}",
        f"  {_to_type(workspace, 'concepts')}",
    ]
    return "\n".join(lines)
