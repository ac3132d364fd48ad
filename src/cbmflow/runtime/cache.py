"""Exact caching for Prefect tasks.

A step's key covers its name, its arguments and the code behind it. Its result is a little JSON that points at files,
each with its digest. Later steps take those digests as arguments, so a step that is run again to the same bytes
leaves the rest cached. Every hit is checked against the files.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import task
from pydantic import BaseModel

from cbmflow import files
from cbmflow.logs import log
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.context import RunContext, StepRun
from cbmflow.runtime.memory import release_memory
from cbmflow.runtime.software import code_version

P = ParamSpec("P")
R = TypeVar("R", bound=BaseModel)


def cache_key(name: str, arguments: dict[str, Any]) -> str:
    """An argument counts by its content, or by its `key` if it has one."""
    inputs = {key: getattr(value, "key", value) for key, value in arguments.items() if key != "run"}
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


def never(run: RunContext, result: Any) -> bool:
    """As `holds`, for a step whose result depends on the registry."""
    return False


def step(
    name: str, doing: str | None = None, holds: Callable[[RunContext, Any], bool] | None = None
) -> Callable[[Callable[Concatenate[RunContext, P], R]], Callable[Concatenate[RunContext, P], R]]:
    """Make a function a cached Prefect task.

    `doing` is logged when it really runs. `holds` checks what a cached result says about anything but its files.
    """

    def decorate(function: Callable[Concatenate[RunContext, P], R]) -> Callable[Concatenate[RunContext, P], R]:
        @functools.wraps(function)
        def announced(*args: Any, **kwargs: Any) -> R:
            if doing:
                log.info(doing)
            return function(*args, **kwargs)

        def key_of(context: Any, arguments: dict[str, Any]) -> str:
            arguments["run"].cache_used.add(key := cache_key(name, arguments))
            return key

        cached = task(name=name, cache_key_fn=key_of, persist_result=True, result_serializer="json")(announced)

        def attempt(runner: Any, run: RunContext, *args: Any, **kwargs: Any) -> tuple[R, bool]:
            started = time.perf_counter()
            state = runner(run, *args, **kwargs, return_state=True)
            hit = state.name == "Cached"
            run.step_runs.append(StepRun(name, hit, time.perf_counter() - started))
            return state.result(), hit

        @functools.wraps(function)
        def call(run: RunContext, /, *args: P.args, **kwargs: P.kwargs) -> R:
            result, hit = attempt(cached, run, *args, **kwargs)
            if hit and not (all(map(run.is_whole, _files_in(result))) and (not holds or holds(run, result))):
                result, _ = attempt(cached.with_options(refresh_cache=True), run, *args, **kwargs)
            if not hit:
                release_memory()
            run.cache_used.update(part for file in _files_in(result) for part in file.path.split("/"))
            return result

        return call

    return decorate
