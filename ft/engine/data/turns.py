"""Finds each assistant turn in a rendered chat, for any template, by rendering the chat up to that turn."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ft.engine.data.formats import Chat
from ft.engine.data.marks import Span
from ft.engine.data.media import Entry
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import REASONING_KEYS
from ft.engine.data.template import CLOSE_THOUGHT, EMPTY_THOUGHT, OPEN_THOUGHT, ChatTemplate, common_length

_PLACEHOLDER = "\ue000"
_OTHER_ANSWER: Message = {"role": "assistant", "content": _PLACEHOLDER}
_LAST_THOUGHT = re.compile(EMPTY_THOUGHT.pattern + "$")
TURN_THINKING_ON = (
    "remove the reasoning, or turn thinking on; most templates take:\nmodel:\n  template_args: {enable_thinking: true}"
)


class ThinkingIsOff(BadRow):
    """The generation prompt rules out the reasoning that a turn has."""


@dataclass(slots=True)
class MarkedText:
    """Text, and the spans of its characters that are supervised."""

    text: str
    spans: list[Span]
    is_rebuilt: bool = False  # a turn was put after the generation prompt, where the template does not write it
    follows_prompts: bool = False  # each span is an answer, and all before it is its prompt
    entries: Sequence[Entry] = ()  # the attachments whose tokens the text spells


def supervised_turns(chat: Chat, train_on: str) -> list[int]:
    """The indices of the assistant turns to learn."""
    first = 0 if train_on == "with_history" else chat.prompt_turns
    answers = [at for at in range(first, len(chat.messages)) if chat.messages[at]["role"] == "assistant"]
    wanted = answers[-1:] if train_on == "last_turn" else answers
    turns = [at for at in wanted if chat.messages[at].get("weight", 1)]
    has_others = any(turn.get("weight") and turn["role"] != "assistant" for turn in chat.messages)
    if not (turns or has_others) and train_on != "all":
        cause = "every turn to learn has weight 0" if answers else "there is no assistant turn"
        raise BadRow(f"{cause}, so the row has nothing to learn", "add an answer, or set `data.train_on: all`")
    return turns


def mark_turns(template: ChatTemplate, chat: Chat, turns: list[int], *, everything: bool = False) -> list[MarkedText]:
    """Renders the chat and marks the assistant `turns`. The whole conversation is the last text. A turn that later
    turns rewrite gets a text of its own before that, so that it is learned in the context it has at inference."""
    whole = MarkedText(template.render(chat.messages, chat.tools), [], follows_prompts=not everything)
    texts = [whole]
    end_of_turn = template.end_of_earlier_turn
    for index in reversed(turns):
        is_last = index == len(chat.messages) - 1
        before = chat.messages[:index]
        text = whole.text if is_last else template.render(chat.messages[: index + 1], chat.tools)
        prompt = template.render(before, chat.tools, prompt=True) if before else ""
        # `everything` finds a moved turn's copy by the end-of-turn token before it. Without one, both would be trained.
        is_held = everything and not is_last and not (end_of_turn and end_of_turn in prompt)
        is_held = is_held and whole.text.startswith(text[: _turn_end(template, text)])
        is_rebuilt = template.opens_turns and not is_held and not text.startswith(prompt)
        text = _after_prompt(template, chat, index, prompt, text) if is_rebuilt else text
        text += template.missing_stop(text, chat.messages[index])
        if is_last or not everything:
            text += template.added_end
        end = _turn_end(template, text)
        span = (_turn_start(template, chat, index, prompt, text), end)
        if span[0] >= end:
            raise BadRow(f"the chat template leaves out message {index + 1}", "change the row or the template")
        if is_last:
            whole.text = text
        home = next((each for each in texts if each.text.startswith(text[:end])), None)
        if home is None:
            texts.append(home := MarkedText(text, [], follows_prompts=True))
        home.spans.insert(0, span)
        home.is_rebuilt |= is_rebuilt
    if everything:
        whole.spans = _all_but_rewritten(whole, texts[1:], end_of_turn)
    return texts[::-1]


def _after_prompt(template: ChatTemplate, chat: Chat, index: int, prompt: str, text: str) -> str:
    """The generation prompt and what the model must write after it, for a turn whose `text` begins otherwise."""
    before = chat.messages[:index]
    turn = chat.messages[index]
    has_reasoning = "reasoning_content" in turn or CLOSE_THOUGHT in (turn["content"] or "")
    if not has_reasoning:
        # The prompt ends in an empty thought, which finished turns lack.
        if (thought := _LAST_THOUGHT.search(prompt)) and text.startswith(prompt[: thought.start()]):
            return prompt + text[thought.start() :]
        with suppress(BadRow):
            thinking = template.render([*before, turn | dict.fromkeys(REASONING_KEYS, _PLACEHOLDER)], chat.tools)
            if thinking.startswith(prompt + _PLACEHOLDER):
                return prompt + thinking[len(prompt) + 1 :]
    # The prompt opens a thought, so the model has to close it. Finished turns have a thought, its closing, or neither.
    start = len(prompt.rstrip()) - len(OPEN_THOUGHT)
    if prompt.startswith(OPEN_THOUGHT, start) and text.startswith(prompt[:start]):
        written = text[start:].removeprefix(OPEN_THOUGHT).lstrip("\n") if has_reasoning else text[start:]
        return prompt + (written if CLOSE_THOUGHT in written else f"\n{CLOSE_THOUGHT}\n\n{written}")
    # Once this turn is there, earlier ones are rewritten: gpt-oss drops the reasoning that led to a call.
    other = template.render([*before, _OTHER_ANSWER], chat.tools)
    if template.opening and prompt.endswith(template.opening[0]):
        opening, header = template.opening
        start = other.rfind(opening + header + _PLACEHOLDER) + len(opening)
        if start >= len(opening) and text.startswith(other[:start]):
            return prompt + text[start:]
    if has_reasoning and (_LAST_THOUGHT.search(prompt) or prompt.rstrip().endswith(CLOSE_THOUGHT)):
        raise ThinkingIsOff(
            f"message {index + 1} has reasoning, and the model is asked with thinking off", TURN_THINKING_ON
        )
    return prompt + text[common_length(text, other) :]


def _turn_start(template: ChatTemplate, chat: Chat, index: int, prompt: str, text: str) -> int:
    before = chat.messages[:index]
    follows_prompt = bool(before) and text.startswith(prompt)
    if follows_prompt and template.opens_turns:
        return len(prompt)
    # There is no generation prompt to go by, so the turn starts where other content would make the text differ.
    start = common_length(text, template.render([*before, _OTHER_ANSWER], chat.tools))
    return len(prompt) if follows_prompt and text[len(prompt) : start].isspace() else start


def _turn_end(template: ChatTemplate, text: str) -> int:
    return len(text.removesuffix(template.trailer).rstrip() if template.closing else text)


def _all_but_rewritten(whole: MarkedText, branches: list[MarkedText], end_of_turn: str) -> list[Span]:
    """Every character, except the copies of turns that are learned in a branch of their own."""
    spans, at = [], 0
    for branch in reversed(branches):
        for start, _ in branch.spans:
            # The header before the turn finds its copy, even if rewritten turns before it have moved it.
            header = branch.text[branch.text.rfind(end_of_turn, 0, start) if end_of_turn else start : start]
            turns_before = branch.text.count(end_of_turn, 0, start) if end_of_turn else 0
            copy = len(end_of_turn.join(whole.text.split(end_of_turn)[:turns_before])) if turns_before else -1
            if copy < at or not end_of_turn:
                continue
            copy += common_length(header, whole.text[copy:])
            if (end := whole.text.find(end_of_turn, copy)) >= 0:
                spans.append((at, copy))
                at = end + len(end_of_turn)
    return [*spans, (at, len(whole.text))]
