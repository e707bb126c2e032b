"""The tokens of an episode's tool replies. Earlier turns are never rendered again, so no template rewrites them."""

from functools import cached_property
from typing import Any

from ft.engine.data.calls import call_of
from ft.engine.data.formats import Chat
from ft.engine.data.functions import Tool
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer, check_encodable
from ft.engine.data.response import QUESTION
from ft.engine.data.template import USE_CHATML
from ft.engine.data.turns import MarkedText, mark_turns
from ft.errors import UserError

_LAST_ARGUMENT = "ftlastargument"


class Transcript:
    def __init__(self, renderer: Renderer) -> None:
        if not renderer.template:
            raise UserError("model.chat_template", "tools need a chat template, and this model has none", USE_CHATML)
        self.renderer = renderer
        self._template = renderer.template

    def check(self, tools: list[Tool]) -> None:
        """Refuses a template with which no episode could be played."""
        try:
            self.replies([{"role": "tool", "name": "locate", "content": "Here."}], tools, last_token=-1)
            if not self.renderer.parse.call_syntax:
                raise BadRow("ft cannot read the way in which it spells a call")
        except BadRow as problem:
            cause = f"this template cannot be used with tools: {problem.cause}"
            raise UserError("model.chat_template", cause, USE_CHATML) from None

    def replies(self, replies: list[Message], tools: list[Tool], last_token: int) -> list[int]:
        """All that follows a turn which ended in `last_token`, up to where the model writes again.

        A special token's spelling in a reply stays text, so that a reply cannot end its turn or begin another.
        """
        renderer = self._as_text if self.renderer.control.spelled_in(replies) else self.renderer
        calls = [call_of(each["name"], {"key": _LAST_ARGUMENT}) for each in replies]
        turns: list[Any] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *replies]
        chat = renderer.in_dialect(renderer.control.escaped(Chat(turns, tools or None, 1)), [1])
        called = mark_turns(self._template, Chat(chat.messages[:2], chat.tools, 1), [1])[-1]
        ending = called.text[slice(*called.spans[0])].rpartition(_LAST_ARGUMENT)[2]
        rest = self._template.prompt(chat.messages, chat.tools).split(_LAST_ARGUMENT, len(calls))[-1]
        check_encodable(rest)
        if not rest.startswith(ending):  # some templates end only the last turn so
            ending = ending.removesuffix("".join(self._template.closing[-1:]))
            ending = ending if rest.startswith(ending) else ending[: ending.rfind("<")]
        if not rest.startswith(ending):
            raise BadRow("it ends a call in another way once a reply follows")
        # Tokenized after the turn's end, because a token may depend on what stands before it.
        texts = [MarkedText(text, []) for text in (ending, rest, rest[len(ending) :])]
        opening = len(renderer.encoder([MarkedText("", [])])[0])  # the BOS that a model with media gives every text
        ended, whole, alone = (each.tokens[opening:].tolist() for each in renderer.encoder(texts))
        tokens = whole[len(ended) :] if whole[: len(ended)] == ended else alone
        return tokens[1:] if tokens[:1] == [last_token] else tokens  # some models stop by opening the reply

    def cut(self, text: str, limit: int) -> str:
        """The text, or its first `limit` tokens and a remark."""
        tokenizer = self.renderer.tokenizer
        text = text.encode(errors="replace").decode()
        head = text[: 64 * (limit + 1)]  # no tokenizer is given a whole file
        tokens = tokenizer(head, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) <= limit and head == text:
            return text
        kept = tokenizer.decode(tokens[:limit], clean_up_tokenization_spaces=False).rstrip("\ufffd")
        return f"{kept}\n[cut: the reply has {len(text):,} characters]"

    @cached_property
    def _as_text(self) -> Renderer:
        return self.renderer.with_task(control_tokens="text")
