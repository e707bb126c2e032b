"""From ft's form of a question to a request of OpenAI's API, and from the reply back."""

import json
import math
from collections import deque
from typing import Any

from ft.engine.data.formats import Chat, Completion
from ft.engine.data.media import ATTACHMENTS, in_parts
from ft.engine.data.messages import Message
from ft.engine.generation.endpoint import ChatReply

_OPEN_THOUGHT = "<think>"
_CLOSE_THOUGHT = "</think>"


def api_messages(question: Chat | Completion, instruction: str = "") -> list[dict[str, Any]]:
    """`instruction` is added to the system prompt."""
    turns = question.messages if isinstance(question, Chat) else [{"role": "user", "content": question.prompt}]
    if instruction and turns[0]["role"] in ("system", "developer"):
        turns = [turns[0] | {"content": f"{turns[0]['content']}\n\n{instruction}"}, *turns[1:]]
    elif instruction:
        turns = [{"role": "system", "content": instruction}, *turns]
    unanswered = deque[str]()
    messages = []
    for number, turn in enumerate(turns):
        content = in_parts(turn, lambda each: each.openai_part(compact=True)) if ATTACHMENTS in turn else turn
        message = {"role": turn["role"], "content": content["content"]}
        if "tool_calls" in turn:
            message["tool_calls"] = [_call(each, f"call_{number}_{at}") for at, each in enumerate(turn["tool_calls"])]
            unanswered = deque(each["id"] for each in message["tool_calls"])
        if turn["role"] == "tool":
            message["tool_call_id"] = turn.get("tool_call_id") or (unanswered.popleft() if unanswered else "call")
        messages.append(message)
    return messages


def _call(call: Message, spare_id: str) -> dict[str, Any]:
    """The API needs an id for each call, and rows need not have them."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id", spare_id), "type": "function", "function": function}


def answer_in(reply: ChatReply) -> str:
    """The content without reasoning, which some servers leave in it."""
    text = _encoded(reply.text).decode().strip()  # no file could hold half of a character
    if _CLOSE_THOUGHT in text and not text.startswith(("{", "`")):
        return text.partition(_CLOSE_THOUGHT)[2].strip()
    return "" if text.startswith(_OPEN_THOUGHT) else text


def probability_of(reply: ChatReply, answer: str, start: int = 0, end: int | None = None) -> float | None:
    """Of the tokens that spell this part of the answer, if the server gave their log-probabilities."""
    pieces = pieces_of(reply, answer, start, end)
    return float(f"{math.exp(sum(log_prob for _, log_prob in pieces)):.6g}") if pieces else None


def pieces_of(reply: ChatReply, answer: str, start: int = 0, end: int | None = None) -> list[tuple[int, float]]:
    """For each of those tokens, how many of its bytes lie in that part, and its log-probability."""
    written = b"".join(token for token, _ in reply.tokens)
    if (offset := written.rfind(_encoded(answer))) < 0:
        return []
    first = offset + len(_encoded(answer[:start]))
    last = offset + len(_encoded(answer[:end]))
    pieces = []
    at = 0
    for token, log_prob in reply.tokens:
        if (length := min(last, at + len(token)) - max(first, at)) > 0:
            pieces.append((length, min(0.0, log_prob)))
        at += len(token)
    return pieces


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
