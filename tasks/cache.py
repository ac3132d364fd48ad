"""Exact caching for Prefect tasks.

A step's key covers its name, its arguments and the code behind it. Its result is a little JSON that points at files,
each with its digest. Later steps take those digests as arguments, so a step that is run again to the same bytes
leaves the rest cached. Every hit is checked against the files.
"""

import functools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import metadata, resources
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import task
from pydantic import BaseModel, TypeAdapter

from cbmflow import files
from cbmflow.logs import log
from cbmflow.stores.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

_LIBRARIES = (
    "numpy",
    "open_clip_torch",
    "openvino",
    "pillow",
    "pillow-heif",
    "scikit-image",
    "scipy",
    "timm",
    "torch",
    "transformers",
)


class File(BaseModel, frozen=True):
    path: str
    """Relative to the workspace."""
    sha256: str

    @classmethod
    def write(cls, workspace: Workspace, path: Path, data: bytes) -> "File":
        files.write(path, data)
        return cls(path=path.relative_to(workspace.root).as_posix(), sha256=files.sha256(data))

    @classmethod
    def store(cls, workspace: Workspace, name: str, data: bytes) -> "File":
        """Keep `data` in the cache under a name that its content decides."""
        return cls.write(workspace, workspace.cache / "files" / f"{files.sha256(data)[:16]}-{name}", data)

    def at(self, workspace: Workspace) -> Path:
        return workspace.root / self.path

    def copy_to(self, workspace: Workspace, path: Path) -> "File":
        return File.write(workspace, path, self.at(workspace).read_bytes())

    def read(self, workspace: Workspace, kind: type[T]) -> T:
        return TypeAdapter(kind).validate_python(json.loads(self.at(workspace).read_bytes()))

    def is_whole(self, workspace: Workspace) -> bool:
        return self.at(workspace).is_file() and files.file_sha256(self.at(workspace)) == self.sha256


@dataclass
class Journal:
    """The task runs of one flow run, as (step, cached, seconds)."""

    runs: list[tuple[str, bool, float]] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    """The names of their results and files in the cache."""

    def computed(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for name, cached, seconds in self.runs:
            if not cached:
                totals[name] = round(totals.get(name, 0) + seconds, 2)
        return totals


_journal: ContextVar[Journal] = ContextVar("journal")


@contextmanager
def journal() -> Iterator[Journal]:
    """Collect the task runs made in the block. An inner block shares the journal of an outer one."""
    token = _journal.set(_journal.get(Journal()))
    try:
        yield _journal.get()
    finally:
        _journal.reset(token)


@functools.cache
def source_version() -> str:
    roots = [Path(str(resources.files(package))) for package in ("cbmflow", "cbmflow.tasks", "cbmflow.flows")]
    sources = {path for root in roots for path in root.rglob("*") if path.suffix in (".py", ".html", ".css", ".js")}
    return files.digest(sorted(map(files.file_sha256, sources)))


@functools.cache
def code_version() -> str:
    """Changes with any source file of cbmflow, and with the libraries that compute its results.

    An upgrade thus reruns the steps, but embeds no image and asks no question: those have keys of their own.
    """
    return files.digest(source_version(), _installed())


@functools.cache
def _installed() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("cbmflow", *_LIBRARIES)}


def software() -> dict[str, str]:
    return {"code_version": code_version()[:12]} | _installed()


def cache_key(name: str, arguments: dict[str, Any]) -> str:
    """An argument counts by its content, or by its `key` if it has one. Where the workspace lies does not count."""
    inputs = {key: getattr(value, "key", value) for key, value in arguments.items() if key != "workspace"}
    return f"{name}-{files.digest(code_version(), inputs)[:32]}"


def _files_in(value: Any) -> Iterator[File]:
    if isinstance(value, File):
        yield value
    elif isinstance(value, BaseModel | dict):
        for part in dict(value).values():
            yield from _files_in(part)
    elif isinstance(value, list):
        for part in value:
            yield from _files_in(part)


def step(
    name: str, doing: str | None = None, holds: Callable[[Workspace, Any], bool] | None = None
) -> Callable[[Callable[Concatenate[Workspace, P], R]], Callable[Concatenate[Workspace, P], R]]:
    """Make a function a cached Prefect task.

    `doing` is logged when it really runs. `holds` checks what a cached result says about anything but its files.
    """

    def decorate(function: Callable[Concatenate[Workspace, P], R]) -> Callable[Concatenate[Workspace, P], R]:
        @functools.wraps(function)
        def announced(*args: Any, **kwargs: Any) -> R:
            if doing:
                log.info(doing)
            return function(*args, **kwargs)

        def key_of(context: Any, arguments: dict[str, Any]) -> str:
            _journal.get(Journal()).used.add(key := cache_key(name, arguments))
            return key

        cached = task(name=name, cache_key_fn=key_of, persist_result=True, result_serializer="json")(announced)

        def attempt(runner: Any, *args: Any, **kwargs: Any) -> tuple[R, bool]:
            started = time.perf_counter()
            state = runner(*args, **kwargs, return_state=True)
            hit = state.name == "Cached"
            _journal.get(Journal()).runs.append((name, hit, time.perf_counter() - started))
            return state.result(), hit

        @functools.wraps(function)
        def call(workspace: Workspace, /, *args: P.args, **kwargs: P.kwargs) -> R:
            result, hit = attempt(cached, workspace, *args, **kwargs)
            whole = not hit or all(file.is_whole(workspace) for file in _files_in(result))
            if not whole or (hit and holds and not holds(workspace, result)):
                result, _ = attempt(cached.with_options(refresh_cache=True), workspace, *args, **kwargs)
            _journal.get(Journal()).used.update(part for file in _files_in(result) for part in file.path.split("/"))
            return result

        return call

    return decorate
