"""A chat template, and what can be learned about it by rendering made-up turns."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from ft.engine.data.media import ATTACHMENTS, in_parts
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.errors import UserError, brief

USE_CHATML = "use a template that has a place for it, such as ft's own:\nmodel:\n  chat_template: chatml"
_ASKED, _ANSWERED, _ASKED_AGAIN = "FTQUESTION", "FTANSWER", "FTFOLLOWUP"
_MARKUP = r"<[^<>\s]+>|\[/?[A-Z_]+\]|\s+|."


def common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are what is meant)


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self.tokenizer, self.arguments = tokenizer, dict(arguments)
        self.source: str = tokenizer.get_chat_template()
        self._render_plain: Callable[..., str] | None = None
        problems = []
        for self._takes_parts in (False, True):  # templates of multimodal models may read only lists of parts
            try:
                self._short_chat = self.render([_turn("user", _ASKED), _turn("assistant", _ANSWERED)], None)
            except BadRow as problem:
                problems.append(problem.cause)
                continue
            if _ANSWERED in self._short_chat:
                self._render_plain = self._shortcut()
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
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **self.arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"the chat template fails ({brief(error)})"
            raise BadRow(cause, f"change the row, or {USE_CHATML}") from None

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
        return self.render([_turn("user", _ASKED)], None, prompt=True).rstrip().endswith("<think>")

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
        turns = [_turn("user", _ASKED), _turn("assistant", _ANSWERED), _turn("user", _ASKED_AGAIN)]
        try:
            between = self._pieces(self.render(turns, None).partition(_ANSWERED)[2].partition(_ASKED_AGAIN)[0])
        except BadRow:
            between = last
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
        return self.tokenizer.get_added_vocab().get(self.closing[-1]) if self.closing else None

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
        added = sorted((token for token in self.tokenizer.get_added_vocab() if token in text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, added), _MARKUP]), text, re.DOTALL)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
