"""Open a version for a person's answers."""

import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import uvicorn

from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.ports import listen
from cbmflow.stores import git
from cbmflow.stores.workspace import Workspace, as_model_folder


@dataclass(frozen=True)
class OpenPage:
    url: str
    version: int
    serve: Callable[[], None]
    """Until the process is interrupted."""


@contextmanager
def opened(workspace: Workspace, model: str, port: int, by: str | None) -> Iterator[OpenPage]:
    if as_model_folder(model):
        raise UserError("A review needs a model's training images, which a folder lacks. Give a version or an alias.")
    workspace.require().create()  # a clone has no private folder yet
    with listen(port) as listener:
        yield from _served(workspace, model, listener, by or git.person(workspace.root))


def _served(workspace: Workspace, model: str, listener: socket.socket, person: str) -> Iterator[OpenPage]:
    from cbmflow.review.desk import Desk
    from cbmflow.review.server import application
    from cbmflow.stores.mlflow.registry import Registry
    from cbmflow.stores.model_versions import ModelVersions

    registry = Registry.of(workspace)
    log.info("Opening version %d", number := registry.resolve(model))
    with closing(Desk(ModelVersions(workspace, registry), number, person)) as desk:
        token = secrets.token_urlsafe(24)
        server = uvicorn.Server(uvicorn.Config(application(desk, token), log_level="warning"))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
        yield OpenPage(url, number, lambda: server.run([listener]))
