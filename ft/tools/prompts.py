"""From a question to the tokens that a model is asked with, and from its tokens back to an answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.data.dialects import ChatNormalizer
from ft.engine.data.encode import Encoder
from ft.engine.data.formats import Chat
from ft.engine.data.media import ATTACHMENTS, MARK, TEXT_ONLY, Media, attachments_of
from ft.engine.data.media_text import spell_attachments
from ft.engine.data.messages import Message
from ft.engine.data.read.inputs import find_inputs
from ft.engine.data.render import check_encodable
from ft.engine.data.reread import reread, settings_for
from ft.engine.data.template import ChatTemplate
from ft.engine.data.turns import MarkedText, mark_turns
from ft.errors import UserError
from ft.recipes.schema import Recipe

_ROWS_TO_COMPARE = 2000


@dataclass(frozen=True)
class Framing:
    """What stood around every question in training."""

    is_chat: bool
    system: str | None
    tools: list[dict[str, Any]] | None = None
    uses_tools: bool = False  # also where the rows do not agree on them
    question: str | None = None  # what was asked of every attachment, which may be nothing


def training_framing(recipe: Recipe, *, has_template: bool, report: Report) -> Framing:
    """A system prompt or tools in the rows themselves count if the first rows of the first source agree on them."""
    source = recipe.data.train[0]
    data = settings_for(recipe.data, source)
    stated = Framing(has_template and bool(data.chat), data.system)
    try:
        inputs = find_inputs(source, lambda note: None)
        rows = [row for _, row in islice(reread(recipe, inputs, has_template=has_template), _ROWS_TO_COMPARE)]
    except UserError:
        if stated.is_chat and not data.system:
            name = Path(source.path).name
            report(Notice(f"{name} can no longer be read, so any system prompt in its rows is not used."))
        return stated
    chats = [sample for row in rows if isinstance(sample := row.samples[0], Chat)]
    if not chats:
        is_plain_text = bool(rows) and not any(row.has_prompt for row in rows)
        return Framing(stated.is_chat, None) if is_plain_text else stated
    systems = {each["content"] if each["role"] != "user" else None for each in (chat.messages[0] for chat in chats)}
    has_one_system = len(systems) == 1 and chats[0].messages[0]["role"] in ("system", "developer")
    tools = chats[0].tools if all(chat.tools == chats[0].tools for chat in chats) else None
    asked = {each["content"].replace(MARK, "") for chat in chats for each in chat.messages if ATTACHMENTS in each}
    system, question = systems.pop() if has_one_system else data.system, asked.pop() if len(asked) == 1 else None
    return Framing(True, system, tools, any(chat.tools for chat in chats), question)


class Prompter:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        control_tokens: str = "note",
        media: Media = TEXT_ONLY,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._encoder = Encoder(tokenizer, control_tokens, media)
        self._normalizer = template and ChatNormalizer(template)
        self._closing = "".join(template.closing) if template else ""

    def chat(self, chat: Chat) -> np.ndarray:
        """The conversation and the opening of the next answer. Raises `BadRow` if the template cannot write it."""
        assert self.template and self._normalizer
        spelled = self._normalizer(self._encoder.control.escaped(chat), [])
        check_encodable(text := self.template.render(spelled.messages, spelled.tools, prompt=True))
        texts = spell_attachments([MarkedText(text, [])], attachments_of(chat.messages), self._encoder.media)
        return self._encoder(texts)[0].tokens

    def spelled(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
        """The messages in the form that the template writes whole, for another runtime to render."""
        assert self._normalizer
        return self._normalizer(Chat(messages, tools, len(messages)), []).messages

    def text(self, prompt: str) -> np.ndarray:
        prompt = self._encoder.control.escaped(prompt)
        tokens, opening = self._tokens(prompt), self._encoder.opening_ids
        # A last space that joins the next word was learned as part of the answer.
        if prompt[1:].endswith(" ") and not np.array_equal(self._tokens(prompt + "a")[: len(tokens)], tokens):
            tokens = self._tokens(prompt[:-1])
        has_opening = tokens[: len(opening)].tolist() == opening
        return tokens if has_opening else np.concatenate([np.array(opening, np.int32), tokens])

    def last_turn(self, chat: Chat) -> str:
        """The conversation's last answer as the template writes it, without its end-of-turn token."""
        assert self.template and self._normalizer
        turns = [len(chat.messages) - 1]
        whole = mark_turns(self.template, self._normalizer(chat, turns), turns)[-1]
        return whole.text[slice(*whole.spans[0])].removesuffix(self._closing)

    def answer_tokens(self, answer: str, framing: Framing) -> list[int]:
        """All that the model writes for this answer, through the token that ends it."""
        answer = self._encoder.control.escaped(answer)
        if framing.is_chat and self.template and self._normalizer:
            chat = Chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}], None, 1)
            example = self._encoder([mark_turns(self.template, self._normalizer(chat, [1]), [1])[-1]])[0]
            tokens = example.tokens[example.supervised].tolist()
            return tokens if self._closing.strip() else [*tokens, self.tokenizer.eos_token_id]
        example = self._encoder([MarkedText(f"\n{answer}", [(1, len(answer) + 1)])])[0]
        return [*example.tokens[example.supervised].tolist(), self.tokenizer.eos_token_id]

    @property
    def ends_in_text(self) -> bool:
        """Whether a turn ends in ordinary tokens, so that only its text shows the end."""
        return bool(self.template and self._closing.strip() and self.template.end_of_turn_id is None)

    def answer(self, tokens: Sequence[int], stops: Collection[int]) -> tuple[str, bool]:
        """The text, and whether the model ended it. Other special tokens stay, because tool calls are made of them."""
        has_stopped = bool(tokens) and tokens[-1] in stops
        whole, text = (self._decode(each) for each in (tokens, tokens[:-1] if has_stopped else tokens))
        if self._closing.strip() and self._closing in whole:  # it may be several tokens, or plain words
            return whole.partition(self._closing)[0], True
        return text, has_stopped

    def settled(self, text: str) -> str:
        """A growing answer without what the next token may change: half a character, or half of the turn's end."""
        text = text.rstrip("\ufffd")
        begun = (self._closing[:length] for length in range(len(self._closing), -1, -1))
        return text.removesuffix(next(each for each in begun if text.endswith(each)))

    def _tokens(self, text: str) -> np.ndarray:
        check_encodable(text)
        return self._encoder([MarkedText(text, [])])[0].tokens

    def _decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
