"""Parses what a model wrote into content, reasoning and calls, by the markup that its template writes around those."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ft.engine.data.calls import NAME, Call, CallSyntax, call_of, call_syntax, loosely
from ft.engine.data.control import restored
from ft.engine.data.decode import Decoder
from ft.engine.data.dialects import ChatNormalizer
from ft.engine.data.encode import Encoder
from ft.engine.data.formats import Chat
from ft.engine.data.functions import Tool
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.template import CLOSE_THOUGHT, OPEN_THOUGHT, TAG, ChatTemplate, common_length
from ft.engine.data.turns import MarkedText, mark_turns

QUESTION = {"role": "user", "content": "ftquestion"}
_CONTENT = "ftcontent"
_REASONING = "ftreasoning"
_PROMPT_TOKENS = 32  # at a prompt's end, that show whether it has opened a thought


@dataclass(frozen=True)
class Response:
    """One turn of a model. Unless the model ended it, it has no calls."""

    text: str = ""  # all of it as written, without the end of the turn
    answer: str = ""  # the content and any calls as written
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    malformed: int = 0  # calls that cannot be read, whose text stays in `content`
    is_complete: bool = False

    @classmethod
    def of(cls, content: str, *, is_complete: bool = True) -> "Response":
        return cls(content, content, content, is_complete=is_complete)

    @property
    def message(self) -> Message:
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.calls}
        return {"role": "assistant", "content": self.content} | {key: x for key, x in optional.items() if x}


@dataclass(frozen=True)
class _Thought:
    """The markup around reasoning, and between it and the content."""

    opening: str = OPEN_THOUGHT
    closing: str = CLOSE_THOUGHT
    gap: str = "\n\n"


@dataclass(frozen=True)
class Frame:
    """What a model writes before its answer: `lead`, or else `opening`, its reasoning, `closing` and `gap`."""

    lead: str
    opening: str
    closing: str
    gap: str
    has_thoughts: bool  # the template knows of reasoning, and its prompt does not close it


class ResponseParser:
    """Learns the markup from made-up turns that have been through the template and the tokenizer.

    Most templates write a thought and then the content. Others, such as gpt-oss, write each on a channel of its own: a
    header that ends in `_channel`, the text, and the tag that also closes a thought.
    """

    def __init__(self, normalizer: ChatNormalizer | None, encoder: Encoder, stop_tokens: Collection[int]) -> None:
        self._normalizer = normalizer
        self._encoder = encoder
        self.decoder = Decoder(encoder.tokenizer, encoder.control)
        self.stop_tokens = frozenset(stop_tokens)
        self._thoughts = [_Thought()]
        self._header = ""  # of the assistant's turn, which some templates leave to the model after a tool's reply
        self._lead = self._closing = self._channel = ""
        self._written_lead = ""  # with any empty thought
        self._has_thoughts = False
        self.ends_in_text = False  # a turn ends in ordinary tokens, so that no stop token shows its end
        if normalizer:
            self._learn(normalizer.template)

    def __call__(
        self,
        prompt: Sequence[int] | np.ndarray,
        written: Sequence[int],
        tools: list[Tool] | None = None,
        *,
        stop_strings: Sequence[str] = (),
        verbatim: bool = False,
        is_growing: bool = False,
    ) -> Response:
        """Calls are read if there is a list of `tools`, even an empty one. `verbatim` takes all as the answer.

        While `written` `is_growing`, what a later token could change is held back, so each text only ever grows.
        """
        text, is_complete = self._without_end(written)
        is_growing = is_growing and not is_complete
        text = text.rstrip("\ufffd") if is_growing else text
        syntax = None if tools is None else self.call_syntax
        openers = syntax.openers(tools or []) if syntax else []
        reasoning, answer = ("", text) if verbatim else self._split(prompt, text, openers, is_complete, is_growing)
        if stops := [at for each in stop_strings if (at := answer.find(each)) >= 0]:
            answer = answer[: min(stops)]
            is_complete = True
        elif is_growing:
            answer = _without_start_of(stop_strings, answer)
        content = answer if is_complete else _without_start_of(openers, answer)
        calls: list[Call] = []
        malformed = 0
        if syntax and is_growing and not is_complete:
            content = re.split("|".join(map(loosely, openers)) or "(?!)", content, maxsplit=1)[0].rstrip()
        elif syntax:
            content, calls, malformed = syntax.split(content, tools or [], is_complete=is_complete)
        reasoning = restored(reasoning).strip()
        return Response(restored(text), restored(answer), restored(content), reasoning, calls, malformed, is_complete)

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """None if the template writes no calls, or none that can be read."""
        return call_syntax(self._written_calls) if self._normalizer else None

    @property
    def frame(self) -> Frame:
        thought = self._thoughts[0]
        gap = thought.gap or (self._header + self._lead if self._channel else "")
        return Frame(self._written_lead, thought.opening, thought.closing, gap, self._has_thoughts)

    def opens_a_thought(self, prompt: Sequence[int] | np.ndarray) -> bool:
        return self._ending(prompt).endswith(self._thoughts[0].opening)

    def _ending(self, prompt: Sequence[int] | np.ndarray) -> str:
        return self.decoder(list(map(int, prompt[-_PROMPT_TOKENS:]))).rstrip()

    def _without_end(self, written: Sequence[int]) -> tuple[str, bool]:
        end = next((at for at, token in enumerate(written) if token in self.stop_tokens), None)
        text = self.decoder.escaped(written[:end])
        if self.ends_in_text and self._closing in text:
            return text.partition(self._closing)[0], True
        if end is None:
            return _without_start_of([self._closing], text), False
        return text.removesuffix(self._closing), True

    def _split(
        self, prompt: Sequence[int] | np.ndarray, text: str, openers: list[str], is_complete: bool, is_growing: bool
    ) -> tuple[str, str]:
        """The reasoning, and the answer."""
        text = _without_lead(self._header, text, is_complete=is_complete)
        begun = text.lstrip()
        headers = [_first_piece(each) for each in (self._lead, self._thoughts[0].opening, *openers)]
        if self._channel and any(each.startswith(begun[: len(each)]) for each in headers):
            parts = list(self._channels(text, openers, is_complete=is_complete))
            thoughts = [part for is_thought, part in parts if is_thought]
            return "\n".join(thoughts), "".join(part for is_thought, part in parts if not is_thought)
        asked = self._ending(prompt)
        for thought in self._thoughts:
            is_open = asked.endswith(thought.opening)
            if not is_complete and thought.opening.startswith(begun) and (begun or is_growing):
                return "", ""
            if is_open or begun.startswith(thought.opening):
                reasoning, is_closed, rest = begun.removeprefix(thought.opening).partition(thought.closing)
                if is_closed:
                    return reasoning, _without_lead(thought.gap, rest, is_complete=is_complete)
                if not is_complete:
                    return _without_start_of([thought.closing], reasoning), ""
                # A model that stops in a thought which its prompt opened has put its answer there.
                return reasoning, reasoning if is_open else ""
        return "", _without_lead(self._lead, text, is_complete=is_complete)

    def _channels(self, text: str, openers: list[str], *, is_complete: bool) -> Iterator[tuple[bool, str]]:
        """Whether each channel holds reasoning, and its text."""
        thought = self._thoughts[0]
        starts = f"({loosely(thought.opening)})|({loosely(self._channel)})"
        start = re.compile(starts + "".join(f"|(?={loosely(each)})" for each in openers))
        text = text if is_complete else _without_start_of([thought.closing], text)
        for part in text.split(thought.closing):
            if found := start.search(part):
                gap = self._lead.rpartition(self._channel)[2] if found[2] else ""
                yield bool(found[1]), _without_lead(gap, part[found.end() :], is_complete=is_complete)
            elif is_complete and thought.closing not in text:
                yield False, part

    def _learn(self, template: ChatTemplate) -> None:
        tokens = self._written({"content": _CONTENT})
        text, is_stopped = self._without_end(tokens)
        lead, is_found, closing = text.partition(_CONTENT)
        if not is_found:  # the tokenizer cannot write it, which the round trip will show
            return
        self._closing = closing
        header = (template.opening or [""])[0]
        self._header = header if TAG.match(header) else ""
        self.ends_in_text = bool(closing.strip()) and not is_stopped
        self._thoughts = list(dict.fromkeys([self._learned_thought(lead), _Thought()]))
        self._lead = "" if self._thoughts[0].closing in lead else lead
        self._channel = "".join(TAG.findall(self._lead)[-1:])
        self._written_lead = lead
        thought = self._thoughts[0]
        is_closed = self.as_decoded(template.prompt([QUESTION], None)).rstrip().endswith(thought.closing)
        self._has_thoughts = (thought != _Thought() or CLOSE_THOUGHT in template.source) and not is_closed

    def _learned_thought(self, lead: str) -> _Thought:
        """`lead` is what the model writes before content that has no reasoning."""
        assert self._normalizer is not None
        template = self._normalizer.template
        prompt = self.as_decoded(template.prompt([QUESTION], None))
        turn = {"role": "assistant", "content": _CONTENT, "reasoning_content": _REASONING}
        # Some templates write reasoning only before a call.
        for probe in (turn, turn | {"content": "", "tool_calls": [call_of(NAME, {})]}):
            with suppress(BadRow):
                chat = self._normalizer(Chat([QUESTION, probe], None, 1), [])
                text = self.as_decoded(template.render(chat.messages, None))
                before, is_found, after = text.partition(_REASONING)
                if is_found:
                    opening = before[len(prompt) :].strip() if before.startswith(prompt) else ""
                    tags = [tag.start() for tag in TAG.finditer(before)] or [0]
                    after = after.partition(_CONTENT)[0]
                    closing = (TAG.findall(after) or [after.strip()])[0]
                    gap = after.partition(closing)[2] if probe is turn and closing else ""
                    return _Thought(opening or before[tags[-1] :].strip(), closing or CLOSE_THOUGHT, gap)
        return _Thought(gap=lead.partition(CLOSE_THOUGHT)[2]) if CLOSE_THOUGHT in lead else _Thought()

    def _written(self, turn: Message) -> list[int]:
        """The tokens that the model is trained to write for a turn."""
        assert self._normalizer is not None
        chat = self._normalizer(Chat([QUESTION, {"role": "assistant"} | turn], None, 1), [1])
        example = self._encoder.sequences(mark_turns(self._normalizer.template, chat, [1]))[-1][-1]
        return example.tokens[example.supervised].tolist()

    def _written_calls(self, calls: list[Call]) -> str:
        text = self._without_end(self._written({"content": "", "tool_calls": calls}))[0]
        if (closing := self._thoughts[0].closing) in text.partition(NAME)[0]:
            text = text.partition(closing)[2]
        if self._channel and text.count(NAME) > len(calls):  # the channel's header names the tool too
            text = text.partition(NAME)[2].removeprefix(self._channel)
        return text

    def as_decoded(self, text: str) -> str:
        tokens = self._encoder([MarkedText(text, [])])[0].tokens.tolist()
        return self._encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _first_piece(markup: str) -> str:
    return (re.match(rf"{TAG.pattern}|\w+|.?", markup.lstrip()) or [""])[0]


def _without_start_of(markers: Iterable[str], text: str) -> str:
    """The text without the beginning of a marker that it ends in."""
    starts = (each[:length] for each in markers for length in range(1, len(each) + 1))
    whole_characters = text.rstrip("\ufffd")
    start = max(filter(whole_characters.endswith, starts), key=len, default="")
    return whole_characters.removesuffix(start) if start else text


def _without_lead(lead: str, text: str, *, is_complete: bool) -> str:
    if lead.isspace() or (not is_complete and lead.startswith(text)):
        return text[common_length(lead, text) :]
    return text.removeprefix(lead)
