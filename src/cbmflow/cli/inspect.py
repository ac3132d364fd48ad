"""``cbmflow inspect``."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbmflow.cli.common import Output, command, data_argument, photos_option, set_option

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace


@command
@data_argument
@set_option("Try a setting. It is not saved.")
@photos_option
def inspect(workspace: Workspace, data: str | None, assignments: tuple[str, ...], no_photos: bool) -> Output:
    """Show what a run would train on: the layout, classes and splits of DATA, and what is left out.

    It writes a page with a few pictures of each class, and needs no workspace and no model. Without DATA, the data is
    that of the workspace.
    """
    from cbmflow.app.inspect import inspect
    from cbmflow.files import as_json
    from cbmflow.report.inspection import inspection_lines

    facts = as_json(inspect(workspace, data, assignments, not no_photos))
    return Output(facts, "\n".join(inspection_lines(facts)))
