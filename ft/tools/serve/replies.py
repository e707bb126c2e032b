"""An order's choices while they are sampled, and their shapes in OpenAI's API."""

import json
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ft.engine.data.response import Response
from ft.engine.generation.choices import Chosen
from ft.engine.generation.requests import Completion, Handle
from ft.tools.serve.prompts import Order
from ft.tools.serve.protocol import ApiError, ChatRequest, CompletionRequest
from ft.tools.stream import ResponseStream

Json = dict[str, Any]
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_LOWEST_LOG_PROB = -9999.0
_DONE = "data: [DONE]\n\n"


@dataclass
class Piece:
    """What is new of one choice. `tokens` has the places of its tokens."""

    index: int
    text: str
    tokens: range
    offsets: list[int]  # of those tokens in the text
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    confidence: float | None = None  # of a label
    echoed: Completion | None = None  # the prompt, with which `text` begins

    @classmethod
    def of_label(cls, order: Order, index: int, chosen: Chosen) -> "Piece":
        label = order.renderer.task.choices[chosen.answer].strip()
        tokens = range(len(order.labels[index][chosen.answer]))
        return cls(index, label, tokens, [], finish_reason="stop", confidence=chosen.confidence)

    def add(self, later: "Piece") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens = range(self.tokens.start, later.tokens.stop)
        self.offsets += later.offsets
        self.calls = later.calls
        self.finish_reason = later.finish_reason


