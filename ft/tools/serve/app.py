"""The routes of the server."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ft.engine.generation.requests import Handle
from ft.tools.generator import Generator
from ft.tools.serve.models import Served
from ft.tools.serve.prompts import Order, read_order
from ft.tools.serve.protocol import (
    MOST_BODY_BYTES,
    MOST_BODY_BYTES_WITH_MEDIA,
    MOST_ROWS,
    ApiError,
    ChatRequest,
    CompletionRequest,
)
from ft.tools.serve.replies import Choice, Piece, Reply
from ft.tools.serve.worker import Job, Worker


def make_app(models: list[Served], worker: Worker, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not hmac.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", None, "invalid_api_key")

    routes, app = _Routes(models, worker), FastAPI(openapi_url=None, dependencies=[Depends(check_key)])
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.one_model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    return app


class _Routes:
    def __init__(self, models: list[Served], worker: Worker) -> None:
        self.models, self.worker, self.started = {each.name: each for each in models}, worker, int(time.time())
        self._handles: list[Handle] = []

    async def list_models(self) -> Response:
        return _json({"object": "list", "data": list(map(self._described, self.models.values()))})

    async def one_model(self, name: str) -> Response:
        return _json(self._described(self._model(name)))

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    def _described(self, served: Served) -> dict[str, Any]:
        own = {"id": served.name, "object": "model", "created": self.started, "owned_by": "ft"}
        return own | {"max_model_len": served.host.room.longest}

    def _model(self, name: str) -> Served:
        if name not in self.models:
            raise ApiError(
                404, f"There is no such model. There are: {', '.join(self.models)}.", "model", "model_not_found"
            )
        return self.models[name]

    @property
    def _most_body_bytes(self) -> int:
        has_media = any(each.trained.spec.media for each in self.models.values())
        return MOST_BODY_BYTES_WITH_MEDIA if has_media else MOST_BODY_BYTES

    async def _answer(self, request: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
        try:
            asked = kind.model_validate_json(await _body(request, self._most_body_bytes))
        except ValidationError as error:
            raise ApiError.of(error) from None
        order = await run_in_threadpool(read_order, asked, self._model(asked.model))
        self._handles = [handle for handle in self._handles if not handle.is_finished]
        if len(self._handles) + len(order.handles) > MOST_ROWS:
            raise ApiError(
                429, f"{MOST_ROWS} rows are running or waiting. Try again later.", None, "rate_limit_exceeded"
            )
        self._handles += order.handles
        pieces, reply = self._pieces(order, request), Reply(order)
        if asked.stream:
            with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
            return StreamingResponse(_events(pieces, reply, with_usage=with_usage), media_type="text/event-stream")
        whole: dict[int, Piece] = {}
        async for piece in pieces:
            if whole.setdefault(piece.index, piece) is not piece:
                whole[piece.index].add(piece)
        return _json(reply.whole(list(whole.values())))

    def _pieces(self, order: Order, request: Request) -> AsyncIterator[Piece]:
        """Starts the order. Its rows are cancelled once the client has gone, whether or not anything was read."""
        loop, arrivals = asyncio.get_running_loop(), asyncio.Queue[Piece | Exception]()

        def send(arrival: Piece | Exception) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(arrivals.put_nowait, arrival)

        def end(arrival: Exception) -> None:
            for handle in order.handles:
                handle.cancel()
            send(arrival)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # which also comes after the response
                pass
            end(ClientDisconnect())

        async def pieces() -> AsyncIterator[Piece]:
            for _ in order.handles or order.labels:
                while True:
                    if isinstance(arrival := await arrivals.get(), Exception):
                        raise arrival
                    is_last = bool(arrival.finish_reason)
                    yield arrival
                    if is_last:
                        break

        for index, handle in enumerate(order.handles):
            handle.on_token = Choice(order, index, send)
        request.state.watcher = asyncio.create_task(watch())
        choose = partial(_choose, order, send) if order.labels else None
        self.worker.submit(Job(order.served.host, order.handles, partial(_failed, end), choose))
        return pieces()


def _choose(order: Order, send: Callable[[Piece], None], generator: Generator) -> None:
    found = generator.choose(list(zip(order.prompts, order.labels, strict=True)), order.served.adapter)
    for index, chosen in enumerate(found):
        send(Piece.of_label(order, index, chosen))


def _failed(end: Any, cause: str) -> None:
    end(ApiError(500, f"The engine failed ({cause})."))


async def _events(pieces: AsyncIterator[Piece], reply: Reply, *, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for piece in pieces:
            yield f"data: {json.dumps(reply.chunk(piece))}\n\n"
        if with_usage:
            yield f"data: {json.dumps(reply.chunk(None))}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    except ClientDisconnect:
        return
    yield "data: [DONE]\n\n"


async def _body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The request is larger than {limit >> 20} MB.", None, "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        if len(body := body + part) > limit:
            raise too_large
    return bytes(body)


async def _refusal(request: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        error = ApiError(getattr(error, "status_code", 400), f"{getattr(error, 'detail', 'The client has gone')}.")
    return _json(error.body, error.status)


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, because a model can write half of a character."""
    return Response(json.dumps(value), status, media_type="application/json")
