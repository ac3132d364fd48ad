"""All that is done about files that an earlier release stored. docs/formats.md lists the formats.

A field that a later format adds needs nothing here: its default in the file's class says what its absence means.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cbmflow import files
from cbmflow.data.dataset import Dataset
from cbmflow.data.decode import has_thumbnail, was_misread
from cbmflow.data.snapshot import Snapshot
from cbmflow.data.unsupported import UNKNOWN_FORMAT
from cbmflow.params import parse, render
from cbmflow.stores import dvc
from cbmflow.stores.layout import PARAMS
from cbmflow.stores.workspace import Workspace

if TYPE_CHECKING:
    from cbmflow.stores.duckdb import Database

_DECODING_CHANGES = {"colour_profiles": was_misread, "heic_main_images": has_thumbnail}
"""By its key in the store's `meta`, each change to decoding, with the test for the files that it concerns."""


def forget_misread_images(database: Database, snapshot: Snapshot) -> None:
    """Drop the embeddings that would now differ."""
    for change, concerns in _DECODING_CHANGES.items():
        database.forget_once(change, lambda sha256: concerns(snapshot.file(sha256)))  # noqa: B023 - called at once


def with_recorded_reasons(dataset: Dataset, snapshot: Snapshot) -> Dataset:
    """Other words for why the same files are skipped must not make another data version.

    A DICOM or a TIFF was once not named as such, and an unlabelled test/images was once a class that train lacks.
    """
    try:
        recorded = Dataset.read(snapshot.manifest) if dataset.skipped else dataset
    except (FileNotFoundError, ValueError):
        return dataset
    if dataset.model_copy(update={"skipped": recorded.skipped, "untaught": recorded.untaught}) != recorded:
        return dataset
    is_reworded = len(recorded.skipped) == len(dataset.skipped) and all(
        old == new or (old.path == new.path and old.reason.startswith((UNKNOWN_FORMAT, "its class, ")))
        for old, new in zip(recorded.skipped, dataset.skipped, strict=True)
    )
    return recorded if is_reworded else dataset


_BEFORE_THEY_EXISTED: dict[str, dict[str, Any]] = {
    "concepts": {"patterns": False},
    "backbone": {"view": "crop"},
    "teacher": {"second": "none", "contrast": False},
    "head": {"rules": "free"},
    "unknown": {"share": 0},
}


def recorded_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """A version's settings, with the meaning that they had. An empty class_weight once meant none."""
    tree = tree | {section: earlier | tree.get(section, {}) for section, earlier in _BEFORE_THEY_EXISTED.items()}
    return tree | {"head": tree["head"] | {"class_weight": tree["head"].get("class_weight") or "none"}}


def without_addresses(workspace: Workspace, lock: bytes) -> bytes:
    """A dvc.lock without the query of a URL, which its settings once recorded."""
    tree = parse(lock)
    settings = tree.get("stages", {}).get(dvc.STAGE, {}).get("params", {}).get(PARAMS, {})
    return render(tree) if workspace.addresses.hide(settings) else lock


def hide_addresses_in_own_lock(workspace: Workspace) -> None:
    if (lock := workspace.root / dvc.LOCK).exists():
        files.write(lock, without_addresses(workspace, lock.read_bytes()))
