"""Show what a run would train on. No model is loaded, and no setting is saved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cbmflow import files
from cbmflow.app.settings import settings
from cbmflow.concepts.names import check_meaningful
from cbmflow.concepts.sources.file import FileSource
from cbmflow.concepts.sources.registry import open_sources
from cbmflow.data.dataset import SkippedFile
from cbmflow.data.depth import FULL_DEPTH
from cbmflow.data.readers.archive import opened
from cbmflow.data.readers.registry import list_data
from cbmflow.data.survey import survey
from cbmflow.data.unpacked import name_of
from cbmflow.errors import UserError
from cbmflow.report.inspection import inspection_page
from cbmflow.stores.workspace import Workspace

_ORDINARY_DEPTH = 8


@dataclass(frozen=True)
class Inspection:
    """docs/json.md describes the attributes."""

    layout: str
    classes: dict[str, int]
    given_splits: dict[str, int]
    class_splits: dict[str, dict[str, int]]
    skipped: list[SkippedFile]
    notes: list[str]
    bit_depth: int
    concepts: list[str] | None
    report: Path


def inspect(workspace: Workspace, data: str | None, assignments: Sequence[str], photos: bool) -> Inspection:
    params = settings(workspace, data, assignments).params()
    if params.data.path is None:
        raise UserError("There is no data to inspect. Give it, as in: cbmflow inspect photos")
    origin, names = workspace.origin_of(params.data.path), workspace.class_names(params.data)
    if workspace.exists:
        workspace.check_apart_from(origin)
    sources = open_sources(params, workspace.path_of) if params.concepts.file or params.concepts.conceptnet else []
    own = next((source for source in sources if isinstance(source, FileSource)), None)

    with workspace.unpacked_briefly() as unpacked, opened(origin, params.data, unpacked) as (root, within):
        found = survey(list_data(root, params.data, names, within), params.data)
        listing = found.listing
        notes = [*listing.notes, *found.notes]
        if not sources or params.concepts.second_round or any(source.needs_class_names for source in sources):
            try:
                check_meaningful(listing.classes, set(names.giving(listing.classes, params.data.names_start).values()))
            except UserError as refusal:
                notes.append(f"A run would stop here. {refusal}")
        counts, splits = Counter((image.label, image.split) for image in listing.files), listing.given_splits
        facts = {
            "layout": listing.layout,
            "classes": listing.counts,
            "given_splits": splits,
            "class_splits": {label: {split: counts[label, split] for split in splits} for label in listing.classes},
            "skipped": [
                *found.skipped,
                *(SkippedFile(path=path, reason=why) for path, why in listing.unlisted.items()),
            ],
            "notes": notes,
            "bit_depth": found.bit_depth or _ORDINARY_DEPTH,
            "concepts": [concept.concept for concept in own.concepts] if own else None,
        }
        pictured = listing.files if photos and params.audit.photos else []
        page = inspection_page(name_of(origin), files.as_json(facts), pictured, found.bit_depth or FULL_DEPTH)
    files.write(report := workspace.reports_anywhere("inspect") / f"data-{files.sha256(page)[:8]}.html", page)
    return Inspection(**facts, report=report)  # type: ignore[arg-type]
