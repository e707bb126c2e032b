"""Checks that a row's answers come back: each follows its own prompt in training, and parses as what the row holds."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.calls import Call
from ft.engine.data.formats import Chat, Completion, Sample, without_marks
from ft.engine.data.literals import literal_or_text
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Question, Renderer
from ft.engine.data.response import Response
from ft.engine.data.template import CLOSE_THOUGHT, OPEN_THOUGHT, USE_CHATML, common_length
from ft.engine.data.turns import supervised_turns

_MOST_TURNS = 8  # of one chat, counted from its end
_NOT_COMPARED = re.compile(rf"\s+|{OPEN_THOUGHT}|{CLOSE_THOUGHT}")  # templates trim turns, and respell a thought
_FIX = f"remove the template's own markup from the text, or {USE_CHATML}"


def check_round_trip(renderer: Renderer, sample: Sample, train_on: str) -> None:
    """Raises `BadRow`. A sample with no answer passes."""
    for question, answer, examples in _exchanges(renderer, sample, train_on):
        prompt = renderer.prompt(question)
        written = _after(prompt, examples)
        if not written:
            raise BadRow("an answer is trained after other tokens than its prompt has in use", USE_CHATML)
        if (unknown := renderer.tokenizer.unk_token_id) in written[:-1] and not renderer.control.spelled_in(answer):
            cause = f"the tokenizer writes some of the answer's characters as {renderer.tokenizer.decode([unknown])}"
            raise BadRow(cause, "replace them, or add them under `model.add_tokens`")
        if isinstance(question, Completion):
            continue
        tools = (question.tools or []) if "tool_calls" in answer else None
        has_end = bool(
            renderer.template and renderer.template.ends_turns
        )  # without one, the run says that it never stops
        response = renderer.parse(prompt, written if has_end else written + renderer.stop_tokens[:1], tools)
        _compare(renderer, answer, response)


def _exchanges(renderer: Renderer, sample: Sample, train_on: str) -> Iterator[tuple[Question, Message, list[Example]]]:
    """Each trained answer with its question, and the sequences in which only whole answers are supervised."""
    if isinstance(sample, Completion) and sample.completion:
        yield Completion(sample.prompt, None), {"content": sample.completion}, renderer.example(sample)
    if not isinstance(sample, Chat):
        return
    turns = supervised_turns(sample, "all")[-1 if train_on == "last_turn" else -_MOST_TURNS :]
    turns = [at for at in turns if at and sample.messages[at - 1]["role"] != "assistant"]
    if renderer.control.mode == "note":  # the recipe asks for what such a spelling does
        turns = [at for at in turns if not renderer.control.spelled_in(sample.messages[at])]
    messages = without_marks(sample.messages)
    marked = [x | {"weight": 0} if x["role"] == "assistant" and at not in turns else x for at, x in enumerate(messages)]
    examples = renderer.example(replace(sample, messages=marked)) if turns else []
    for at in turns:
        yield Chat(messages[:at], sample.tools, at), messages[at], examples


def _after(prompt: np.ndarray, examples: list[Example]) -> list[int]:
    """The supervised tokens that follow the prompt."""
    for example in examples:
        rest = example.supervised[len(prompt) :]
        if rest[:1].any() and np.array_equal(example.tokens[: len(prompt)], prompt):
            return example.tokens[len(prompt) :][np.logical_and.accumulate(rest)].tolist()
    return []


def _compare(renderer: Renderer, answer: Message, response: Response) -> None:
    if not response.is_complete:
        raise BadRow("the chat template does not end the answer with a token that the model stops at", USE_CHATML)
    calls = answer.get("tool_calls", [])
    if calls and not renderer.parse.call_syntax:
        raise BadRow("ft cannot read tool calls back from the way in which this chat template writes them", USE_CHATML)
    if len(calls) != len(response.calls) or not all(
        _is_same_call(renderer, *x) for x in zip(calls, response.calls, strict=True)
    ):
        found = json.dumps([call["function"] for call in response.calls], ensure_ascii=False)
        raise BadRow(f"once rendered, the tool calls read back as {found[:200]}", _FIX)
    if "reasoning_content" in answer:
        _compare_text(renderer, "reasoning", answer["reasoning_content"], response.reasoning)
        _compare_text(renderer, "answer", answer["content"], response.content)
    elif response.reasoning == response.content:
        _compare_text(renderer, "answer", answer["content"], response.content)
    else:  # the content may hold a thought, or be written as one
        _compare_text(renderer, "answer", answer["content"], response.reasoning + response.content)


def _compare_text(renderer: Renderer, what: str, wanted: str, found: str) -> None:
    found = _NOT_COMPARED.sub("", found)
    if found == _NOT_COMPARED.sub("", wanted):
        return
    if found != (wanted := _NOT_COMPARED.sub("", renderer.normalised(wanted))):
        at = max(0, common_length(wanted, found) - 10)
        raise BadRow(
            f"once rendered, the {what} reads back with {found[at : at + 40]!r} for {wanted[at : at + 40]!r}", _FIX
        )


def _is_same_call(renderer: Renderer, wanted: Call, found: Call) -> bool:
    def is_same(one: Any, other: Any) -> bool:
        if isinstance(one, dict) and isinstance(other, dict):
            return len(one) == len(other) and all(
                is_same(x, other.get(key, other.get(renderer.normalised(key)))) for key, x in one.items()
            )
        if isinstance(one, list) and isinstance(other, list):
            return len(one) == len(other) and all(map(is_same, one, other))
        if isinstance(one, str) and isinstance(other, str):
            return other in (one, renderer.normalised(one))
        # Some templates write "1" like 1. Then the tool's schema decides which it is.
        return _as_value(one) == _as_value(other)

    return is_same(json.loads(json.dumps(wanted["function"], default=str)), found["function"])


def _as_value(value: Any) -> Any:
    return literal_or_text(value.strip()) if isinstance(value, str) else value
