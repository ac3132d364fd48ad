"""``cbmflow export``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, model_option

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace


@command
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@model_option
@click.option("--onnx", is_flag=True, help="Also write model.onnx, which returns logits and concept activations.")
def export(workspace: Workspace, folder: Path, model: str, onnx: bool) -> Output:
    """Write a model with its backbone to DIR, as safetensors and JSON that cbmflow.load opens offline."""
    from cbmflow import export
    from cbmflow.app.models import opened_model

    folder = folder.expanduser().resolve()
    export.check_destination(folder)
    with opened_model(workspace, model) as (source, name):
        written = export.export(source, folder, onnx)
    size = sum((folder / file).stat().st_size for file in written)
    text = f"Exported {name} to {folder} ({size / 1e6:.0f} MB): {', '.join(written)}"
    data = {"model": name, "folder": folder, "files": written, "onnx": folder / export.ONNX if onnx else None}
    return Output(data, f"{text}\nIn Python: cbmflow.load({str(folder)!r}).predict(images)")
