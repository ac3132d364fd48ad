"""``cbmflow init`` and ``cbmflow run``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, data_argument, set_option, to_type

if TYPE_CHECKING:
    from cbmflow.results import RunResult
    from cbmflow.stores.workspace import Workspace


_set = set_option("Change a setting, and save it.")


@command
@data_argument
@_set
def init(workspace: Workspace, data: str | None, assignments: tuple[str, ...]) -> Output:
    """Make a workspace for DATA, with git and DVC set up, and train nothing yet."""
    from cbmflow.app.run import init

    init(workspace, data, assignments)
    params = workspace.params_file().path
    text = f"The workspace is ready. Its settings are in {params}\nNext: {to_type(workspace, 'run')}"
    return Output({"workspace": workspace.root, "params": params}, text)


@command
@data_argument
@_set
@click.option("--snapshot", is_flag=True, help="Use the images and concepts that DVC has checked out, not the folder.")
def run(workspace: Workspace, data: str | None, assignments: tuple[str, ...], snapshot: bool) -> Output:
    """Train, audit and register a model on DATA.

    DATA is a folder of class folders; a table of paths and labels, or a folder that holds one; Hugging Face image
    Parquet; or a zip or tar archive of any of these, local or at a URL. Without it, the data is that of the last run
    or, if there was none, a built-in synthetic sample. Steps whose inputs have not changed are not run again.
    """
    from cbmflow.app.run import run

    result = run(workspace, data, assignments, snapshot)
    steps = [f"  {to_type(workspace, *words)}" for words in _next_steps(result)]
    return Output(result, "\n".join(["", result.summary(), "", "Next, open the report, or try:", *steps]))


def _next_steps(result: RunResult) -> Iterator[list[str]]:
    version = str(result.version)
    model = [] if result.version == result.champion else ["--model", version]
    yield ["predict", str(result.example), *model]
    yield ["explain", str(result.example), *model]
    yield ["diff", str(result.changes["before"]), version] if result.changes else ["concepts"]
    if model and not (result.gate and result.gate.outcome == "rejected"):
        yield ["promote", version, "--reason", "why"]
