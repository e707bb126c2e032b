"""A chat template, and what can be learned about it by rendering made-up turns."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib import resources
from itertools import product
from typing import Any, NamedTuple

from ft.engine.data.media import ATTACHMENTS, in_parts
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.errors import UserError, brief

USE_CHATML = "use a template that has a place for it, such as ft's own:\nmodel:\n  chat_template: chatml"
OPEN_THOUGHT = "<think>"
CLOSE_THOUGHT = "</think>"
EMPTY_THOUGHT = re.compile(r"<[|/]?(\w+)\|?>\w*\s*<[|/]?\1\|?>\s*")  # such as <think></think>
TAG = re.compile(r"<[^<>\s=]+>|</?\uff5c[^<>=]+>|\[/?[A-Z_]+\]")
# For templates that ignore `tools`, by a sign in their source.
_PRELUDES = {
    "<|/tool|>": "phi_tools.jinja",
    "function_calls": "olmo_tools.jinja",
    "tool_calls": "tools_in_system.jinja",
}
_ASKED = "FTQUESTION"
_ANSWERED = "FTANSWER"
_ASKED_AGAIN = "FTFOLLOWUP"


def common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are what is meant)


class _CallEnd(NamedTuple):
    """The markup after a tool call."""

    token: str  # the last of the turn, unless it follows every call
    reply: list[str]  # around a tool's reply
    after_second_call: list[str]  # what ends the turn only if it has several calls


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], stop_tokens: Collection[int] = ()) -> None:
        """`stop_tokens` are those that the model's own files name."""
        self.tokenizer = tokenizer
        self.arguments = dict(arguments)
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._stops = [text for text, token in self._added.items() if token in (*stop_tokens, tokenizer.eos_token_id)]
        self.source: str = tokenizer.get_chat_template()
        self._render_plain: Callable[..., str] | None = None
        self.prelude = ""  # Jinja that gives tools and calls a place, if the template takes them in a way of its own
        problems = []
        for self._takes_parts in (False, True):  # templates of multimodal models may read only lists of parts
            try:
                self._short_chat = self.render([_turn("user", _ASKED), _turn("assistant", _ANSWERED)], None)
            except BadRow as problem:
                problems.append(problem.cause)
                continue
            if _ANSWERED in self._short_chat:
                self._render_plain = self._shortcut()
                self.prelude = self._prelude()
                return
            problems.append("the chat template does not write the answer")
        fix = "fix the template or `model.template_args`, or set `model.chat_template: chatml`"
        raise UserError("model.chat_template", f"given a question and its answer, {problems[0]}", fix)

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None, *, prompt: bool = False) -> str:
        """The conversation as text; with `prompt`, followed by the opening of an assistant's turn."""
        if self._takes_parts or any(ATTACHMENTS in each for each in messages):
            messages = list(map(self.with_parts, messages))
        try:
            if self._render_plain and not tools and all(len(message) == 2 for message in messages):
                return self._render_plain(messages=messages, add_generation_prompt=prompt)
            source = self.prelude + self.source if self.prelude else None
            return self.tokenizer.apply_chat_template(
                messages, tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **self.arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"the chat template fails ({brief(error)})"
            raise BadRow(cause, f"change the row, or {USE_CHATML}") from None

    def prompt(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        """All that stands before the next answer in training, even if the template has no generation prompt."""
        prompt = self.render(messages, tools, prompt=True)
        if self.opens_turns:
            return prompt
        before = self.render([*messages, _turn("assistant", _ANSWERED)], tools).rpartition(_ANSWERED)[0]
        return prompt if before.startswith(prompt) and before[len(prompt) :].isspace() else before

    def with_parts(self, message: Message) -> Message:
        """The message with its content in the form that this template reads."""
        if ATTACHMENTS in message:
            return in_parts(message)
        return {**message, "content": self.content(message["content"] or "")} if self._takes_parts else message

    def content(self, text: str) -> str | list[dict[str, str]]:
        """A message's text in the form that this template reads."""
        return [{"type": "text", "text": text}] if self._takes_parts else text

    @cached_property
    def opens_turns(self) -> bool:
        """Whether it writes a generation prompt when asked to."""
        question = [_turn("user", _ASKED)]
        return self.render(question, None, prompt=True) != self.render(question, None)

    @property
    def opens_a_thought(self) -> bool:
        """Whether its generation prompt leaves the model in the middle of reasoning."""
        return self.render([_turn("user", _ASKED)], None, prompt=True).rstrip().endswith(OPEN_THOUGHT)

    @cached_property
    def opening(self) -> tuple[str, str] | None:
        """The generation prompt, and what the model writes between that and its answer. None if the template
        does not write an answer after its generation prompt."""
        question = [_turn("user", _ASKED)]
        prompt = self.render(question, None, prompt=True)
        if not (self.opens_turns and self._short_chat.startswith(prompt)):
            return None
        start = common_length(prompt, self.render(question, None))
        return prompt[start:], self._short_chat[len(prompt) :].partition(_ANSWERED)[0]

    @cached_property
    def closing(self) -> list[str]:
        """The markup that ends an assistant's turn. Its last piece is the end-of-turn token."""
        last = self._pieces(self._after_answer)
        between = self._before_question or last
        # What follows only the last turn ends the conversation, not the turn, unless it is all that there is.
        closing = list(os.path.commonprefix([last, between]))  # noqa: RUF071
        closing = closing if "".join(closing).strip() else last
        if self.tokenizer.eos_token in closing:
            return closing[: closing.index(self.tokenizer.eos_token) + 1]
        opening = next(piece for piece in self._pieces(self._short_chat) if piece != self.tokenizer.bos_token)
        while closing and (closing[-1].isspace() or (closing[-1] == opening and len(closing) > 1)):
            closing.pop()
        return closing

    @cached_property
    def trailer(self) -> str:
        """What the template writes after the last end-of-turn token."""
        return self._after_answer[len("".join(self.closing)) :]

    @property
    def end_of_turn_id(self) -> int | None:
        """The token at which generation should stop, if the turn ends in one token."""
        return self._added.get(self.closing[-1] if self.closing else self._next_opener)

    @cached_property
    def end_of_earlier_turn(self) -> str:
        """The last piece of `closing`, unless the template ends only the last turn so, as OLMo 3's does."""
        is_usual = not self.closing or self.closing[-1] in self._before_question
        return "".join(self.closing[-1:] if is_usual else self._before_question[:1])

    @cached_property
    def added_end(self) -> str:
        """What is trained after an answer if the template has no token between turns, so that the model stops."""
        return "" if self.closing or self._next_opener else self.tokenizer.eos_token or ""

    @property
    def ends_turns(self) -> bool:
        return bool(self.closing or self.added_end or self._next_opener)

    def missing_stop(self, text: str, turn: Message) -> str:
        """What a text that ends with this turn lacks for the model to stop there.

        GLM ends a turn by opening the next. Some of DeepSeek's templates close a list of calls only after a second one.
        """
        if not self.closing:
            opener = self._reply_opener if "tool_calls" in turn else self._next_opener
            return "" if text.rstrip().endswith(opener) else opener
        following = self._call_end.after_second_call * (len(turn.get("tool_calls", ())) == 1)
        is_stop = bool(following) and following[-1] in (*self._stops, self.closing[-1])
        return "".join(following) if is_stop and not text.rstrip().endswith(following[-1]) else ""

    @property
    def end_of_call_id(self) -> int | None:
        """The token that ends a turn with calls. In gpt-oss and Gemma 4 it is another than `end_of_turn_id`."""
        return self._added.get(self._call_end.token if self.closing else self._reply_opener)

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The tokens that open or end turns. A thought's are not among them."""
        chat = [_turn("system", _ASKED), _turn("user", _ASKED), _turn("assistant", _ANSWERED), _turn("user", _ASKED)]
        texts = [self._short_chat]
        for messages in (chat, chat[1:]):
            with suppress(BadRow):
                texts.append(self.render(messages, None, prompt=True))
        pieces = [piece for text in texts for piece in self._pieces(EMPTY_THOUGHT.sub("", text))]
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        pieces += [self._call_end.token, *special.intersection(self._call_end.reply)]
        return {piece for piece in pieces if piece in self._added and piece.strip() and "think" not in piece.lower()}

    @cached_property
    def _next_opener(self) -> str:
        """The token that follows an answer, if the template has nothing to close one. The model stops there."""
        following = "".join(self._before_question[:1])
        return following if not self.closing and following.strip() and following in self._added else ""

    @cached_property
    def _reply_opener(self) -> str:
        """The same after a turn with calls."""
        following = "".join(self._call_end.reply[:1])
        return following if self._next_opener and following in self._added else ""

    @cached_property
    def _before_question(self) -> list[str]:
        """The markup between an answer and the next question."""
        turns = [_turn("user", _ASKED), _turn("assistant", _ANSWERED), _turn("user", _ASKED_AGAIN)]
        with suppress(BadRow):
            return self._pieces(self.render(turns, None).partition(_ANSWERED)[2].partition(_ASKED_AGAIN)[0])
        return []

    @cached_property
    def _call_end(self) -> _CallEnd:
        reply = _turn("tool", _ASKED_AGAIN) | {"name": "f", "tool_call_id": "call00001"}
        for arguments, content in product(({"a": _ANSWERED}, f'{{"a": "{_ANSWERED}"}}'), ("", None)):
            call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
            turn = {"role": "assistant", "content": content, "tool_calls": [call]}
            if not (ending := self._after_argument([turn])):
                continue
            replied = self._pieces(self._after_argument([turn, reply]).removeprefix(ending).lstrip())
            twice = self._after_argument([turn | {"tool_calls": [call, call]}])
            second = twice.rpartition(_ANSWERED)[2]
            missing = second[len(ending) :] if second.startswith(ending) else ""
            pieces = self._pieces(ending.removesuffix(self.trailer.rstrip()))
            token = "".join(pieces[-1:]) if self.closing and twice.count("".join(pieces[-1:])) <= 1 else ""
            return _CallEnd(token, [piece for piece in replied if piece not in pieces], self._pieces(missing))
        return _CallEnd("", [], [])

    def _after_argument(self, turns: list[Message]) -> str:
        with suppress(BadRow):
            return self.render([_turn("user", _ASKED), *turns], None).partition(_ANSWERED)[2].rstrip()
        return ""

    def _prelude(self) -> str:
        name = next((name for sign, name in _PRELUDES.items() if sign in self.source), None)
        function = {"name": _ANSWERED, "description": "Any tool.", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        with suppress(BadRow):
            if name and _ANSWERED not in self.render([_turn("user", _ASKED)], tools):
                return (resources.files("ft.engine.data") / "templates" / name).read_text(encoding="utf-8")
        return ""

    def _shortcut(self) -> Callable[..., str] | None:
        """Returns the compiled template, if calling it directly gives the same text. For plain messages that
        skips most of the time that `apply_chat_template` takes."""
        with suppress(Exception):  # the name is internal to transformers
            from transformers.utils.chat_template_utils import _compile_jinja_template

            names = {"tools": None, "documents": None, **self.tokenizer.special_tokens_map, **self.arguments}
            render = partial(_compile_jinja_template(self.source).render, **names)
            chat = [_turn("user", f" {_ASKED}\n"), _turn("assistant", _ANSWERED), _turn("user", _ASKED_AGAIN)]
            cases = ((chat[:2], False), (chat, True))
            if all(render(messages=x, add_generation_prompt=on) == self.render(x, None, prompt=on) for x, on in cases):
                return render
        return None

    @property
    def _after_answer(self) -> str:
        return self._short_chat.rpartition(_ANSWERED)[2]

    def _pieces(self, text: str) -> list[str]:
        added = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, added), TAG.pattern, r"\s+|."]), text, re.DOTALL)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
