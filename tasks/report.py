"""Draw the pages. They are imported late, as matplotlib is slow to import, and a cached run draws nothing."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cbmflow import files
from cbmflow.files import as_json
from cbmflow.params import AuditParams
from cbmflow.promotion.changes import Changes
from cbmflow.results import EditResult
from cbmflow.runtime.artifacts import CachedModel, File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.audit import Measurements
from cbmflow.tasks.outlines import find_outlines


class ReportFiles(BaseModel):
    data: File
    page: File
    registry_page: File


class MadePictures(BaseModel):
    """Those that the audit has made, and that no data version holds."""

    cases: list[File]
    swapped: list[File]


def write_report(
    run: RunContext,
    audit: File,
    model: CachedModel,
    measured: Measurements,
    since: dict[str, Any],
    params: AuditParams,
    outside: str | None,
) -> ReportFiles:
    """`since` has the `lineage` and the `verdict`, and perhaps the `gate`'s ruling, the `changes` and the `edits`.

    `outside` is the address of the registry, if that is not the workspace's own.
    """
    swapped = measured.backgrounds.pictures if measured.backgrounds else []
    pictures = MadePictures(cases=[example.case.pixels for example in measured.examples], swapped=swapped)
    context, registry_photos = run.save("context.json", since), params.remote_photos or not outside
    return _draw(run, audit, model, pictures, context, params.outlined, params.photos, registry_photos)


@step("report", "Writing the report")
def _draw(
    run: RunContext,
    measured: File,
    model: CachedModel,
    made: MadePictures,
    since: File,
    outlined: int,
    photos: bool,
    registry_photos: bool,
) -> ReportFiles:
    from cbmflow.report.pages import audit_page

    audit = run.read(measured, dict[str, Any]) | run.read(since, dict[str, Any])
    views = [(case["view"], case["segments"]) for case in map(run.arrays, made.cases)]
    swapped = {file.sha256: run.path(file) for file in made.swapped}

    def locate(sha256: str) -> Path:
        return swapped.get(sha256) or run.images.file(sha256)

    outlines = find_outlines(run, model, audit["profiles"], outlined if photos else 0)
    drawn = audit_page(audit, views, locate if photos else None, outlines)
    page = registry_page = run.save("audit.html", drawn)
    if photos and not registry_photos:
        registry_page = run.save("audit.html", audit_page(audit, views, None))
    return ReportFiles(data=run.save("audit.json", audit), page=page, registry_page=registry_page)


def write_preview(run: RunContext, result: EditResult, compared: Changes, photos: bool, bit_depth: int) -> Path:
    from cbmflow.report.pages import preview_page

    edits = [entry for entry in result.edits if entry["id"] in result.ids or not entry["undone"]]
    shown = {"changes": as_json(compared), "edits": edits, "ids": result.ids, "summary": result.effect_line()}
    page = preview_page(shown, run.versions.locate if photos else None, bit_depth)
    return run.path(run.write(run.workspace.reports("edits") / f"v{result.parent}-{files.sha256(page)[:8]}.html", page))
