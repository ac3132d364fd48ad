"""Prefect's server as a run starts it, which tells a client how soon to repeat a request that it had to refuse.

While the server stores task runs, SQLite refuses about one in ten new subflows. It is free again in a moment, but a
client that is told nothing waits two seconds.
"""

from collections import Counter

from prefect.server.api import server
from starlette.datastructures import MutableHeaders
from starlette.status import HTTP_503_SERVICE_UNAVAILABLE
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_WAITS = (0.1, 0.3, 2, 16, 32)
"""Seconds, for each refusal in a row. Prefect's client gives up after as many, and about as long."""


def create_app() -> ASGIApp:
    return with_retry_advice(server.create_app())


def with_retry_advice(app: ASGIApp) -> ASGIApp:
    refusals = Counter[str]()

    async def advising(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_advice(message: Message) -> None:
            if message["type"] == "http.response.start":
                before = refusals.pop(scope["path"], 0)
                if message["status"] == HTTP_503_SERVICE_UNAVAILABLE:
                    refusals[scope["path"]] = min(before + 1, len(_WAITS) - 1)
                    MutableHeaders(scope=message)["Retry-After"] = str(_WAITS[before])
            await send(message)

        await app(scope, receive, send_with_advice)

    return advising
