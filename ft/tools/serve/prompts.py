"""From a request to its prompts' tokens and its settings, or to a refusal."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from ft.engine.data.formats import Chat
from ft.engine.data.functions import read_tools
from ft.engine.data.media import attachments_of
from ft.engine.data.messages import read_messages
from ft.engine.data.read.record import BadRow, check_nesting
from ft.engine.data.reading import Reading
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.tools.serve.models import Served
from ft.tools.serve.protocol import (
    MOST_ATTACHMENTS,
    MOST_CHOICES,
    USUAL_NEW_TOKENS,
    ApiError,
    ChatRequest,
    CompletionRequest,
)

_USUAL_COMPLETION_TOKENS = 16  # as in OpenAI's `completions`


@dataclass(frozen=True)
class Order:
    """A request that can be served. There is a handle for each choice of each prompt."""

    request: ChatRequest | CompletionRequest
    served: Served
    prompts: list[np.ndarray]
    handles: list[Handle]
    tools: list[dict[str, Any]] | None
    with_log_probs: bool


def read_order(request: ChatRequest | CompletionRequest, served: Served) -> Order:
    try:
        if isinstance(request, ChatRequest):
            tools, prompt = _chat_prompt(request, served)
            prompts, limit = [prompt], request.max_completion_tokens or request.max_tokens
            usual, alternatives = USUAL_NEW_TOKENS, (request.top_logprobs or 0) if request.logprobs else None
        else:
            tools, prompts, limit = None, _text_prompts(request, served), request.max_tokens
            usual, alternatives = _USUAL_COMPLETION_TOKENS, request.logprobs
    except BadRow as problem:
        param = "messages" if isinstance(request, ChatRequest) else "prompt"
        raise ApiError(400, f"{problem.cause}.", param) from None
    seed = secrets.randbits(63) if request.seed is None else request.seed % (1 << 64)
    temperature, top_p = (1.0 if each is None else each for each in (request.temperature, request.top_p))
    handles = []
    for prompt in prompts:
        new_tokens, stops = _fitting(len(prompt), limit, usual, served), served.trained.stop_tokens
        sampling = Sampling(new_tokens, frozenset(stops), temperature, top_p, False, alternatives or 0)
        own = Request(prompt, request.n or 1, (seed,), served.adapter)
        handles += [Handle(own, sampling, index) for index in range(own.count)]
    return Order(request, served, prompts, handles, tools, alternatives is not None)


def _chat_prompt(request: ChatRequest, served: Served) -> tuple[list[dict[str, Any]] | None, np.ndarray]:
    trained, reading = served.trained, Reading(json_as_text=True)
    check_nesting([request.messages, request.tools])
    messages = read_messages(request.messages, "messages", reading)
    if attachments := attachments_of(messages):
        if not all(attachments):
            raise BadRow("a part marks an attachment's place, and gives no data")
        if attachments[0].kind not in trained.spec.media:
            raise BadRow(f"this model was trained on text, and takes no {attachments[0].kind}")
        if len(attachments) > MOST_ATTACHMENTS:
            raise BadRow(f"a request may hold {MOST_ATTACHMENTS} {attachments[0].kind}")
    tools = None if request.tool_choice == "none" else read_tools(request.tools, "tools")
    if trained.framing.system and messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": trained.framing.system}, *messages]
    if trained.framing.is_chat:
        if tools and not trained.call_reader.can_read:
            raise BadRow("ft cannot read the tool calls of this model's chat template")
        return tools, trained.prompter.chat(Chat(messages, tools, len(messages)))
    if tools or [each["role"] for each in messages] not in (["user"], ["system", "user"]):
        raise BadRow("this model was not trained on chats, so it takes one message, and no tools")
    return None, trained.prompter.text("\n\n".join(filter(None, (each["content"] for each in messages))))


def _text_prompts(request: CompletionRequest, served: Served) -> list[np.ndarray]:
    given: Any = request.prompt
    given = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    if not given or not all(given) or len(given) * (request.n or 1) > MOST_CHOICES:
        raise BadRow(f"give one or more prompts that are not empty, for at most {MOST_CHOICES} choices in all")
    trained, prompts = served.trained, []
    system = None if trained.framing.is_chat else trained.framing.system
    for each in given:
        if isinstance(each, str):
            prompts.append(trained.prompter.text(f"{system}\n\n{each}" if system else each))
        elif all(0 <= token < trained.base.vocabulary for token in each):
            prompts.append(np.array(each, np.int32))
        else:
            raise BadRow(f"a token's id must be from 0 to {trained.base.vocabulary - 1}")
    return prompts


def _fitting(prompt: int, limit: int | None, usual: int, served: Served) -> int:
    longest = served.host.room.longest
    if not prompt or prompt + (limit or 1) > longest:
        asked = f"The prompt has {prompt:,} tokens" + (f", and {limit:,} more are asked for" if limit else "")
        raise ApiError(400, f"{asked}. This model takes {longest:,} in all.", None, "context_length_exceeded")
    return limit or min(usual, longest - prompt)
