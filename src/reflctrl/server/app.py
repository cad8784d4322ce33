"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, JSONResponse, StreamingResponse

from ..errors import ContextExceeded, ReflctrlError
from ..options import EFFORTS
from ..reasoner import Reasoner
from ..steering.efforts import levels_of
from . import guard
from .chat import ChatBody
from .errors import ApiError
from .generation import Generation
from .metrics import Metrics
from .responses import ResponsesBody
from .settings import Settings
from .worker import Worker

_PLAYGROUND = Path(__file__).with_name("playground")
_PAGES = {"/": "index.html", "/playground.js": "playground.js", "/playground.css": "playground.css"}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_GONE = 499  # the usual status in logs for a client that has left


async def _cleanup() -> AsyncIterator[ExitStack]:
    """Closed once the response has been sent, or the client has gone."""
    with ExitStack() as stack:
        yield stack


Cleanup = Annotated[ExitStack, Depends(_cleanup)]


def create_app(reasoner: Reasoner, settings: Settings, worker: Worker) -> FastAPI:
    metrics, started = Metrics(worker), int(time.time())

    async def check_origin(request: Request) -> None:
        guard.check_origin(request, settings)

    async def check_key(request: Request) -> None:
        guard.check_key(request, settings)

    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(openapi_url=None, dependencies=[Depends(check_origin)])
    keyed = APIRouter(dependencies=[Depends(check_key)])

    def check_model(name: str | None) -> None:
        if name not in (None, settings.name, Path(settings.name).name):
            message = f"this server has one model, {settings.name}"
            raise ApiError(404, message, "model", "model_not_found")

    async def generate(
        kind: type[ChatBody | ResponsesBody], request: Request, cleanup: ExitStack
    ) -> Response:
        try:
            body = kind.model_validate_json(await guard.read_body(request))
            check_model(body.model)
            worker.check_room(body.count)  # before the work of writing its prompt
            choices = await run_in_threadpool(body.choices, reasoner, settings)
            generation = cleanup.enter_context(Generation(settings.name, choices, worker, metrics))
            if body.stream:
                events = counted(body.events(generation))
                return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
            response: Response = JSONResponse(
                await _while_connected(request, body.whole(generation))
            )
        except (ApiError, ReflctrlError, ValidationError, ClientDisconnect) as error:
            response = _refusal(request, error)
        except Exception:
            metrics.requests.labels(500).inc()
            raise
        metrics.requests.labels(response.status_code).inc()
        return response

    async def counted(events: AsyncIterator[str]) -> AsyncIterator[str]:
        status = _GONE
        try:
            async for event in events:
                yield event
            status = 200
        except ApiError as error:  # the stream has told the client
            status = error.status
        finally:
            metrics.requests.labels(status).inc()

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request, cleanup: Cleanup) -> Response:
        return await generate(ChatBody, request, cleanup)

    @keyed.post("/v1/responses")
    async def responses(request: Request, cleanup: Cleanup) -> Response:
        return await generate(ResponsesBody, request, cleanup)

    @keyed.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(settings.name)]}

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_model(name)
        levels = levels_of(reasoner.direction)
        return {
            "id": settings.name,
            "object": "model",
            "created": started,
            "owned_by": "reflctrl",
            "max_model_len": reasoner.engine.context,
            "efforts": [effort for effort in EFFORTS if effort in levels],
        }

    @keyed.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    async def page(request: Request) -> Response:
        return FileResponse(_PLAYGROUND / _PAGES[request.scope["path"]], headers=_PAGE_HEADERS)

    for path in _PAGES:
        app.get(path)(page)
    app.include_router(keyed)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refusal)
    return app


async def _while_connected(request: Request, work: Awaitable[dict[str, Any]]) -> dict[str, Any]:
    """Once the body has been read, the only message left to receive is that the client left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _refusal(_request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            refusal = error
        case ValidationError():
            refusal = ApiError.invalid(error)
        case ContextExceeded():
            refusal = ApiError(400, str(error), code="context_length_exceeded")
        case ReflctrlError():
            refusal = ApiError(400, str(error))
        case HTTPException():
            refusal = ApiError(error.status_code, error.detail)
        case ClientDisconnect():
            refusal = ApiError(_GONE, "the client left")
        case _:
            refusal = ApiError(500, "the server failed; its log says why")
    return refusal.response()
