"""Predictions over HTTP, on MLflow's scoring protocol."""

import base64
import binascii
import io
import json
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from cbmflow import limits
from cbmflow.data.decode import UnreadableImage
from cbmflow.encoders.batching import SharedBatches
from cbmflow.errors import UserError
from cbmflow.model import ConceptModel

_LAYOUTS = ("inputs", "instances", "dataframe_split", "dataframe_records")
_EXAMPLE = 'Send image files in base64, in one column, as in {"inputs": ["/9j/4AAQ..."]}.'

Current = Callable[[], tuple[int | None, ConceptModel]]
"""The model to answer with, and its version."""


def _column(table: Any) -> list[Any]:
    """A list of cells, of one-cell rows or of one-key records; or a mapping of one name to any of these."""
    if isinstance(table, dict) and len(table) == 1:
        return _column(*table.values())
    if isinstance(table, list):
        return [cell for row in table for cell in ([row] if isinstance(row, str) else _only(_column(row)))]
    if isinstance(table, str):
        return [table]
    raise UserError(f"The request is not one column of text. {_EXAMPLE}")


def _only(cells: list[Any]) -> list[Any]:
    if len(cells) != 1:
        raise UserError(f"A row has {len(cells)} values. {_EXAMPLE}")
    return cells


def _from_json(body: bytes) -> tuple[list[str], int | None]:
    document = json.loads(body)
    if not isinstance(document, dict) or len(layouts := [key for key in _LAYOUTS if key in document]) != 1:
        raise UserError(f"The request needs exactly one of the keys {', '.join(_LAYOUTS)}. {_EXAMPLE}")
    table, params = document[layouts[0]], document.get("params") or {}
    if layouts == ["dataframe_split"] and isinstance(table, dict):
        table = table.get("data")
    top = params.get("top") if isinstance(params, dict) and params.keys() <= {"top"} else -1
    if top is not None and (type(top) is not int or top < 0):
        raise UserError('The only parameter is how many contributions to list, as in "params": {"top": 3}.')
    return _column(table), top


def _from_csv(body: bytes) -> tuple[list[str], None]:
    return _column(pd.read_csv(io.BytesIO(body), dtype=str, keep_default_na=False).values.tolist()), None


_READERS: dict[str, Callable[[bytes], tuple[list[str], int | None]]] = {
    "application/json": _from_json,
    "text/csv": _from_csv,
}


def _predictions(kind: str, body: bytes, current: Current, batches: SharedBatches) -> list[dict[str, Any]]:
    try:
        cells, top = _READERS[kind](body)
    except (ValueError, RecursionError):
        raise UserError(f"The request is not valid {kind}. {_EXAMPLE}") from None
    version, model = current()

    def view(number: int, cell: str) -> np.ndarray:
        try:
            return model.encoder.view(base64.b64decode("".join(cell.split()), validate=True))
        except (binascii.Error, ValueError):
            raise UserError(f"Image {number} is not base64. {_EXAMPLE}") from None
        except UnreadableImage as error:
            raise UnreadableImage(f"image {number}", error.reason, error.fix) from None

    # One image after another, so that a request holds one at full size, and takes turns with the others.
    views, decisions = (view(number, cell) for number, cell in enumerate(cells, 1)), []
    while batch := list(islice(views, model.encoder.runtime().batch_size)):
        decisions += model.bottleneck.decide(batches.embed(model.encoder, batch), top)
    return [{**asdict(decision), "version": version} for decision in decisions]


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error_code": "BAD_REQUEST", "message": message}, status)


async def _body(request: Request) -> bytes | None:
    """None if it is too large."""
    if int(request.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.REQUEST_BYTES:
            return None
    return bytes(body)


def application(current: Current) -> Starlette:
    batches = SharedBatches()

    async def invocations(request: Request) -> Response:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind not in _READERS:
            return _refusal(415, f"Set Content-Type to {' or '.join(_READERS)}. {_EXAMPLE}")
        if (body := await _body(request)) is None:
            return _refusal(
                413, f"The request is over {limits.size(limits.REQUEST_BYTES)}. Send fewer images at a time."
            )
        try:
            return JSONResponse({"predictions": await run_in_threadpool(_predictions, kind, body, current, batches)})
        except UserError as error:
            return _refusal(400, str(error))

    async def health(request: Request) -> Response:
        return JSONResponse({"version": current()[0]})

    async def protocol(request: Request) -> Response:
        return PlainTextResponse(metadata.version("mlflow"))

    return Starlette(
        routes=[
            Route("/invocations", invocations, methods=["POST"]),
            Route("/ping", health),
            Route("/health", health),
            Route("/version", protocol),
        ],
        # A web page can point a name of its own at loopback.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
    )