class Choice:
    """Turns a row's tokens into pieces, on the engine's thread."""

    def __init__(self, order: Order, index: int, send: Callable[[Piece], None]) -> None:
        self.index = index
        self.send = send
        self._order = order
        self._sent = Response()
        self._echoed_characters = 0
        stop = None if order.grammar.constraint else order.request.stop  # it would break off a valid answer
        stop_strings = [stop] if isinstance(stop, str) else stop or ()
        verbatim = not isinstance(order.request, ChatRequest)
        tools = None if order.grammar.json_calls else order.tools
        self._stream = ResponseStream(order.renderer, tools, stop_strings, verbatim)

    def echo(self, prompt: Completion) -> None:
        request = self._order.request
        assert isinstance(request, CompletionRequest)
        text = request.prompt if isinstance(request.prompt, str) else request.prompt[self.index // (request.n or 1)]
        if not isinstance(text, str):
            text = self._order.renderer.tokenizer.decode(prompt.tokens, clean_up_tokenization_spaces=False)
        self._echoed_characters = len(text)
        is_all = self._order.handles[self.index].sampling.max_new_tokens == 0
        self.send(Piece(self.index, text, range(0), [], finish_reason="length" if is_all else None, echoed=prompt))

    def __call__(self, handle: Handle) -> None:
        if handle.cursor and handle.cursor.problem:
            raise ApiError(400, f"In the middle of the answer, {handle.cursor.problem}.", "response_format")
        self._stream.update(handle)
        sent = self._sent
        response = self._sent = self._order.grammar.read(self._stream.response)
        count = len(handle.completion.tokens)
        offset = self._echoed_characters + len(sent.content)
        piece = Piece(self.index, response.content[len(sent.content) :], range(count - 1, count), [offset])
        piece.reasoning = response.reasoning[len(sent.reasoning) :]
        if handle.is_finished:
            piece.calls = response.calls
            piece.finish_reason = "tool_calls" if response.calls else "stop" if response.is_complete else "length"
        self.send(piece)


class Reply:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.is_chat = isinstance(order.request, ChatRequest)
        self._label_tokens = 0
        identity = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": order.served.name}

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(piece, "message") for piece in sorted(pieces, key=lambda piece: piece.index)]
        kind = "chat.completion" if self.is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> list[str]:
        """This and the next three give the events of a stream."""
        return []

    def events(self, piece: Piece) -> list[str]:
        return [f"data: {json.dumps(self._chunk(piece))}\n\n"]

    def closing(self) -> list[str]:
        options = self.order.request.stream_options
        usage = [f"data: {json.dumps(self._chunk(None))}\n\n"] if options and options.include_usage else []
        return [*usage, _DONE]

    def failing(self, error: ApiError) -> list[str]:
        return [f"data: {json.dumps(error.body)}\n\n", _DONE]

    def _chunk(self, piece: Piece | None) -> Json:
        """Without a piece, the last one, which has the usage."""
        kind = "chat.completion.chunk" if self.is_chat else "text_completion"
        body = {"choices": [self._choice(piece, "delta")]} if piece else {"choices": [], "usage": self._usage()}
        return {**self._head, "object": kind, **body}

    def _usage(self) -> Json:
        asked = sum(map(len, self.order.prompts))
        made = self._label_tokens + sum(len(handle.completion.tokens) for handle in self.order.handles)
        return {"prompt_tokens": asked, "completion_tokens": made, "total_tokens": asked + made}

    def _choice(self, piece: Piece, key: str) -> Json:
        log_probs = self._log_probs(piece) if self.order.with_log_probs else None
        choice: Json = {"index": piece.index, "logprobs": log_probs, "finish_reason": piece.finish_reason}
        if piece.confidence is not None:
            choice["confidence"] = piece.confidence
            self._label_tokens += len(piece.tokens)
        if not self.is_chat:
            return choice | {"text": piece.text}
        message: Json = {"role": "assistant"} if piece.tokens.start == 0 else {}
        message["content"] = (piece.text if piece.text.strip() else None) if piece.calls else piece.text
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.calls:
            message["tool_calls"] = [
                _call(index, each, is_delta=key == "delta") for index, each in enumerate(piece.calls)
            ]
        return choice | {key: message}

    def _log_probs(self, piece: Piece) -> Json:
        """Of the piece's tokens, without the one that ends the turn."""
        handle = self.order.handles[piece.index]
        decode = self.order.renderer.parse.decoder
        own = handle.completion

        def entry(token: int, log_prob: float) -> Json:
            text = decode([token])
            as_bytes = list(text.encode())
            if "\ufffd" in text:  # it holds a part of a character
                as_bytes = _bytes_named(self.order.renderer.tokenizer.convert_ids_to_tokens(token)) or as_bytes
            return {"token": text, "logprob": max(log_prob, _LOWEST_LOG_PROB), "bytes": as_bytes}

        places = [at for at in piece.tokens if own.tokens[at] not in handle.sampling.stop_tokens]
        chosen = [entry(own.tokens[at], own.log_probs[at]) for at in places]
        others: list[Any] = [
            [entry(*each) for each in own.alternatives[at]] if own.alternatives else [] for at in places
        ]
        if self.is_chat:
            return {"content": [each | {"top_logprobs": top} for each, top in zip(chosen, others, strict=True)]}
        offsets = piece.offsets[: len(places)]
        if prompt := piece.echoed:
            first = entry(prompt.tokens[0], 0.0) | {"logprob": None}  # nothing predicts it
            echoed = [first, *map(entry, prompt.tokens[1:], prompt.log_probs)]
            chosen = echoed + chosen
            others = [None, *([entry(*each) for each in top] for top in prompt.alternatives), *others]
            offsets = [*accumulate((len(each["token"]) for each in echoed[:-1]), initial=0), *offsets]
        return {
            "tokens": [each["token"] for each in chosen],
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": [None if top is None else {x["token"]: x["logprob"] for x in top[::-1]} for top in others],
            "text_offset": offsets,
        }


def _call(index: int, call: Json, *, is_delta: bool) -> Json:
    function = {
        "name": call["function"]["name"],
        "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
    }
    return ({"index": index} if is_delta else {}) | {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": function,
    }


def _bytes_named(name: str) -> list[int] | None:
    """A vocabulary spells bytes as <0xE9>, or each as a letter of its own."""
    if found := re.fullmatch("<0x([0-9A-F]{2})>", name):
        return [int(found[1], 16)]
    return [_BYTE_OF_LETTER[letter] for letter in name] if set(name) <= _BYTE_OF_LETTER.keys() else None
