"""MLflow's page and API behind a password, as any local user, and any page in a browser, can reach loopback."""

import base64
import os
import secrets

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

AUTH_VARIABLE = "CBMFLOW_MLFLOW_AUTH"
"""Holds ``user:password``."""
_REFUSAL = "<html><body>Load this page again, and give the user and password that <code>cbmflow ui</code> printed."


def application() -> ASGIApp:
    """For the server's own process."""
    expected = b"Basic " + base64.b64encode(os.environ.pop(AUTH_VARIABLE).encode())

    from mlflow.server.fastapi_app import create_fastapi_app

    mlflow = create_fastapi_app()
    refusal = HTMLResponse(_REFUSAL, 401, {"WWW-Authenticate": 'Basic realm="cbmflow"'})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or secrets.compare_digest(Headers(scope=scope).get("authorization", "").encode(), expected):
            await mlflow(scope, receive, send)
        else:
            await refusal(scope, receive, send)

    return guarded
