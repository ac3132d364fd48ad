"""``cbmflow audit``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, model_option, photos_option

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

_FAILED = 3


@command
@click.argument("data", required=False, type=click.Path(path_type=Path))
@model_option
@click.option("--strict", is_flag=True, help=f"Exit with {_FAILED} if a finding is critical.")
@photos_option
def audit(workspace: Workspace, data: Path | None, model: str, strict: bool, no_photos: bool) -> Result:
    """Audit a model on the new images in DATA, or else on its own test split.

    DATA is a folder or Parquet. Images in folders named after the model's classes count as labelled.
    """
    from cbmflow.flows import launch

    outcome = launch.audit(workspace, data, model, photos=not no_photos)
    return Result(outcome, f"\n{outcome.summary()}", _FAILED if strict and outcome.verdict.level == "critical" else 0)
