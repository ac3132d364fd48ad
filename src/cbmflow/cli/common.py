"""What every command shares: -w, --json, quiet libraries, and errors as one message."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cbmflow.errors import CbmflowError, UserError

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

log = logging.getLogger("cbmflow")

# The libraries' own logs would bury ours, and Prefect's would print a traceback for a user's mistake.
_ENVIRONMENT = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_UV_AUTO_DETECT": "false",  # or it copies the current folder's uv project into the model
    # With MLflow's seven retries, a server that is down means four silent minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}

Result = tuple[Any, str]
"""What --json prints, and what a person is shown."""


def command(function: Callable[..., Result]) -> click.Command:
    """Make a command of a function whose first argument is the workspace."""

    @click.command()
    @click.option("-w", "--workspace", "root", metavar="DIR", default=".", help="The workspace.  [default: .]")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
    @functools.wraps(function)
    def wrapped(root: str, as_json: bool, **options: Any) -> None:
        from cbmflow.files import json_bytes
        from cbmflow.stores.workspace import Workspace

        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        log.handlers = [logging.StreamHandler(sys.stderr)]
        log.propagate = False
        log.setLevel(logging.INFO)
        try:
            with redirect_stdout(sys.stderr):
                data, text = function(Workspace.at(root), **options)
        except (CbmflowError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            if as_json:
                click.echo(json_bytes({"error": str(error)}), nl=False)
            sys.exit(getattr(error, "exit_code", 1))
        click.echo(json_bytes(data) if as_json else text, nl=not as_json)

    return wrapped


@contextmanager
def model_folder(workspace: Workspace, reference: str) -> Iterator[tuple[Path, str]]:
    """The folder that --model stands for, and what to call it."""
    path = Path(reference).expanduser()
    if (path / "model.json").is_file() or os.sep in reference:
        if not path.is_dir():
            raise UserError(f"There is no model folder {path}. Give a version number, an alias or a model folder.")
        yield path, str(path)
        return

    from cbmflow.stores.registry import Registry

    registry = Registry(workspace, workspace.params_file().params().registry.name)
    version = registry.resolve(reference)
    with registry.download(version) as folder:
        yield folder, f"{registry.name}, version {version}"
