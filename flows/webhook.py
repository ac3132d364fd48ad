"""Tell a person of what needs them, at ``CBMFLOW_WEBHOOK_URL``. Such an address is a key, so it is never shown."""

import html
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from cbmflow.errors import describe, naming_a_full_disk
from cbmflow.logs import log
from cbmflow.stores.workspace import Workspace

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
            if (response := httpx.post(url, json=message, timeout=10)).is_success:
                return True
            problem = f"HTTP {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = type(error).__name__
    log.warning("The webhook did not take the message (%s). Check %s.", problem, VARIABLE)
    return False


@contextmanager
def posting_failure(workspace: Workspace, what: str) -> Iterator[None]:
    try:
        with naming_a_full_disk(workspace.root):
            yield
    except Exception as error:
        post(workspace, "failed", f"The {what} failed. {describe(error)}")
        raise
