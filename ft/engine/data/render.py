"""From rows to examples: through the chat template, the tokenizer, and the limit on length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.dialects import ChatNormalizer
from ft.engine.data.encode import Encoder
from ft.engine.data.formats import Chat, Completion, Document, Row, Sample, Segments
from ft.engine.data.media import attachments_of
from ft.engine.data.media_text import spell_attachments
from ft.engine.data.pieces import has_pieces, mark_pieces
from ft.engine.data.read.record import BadRow
from ft.engine.data.template import USE_CHATML
from ft.engine.data.turns import MarkedText, mark_turns, supervised_turns

Sides = list[list[Example]]  # a row's sequences: one list, or the chosen side's and the rejected side's


class TooLong(BadRow):
    """The row is over `max_length`. `data.overflow` decides on it, and `bad_rows: skip` does not."""


class LeftOut(Exception):
    """The row is sound but teaches nothing. The message ends the sentence "N rows were left out because ..."."""


@dataclass(frozen=True)
class Renderer:
    encoder: Encoder
    normalizer: ChatNormalizer | None
    train_on: str
    max_length: int
    overflow: str
    vocabulary: int
    is_for_scores: bool = False  # a sample is then one whole sequence, with its last token marked

    def texts(self, sample: Sample) -> list[MarkedText]:
        """What has to be tokenized for a sample."""
        match sample := self.encoder.control.escaped(sample):
            case Chat():
                texts = self._chat_with_attachments(sample)
            case Completion(prompt, None):
                texts = [MarkedText(prompt, [])]
            case Completion(prompt, str(completion)):
                start = 0 if self.train_on == "all" else len(prompt)
                texts = [MarkedText(prompt + completion, [(start, len(prompt) + len(completion))])]
            case Document(text):
                texts = [MarkedText(text, [(0, len(text))])]
            case Segments(text, spans):
                texts = [MarkedText(text, spans)]
            case _:
                texts = []
        for each in texts:
            check_encodable(each.text)
        return texts

    def examples(self, sample: Sample, encoded: list[Example]) -> list[Example]:
        """A sample's sequences, from the tokens of its `texts`."""
        if isinstance(sample, list):
            return sample
        if not isinstance(sample, Chat | Segments):
            is_prompt = isinstance(sample, Completion) and sample.completion is None
            encoded = [self._with_special_tokens(encoded[0], closed=not is_prompt)]
        for example in encoded:
            if self.is_for_scores:
                example.supervised[:] = np.arange(len(example)) == len(example) - 1
            example.supervised[:1] = False
            if (highest := int(example.tokens.max(initial=0))) >= self.vocabulary:
                token = self.encoder.tokenizer.convert_ids_to_tokens(highest)
                raise BadRow(f"the tokenizer knows `{token}`, but the model has no embedding for it", "remove it")
        return encoded

    def fit(self, row: Row, sides: Sides, *, only_prompt: bool) -> tuple[list[Sides], bool]:
        """The rows to train on, within `max_length`, and whether anything was cut off."""
        if row.is_weightless:
            raise LeftOut("they are marked as not to be trained")
        if len(sides) > 2:
            pairs = [self.fit(row, sides[at : at + 2], only_prompt=False) for at in range(0, len(sides), 2)]
            return [rows[0] for rows, _ in pairs], any(was_cut for _, was_cut in pairs)
        if isinstance(row.samples[0], Document):
            return [[[piece]] for piece in self._pieces(sides[0][0])], False
        if not only_prompt and not all(any(example.supervised.any() for example in side) for side in sides):
            raise BadRow("no token is supervised, so the row has nothing to learn", "remove it")
        if _are_equal(sides):
            raise LeftOut("their chosen and rejected sides are equal")
        longest = max(len(example) for side in sides for example in side)
        if longest <= self.max_length:
            return [sides], False
        if self.overflow == "error":
            fix = "set `data.overflow` to `drop` or `truncate`, or raise `data.max_length` if the model allows"
            fix += self.encoder.media.shortening_advice * bool(row.attachments)
            what = "prompt" if only_prompt else "row"
            raise TooLong(f"the {what} has {longest:,} tokens, more than the limit of {self.max_length:,}", fix)
        if self.overflow == "drop" or only_prompt:
            raise LeftOut(f"they are longer than {self.max_length:,} tokens")
        limit = self.max_length
        cut = [[each for each in map(self._cut, side) if each.supervised.any()] for side in sides]
        if not all(cut):
            raise LeftOut(f"truncating to {limit:,} tokens cuts off their whole answer")
        if _are_equal(cut):
            raise LeftOut(f"their two sides first differ beyond {limit:,} tokens")
        return [cut], True

    def _chat_with_attachments(self, chat: Chat) -> list[MarkedText]:
        texts = spell_attachments(self._chat(chat), attachments_of(chat.messages), self.encoder.media)
        is_whole = self.is_for_scores or chat.prompt_turns == len(chat.messages)
        return [each for each in texts if each.spans or is_whole]

    def _cut(self, example: Example) -> Example:
        end = self.encoder.media.whole_length(example.tokens, self.max_length)
        return Example(example.tokens[:end], example.supervised[:end])

    def _chat(self, chat: Chat) -> list[MarkedText]:
        if self.normalizer is None:
            raise BadRow("the row is a chat, but the model has no chat template", USE_CHATML)
        if chat.prompt_turns == len(chat.messages):
            chat = self.normalizer(chat, [])
            return [MarkedText(self.normalizer.template.render(chat.messages, chat.tools, prompt=True), [])]
        if self.is_for_scores:
            chat = self.normalizer(chat, [])
            return [MarkedText(self.normalizer.template.render(chat.messages, chat.tools), [])]
        normalizer, turns, everything = self.normalizer, supervised_turns(chat, self.train_on), self.train_on == "all"
        if everything and any(turn.get("weight") == 0 or "learned" in turn for turn in chat.messages):
            chat, everything = replace(chat, messages=[{"weight": 1} | turn for turn in chat.messages]), False
            turns = supervised_turns(replace(chat, prompt_turns=0), "all")

        def marked(chat: Chat) -> list[MarkedText]:
            return mark_turns(normalizer.template, normalizer(chat, turns), turns, everything=everything)

        closing = "".join(normalizer.template.closing).strip()
        return mark_pieces(chat, marked, closing) if has_pieces(chat) else marked(chat)

    def _with_special_tokens(self, example: Example, *, closed: bool) -> Example:
        """Adds BOS if the tokenizer uses one, and EOS, unless the text has them already."""
        example, eos = self.encoder.opened(example), self.encoder.tokenizer.eos_token_id
        if closed and eos is None:
            raise BadRow("the tokenizer has no EOS token to end the text with", "use a model that has one")
        if not closed or example.tokens[-1:].tolist() == [eos]:
            return example
        return Example(np.append(example.tokens, np.int32(eos)), np.append(example.supervised, True))

    def _pieces(self, document: Example) -> Iterator[Example]:
        """Splits a document into pieces that overlap by one token, so that each token is predicted once."""
        if len(document) < 2:
            raise BadRow("the text is one token long, so the row has nothing to learn", "remove it")
        for start in range(0, len(document) - 1, self.max_length - 1):
            tokens = document.tokens[start : start + self.max_length]
            yield Example(tokens, np.arange(len(tokens)) > 0)


def _are_equal(sides: Sides) -> bool:
    spellings = [[example.tokens.tobytes() for example in side] for side in sides[:2]] if len(sides) > 1 else []
    return bool(spellings) and spellings[0] == spellings[1]


def check_encodable(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        cause = f"the text holds half of a character (\\u{ord(text[error.start]):04x})"
        raise BadRow(cause, "it was probably cut in the middle of an emoji; fix or remove it") from None
