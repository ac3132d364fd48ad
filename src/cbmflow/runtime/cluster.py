"""Compute on a Dask cluster. A worker is sent all that it needs and returns its result, so no disk is shared."""

import asyncio
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prefect import task
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_API_URL

from cbmflow.encoders import factories
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import PACKED, EncoderSpec, MissingBackbone
from cbmflow.errors import CbmflowError, UserError
from cbmflow.logs import log
from cbmflow.params import DaskParams
from cbmflow.runtime.software import software, source_version
from cbmflow.stores.workspace import Workspace

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_SECONDS = 20
_KEPT = "Finished work is kept, so run again."


@dataclass(frozen=True)
class BackboneRequest:
    """A worker's answer when it has yet to be sent a packed backbone."""

    spec: EncoderSpec


def _installed() -> dict[str, str]:
    """A library's CPU and CUDA builds count as one."""
    versions = {name: version.partition("+")[0] for name, version in software().items() if name != "code_version"}
    return versions | {"cbmflow's source": source_version()[:12]}


def _check_worker(expected: dict[str, str], api: str | None = None) -> None:
    for name, version in _installed().items():
        if version != expected.get(name):
            raise UserError(
                f"A Dask worker has {name} {version}, and this machine {expected.get(name)}. Install the same on both, "
                "and restart the workers."
            )
    if api:
        try:
            httpx.get(f"{api}/health", trust_env="//127.0.0.1:" not in api)
        except httpx.TransportError:
            raise UserError(
                "A Dask worker cannot reach the Prefect server. Set PREFECT_API_URL to one that every worker can reach."
            ) from None


def _work(
    expected: dict[str, str],
    function: Callable[..., R],
    arguments: tuple[Any, ...],
    backbone: tuple[EncoderSpec, bytes, dict[str, Path]] | None,
) -> R | BackboneRequest:
    """`backbone` is a packed one with its file, and the factories that the user has named."""
    _check_worker(expected)  # it may have joined since the start
    if backbone:
        spec, data, allowed = backbone
        factories.allowed.update(allowed)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, PACKED).write_bytes(data)
            shared_encoder(spec.kept_at(Path(folder, PACKED)))
    try:
        return function(*arguments)
    except MissingBackbone as missing:
        if backbone:
            raise
        return BackboneRequest(missing.args[1])


def _flow_context() -> Context:
    """This one, without the flow's arguments, which Prefect would send to a worker with each task."""
    context = copy_context()
    if flow := FlowRunContext.get():
        context.run(flow.model_copy(update={"parameters": {}}).__enter__)
    return context


