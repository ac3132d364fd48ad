"""The commands that run until they are stopped: ``cbmflow schedule``, ``serve`` and ``ui``."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, model_option, to_type

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

_PORT = click.IntRange(0, 65535)


@command
@click.option("--cron", help="When to retrain, as in '0 3 * * 1' for Mondays at 3:00.")
@click.option("--timezone", help="As in Europe/Paris.  [default: UTC]")
@click.option("--audit-data", metavar="DATA", help="New images to audit the champion on.")
@click.option("--audit-cron", help="When to audit.  [default: as --cron if there is --audit-data, or else on request]")
def schedule(workspace: Workspace, **changes: str | None) -> Iterator[Output]:
    """Retrain and audit on a schedule, until stopped. The options are saved, so a restart needs none."""
    from cbmflow.app.schedule import start_schedule

    with start_schedule(workspace, changes) as scheduler, suppress(KeyboardInterrupt):
        lines = [
            f"Serving {entry.name}: " + (f"'{entry.cron}' in {entry.timezone}" if entry.cron else "on request")
            for entry in scheduler.deployments
        ]
        lines.append(f"Stop with Ctrl-C. To watch the runs, use: {to_type(workspace, 'ui')}")
        yield Output({"deployments": scheduler.deployments}, "\n".join(lines))
        scheduler.serve()


@command
@model_option
@click.option("--port", type=_PORT, default=5001, show_default=True, help="On 127.0.0.1; 0 takes a free one.")
def serve(workspace: Workspace, model: str, port: int) -> Iterator[Output]:
    """Answer HTTP requests with predictions and contributions, on MLflow's scoring protocol.

    Given an alias, it follows that alias to each new version without a restart.
    """
    import uvicorn

    from cbmflow.ports import listen

    with listen(port) as listener, ExitStack() as stack:
        from cbmflow.app.models import served
        from cbmflow.serving import application

        current = stack.enter_context(served(workspace, model))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/invocations"
        yield Output({"url": url, "version": current()[0]}, f"POST images to {url}\nStop with Ctrl-C.")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(application(current), log_level="warning")).run([listener])


@command
@click.option("--prefect-port", type=_PORT, default=0, help="[default: a free one]")
@click.option("--mlflow-port", type=_PORT, default=0, help="[default: a free one]")
@click.option("--no-browser", is_flag=True, help="Only print the addresses.")
def ui(workspace: Workspace, prefect_port: int, mlflow_port: int, no_browser: bool) -> Iterator[Output]:
    """Open Prefect's page of runs and MLflow's page of versions, and serve them until stopped."""
    from cbmflow.app.ui import opened

    with opened(workspace, prefect_port, mlflow_port) as pages, suppress(KeyboardInterrupt):
        prefect, mlflow = f"Prefect  {pages.prefect}", f"MLflow   {pages.mlflow}"
        if pages.prefect_password:
            prefect += f"  (password {pages.prefect_password})"
        if pages.mlflow_password:
            user, _, password = pages.mlflow_password.partition(":")
            mlflow += f"  (user {user}, password {password})"
        yield Output(pages, f"{prefect}\n{mlflow}\nStop with Ctrl-C.")
        if sys.stdin.isatty() and not no_browser:
            for url in (pages.mlflow, pages.prefect):
                click.launch(url)
        threading.Event().wait()
