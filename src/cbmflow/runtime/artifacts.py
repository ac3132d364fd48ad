"""The files that steps hand to each other. Each is named with its digest, so it can be part of a cache key."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, TypeAdapter

from cbmflow import files
from cbmflow.data.dataset import Dataset, Item, read_with_items
from cbmflow.encoders.spec import PACKED, EncoderSpec
from cbmflow.matrices import Matrix
from cbmflow.model_folder import ModelFolder
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace

T = TypeVar("T")


class File(BaseModel, frozen=True):
    path: str
    """Relative to the workspace."""
    sha256: str


class CachedModel(BaseModel):
    model_id: str
    files: dict[str, File]


class Split(BaseModel):
    """Two lists in one order. They are apart so that a step which is given the images cannot see the labels."""

    images: File
    labels: File
    features: File | None = None
    """Of changed copies of the images, which then stand in for them."""


class TrainingRows(BaseModel):
    """All that a classifier is fitted to. It has no test image."""

    train: Split
    val: Split
    classes: list[str]
    backbone: EncoderSpec


class Artifacts:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.cache_used: set[str] = set()
        """The names of the files and results in the cache that the next run will need too."""
        self._datasets: dict[str, Dataset] = {}

    @cached_property
    def database(self) -> Database:
        return Database(self.workspace)

    def path(self, file: File) -> Path:
        return self.workspace.root / file.path

    def is_whole(self, file: File) -> bool:
        return self.path(file).is_file() and files.file_sha256(self.path(file)) == file.sha256

    def write(self, path: Path, data: bytes) -> File:
        files.write(path, data)
        return File(path=path.relative_to(self.workspace.root).as_posix(), sha256=files.sha256(data))

    def copy(self, file: File, path: Path) -> File:
        return self.write(path, self.path(file).read_bytes())

    def save(self, name: str, value: Any) -> File:
        """Keep bytes, or anything else as JSON, in the cache."""
        data = value if isinstance(value, bytes) else files.json_bytes(value)
        path = self.workspace.cached_file(files.sha256(data), name)
        self.cache_used.add(path.name)
        return self.write(path, data)

    def read(self, file: File, kind: type[T]) -> T:
        return TypeAdapter(kind).validate_python(json.loads(self.path(file).read_bytes()))

    def dataset(self, manifest: File) -> Dataset:
        """All steps share one copy."""
        if manifest.sha256 not in self._datasets:
            self._datasets[manifest.sha256] = Dataset.read(self.path(manifest))
        return self._datasets[manifest.sha256]

    def items(self, file: File) -> list[Item]:
        return read_with_items(self.path(file))

    def save_long(self, name: str, value: Any) -> File:
        """`save`, for what has an entry for each image."""
        return self.save(name, files.long_json_bytes(value))

    def strings(self, file: File) -> list[str]:
        return json.loads(self.path(file).read_bytes())

    def save_arrays(self, name: str, **arrays: np.ndarray) -> File:
        return self.save(f"{name}.safetensors", safetensors.numpy.save(arrays))

    def arrays(self, file: File) -> dict[str, np.ndarray]:
        return safetensors.numpy.load_file(self.path(file))

    def texts(self, file: File) -> np.ndarray:
        """The teacher's embeddings of some phrases."""
        return self.arrays(file)["texts"]

    def save_model(self, contents: Mapping[str, bytes]) -> CachedModel:
        model_id = files.digest({name: files.sha256(data) for name, data in contents.items()})[:12]
        folder = self.workspace.cached_file(model_id, "model")
        written = {name: self.write(folder / name, data) for name, data in contents.items()}
        return CachedModel(model_id=model_id, files=written)

    def open_model(self, model: CachedModel) -> ModelFolder:
        folder = ModelFolder({name: self.path(file).read_bytes() for name, file in model.files.items()})
        folder.backbone = folder.backbone.kept_at(self.workspace.cached_file(folder.backbone.sha256, PACKED))
        return folder

    def save_split(self, items: Sequence[Item]) -> Split:
        hashes, labels = [item.sha256 for item in items], [item.label for item in items]
        return Split(images=self.save_long("images.json", hashes), labels=self.save_long("labels.json", labels))

    def labelled(self, rows: TrainingRows, split: Split) -> tuple[Matrix, np.ndarray]:
        """The features and the class numbers of one of the two splits of `rows`."""
        number = {label: k for k, label in enumerate(rows.classes)}
        labels = np.array([number[label] for label in self.strings(split.labels)])
        if split.features:
            return self.arrays(split.features)["features"], labels
        return self.database.matrix(rows.backbone.fingerprint, self.strings(split.images)), labels
