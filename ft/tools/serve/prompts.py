"""From a request to its prompts' tokens and its settings, or to a refusal."""

import secrets
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ft.engine.data.formats import Chat, Completion, without_marks
from ft.engine.data.functions import Tool, read_tools
from ft.engine.data.media import attachments_of
from ft.engine.data.messages import read_messages
from ft.engine.data.read.record import BadRow, check_nesting
from ft.engine.data.reading import Reading
from ft.engine.data.render import Question
from ft.engine.generation.choices import Branch, Choices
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
    tools: list[Tool] | None
    with_log_probs: bool
    labels: list[Choices]  # for each prompt the tokens of each label, in place of handles


def read_order(request: ChatRequest | CompletionRequest, served: Served) -> Order:
    renderer = served.trained.renderer
    is_chat = isinstance(request, ChatRequest)
    tools = None
    questions: list[Question | np.ndarray]
    try:
        if isinstance(request, ChatRequest):
            question = _chat_question(request, served)
            questions = [question]
            tools = question.tools if isinstance(question, Chat) else None
            limit = request.max_completion_tokens or request.max_tokens
            alternatives = (request.top_logprobs or 0) if request.logprobs else None
        else:
            questions = _text_questions(request, served)
            limit = request.max_tokens
            alternatives = request.logprobs
        prompts = [each if isinstance(each, np.ndarray) else renderer.prompt(each) for each in questions]
        if request.labels:
            if (request.n or 1) > 1 or alternatives is not None:
                raise ApiError(400, "The likeliest label is taken, so `n` and `logprobs` do not apply.", "labels")
            return Order(
                request, served, prompts, [], None, False, list(map(partial(_labels, served), questions, prompts))
            )
    except BadRow as problem:
        raise ApiError(400, f"{problem.cause}.", "messages" if is_chat else "prompt") from None
    seed = secrets.randbits(63) if request.seed is None else request.seed % (1 << 64)
    temperature = 1.0 if request.temperature is None else request.temperature
    top_p = 1.0 if request.top_p is None else request.top_p
    handles = []
    for prompt in prompts:
        new_tokens = _fitting(len(prompt), limit, USUAL_NEW_TOKENS if is_chat else _USUAL_COMPLETION_TOKENS, served)
        sampling = Sampling(new_tokens, frozenset(renderer.stop_tokens), temperature, top_p, False, alternatives or 0)
        own = Request(prompt, request.n or 1, (seed,), served.adapter)
        handles += [Handle(own, sampling, index) for index in range(own.count)]
    return Order(request, served, prompts, handles, tools, alternatives is not None, [])


def _chat_question(request: ChatRequest, served: Served) -> Question:
    trained = served.trained
    renderer = trained.renderer
    check_nesting([request.messages, request.tools])
    # Earlier answers are only context, so they may be empty.
    given = [each | {"weight": 0} if each.get("role") == "assistant" else each for each in request.messages]
    messages = without_marks(read_messages(given, "messages", Reading(json_as_text=True)))
    if attachments := attachments_of(messages):
        if not all(attachments):
            raise BadRow("a part marks an attachment's place, and gives no data")
        if attachments[0].kind not in trained.spec.media:
            raise BadRow(f"this model was trained on text, and takes no {attachments[0].kind}")
        if len(attachments) > MOST_ATTACHMENTS:
            raise BadRow(f"a request may hold {MOST_ATTACHMENTS} {attachments[0].kind}")
    tools = None if request.tool_choice == "none" else read_tools(request.tools, "tools")
    question = renderer.framed(messages, tools=tools or (renderer.task.tools if request.labels else None))
    if isinstance(question, Chat) and not renderer.task.is_chat:
        raise BadRow("this model was not trained on chats, so it takes one message, and no tools")
    if tools and not renderer.parse.call_syntax:
        raise BadRow("this model's chat template writes no tool calls that can be read back")
    return question


def _text_questions(request: CompletionRequest, served: Served) -> list[Question | np.ndarray]:
    given: Any = request.prompt
    given = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    if not given or not all(given) or len(given) * (request.n or 1) > MOST_CHOICES:
        raise BadRow(f"give one or more prompts that are not empty, for at most {MOST_CHOICES} choices in all")
    renderer = served.trained.renderer
    vocabulary = served.trained.base.vocabulary
    questions: list[Question | np.ndarray] = []
    for each in given:
        if isinstance(each, str):
            is_raw = renderer.task.is_chat and not request.labels  # the client has applied the template
            questions.append(Completion(each, None) if is_raw else renderer.framed(each, tools=renderer.task.tools))
        elif all(0 <= token < vocabulary for token in each):
            questions.append(np.array(each, np.int32))
        else:
            raise BadRow(f"a token's id must be from 0 to {vocabulary - 1}")
    return questions


def _labels(served: Served, question: Question | np.ndarray, prompt: np.ndarray) -> Choices:
    renderer = served.trained.renderer
    if not renderer.task.choices:
        raise ApiError(400, "This model's answers are not a closed set of labels.", "labels")
    if isinstance(question, np.ndarray):
        raise ApiError(400, "Labels need the prompt as text.", "labels")
    choices = renderer.choice_tokens(question, renderer.task.choices)
    _fitting(len(prompt), max(map(len, choices)), 0, served)
    if len(prompt) + Branch.of(choices).size > served.host.room.slots:
        raise ApiError(400, "The prompt and all its labels do not fit in memory.", None, "context_length_exceeded")
    return choices


def _fitting(prompt: int, limit: int | None, usual: int, served: Served) -> int:
    longest = served.host.room.longest
    if not prompt or prompt + (limit or 1) > longest:
        asked = f"The prompt has {prompt:,} tokens" + (f", and {limit:,} more are asked for" if limit else "")
        raise ApiError(400, f"{asked}. This model takes {longest:,} in all.", None, "context_length_exceeded")
    return limit or min(usual, longest - prompt)
