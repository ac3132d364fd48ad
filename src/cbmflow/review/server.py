"""The review page over HTTP. Every request must carry the token."""

import secrets
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StringConstraints, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from cbmflow.editing.request import EditRequest
from cbmflow.errors import CbmflowError, describe
from cbmflow.files import as_json
from cbmflow.report.rendering import environment, render
from cbmflow.review.desk import Desk
from cbmflow.stores.answer_log import Answer

_SIDES = {"tile": 448, "large": 1600}
_MOST_BYTES = 2**15
_HEADERS = {"Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
_SCRIPTS = ("page.js", "retrain.js", "answer.js")
_Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class _Said(BaseModel):
    """What the page may send. Each action reads some of it."""

    concept: str = ""
    skipped: list[_Hash] = []
    answers: dict[_Hash, Answer | None] = {}
    weights: dict[_Hash, Annotated[float, Field(gt=0, le=2)]] = {}
    only_open: bool = False
    version: int = 0
    kind: Literal["rename", "ban", "add", "undo"] = "add"
    name: str = ""
    id: int = Field(default=1, ge=1)
    reason: str = ""
    by: str = ""

    def edit(self) -> EditRequest:
        match self.kind:
            case "rename":
                return EditRequest(rename=[(self.concept, self.name)])
            case "ban":
                return EditRequest(ban=[self.concept])
            case "add":
                return EditRequest(add=[self.name])
        return EditRequest(undo=self.id)


def _page() -> bytes:
    folder = resources.files("cbmflow.review.templates")
    script = "".join((folder / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return render(environment("cbmflow.review"), "review.html", script)


def application(desk: Desk, token: str) -> Starlette:
    page = _page()
    actions: dict[str, Callable[[_Said], Any]] = {
        "overview": lambda said: desk.overview(),
        "grid": lambda said: desk.session.grid(said.concept, said.skipped),
        "progress": lambda said: desk.session.progress(said.concept),
        "answers": lambda said: desk.session.save(
            said.concept, said.answers, said.weights, said.by or desk.person, said.only_open
        ),
        "edit": lambda said: desk.edit(said.edit(), said.reason, said.by),
        "retrain": lambda said: desk.retrain(said.by),
        "retraining": lambda said: desk.retraining(),
        "promote": lambda said: desk.promote(said.version, said.reason, said.by),
    }

    def guarded(answer: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def checked(request: Request) -> Response:
            if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
                return PlainTextResponse("Open the whole address that cbmflow review printed.", 403)
            try:
                response = await answer(request)
            except (CbmflowError, OSError, ValidationError) as error:
                response = JSONResponse({"error": describe(error)}, 400)
            response.headers.update(_HEADERS)
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        return checked

    async def home(request: Request) -> Response:
        return HTMLResponse(page)

    async def picture(request: Request) -> Response:
        side = _SIDES.get(request.path_params["size"], _SIDES["tile"])
        if not (data := await run_in_threadpool(desk.session.picture, request.path_params["sha256"], side)):
            return PlainTextResponse("There is no such picture.", 404)
        return Response(data, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    async def act(request: Request) -> Response:
        if not (action := actions.get(request.path_params["action"])):
            return PlainTextResponse("There is no such action.", 404)
        if int(request.headers.get("Content-Length", _MOST_BYTES + 1)) > _MOST_BYTES:
            return JSONResponse({"error": "That is too long. Shorten it."}, 413)
        return JSONResponse(as_json(await run_in_threadpool(action, _Said.model_validate_json(await request.body()))))

    return Starlette(
        routes=[
            Route("/", guarded(home)),
            Route("/pictures/{size}/{sha256}", guarded(picture)),
            Route("/api/{action}", guarded(act), methods=["POST"]),
        ],
        # A web page can point a name of its own at loopback.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
    )
