"""Add its lineage, ruling and changes to an audit, and draw its pages."""

from typing import Any

import safetensors.numpy
from pydantic import BaseModel

from cbmflow.data.snapshot import ImageFiles
from cbmflow.files import json_bytes
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step


class Reported(BaseModel):
    data: File
    page: File
    registry_page: File


@step("report", "Writing the report")
def report(
    workspace: Workspace,
    measured: File,
    pixels: list[File],
    context: File,
    photos: bool,
    registry_photos: bool,
    images: ImageFiles,
) -> Reported:
    """`pixels` follows the audit's examples."""
    from cbmflow.report.pages import audit_page  # matplotlib is slow to import, and a cached run draws nothing

    audit = measured.read(workspace, dict[str, Any]) | context.read(workspace, dict[str, Any])
    arrays = [safetensors.numpy.load_file(file.at(workspace)) for file in pixels]

    def page(shown: bool) -> File:
        views = [(case["view"], case["segments"]) for case in arrays]
        return File.store(workspace, "audit.html", audit_page(audit, views, images.file if shown else None))

    own = page(photos)
    return Reported(
        data=File.store(workspace, "audit.json", json_bytes(audit)),
        page=own,
        registry_page=page(False) if photos and not registry_photos else own,
    )
