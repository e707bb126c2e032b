"""From a request to its prompts' tokens and its settings, or to a refusal."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ft.engine.data.formats import Chat, Completion, without_marks
from ft.engine.data.functions import Tool
from ft.engine.data.media import Attachment, attachments_of
from ft.engine.data.messages import read_messages
from ft.engine.data.read.record import BadRow, check_nesting
from ft.engine.data.reading import Reading
from ft.engine.data.render import Question, Renderer
from ft.engine.generation.choices import Branch, Choices
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.tools.serve.as_trained import as_trained
from ft.tools.serve.grammars import FREE, Grammar, grammar_for, is_formatted, offered_tools, with_tools_described
from ft.tools.serve.models import Served
from ft.tools.serve.protocol import (
    MOST_ATTACHMENTS,
    MOST_CHARS_OF_A_TOKEN,
    MOST_CHOICES,
    MOST_MESSAGES,
    MOST_PIXELS,
    MOST_PIXELS_IN_ALL,
    USUAL_NEW_TOKENS,
    ApiError,
    ChatRequest,
    CompletionRequest,
)
from ft.tools.serve.templates import renderer_for

_USUAL_COMPLETION_TOKENS = 16  # as in OpenAI's `completions`
Questions = Sequence[Question | np.ndarray]


@dataclass(frozen=True)
class Order:
    """A request that can be served. There is a handle for each choice of each prompt."""

    request: ChatRequest | CompletionRequest
    served: Served
    renderer: Renderer
    prompts: list[np.ndarray]
    handles: list[Handle] = field(default_factory=list)
    tools: list[Tool] | None = None
    grammar: Grammar = FREE
    with_log_probs: bool = False
    labels: list[Choices] = field(default_factory=list)  # for each prompt the tokens of each label, in place of handles
    decoded: list[object] = field(default_factory=list)  # its attachments, as the engine takes them

    @property
    def echoes(self) -> bool:
        return isinstance(self.request, CompletionRequest) and bool(self.request.echo)

    @property
    def rows(self) -> int:
        return len(self.handles or self.labels)


def read_questions(request: ChatRequest | CompletionRequest, served: Served) -> Questions:
    """The quick half of reading. It refuses what is too large for the slow half, which is `read_order`."""
    request, _ = as_trained(request, served.trained.task)
    with _as_refusal(request):
        if isinstance(request, ChatRequest):
            return [_chat_question(request, served)]
        return _text_questions(request, served)


def attachments_in(questions: Questions) -> list[Attachment]:
    return [own for each in questions if isinstance(each, Chat) for own in attachments_of(each.messages)]


def read_order(request: ChatRequest | CompletionRequest, served: Served, questions: Questions) -> Order:
    request, choices = as_trained(request, served.trained.task)
    renderer = renderer_for(request, served)
    if choices != renderer.task.choices:
        renderer = renderer.with_task(choices=choices)
    with _as_refusal(request):
        prompts = [each if isinstance(each, np.ndarray) else renderer.prompt(each) for each in questions]
        order = Order(request, served, renderer, prompts)
        order = _for_labels(order, questions) if request.labels else _for_sampling(order, questions[0])
        return replace(order, decoded=renderer.media.decode_now(prompts))


@contextmanager
def _as_refusal(request: ChatRequest | CompletionRequest) -> Iterator[None]:
    try:
        yield
    except BadRow as problem:
        raise ApiError(400, f"{problem.cause}.", "messages" if isinstance(request, ChatRequest) else "prompt") from None


def _for_labels(order: Order, questions: Questions) -> Order:
    if (order.request.n or 1) > 1 or _alternatives(order.request) is not None:
        raise ApiError(400, "The likeliest label is taken, so `n` and `logprobs` do not apply.", "labels")
    if order.echoes or is_formatted(order.request):
        raise ApiError(400, "A label is the whole answer, so `echo` and a format or a call do not apply.", "labels")
    return replace(order, labels=list(map(partial(_labels, order), questions, order.prompts)))


def _alternatives(request: ChatRequest | CompletionRequest) -> int | None:
    if isinstance(request, ChatRequest):
        return (request.top_logprobs or 0) if request.logprobs else None
    return request.logprobs


def _for_sampling(order: Order, first: Question | np.ndarray) -> Order:
    request = order.request
    served = order.served
    is_chat = isinstance(request, ChatRequest)
    limit = (isinstance(request, ChatRequest) and request.max_completion_tokens) or request.max_tokens
    alternatives = _alternatives(request)
    stop_tokens = frozenset(order.renderer.stop_tokens)
    seed = secrets.randbits(63) if request.seed is None else request.seed % (1 << 64)
    temperature = 1.0 if request.temperature is None else request.temperature
    top_p = 1.0 if request.top_p is None else request.top_p
    if limit == 0 and not order.echoes:
        raise ApiError(400, "max_tokens: 0 needs `echo`.", "max_tokens")
    grammar = grammar_for(request, order.renderer)
    handles = []
    for prompt in order.prompts:
        new_tokens = _fitting(len(prompt), limit, USUAL_NEW_TOKENS if is_chat else _USUAL_COMPLETION_TOKENS, served)
        sampling = Sampling(
            new_tokens, stop_tokens, temperature, top_p, False, alternatives or 0, constraint=grammar.constraint
        )
        own = Request(prompt, request.n or 1, (seed,), served.adapter)
        handles += [Handle(own, sampling, index) for index in range(own.count)]
    tools = first.tools if is_chat and isinstance(first, Chat) else None
    return replace(order, handles=handles, tools=tools, grammar=grammar, with_log_probs=alternatives is not None)


def _chat_question(request: ChatRequest, served: Served) -> Question:
    trained = served.trained
    renderer = renderer_for(request, served)
    if sum(1 + sum(len(x) for x in each.values() if isinstance(x, list)) for each in request.messages) > MOST_MESSAGES:
        raise BadRow(f"a request may hold {MOST_MESSAGES:,} messages, parts and calls in all")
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
        pixels = [each.pixels() for each in attachments]
        if max(pixels) > MOST_PIXELS or sum(pixels) > MOST_PIXELS_IN_ALL:
            raise BadRow(f"a picture may have {MOST_PIXELS:,} pixels, and a request {MOST_PIXELS_IN_ALL:,}")
    _check_length(sum(len(each["content"] or "") for each in messages), served)
    tools = offered_tools(request)
    if tools and is_formatted(request) and not renderer.parse.call_syntax:
        messages = with_tools_described(messages, tools, renderer.task.system)
        tools = None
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
            _check_length(len(each), served)
            is_raw = renderer.task.is_chat and not request.labels  # the client has applied the template
            questions.append(Completion(each, None) if is_raw else renderer.framed(each, tools=renderer.task.tools))
        elif all(0 <= token < vocabulary for token in each):
            questions.append(np.array(each, np.int32))
        else:
            raise BadRow(f"a token's id must be from 0 to {vocabulary - 1}")
    return questions


def _labels(order: Order, question: Question | np.ndarray, prompt: np.ndarray) -> Choices:
    served = order.served
    renderer = order.renderer
    if not renderer.task.choices:
        raise ApiError(400, "This model's answers are not a closed set of labels.", "labels")
    if isinstance(question, np.ndarray):
        raise ApiError(400, "Labels need the prompt as text.", "labels")
    choices = renderer.choice_tokens(question, renderer.task.choices)
    _fitting(len(prompt), max(map(len, choices)), 0, served)
    if len(prompt) + Branch.of(choices).size > served.host.room.slots:
        raise ApiError(400, "The prompt and all its labels do not fit in memory.", None, "context_length_exceeded")
    return choices


def _check_length(characters: int, served: Served) -> None:
    longest = served.host.room.longest
    if characters > MOST_CHARS_OF_A_TOKEN * longest:
        message = f"The prompt has {characters:,} characters. This model takes {longest:,} tokens in all."
        raise ApiError(400, message, None, "context_length_exceeded")


def _fitting(prompt: int, limit: int | None, usual: int, served: Served) -> int:
    longest = served.host.room.longest
    if not prompt or prompt + (limit or 1) > longest:
        asked = f"The prompt has {prompt:,} tokens" + (f", and {limit:,} more are asked for" if limit else "")
        param = "max_tokens" if 0 < prompt < longest else None
        raise ApiError(400, f"{asked}. This model takes {longest:,} in all.", param, "context_length_exceeded")
    return min(usual, longest - prompt) if limit is None else limit
