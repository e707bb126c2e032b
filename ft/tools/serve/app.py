"""The routes of the server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ft.engine.core.events import Notice
from ft.errors import brief
from ft.tools.serve.access import Access
from ft.tools.serve.job import Arrival, Job
from ft.tools.serve.models import Served
from ft.tools.serve.prompts import Order, attachments_in, read_order, read_questions
from ft.tools.serve.protocol import (
    MOST_BODY_BYTES,
    MOST_BODY_BYTES_WITH_MEDIA,
    MOST_ROWS,
    ApiError,
    ChatRequest,
    CompletionRequest,
    parse_request,
)
from ft.tools.serve.replies import Piece, Reply
from ft.tools.serve.responses_reply import ResponsesReply
from ft.tools.serve.responses_request import ResponsesRequest
from ft.tools.serve.worker import Worker

_MOST_DECODED = 4  # requests whose attachments are in memory as pixels


class Routes:
    def __init__(self, models: list[Served], worker: Worker) -> None:
        self.models = {each.name: each for each in models}
        self.worker = worker
        self.started = int(time.time())
        self._jobs: set[Job] = set()
        self._decoding = asyncio.Semaphore(_MOST_DECODED)
        self._is_stopping = False

    async def list_models(self) -> Response:
        return _json({"object": "list", "data": list(map(self._described, self.models.values()))})

    async def one_model(self, name: str) -> Response:
        return _json(self._described(self._model(name)))

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    async def responses(self, request: Request) -> Response:
        return await self._answer(request, ResponsesRequest)

    async def refusal(self, request: Request, error: Exception) -> Response:
        refusal = self._explained(error)
        return _json(refusal.body, refusal.status)

    def stop(self) -> None:
        self._is_stopping = True
        for job in self._jobs:
            job.end(_stopping())

    def _described(self, served: Served) -> dict[str, Any]:
        own = {"id": served.name, "object": "model", "created": self.started, "owned_by": "ft"}
        return own | {"max_model_len": served.host.room.longest}

    def _model(self, name: str) -> Served:
        if name not in self.models:
            message = f"There is no such model. There are: {', '.join(self.models)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]

    @property
    def _most_body_bytes(self) -> int:
        has_media = any(each.trained.spec.media for each in self.models.values())
        return MOST_BODY_BYTES_WITH_MEDIA if has_media else MOST_BODY_BYTES

    async def _answer(
        self, request: Request, kind: type[ChatRequest | CompletionRequest | ResponsesRequest]
    ) -> Response:
        try:
            body = await _body(request, self._most_body_bytes)
            asked = await run_in_threadpool(parse_request, kind, body)
            reply: Reply
            if isinstance(asked, ResponsesRequest):
                order, pieces = await self._start(await run_in_threadpool(asked.as_chat), request)
                reply = ResponsesReply(order, asked)
            else:
                order, pieces = await self._start(asked, request)
                reply = Reply(order)
            if asked.stream:
                return StreamingResponse(self._events(reply, pieces), media_type="text/event-stream")
            whole: dict[int, Piece] = {}
            async for piece in pieces:
                if whole.setdefault(piece.index, piece) is not piece:
                    whole[piece.index].add(piece)
            return _json(reply.whole(list(whole.values())))
        except Exception as error:
            return await self.refusal(request, error)

    async def _start(
        self, asked: ChatRequest | CompletionRequest, request: Request
    ) -> tuple[Order, AsyncIterator[Piece]]:
        """Attachments are decoded here, and kept until the engine has read them, so that it never waits for one."""
        served = self._model(asked.model)
        questions = await run_in_threadpool(read_questions, asked, served)
        async with AsyncExitStack() as stack:
            if has_attachments := bool(attachments_in(questions)):
                await stack.enter_async_context(self._decoding)
            self._refuse_if_stopping()
            order = await run_in_threadpool(read_order, asked, served, questions)
            stack.callback(order.decoded.clear)
            has_begun = asyncio.Event()
            pieces = self._submit(order, request, has_begun)
            if has_attachments:
                await has_begun.wait()
        return order, pieces

    def _submit(self, order: Order, request: Request, has_begun: asyncio.Event) -> AsyncIterator[Piece]:
        """The order's rows are cancelled once the client has gone, whether or not anything was read."""
        self._refuse_if_stopping()
        if sum(job.order.rows for job in self._jobs if not job.is_over) + order.rows > MOST_ROWS:
            message = f"{MOST_ROWS} rows are running or waiting. Try again later."
            raise ApiError(429, message, None, "rate_limit_exceeded")
        loop = asyncio.get_running_loop()
        arrivals = asyncio.Queue[Arrival]()

        def receive(arrival: Arrival) -> None:
            has_begun.set()
            arrivals.put_nowait(arrival)

        def send(arrival: Arrival) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(receive, arrival)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # which also comes after the response
                pass
            job.end(ClientDisconnect())
            self._jobs.remove(job)

        job = Job(order, send)
        self._jobs.add(job)
        request.state.watcher = asyncio.create_task(watch())
        self.worker.submit(job)
        return _pieces(arrivals, order.rows)

    def _refuse_if_stopping(self) -> None:
        if self._is_stopping:
            raise _stopping()

    async def _events(self, reply: Reply, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        try:
            yield "".join(reply.opening())
            async for piece in pieces:
                yield "".join(reply.events(piece))
            yield "".join(reply.closing())
        except Exception as error:
            yield "".join(reply.failing(self._explained(error)))

    def _explained(self, error: Exception) -> ApiError:
        """An unforeseen error may name this machine's files, so only the log has it."""
        match error:
            case ApiError():
                return error
            case HTTPException():
                return ApiError(error.status_code, f"{error.detail}.")
            case ClientDisconnect():
                return ApiError(400, "The client has gone.")
        self.worker.report(Notice(f"A request failed ({brief(error)})."))
        return ApiError(500, "This request failed. The server's log has the cause.")


def make_app(routes: Routes, access: Access) -> FastAPI:
    async def check_access(request: Request) -> None:
        access.check(request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.one_model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/responses")(routes.responses)
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, routes.refusal)
    return app


def _stopping() -> ApiError:
    return ApiError(503, "The server is stopping.")


async def _pieces(arrivals: asyncio.Queue[Arrival], rows: int) -> AsyncIterator[Piece]:
    while rows:
        if isinstance(arrival := await arrivals.get(), Exception):
            raise arrival
        rows -= bool(arrival.finish_reason)
        yield arrival


async def _body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The request is larger than {limit >> 20} MB.", None, "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, because a model can write half of a character."""
    return Response(json.dumps(value), status, media_type="application/json")
