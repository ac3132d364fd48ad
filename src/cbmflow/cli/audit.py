"""``cbmflow audit``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, data_argument, model_option, photos_option

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

_FAILED = 3


@command
@data_argument
@model_option
@click.option("--strict", is_flag=True, help=f"Exit with {_FAILED} if a finding is critical.")
@photos_option
def audit(workspace: Workspace, data: str | None, model: str, strict: bool, no_photos: bool) -> Output:
    """Audit a model on the new images in DATA, or else on its own test split.

    DATA is an image, any folder, or anything that run takes. An image counts as labelled if a folder above it, or its
    row, names one of the model's classes.
    """
    from cbmflow.app.audit import audit

    result = audit(workspace, data, model, photos=not no_photos)
    return Output(result, f"\n{result.summary()}", _FAILED if strict and result.verdict.level == "critical" else 0)
