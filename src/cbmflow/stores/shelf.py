"""Registered versions opened for comparison, with the features of their images. It only reads."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbmflow import files
from cbmflow.audit import summary
from cbmflow.audit.versions import Version
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit
from cbmflow.encoders.image import Encoder, shared_encoder
from cbmflow.encoders.packed import MissingBackbone, offered
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.errors import check_format
from cbmflow.matrices import spans
from cbmflow.model import read_folder
from cbmflow.params import as_trained, flatten, parse
from cbmflow.stores import edit_log, versions
from cbmflow.stores.database import Database
from cbmflow.stores.registry import AUDIT, Registry
from cbmflow.stores.workspace import EDITS, PARAMS, Workspace


class Shelf:
    key = "shelf"
    """As the argument of a cached step: where features come from changes no result."""

    def __init__(self, workspace: Workspace, registry: Registry) -> None:
        self.workspace, self.registry = workspace, registry
        self._images: dict[str, Path] = {}
        self._packed_in: dict[str, int] = {}

    def record(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """A version's audit.json, and its settings by dotted key."""
        with self.registry.attached(number, [AUDIT, PARAMS]) as attached:
            audit, params = json.loads((attached / AUDIT).read_bytes()), parse((attached / PARAMS).read_bytes())
        check_format(audit["format"], summary.FORMAT, f"The audit of version {number}")
        return audit, dict(flatten(as_trained(params)))

    def open(self, number: int) -> Version:
        with self.registry.download(number) as folder:
            model = read_folder(folder)
        if model[0].is_packed:
            self._packed_in[model[0].sha256] = number
        tags, (audit, params), dataset = self.registry.tags(number), self.record(number), None
        held = versions.cached_files(self.workspace.root, tags["data_version"])
        if (manifest := held.pop(self.workspace.snapshot.manifest.name, None)) and manifest.exists():
            dataset = Dataset.model_validate_json(manifest.read_bytes())
        self._images |= held
        shortcuts = audit.get("shortcuts", {}).get("found", [])
        edits = self.edits(number) if "edits_version" in tags else []
        key = files.digest(number, tags["model_id"], dataset and tags["data_version"], params, shortcuts, edits)
        return Version(key, number, model, dataset, params, shortcuts, edits, tags.get("raw_concept_version"))

    def edits(self, number: int) -> list[Edit]:
        with self.registry.attached(number, [EDITS]) as attached:
            return edit_log.read(attached)

    def locate(self, sha256: str) -> Path | None:
        """An image of the snapshot or of an opened version. DVC's copy comes first, as no retrain removes it."""
        paths = self._images.get(sha256), self.workspace.snapshot.file(sha256)
        return next((path for path in paths if path and path.exists()), None)

    def encoder(self, spec: EncoderSpec) -> Encoder:
        try:
            return shared_encoder(spec)
        except MissingBackbone:
            with self.registry.download(self._packed_in[spec.sha256]) as folder:
                return shared_encoder(offered(spec, folder))

    def features(self, spec: EncoderSpec, hashes: Sequence[str]) -> Iterator[tuple[Sequence[str], np.ndarray]]:
        """From the store, and for what it lacks, from the images."""
        missing = set(hashes)
        if self.workspace.store.exists():
            database = Database(self.workspace)
            missing = set(database.missing(spec.fingerprint, hashes))
            stored = [sha256 for sha256 in hashes if sha256 not in missing]
            with database.matrix(spec.fingerprint, stored) as rows:
                yield from ((stored[some], rows[some]) for some in spans(len(stored), 2048))
        paths = {sha256: path for sha256 in sorted(missing) if (path := self.locate(sha256))}
        left = list(paths)
        for batch in self.encoder(spec).embed_all(paths.values()) if paths else ():
            yield left[: len(batch)], batch
            left = left[len(batch) :]
