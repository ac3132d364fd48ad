"""A workspace: where everything lies, and how one is made."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import not_
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from cbmflow import files
from cbmflow.data.addresses import is_url
from cbmflow.data.names import read_names
from cbmflow.data.naming import ClassNames
from cbmflow.data.snapshot import Snapshot
from cbmflow.data.unpacked import Origin, UnpackedArchive
from cbmflow.errors import CbmflowError, UserError, check_format
from cbmflow.logs import log
from cbmflow.params import DataParams, ParamsFile
from cbmflow.stores import dvc, git
from cbmflow.stores.addresses import Addresses
from cbmflow.stores.layout import (
    ANSWERS,
    DVC_CONFIG,
    EDIT_IMAGES,
    EDITS,
    MARKER,
    METRICS,
    PARAMS,
    RECIPES,
    SNAPSHOT,
    VERSIONED,
)

FORMAT = 1

_COMMITTED = (
    MARKER,
    PARAMS,
    METRICS,
    EDITS,
    ANSWERS,
    f"{EDIT_IMAGES}/.gitignore",
    "dvc.yaml",
    "dvc.lock",
    ".gitignore",
    ".dvcignore",
    ".dvc/.gitignore",
)
_RECIPE_FILES = f"{RECIPES}/v[0-9]*-*.json"


class EncoderChoice(BaseModel):
    """How this workspace runs one encoder, for good: a change would have every image embedded again."""

    model: str
    precision: Literal["fp32", "bf16", "fp16", "int8"] = "fp32"
    jpeg_headroom: float = 0.0
    check: dict[str, float] = {}
    """What the fidelity check measured."""
    compared: list[str] = []
    """The images that it embedded at both precisions."""
    on_trial: bool = False
    """Whether the first model trained at this precision has yet to be checked."""
    next_to_try: list[str] = Field(default=[], exclude_if=not_)
    """The precisions that are left to check, just after such a model has failed."""


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, root: str | Path) -> "Workspace":
        workspace = cls(Path(root).expanduser().resolve())
        if workspace.exists:
            check_format(workspace._marker().get("format"), FORMAT, f"The workspace {workspace.root}")
        return workspace

    @property
    def exists(self) -> bool:
        return (self.root / MARKER).is_file()

    @property
    def private(self) -> Path:
        """The stores and caches: in neither git nor DVC."""
        return self.root / ".cbmflow"

    @property
    def cache(self) -> Path:
        """Anything in here may be deleted, and is rebuilt."""
        return self.private / "cache"

    def cached_file(self, digest: str, name: str) -> Path:
        """Where the cache keeps the content with that digest."""
        return self.cache / "files" / f"{digest[:16]}-{name}"

    @property
    def results(self) -> Path:
        """What Prefect keeps of each step."""
        return self.cache / "results"

    @property
    def store(self) -> Path:
        return self.private / "store.duckdb"

    @property
    def pending(self) -> Path:
        """Finished shards and answers that are not yet in the store."""
        return self.private / "pending"

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.root / SNAPSHOT)

    @property
    def addresses(self) -> Addresses:
        return Addresses(self.private / "addresses.json")

    def params_file(self) -> ParamsFile:
        return ParamsFile(self.root / PARAMS)

    def save(self, file: ParamsFile) -> None:
        """Write params.yaml, with a name in the place of each address that has a private part."""
        with self.setting_up():
            self.addresses.keep(file.tree)
            self.addresses.hide(file.tree)
            files.write(self.root / PARAMS, file.render())

    def hide_addresses(self) -> None:
        """For a params.yaml that a person or an earlier release wrote, before git or DVC records it."""
        if self.exists and self.addresses.hide(self.params_file().tree):
            self.save(self.params_file())

    def settings_digest(self) -> str:
        paths = (self.root / name for name in (PARAMS, "dvc.yaml", EDITS))
        return files.digest([files.file_sha256(path) for path in paths if path.exists()])

    def recipes(self) -> list[Path]:
        return sorted(self.root.glob(_RECIPE_FILES))

    def report_name(self, own_registry: bool, recipe: str) -> str:
        """Another registry counts its versions from 1 again, and its reports must not replace the workspace's."""
        return recipe.partition("-")[0] if own_registry else recipe

    def reports(self, name: str) -> Path:
        """A folder for pages that show the user's images, which git therefore ignores."""
        folder = self.root / "reports" / name
        files.write(folder / ".gitignore", b"*\n")
        return folder

    def reports_anywhere(self, name: str) -> Path:
        """For a command that needs no workspace. Without one, it is a temporary folder."""
        return self.reports(name) if self.exists else Path(tempfile.mkdtemp(prefix="cbmflow-"))

    def setting_for(self, path: Path) -> str:
        """How params.yaml names `path`: relative if it lies in the workspace, so that the two can move together."""
        path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 - a link may be pointed elsewhere later
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def path_of(self, setting: str) -> Path:
        path = self.root / Path(setting).expanduser()
        return (path if path.exists() else self.root / Path(setting.replace("\\", "/")).expanduser()).resolve()

    def data_setting(self, typed: str) -> str:
        """The setting for data that was given on the command line. An address stays whole until it is saved."""
        return typed if is_url(typed) else self.setting_for(Path(typed))

    def origin_of(self, setting: str, key: str = "data.path") -> Origin:
        return self.addresses.whole(setting, key) if is_url(setting) else self.path_of(setting)

    def unpacked(self, purpose: Literal["training", "audit"]) -> UnpackedArchive:
        return UnpackedArchive(self.cache / f"{purpose}-archive")

    @contextmanager
    def unpacked_briefly(self) -> Iterator[UnpackedArchive]:
        """For a command that holds no lock, and may have no workspace. What it unpacks goes with the block."""
        with tempfile.TemporaryDirectory(prefix="cbmflow-") as folder:
            yield UnpackedArchive(Path(folder))

    @contextmanager
    def incoming(self) -> Iterator[Snapshot]:
        """A place for copies of the images of one audit. They go with the block."""
        try:
            yield Snapshot(self.cache / "incoming")
        finally:
            files.remove(self.cache / "incoming")

    def class_names(self, params: DataParams) -> ClassNames:
        return read_names(self.path_of(params.names)) if params.names else ClassNames([])

    def check_apart_from(self, data: Origin) -> None:
        """Refuse a data folder that a run would write into."""
        if isinstance(data, str):
            return
        if self.root.is_relative_to(data):
            raise UserError(
                f"The workspace {self.root} lies in the data folder {data}, which cbmflow never writes to. Choose "
                "another place with -w, as in -w ../my-workspace."
            )
        if data.is_relative_to(self.snapshot.root) or data in [
            self.root / name for name in ("reports", "concepts", RECIPES, EDIT_IMAGES)
        ]:
            raise UserError(
                f"cbmflow writes to {data}. Move the images elsewhere, or choose another workspace with -w."
            )

    def require(self) -> "Workspace":
        if not self.exists:
            raise UserError(f"{self.root} is not a workspace. Name yours with -w, or make one with: cbmflow run DATA")
        return self

    def create(self) -> None:
        """Make whatever is missing of the workspace but its params.yaml."""
        if not self.exists:
            self._claim()
        with self.setting_up():
            if not self.exists:  # another command may have come first
                files.write(self.root / MARKER, files.json_bytes({"format": FORMAT, "commits": not self._has_git()}))
            self._set_up_git()
            dvc.init(self.root)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Take turns at the brief writes that a command makes without the run's lock. It cannot be nested."""
        with FileLock(self.private / "setup.lock"):
            files.write(self.private / ".gitignore", b"*\n")
            yield

    def _set_up_git(self) -> None:
        if not self._has_git():
            git.init(self.root)
        for name in ("dvc.yaml", "dvc.lock"):
            if git.ignores(self.root, name):
                raise UserError(f"git ignores {name}, and DVC refuses that. Add '!{name}' to {self.root}/.gitignore.")
        ignore = self.root / ".gitignore"
        text = ignore.read_bytes() if ignore.exists() else b""
        if lines := [line for name in VERSIONED if (line := f"/{name}".encode()) not in text.splitlines()]:
            with ignore.open("ab") as file:
                if text and not text.endswith(b"\n"):
                    file.write(b"\n")
                file.write(b"\n".join(lines) + b"\n")

    def _has_git(self) -> bool:
        return (self.root / ".git").exists() or git.covers(self.root)

    def _claim(self) -> None:
        taken = [path for name in (*VERSIONED, METRICS, "reports/v[0-9]*") for path in self.root.glob(name)]
        taken += [path for name in ("concepts", "reports", RECIPES) if (path := self.root / name).is_file()]
        if taken and not self.exists:
            raise UserError(
                f"A workspace here would overwrite {taken[0]}. Move that, or choose another folder with -w."
            )
        try:
            self.private.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot make a workspace at {self.root}: {error.strerror}. Choose another with -w."
            ) from None

    def _marker(self) -> dict[str, Any]:
        try:
            marker = dict(json.loads((self.root / MARKER).read_bytes()))
            if marker.get("format") == FORMAT:
                marker["encoders"] = {
                    key: EncoderChoice(**entry) for key, entry in dict(marker.get("encoders", {})).items()
                }
        except (ValueError, TypeError):
            raise UserError(f"{self.root / MARKER} is damaged. Restore it with: git checkout -- {MARKER}") from None
        return marker

    def encoders(self) -> dict[str, EncoderChoice]:
        return dict(self._marker()["encoders"])

    def freeze(self, key: str, entry: EncoderChoice) -> None:
        marker = self._marker()
        marker["encoders"][key] = entry
        files.write(self.root / MARKER, files.json_bytes(marker))

    def commit(self, message: str) -> None:
        """Commit the workspace's own files. The caller holds the lock."""
        self.hide_addresses()
        paths = [*(self.root / name for name in _COMMITTED), *self.recipes(), *self.root.glob(f"{EDIT_IMAGES}/*.dvc")]
        # Once the user has changed DVC's settings, they may hold a remote's password.
        if (config := self.root / ".dvc" / "config").read_bytes() == DVC_CONFIG:
            paths.append(config)
        self._commit(paths, message)

    def commit_versions(self, message: str) -> None:
        """Commit versions/ alone. While a run is under way, that is left to it."""
        with suppress(Timeout), FileLock(self.private / "run.lock", timeout=0):
            self._commit(self.recipes(), message)

    def _commit(self, paths: list[Path], message: str) -> None:
        """Only in a repository that cbmflow made."""
        if paths and self._marker().get("commits") and (self.root / ".git").exists():
            committing = self.private / "committing"
            if committing.exists():
                git.unlock(self.root)
            committing.touch()
            try:
                git.commit(self.root, [path.relative_to(self.root).as_posix() for path in paths], message)
            except CbmflowError:  # git has ended by itself, and has left no lock
                committing.unlink()
                raise
            committing.unlink()

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keep other runs out. The system releases the lock when its holder dies, so it is never stale."""
        lock, unfinished = FileLock(self.private / "run.lock"), self.private / "unfinished"
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if not wait:
                raise CbmflowError(f"Another run is using {self.root}. Run again when it has ended.") from None
            log.info("Waiting for another run to end")
            lock.acquire(poll_interval=1)
        try:
            if unfinished.exists():
                with self.setting_up():
                    self._sweep()
            unfinished.touch()
            self.hide_addresses()
            yield
            unfinished.unlink()
        finally:
            lock.release()

    def _sweep(self) -> None:
        """Remove what a killed run had half written."""
        for folder in (".", "concepts", RECIPES, EDIT_IMAGES, "reports/v*", "reports/audit-*", ".dvc", ".cbmflow/**"):
            for path in list(self.root.glob(f"{folder}/.*{files.PARTIAL}")):
                files.remove(path)


def as_model_folder(reference: str) -> Path | None:
    """The folder that --model names, or None if it is a version or an alias."""
    path = Path(reference).expanduser()
    if not (path / "model.json").is_file() and os.sep not in reference:
        return None
    if not path.is_dir():
        raise UserError(f"There is no model folder {path}. Give a version number, an alias or a model folder.")
    return path
