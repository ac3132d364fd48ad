"""``cbmflow init`` and ``cbmflow run``."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, to_type

if TYPE_CHECKING:
    from cbmflow.flows.outcomes import Outcome
    from cbmflow.stores.workspace import Workspace

_data = click.argument("data", required=False, type=click.Path(path_type=Path))


@command
@_data
def init(workspace: Workspace, data: Path | None) -> Result:
    """Make a workspace, with git and DVC set up, for the class folders in DATA."""
    from cbmflow.flows import launch

    launch.init(workspace, data)
    params = workspace.params_file().path
    text = f"The workspace is ready. Its settings are in {params}\nNext: {to_type(workspace, 'run')}"
    return Result({"workspace": workspace.root, "params": params}, text)


@command
@_data
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting, and save it.")
@click.option("--snapshot", is_flag=True, help="Use the images and concepts that DVC has checked out, not the folder.")
def run(workspace: Workspace, data: Path | None, assignments: tuple[str, ...], snapshot: bool) -> Result:
    """Train, audit and register a model on DATA: class folders, or Hugging Face image Parquet.

    Without DATA it uses the folder of the last run or, if there was none, a built-in synthetic sample. Steps whose
    inputs have not changed are not run again.
    """
    from cbmflow.flows import launch

    outcome = launch.run(workspace, data, assignments, snapshot)
    steps = [f"  {to_type(workspace, *words)}" for words in _next_steps(outcome)]
    return Result(outcome, "\n".join(["", outcome.summary(), "", "Next, open the report, or try:", *steps]))


def _next_steps(outcome: Outcome) -> Iterator[list[str]]:
    version = str(outcome.version)
    model = [] if outcome.version == outcome.champion else ["--model", version]
    yield ["predict", str(outcome.example), *model]
    yield ["explain", str(outcome.example), *model]
    yield ["diff", str(outcome.changes["before"]), version] if outcome.changes else ["concepts"]
    if model and not (outcome.gate and outcome.gate.outcome == "rejected"):
        yield ["promote", version, "--reason", "why"]
