"""Images and labels in Parquet files, as Hugging Face's datasets library writes them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cbmflow.data.labels import NO_LABEL, label_notes, non_classes
from cbmflow.data.listing import SPLIT_NAMES, ListedImage, Listing, printable
from cbmflow.data.readers.base import DataSource
from cbmflow.data.vocabulary import splits_of
from cbmflow.errors import UserError

_ROWS_AT_ONCE = 128


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with file.open("rb") as stream:
            yield pq.ParquetFile(stream)
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {file} as Parquet: {str(error).rstrip('.')}. Copy or download it again; a file of a few "
            "hundred bytes may be waiting for: git lfs pull"
        ) from None


def scan_parquet(root: Path, files: Sequence[Path], source: DataSource) -> Listing:
    """A file's split is in its name, as in ``train-00000-of-00005.parquet``, or in its folder's."""
    splits = {file: _split_of(file.relative_to(root)) if file != root else None for file in files}
    if any(splits.values()):
        parts = {file: file.relative_to(root).parts[::-1] for file in files}
        named = splits_of({part for some in parts.values() for part in some}, source.params.own_splits)
        for file, split in splits.items():  # as dev and eval are
            splits[file] = split or next((named[part] for part in parts[file] if part in named), None)
        splits = {file: source.params.own_splits.get(split or "", split) for file, split in splits.items()}
        if unnamed := [file for file in files if not splits[file]]:
            raise UserError(
                f"{unnamed[0]} belongs to no split, while other files do. Start its name with train, val or test, or "
                "move it out of the data."
            )
        if "train" not in splits.values():
            raise UserError(f"{root} has no Parquet file for the train split. Add one, named as in train-0.parquet.")
        if len(versions := sorted({str(file.parent) for file in files if splits[file] == "train"})) > 1:
            raise UserError(f"Both {versions[0]} and {versions[1]} hold a train split. Give the folder of one dataset.")
    rows = [image for file in files for image in _rows(file, splits[file], source.params.label)]
    labels = {image.label for image in rows} - {""}
    left_out = non_classes(labels, source.params, source.names) | {"": NO_LABEL}
    found = _told_apart(image for image in rows if image.label not in left_out)
    stray = {
        f"{printable(row.file.name)}/{row.cell[1]}": left_out[row.label]
        for row in rows
        if row.cell and row.label in left_out
    }
    if any(splits.values()) and not any(image.split == "train" for image in found):
        raise UserError(f"No row of the train split in {root} has a label. Give labelled training data.")
    listing = Listing(root, found, stray, [])
    listing.layout = f"rows of {len(files)} Parquet file(s)"
    listing.notes += label_notes(labels, left_out, source.params)
    if len(listing.classes) < 2:
        raise UserError(f"Found {len(listing.classes)} class(es) in {root}. A classifier needs rows of two or more.")
    return listing


def any_rows(files: Sequence[Path], label_column: str | None) -> list[ListedImage]:
    """Every row, whatever its split. Its label is empty if it has none."""
    return _told_apart(image for file in files for image in _rows(file, None, label_column, need_labels=False))


def unlabelled_rows(file: Path) -> list[ListedImage]:
    """Every row, whatever its other columns hold."""
    with _opened(file) as parquet:
        column = _image_column(file, parquet.schema_arrow)
        names = _row_names(file, parquet, column)
    return _told_apart(ListedImage(file, printable(name), "", None, (column, row)) for row, name in enumerate(names))


def _row_names(file: Path, parquet: pq.ParquetFile, column: str) -> list[str]:
    paths = [None] * parquet.metadata.num_rows
    if parquet.schema_arrow.field(column).type.get_field_index("path") >= 0:
        paths = parquet.read([f"{column}.path"]).flatten().column(0).to_pylist()
    return [PureWindowsPath(path).name if path else f"{file.stem}-{row}" for row, path in enumerate(paths)]


def _told_apart(images: Iterable[ListedImage]) -> list[ListedImage]:
    found, taken = [], Counter[str]()
    for image in images:
        taken[image.path] += 1
        found.append(image if taken[image.path] == 1 else replace(image, path=f"{image.path}#{taken[image.path]}"))
    return found


def _split_of(path: Path) -> str | None:
    words = [word for part in reversed(path.parts) for word in re.findall("[a-z]+", part.lower())]
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _rows(file: Path, split: str | None, label_column: str | None, need_labels: bool = True) -> Iterator[ListedImage]:
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        names = _class_names(file, schema)
        image, label, values = _image_column(file, schema), "", [None] * parquet.metadata.num_rows
        if need_labels or names or (label_column or "label") in schema.names:
            label = _label_column(file, schema, list(names), label_column)
            values = parquet.read([label]).column(label).to_pylist()
        row_names = _row_names(file, parquet, image)
    labels = {value: _label(file, label, value, names.get(label)) for value in _distinct(file, label, values)}
    for row, (value, name) in enumerate(zip(values, row_names, strict=True)):
        shown = printable("/".join(filter(None, (split, labels[value], name))))
        yield ListedImage(file, shown, labels[value], split, (image, row))


def _distinct(file: Path, column: str, values: list[Any]) -> set[Any]:
    if not all(value is None or isinstance(value, int | str) for value in values):
        raise UserError(f"Column '{column}' of {file} does not hold one class a row. Name another in data.label.")
    return set(values)


def _class_names(file: Path, schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        return {name: kind["names"] for name, kind in features.items() if "names" in kind and name in schema.names}
    except (ValueError, AttributeError, TypeError):
        raise UserError(f"The Hugging Face metadata in {file} is damaged. Write the file again.") from None


def _image_column(file: Path, schema: pa.Schema) -> str:
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    if len(images) == 1 or "image" in images:
        return "image" if "image" in images else images[0]
    raise UserError(
        f"{file} needs one column of images, as {{bytes, path}}, and has {len(images)} among {', '.join(schema.names)}."
        " Write it with Hugging Face's Image type, in a column named image."
    )


def _label_column(file: Path, schema: pa.Schema, class_columns: list[str], chosen: str | None) -> str:
    choices = [chosen] if chosen else ["label"] if "label" in schema.names else class_columns
    if len(choices) == 1 and choices[0] in schema.names:
        return choices[0]
    problem = f"has no column '{chosen}'" if chosen else "does not show which column holds the classes"
    raise UserError(
        f"{file} {problem}. Choose among {', '.join(class_columns or schema.names)} with --set data.label=NAME."
    )


def _label(file: Path, column: str, value: int | str | None, names: list[str] | None) -> str:
    """Empty for a row with no label, which Hugging Face marks as -1."""
    if value is None or value == -1:
        return ""
    if isinstance(value, str) or names is None:
        return printable(str(value).strip())
    if not 0 <= value < len(names):
        raise UserError(f"{file} gives no class name for {column} {value}. Write it again, with a name for each class.")
    if names.count(names[value]) > 1:
        raise UserError(f"{file} names several classes '{names[value]}'. Give each a name of its own.")
    return printable(str(names[value]).strip())


def contents(images: Sequence[ListedImage]) -> Iterator[list[tuple[ListedImage, bytes | None]]]:
    """The stored bytes of some images of one file, a few at a time."""
    wanted = {image.cell[1]: image for image in images if image.cell}
    (column,) = {image.cell[0] for image in images if image.cell}
    start = 0
    with _opened(images[0].file) as parquet:
        for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=[f"{column}.bytes"]):
            cells = enumerate(batch.column(0).flatten()[0].to_pylist(), start)
            yield [(wanted[row], data) for row, data in cells if row in wanted]
            start += len(batch)
