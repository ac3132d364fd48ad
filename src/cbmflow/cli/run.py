"""``cbmflow init`` and ``cbmflow run``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, data_argument, to_type

if TYPE_CHECKING:
    from cbmflow.flows.outcomes import Outcome
    from cbmflow.stores.workspace import Workspace


def _keys(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    from cbmflow.params import fields

    return [f"{key}=" for key in fields() if key.startswith(begun)]


_set = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    shell_complete=_keys,
    help="Change a setting, and save it.",
)


@command
@data_argument
@_set
def init(workspace: Workspace, data: str | None, assignments: tuple[str, ...]) -> Result:
    """Make a workspace for DATA, with git and DVC set up, and train nothing yet."""
    from cbmflow.flows import launch

    launch.init(workspace, data, assignments)
    params = workspace.params_file().path
    text = f"The workspace is ready. Its settings are in {params}\nNext: {to_type(workspace, 'run')}"
    return Result({"workspace": workspace.root, "params": params}, text)


@command
@data_argument
@_set
@click.option("--snapshot", is_flag=True, help="Use the images and concepts that DVC has checked out, not the folder.")
def run(workspace: Workspace, data: str | None, assignments: tuple[str, ...], snapshot: bool) -> Result:
    """Train, audit and register a model on DATA.

    DATA is a folder of class folders; a CSV, TSV or xlsx file of paths and labels; Hugging Face image Parquet; or a zip
    or tar archive of any of these, local or at a URL. Without it, the data is that of the last run or, if there was
    none, a built-in synthetic sample. Steps whose inputs have not changed are not run again.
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
