"""``cbmflow review``."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace


@command
@click.option("--model", default="champion", show_default=True, help="A version or an alias.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1.  [default: a free one]")
@click.option("--by", help="Who answers.  [default: your git identity, or login name]")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--retrain", is_flag=True, help="Open no page, and retrain with what has been saved on it.")
def review(
    workspace: Workspace, model: str, port: int, by: str | None, no_browser: bool, retrain: bool
) -> Iterator[Output]:
    """Check and teach the concepts on a page in your browser, until stopped. Every answer is saved at once."""
    if retrain:
        from cbmflow.app.edit import learn_from_review

        result = learn_from_review(workspace.require(), model, by)
        yield Output(result, f"\n{result.summary()}")
        return
    from cbmflow.app.review import opened

    with opened(workspace, model, port, by) as page, suppress(KeyboardInterrupt):
        text = f"Review version {page.version} at {page.url}\nStop with Ctrl-C."
        yield Output({"url": page.url, "version": page.version}, text)
        if sys.stdin.isatty() and not no_browser:
            click.launch(page.url)
        page.serve()
