"""Registered versions, put together again from MLflow, DVC and the store."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from cbmflow import files
from cbmflow.audit import summary
from cbmflow.audit.record import AuditRecord
from cbmflow.concepts.labels.layer import Prior, read_priors
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit, edits_version
from cbmflow.encoders.quickest import quickest_encoder
from cbmflow.encoders.spec import PACKED, EncoderSpec, current_sha256
from cbmflow.errors import CbmflowError, UserError, check_format
from cbmflow.logs import log
from cbmflow.matrices import spans
from cbmflow.model_folder import ModelFolder
from cbmflow.params import flatten, parse
from cbmflow.promotion.model_version import ModelVersion
from cbmflow.stores import dvc, edit_log, migrations
from cbmflow.stores.duckdb import Database
from cbmflow.stores.layout import EDITS, PARAMS, RAW_CONCEPTS
from cbmflow.stores.mlflow.registry import AUDIT, BASELINES, PRIORS, Registry
from cbmflow.stores.workspace import Workspace


def read_model_into(workspace: Workspace, path: Path) -> ModelFolder:
    """A packed backbone is copied into the cache, as the folder may not last."""
    folder = ModelFolder.read(path)
    if folder.backbone.is_packed:
        kept = workspace.cached_file(folder.backbone.sha256, PACKED)
        if not kept.is_file() or current_sha256(kept) != folder.backbone.sha256:
            files.write(kept, folder.backbone.packed_file().read_bytes())
        folder.backbone = folder.backbone.kept_at(kept)
    return folder


class RegisteredVersion(ModelVersion):
    number: int

    def __init__(self, workspace: Workspace, registry: Registry, number: int) -> None:
        tags = registry.tags(number)
        self.versions = {name: value for name, value in sorted(tags.items()) if name.endswith("_version")}
        with registry.download(number) as path:
            self.folder = read_model_into(workspace, path)
        with registry.attached(number, [AUDIT, PARAMS, EDITS]) as attached:
            self.record, edits = _audit_record(attached, number), edit_log.read(attached)
            params = dict(flatten(migrations.recorded_settings(parse((attached / PARAMS).read_bytes()))))
        self.images = dvc.cached_files(workspace.root, tags["data_version"])
        """Where DVC's cache would keep each, by content hash."""
        manifest = self.images.get(workspace.snapshot.manifest.name)
        dataset = Dataset.read(manifest) if manifest and manifest.exists() else None
        shortcuts, model = self.record.shortcuts.get("found", []), (self.folder.backbone, self.folder.bottleneck)
        key = files.digest(number, tags["model_id"], dataset and tags["data_version"], params, shortcuts, edits)
        super().__init__(key, number, model, dataset, params, shortcuts, edits, tags.get("raw_concept_version"))

    def has_images(self) -> bool:
        return bool(self.dataset) and self.images.are_there()

    def require_images(self) -> Dataset:
        if not self.dataset or not self.has_images():
            raise UserError(
                f"DVC's cache lacks the data of version {self.number}. Fetch it with: dvc fetch --all-commits. Or "
                "choose a newer version, with --model."
            )
        return self.dataset


def _audit_record(attached: Path, number: int) -> AuditRecord:
    audit = json.loads((attached / AUDIT).read_bytes())
    check_format(audit["format"], summary.FORMAT, f"The audit of version {number}")
    return AuditRecord.model_validate(audit)


class ModelVersions:
    """Opens each version once."""

    def __init__(self, workspace: Workspace, registry: Registry) -> None:
        self.workspace, self.registry = workspace, registry
        self._opened: dict[int, RegisteredVersion] = {}

    @cached_property
    def _database(self) -> Database:
        return Database(self.workspace)

    def open(self, number: int) -> RegisteredVersion:
        if number not in self._opened:
            self._opened[number] = RegisteredVersion(self.workspace, self.registry, number)
        return self._opened[number]

    def first_readable(self, *numbers: int | None) -> RegisteredVersion | None:
        for number in filter(None, numbers):
            try:
                return self.open(number)
            except (CbmflowError, FileNotFoundError, KeyError) as error:
                self.registry.aliases()  # an outage is no damage, and raises here
                log.warning("Cannot open version %d: %s", number, error)
        return None

    def with_edits(self, version: RegisteredVersion, edits: list[Edit]) -> RegisteredVersion:
        """The newest that is made from the same basis and has these edits, or else `version` itself."""
        wanted = version.versions["data_version"], edits_version(edits).get("edits_version")
        if version.versions.get("edits_version") != wanted[1]:
            for entry in reversed(self.registry.listed()):
                alike = (entry.tags.get("data_version"), entry.tags.get("edits_version")) == wanted
                if alike and (found := self.open(entry.version)).basis == version.basis:
                    return found
        return version

    def audit_record(self, number: int) -> AuditRecord:
        with self.registry.attached(number, [AUDIT]) as attached:
            return _audit_record(attached, number)

    def baselines(self, version: RegisteredVersion) -> dict[str, bytes]:
        with self.registry.attached(version.number, [BASELINES]) as attached:
            return {path.stem: path.read_bytes() for path in sorted(attached.glob(f"{BASELINES}/*"))}

    def priors(self, version: RegisteredVersion) -> dict[str, Prior] | None:
        with self.registry.attached(version.number, [PRIORS]) as attached:
            return read_priors((attached / PRIORS).read_bytes()) if (attached / PRIORS).exists() else None

    def pool_and_lock(self, version: RegisteredVersion) -> tuple[bytes, bytes]:
        with self.registry.attached(version.number, [RAW_CONCEPTS, dvc.LOCK]) as attached:
            lock = migrations.without_addresses(self.workspace, (attached / dvc.LOCK).read_bytes())
            return (attached / RAW_CONCEPTS).read_bytes(), lock

    def locate(self, sha256: str) -> Path | None:
        """An image of the snapshot or of an opened version. DVC's copy comes first, as no retrain removes it."""
        paths = *(version.images.get(sha256) for version in self._opened.values()), self.workspace.snapshot.file(sha256)
        return next((path for path in paths if path and path.exists()), None)

    def features(self, spec: EncoderSpec, hashes: Sequence[str]) -> Iterator[tuple[Sequence[str], np.ndarray]]:
        """From the store, and for what it lacks, from the images."""
        missing = set(hashes)
        if self.workspace.store.exists():
            database = self._database
            missing = set(database.missing(spec.fingerprint, hashes))
            stored = [sha256 for sha256 in hashes if sha256 not in missing]
            rows = database.matrix(spec.fingerprint, stored)
            yield from ((stored[some], rows[some]) for some in spans(len(stored), 2048))
        paths = {sha256: path for sha256 in sorted(missing) if (path := self.locate(sha256))}
        if not (left := list(paths)):
            return
        for batch in quickest_encoder(spec).embed_all(paths.values()):
            yield left[: len(batch)], batch
            left = left[len(batch) :]
