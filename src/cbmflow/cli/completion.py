"""``cbmflow completion``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from cbmflow.cli.common import Output, command

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

_SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@command
@click.argument("shell", type=click.Choice(list(_SHELLS)))
def completion(workspace: Workspace, shell: str) -> Output:
    """Print the script that makes the Tab key complete commands, options and settings.

    Save it to a file that your shell reads when it starts.
    """
    main = click.get_current_context().find_root().command
    script = _SHELLS[shell](main, {}, "cbmflow", "_CBMFLOW_COMPLETE").source()
    return Output({"shell": shell, "script": script}, script)
