"""The context of one run, which every flow and step takes as its first argument."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.remembered import RememberingEncoder, remembering
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import digest
from cbmflow.runtime.artifacts import Artifacts
from cbmflow.runtime.cluster import Cluster
from cbmflow.runtime.software import code_version
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.model_versions import ModelVersions
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.workspace import Workspace


class StepRun(NamedTuple):
    name: str
    cached: bool
    seconds: float


class RunContext(Artifacts):
    """Where a run's files, images, workers and registry are, and what it has done so far.

    None of it counts in a cache key: where a result is computed does not change it.
    """

    registry: Registry
    versions: ModelVersions
    promotions: Promotions

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.images = ImageFiles(workspace.snapshot)
        self.cluster: Cluster | None = None
        self.flow_runs: list[str] = []
        self.step_runs: list[StepRun] = []
        self.encoders_used: set[str] = set()
        self.just_grouped: str | None = None
        """The digest of a manifest whose copies were grouped by this code, under these settings."""
        self.embedded: set[str] = set()
        """The content hashes of the images that it had to embed."""

    def open_registry(self) -> None:
        self.registry = Registry.of(self.workspace)
        self.versions = ModelVersions(self.workspace, self.registry)
        self.promotions = Promotions(self.workspace, self.registry)

    def remembering(self, spec: EncoderSpec, topic: str) -> AbstractContextManager[RememberingEncoder]:
        """For changed copies of images. What is embedded under one `topic` serves every later model."""
        encoder = shared_encoder(spec)
        file = self.workspace.cached_file(digest(spec.fingerprint, encoder.runtime().precision, topic), "views")
        self.cache_used.add(file.name)
        return remembering(encoder, file)

    def note_about(self, *subject: object) -> Path:
        """A place in the cache for what this code finds about `subject`, within a step that depends on more."""
        file = self.workspace.cached_file(digest(code_version(), subject), "note")
        self.cache_used.add(file.name)
        return file

    def computed(self) -> dict[str, float]:
        """The seconds of each step that was not cached."""
        totals: dict[str, float] = {}
        for name, cached, seconds in self.step_runs:
            if not cached:
                totals[name] = round(totals.get(name, 0) + seconds, 2)
        return totals
