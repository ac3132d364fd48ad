"""Tell a person of what needs them, at ``CBMFLOW_WEBHOOK_URL``. Such an address is a key, so it is never shown."""

from __future__ import annotations

import html
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import httpx

from cbmflow import files
from cbmflow.errors import describe, naming_a_full_disk
from cbmflow.logs import log, without_requests
from cbmflow.stores.workspace import Workspace

if TYPE_CHECKING:
    from cbmflow.results import RunResult
    from cbmflow.stores.promotions import Promotions

VARIABLE = "CBMFLOW_WEBHOOK_URL"
_PAUSES = (0, 1, 4)


def post(workspace: Workspace, event: str, summary: str, version: int | None = None) -> bool:
    """False if there is a webhook, and it did not take the message."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return True
    text = html.escape(f"cbmflow, {workspace.root.name}: {summary}", quote=False)  # Slack reads <...> as a command
    message = {"event": event, "workspace": str(workspace.root), "version": version, "summary": summary, "text": text}
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            with without_requests():
                response = httpx.post(url, json=message, timeout=10)
            if response.is_success:
                return True
            problem = f"HTTP {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = type(error).__name__
    log.warning("The webhook did not take the message (%s). Check %s.", problem, VARIABLE)
    return False


def announce(promotions: Promotions, result: RunResult, news: bool) -> str:
    """Call the webhook, and say in a word how the run ended. A message that is not taken is sent again next time."""
    workspace, version = promotions.workspace, result.version
    latest = workspace.private / "latest-version"
    if news and result.gate:
        event: str = result.gate.outcome
    else:
        went_back = version != result.champion and latest.exists() and latest.read_text() != str(version)
        event = "reverted" if went_back else "unchanged"
    if event in ("promoted", "unchanged") or post(workspace, event, result.summary(), version):
        if news:
            promotions.announced(version)
        files.write(latest, str(version).encode())
    return event


@contextmanager
def posting_failure(workspace: Workspace, what: str) -> Iterator[None]:
    try:
        with naming_a_full_disk(workspace.root):
            yield
    except Exception as error:
        post(workspace, "failed", f"The {what} failed. {describe(error)}")
        raise
