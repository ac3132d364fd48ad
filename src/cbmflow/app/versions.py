"""Compare versions, and choose the champion by hand."""

from pathlib import Path
from typing import Any

from cbmflow import files
from cbmflow.promotion.changes import compare
from cbmflow.promotion.status import Promotion
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.model_versions import ModelVersions
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.workspace import Workspace


def diff(workspace: Workspace, before: str, after: str, photos: bool) -> tuple[dict[str, Any], Path]:
    """The changes as JSON, and the page that shows them."""
    from cbmflow.report.pages import changes_page

    versions = ModelVersions(workspace, Registry.of(workspace.require()))
    old, new = map(versions.open, [versions.registry.resolve(reference) for reference in (before, after)])
    changes = files.as_json(compare(old, new, versions.features))
    locate = versions.locate if photos and workspace.params_file().params().audit.photos else None
    page = changes_page(changes, locate, new.backbone.bit_depth)
    files.write(
        report := workspace.reports("diff") / f"v{old.number}-v{new.number}-{files.sha256(page)[:8]}.html", page
    )
    return changes, report


def promote(workspace: Workspace, version: str, by: str | None, reason: str) -> tuple[int, Promotion | None]:
    registry = Registry.of(workspace.require())
    return (number := registry.resolve(version)), Promotions(workspace, registry).promote(number, by, reason)
