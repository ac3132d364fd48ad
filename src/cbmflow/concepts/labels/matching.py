"""From a table's rows to the images' content, and from its columns to the pool's concepts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cbmflow import files
from cbmflow.concepts.filters import stems_of
from cbmflow.concepts.labels.known import TableGrid
from cbmflow.concepts.labels.table import LabelTable
from cbmflow.data.dataset import Dataset
from cbmflow.data.listing import Listing
from cbmflow.data.readers.table_paths import find_images
from cbmflow.errors import UnclearData, UserError
from cbmflow.logs import log
from cbmflow.prose import counted


def as_grid(
    table: LabelTable, concepts: Iterable[str], dataset: Dataset, listing: Listing | None, earlier: TableGrid
) -> TableGrid:
    """`earlier` is what the last run made of the table."""
    names = _names(table, list(concepts))
    marks = {names[column]: table.marks[column] for column in table.marks}
    hashes = _remembered(table.paths, marks, earlier, {item.sha256 for item in dataset.images})
    has_new_columns = bool(marks.keys() - earlier.marks.keys())
    if has_new_columns or not all(hashes):
        # All paths are looked up, as a few that lead nowhere must not be taken for namesakes elsewhere.
        found, taken = _found(table.file, table.paths, dataset, listing), set(hashes)
        if has_new_columns:  # those were filled in for the files as they lie now
            hashes = [now or before for before, now in zip(hashes, found, strict=True)]
        else:
            hashes = [before or (None if now in taken else now) for before, now in zip(hashes, found, strict=True)]
    if not (rows := [row for row, sha256 in enumerate(hashes) if sha256]):
        raise UserError(
            f"No row of {table.file} leads to an image of the data. Its first is '{table.paths[0]:.200}'. Write each "
            "path from the table's own folder."
        )
    if lost := [path for path, sha256 in zip(table.paths, hashes, strict=True) if not sha256]:
        unused = counted(len(lost), "row leads", "rows lead")
        log.warning("In %s, %s to no image of the data, such as '%.200s'.", table.file.name, unused, lost[0])
    rows.sort(key=lambda row: (hashes[row], table.paths[row]))
    return TableGrid(
        images=[str(hashes[row]) for row in rows],
        paths=[table.paths[row] for row in rows],
        marks={concept: "".join(marks[concept][row] for row in rows) for concept in sorted(marks)},
        alternatives={names[column]: [names[o] for o in others] for column, others in table.alternatives.items()},
    )


def _names(table: LabelTable, concepts: list[str]) -> dict[str, str]:
    """The column "Bags" is about the pool's "a bag"."""
    exact, by_stems = set(concepts), {stems_of(concept): concept for concept in reversed(concepts)}
    names = {column: column for column in table.marks if column in exact}
    taken = set(names)
    for column in (column for column in table.marks if column not in exact):
        alike = by_stems.get(stems_of(column), column)
        names[column] = column if alike in taken else alike
        taken.add(names[column])
    return names


def _remembered(
    paths: Sequence[str], marks: Mapping[str, str], earlier: TableGrid, in_data: set[str]
) -> list[str | None]:
    """A row that says what it said is about the content that it was about, wherever that now lies."""
    shared = sorted(marks.keys() & earlier.marks.keys())
    before = zip(earlier.paths, *(earlier.marks[concept] for concept in shared), strict=True)
    known = {row: sha256 for row, sha256 in zip(before, earlier.images, strict=True) if sha256 in in_data and shared}
    return [known.get(row) for row in zip(paths, *(marks[concept] for concept in shared), strict=True)]


def _found(table: Path, paths: list[str], dataset: Dataset, listing: Listing | None) -> list[str | None]:
    """A path is meant from the table's folder. Images in an archive or in Parquet go by their path in that."""
    by_path = {item.path: item.sha256 for item in dataset.images}
    in_data = set(by_path.values())
    listed = (image for image in (listing.files if listing else ()) if not image.cell)
    by_file = {os.path.realpath(image.file): by_path.get(image.path) for image in listed}
    try:
        on_disk = find_images(table, paths)
    except UnclearData as unclear:
        raise UserError(f"In {table}: {unclear.cause}") from None

    def content(path: str, file: Path | None) -> str | None:
        if not file:
            return by_path.get(path.replace("\\", "/").removeprefix("./"))
        sha256 = by_file.get(os.path.realpath(file)) or files.file_sha256(file)
        return sha256 if sha256 in in_data else None

    return list(map(content, paths, on_disk))
