"""What every command shares: -w, --json, quiet libraries, and errors as one message."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from cbmflow.errors import CbmflowError

if TYPE_CHECKING:
    from cbmflow.audit.findings import Finding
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

model_option = click.option(
    "--model", default="champion", show_default=True, help="A version, an alias or a model folder."
)
photos_option = click.option("--no-photos", is_flag=True, help="Leave every photo out of the page.")


class Result(NamedTuple):
    data: Any
    """What --json prints."""
    text: str
    """What a person is shown."""
    exit_code: int = 0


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
                data, text, exit_code = function(Workspace.at(root), **options)
        except (CbmflowError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            if as_json:
                click.echo(json_bytes({"error": str(error)}), nl=False)
            sys.exit(getattr(error, "exit_code", 1))
        click.echo(json_bytes(data) if as_json else text, nl=not as_json)
        sys.exit(exit_code)

    return wrapped


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    return [f"{finding.severity.capitalize()}: {finding.message} {finding.next_step}" for finding in findings]


@contextmanager
def model_folder(workspace: Workspace, reference: str) -> Iterator[tuple[Path, str]]:
    """The folder that --model stands for, and what to call it."""
    from cbmflow.stores.workspace import as_model_folder

    if path := as_model_folder(reference):
        yield path, str(path)
        return

    from cbmflow.stores.registry import Registry

    registry = Registry(workspace, workspace.params_file().params().registry.name)
    version = registry.resolve(reference)
    with registry.download(version) as folder:
        yield folder, f"{registry.name}, version {version}"
