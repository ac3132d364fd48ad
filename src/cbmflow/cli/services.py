"""The commands that run until they are stopped: ``cbmflow schedule``, ``serve`` and ``ui``."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, model_option, registry_of, to_type

if TYPE_CHECKING:
    from cbmflow.serving import Current
    from cbmflow.stores.workspace import Workspace

_PORT = click.IntRange(0, 65535)


@command
@click.option("--cron", help="When to retrain, as in '0 3 * * 1' for Mondays at 3:00.")
@click.option("--timezone", help="As in Europe/Paris.  [default: UTC]")
@click.option("--audit-data", metavar="DATA", help="New images to audit the champion on.")
@click.option("--audit-cron", help="When to audit.  [default: as --cron if there is --audit-data, or else on request]")
def schedule(workspace: Workspace, **changes: str | None) -> Iterator[Result]:
    """Retrain and audit on a schedule, until stopped. The options are saved, so a restart needs none."""
    from cbmflow.flows.schedule import scheduled

    with scheduled(workspace, changes) as scheduler, suppress(KeyboardInterrupt):
        lines = [
            f"Serving {entry.name}: " + (f"'{entry.cron}' in {entry.timezone}" if entry.cron else "on request")
            for entry in scheduler.deployments
        ]
        lines.append(f"Stop with Ctrl-C. To watch the runs, use: {to_type(workspace, 'ui')}")
        yield Result({"deployments": scheduler.deployments}, "\n".join(lines))
        scheduler.serve()


@command
@model_option
@click.option("--port", type=_PORT, default=5001, show_default=True, help="On 127.0.0.1; 0 takes a free one.")
def serve(workspace: Workspace, model: str, port: int) -> Iterator[Result]:
    """Answer HTTP requests with predictions and contributions, on MLflow's scoring protocol.

    Given an alias, it follows that alias to each new version without a restart.
    """
    import uvicorn

    from cbmflow.ports import listen

    with listen(port) as listener, ExitStack() as stack:
        from cbmflow.serving import application

        current = _served(workspace, model, stack)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/invocations"
        yield Result({"url": url, "version": current()[0]}, f"POST images to {url}\nStop with Ctrl-C.")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(application(current), log_level="warning")).run([listener])


def _served(workspace: Workspace, model: str, stack: ExitStack) -> Current:
    from cbmflow.model import ConceptModel
    from cbmflow.stores.workspace import as_model_folder

    if folder := as_model_folder(model):
        loaded = ConceptModel.load(folder)
        loaded.encoder.expect_single_images()
        return lambda: (None, loaded)

    from cbmflow.stores.follower import Follower

    follower = Follower(registry_of(workspace), model)
    stack.enter_context(follower.following())
    return follower.current


@command
@click.option("--prefect-port", type=_PORT, default=0, help="[default: a free one]")
@click.option("--mlflow-port", type=_PORT, default=0, help="[default: a free one]")
@click.option("--no-browser", is_flag=True, help="Only print the addresses.")
def ui(workspace: Workspace, prefect_port: int, mlflow_port: int, no_browser: bool) -> Iterator[Result]:
    """Open Prefect's page of runs and MLflow's page of versions, and serve them until stopped."""
    from cbmflow.flows.ui import opened

    with opened(workspace, prefect_port, mlflow_port) as pages, suppress(KeyboardInterrupt):
        prefect, mlflow = f"Prefect  {pages.prefect}", f"MLflow   {pages.mlflow}"
        if pages.prefect_password:
            prefect += f"  (password {pages.prefect_password})"
        if pages.mlflow_password:
            user, _, password = pages.mlflow_password.partition(":")
            mlflow += f"  (user {user}, password {password})"
        yield Result(pages, f"{prefect}\n{mlflow}\nStop with Ctrl-C.")
        if sys.stdin.isatty() and not no_browser:
            for url in (pages.mlflow, pages.prefect):
                click.launch(url)
        threading.Event().wait()
