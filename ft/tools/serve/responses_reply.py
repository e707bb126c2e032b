"""An order's one choice in the shapes of `/v1/responses`: a list of items, and the events that build it."""

import json
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from ft.tools.serve.prompts import Order
from ft.tools.serve.protocol import ApiError
from ft.tools.serve.replies import Json, Piece, Reply
from ft.tools.serve.responses_request import ResponsesRequest

_REPEATED = {"instructions", "max_output_tokens", "temperature", "top_p", "metadata", "prompt_cache_key"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesReply(Reply):
    def __init__(self, order: Order, request: ResponsesRequest) -> None:
        super().__init__(order)
        self._request = request
        self._id = _new_id("resp")
        self._items: list[Json] = []
        self._status = "in_progress"
        self._numbers = count()

    def whole(self, pieces: list[Piece]) -> Json:
        self.events(pieces[0])
        return self._response()

    def opening(self) -> list[str]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def events(self, piece: Piece) -> list[str]:
        events = [*self._added("reasoning", piece.reasoning)]
        if piece.text.strip() or not piece.calls:
            events += self._added("message", piece.text)
        if piece.finish_reason:
            self._label_tokens = len(piece.tokens) if self.order.labels else 0
            self._status = "incomplete" if piece.finish_reason == "length" else "completed"
            events += self._ended(self._status)
            for call in piece.calls:
                events += self._called(call["function"])
        return events

    def closing(self) -> list[str]:
        return [self._event(self._status, response=self._response())]

    def failing(self, error: ApiError) -> list[str]:
        self._status = "failed"
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        cause["message"] = str(error.body["error"]["message"])
        return [self._event("failed", response=self._response() | {"error": cause})]

    def _added(self, kind: str, text: str) -> Iterator[str]:
        if not text:
            return
        if not self._items or self._items[-1]["type"] != kind:
            yield from self._ended("completed")
            own = (
                {"id": _new_id("msg"), "role": "assistant"}
                if kind == "message"
                else {"id": _new_id("rs"), "summary": []}
            )
            yield self._begun({"type": kind, **own, "content": []})
            part: Json = {"type": _PART_TYPES[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if kind == "message" else {}
            self._items[-1]["content"].append(part)
            yield self._of_part("content_part.added", part=part)
        self._items[-1]["content"][0]["text"] += text
        yield self._of_part(f"{_PART_TYPES[kind]}.delta", delta=text, logprobs=[])

    def _ended(self, status: str) -> Iterator[str]:
        if self._items:
            (part,) = self._items[-1]["content"]
            yield self._of_part(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._of_part("content_part.done", part=part)
            yield self._done(status)

    def _called(self, function: Json) -> Iterator[str]:
        name = function["name"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": _new_id("call"), "name": name, "arguments": ""}
        yield self._begun(item)
        item["arguments"] = arguments
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=name, arguments=arguments)
        yield self._done("completed")

    def _begun(self, item: Json) -> str:
        item["status"] = "in_progress"
        self._items.append(item)
        return self._event("output_item.added", output_index=len(self._items) - 1, item=item)

    def _done(self, status: str) -> str:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _of_part(self, kind: str, /, **fields: Any) -> str:
        return self._of_item(kind, content_index=0, **fields)

    def _of_item(self, kind: str, /, **fields: Any) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, /, **fields: Any) -> str:
        body = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {body['type']}\ndata: {json.dumps(body)}\n\n"

    def _response(self) -> Json:
        request = self._request
        counted = self._usage()
        usage = {
            "input_tokens": counted["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": counted["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counted["total_tokens"],
        }
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._items,
            "usage": None if self._status == "in_progress" else usage,
            "store": False,
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": {"format": (request.text and request.text.format) or {"type": "text"}},
            **request.model_dump(include=_REPEATED),
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"