class Cluster:
    """Connects, or starts a local cluster, only once there is something to compute."""

    def __init__(self, params: DaskParams, stack: ExitStack) -> None:
        self._params, self._stack, self._lock = params, stack, threading.Lock()
        self._flow_context, self._ended = _flow_context(), threading.Event()
        self._runner: Any = None

    def _connected(self) -> Any:
        with self._lock:
            if self._ended.is_set():
                raise CbmflowError("The run has ended.")
            try:
                self._runner = self._runner or self._connect()
            except BaseException:
                self._ended.set()
                raise
        return self._runner

    def _connect(self) -> Any:
        import dask
        from prefect_dask import DaskTaskRunner

        params, limit = self._params, self._params.timeout
        self._stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}))
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        if params.address:
            _knock(params.address, min(limit, _CONNECT_SECONDS))
            runner = DaskTaskRunner(address=params.address)
        else:
            log.info("Starting %d Dask workers", params.workers)
            runner = DaskTaskRunner(cluster_kwargs=_local(params.workers))
        self._stack.enter_context(runner)
        try:
            runner.client.wait_for_workers(1, limit)
            runner.client.run(_check_worker, _installed(), PREFECT_API_URL.value())
        except TimeoutError:
            raise CbmflowError(
                f"The Dask cluster had no worker for {limit:g} s. Start some, or raise dask.timeout."
            ) from None
        except ImportError as error:
            raise UserError(f"The Dask cluster lacks a package ({error}). Install cbmflow on all of it.") from None
        return runner

    def threads(self) -> int:
        return sum(self._connected().client.nthreads().values())

    def ask_workers(self, function: Callable[[], R]) -> list[R]:
        """Each worker's answer. The function must be quick, as a worker does nothing else meanwhile."""
        return list(self._connected().client.run(function).values())

    def call(self, name: str, function: Callable[..., R], *arguments: Any) -> R:
        """Run a library function as a Prefect task on a worker. Dask runs it again elsewhere if that worker dies."""
        parameters = {"expected": _installed(), "function": function, "arguments": arguments, "backbone": None}
        if isinstance(result := self._submit(name, parameters), BackboneRequest):
            backbone = result.spec, result.spec.packed_file().read_bytes(), factories.allowed
            return self._submit(name, parameters | {"backbone": backbone})
        return result

    def _submit(self, name: str, parameters: dict[str, Any]) -> Any:
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        runner, remote = self._connected(), task(name=name, persist_result=False)(_work)
        # In the calling task's context, all of that task's arguments would be sent too.
        future, staffed = self._flow_context.copy().run(runner.submit, remote, parameters), time.monotonic()
        try:
            while not self._ended.is_set() and time.monotonic() < staffed + self._params.timeout:
                future.wait(timeout=2)
                if future.wrapped_future.done():
                    return future.result()
                if self.threads():
                    staffed = time.monotonic()
        except KilledWorker:
            raise CbmflowError(f"Several Dask workers died on one task; they may lack memory. {_KEPT}") from None
        except (FutureCancelledError, OSError) as error:
            raise CbmflowError(f"The Dask cluster failed ({error}). {_KEPT}") from None
        raise CbmflowError(f"The Dask cluster had no worker for {self._params.timeout:g} s. {_KEPT}")

    def spread(self, step: Callable[[T], R], items: Sequence[T], at_once: int) -> Generator[R, None, None]:
        """Run a step that uses `call` for each item. The steps stay here, with the cache and the workspace."""
        errors: list[BaseException] = []

        def attempt(item: T) -> R:
            try:
                return self._flow_context.copy().run(step, item)
            except BaseException as error:
                errors.append(error)
                raise

        pool = ThreadPoolExecutor(max(1, at_once))
        try:
            yield from pool.map(attempt, items)
        except BaseException as error:
            self._ended.set()
            raise errors[0] if errors and isinstance(error, Exception) else error from None
        finally:
            pool.shutdown(cancel_futures=True)


def _knock(address: str, seconds: float) -> None:
    """Dask's client waits for ever on a port where something else listens."""
    from distributed import Security, rpc

    async def ask() -> None:
        async with rpc(address, connection_args=Security().get_connection_args("client")) as scheduler:
            await asyncio.wait_for(scheduler.identity(), seconds)

    try:
        with ThreadPoolExecutor(1) as pool:  # this thread may have a notebook's event loop
            pool.submit(asyncio.run, ask()).result()
    except Exception as error:  # whatever answers there may send anything
        raise CbmflowError(
            f"No Dask scheduler answers at {address} ({type(error).__name__}). Check dask.address, as in "
            "tcp://127.0.0.1:8786, or set runner to local."
        ) from None


def _local(workers: int) -> dict[str, Any]:
    return {
        "n_workers": workers,
        "threads_per_worker": 1,
        "memory_limit": 0,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
        "security": True,  # one-off certificates: a worker runs the code of whoever can connect
        "silence_logs": logging.CRITICAL,
    }


@contextmanager
def cluster_for(workspace: Workspace) -> Iterator[Cluster | None]:
    params = workspace.params_file().params()
    with ExitStack() as stack:
        yield Cluster(params.dask, stack) if params.runner == "dask" else None
