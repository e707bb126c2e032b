"""Holds a row's sequences to the model's vocabulary and to the limit on length."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.balance import balanced
from ft.engine.data.formats import Document, Row
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer

Sides = list[list[Example]]  # a row's sequences: one list, or the chosen side's and the rejected side's


class TooLong(BadRow):
    """The row is over `max_length`. `data.overflow` decides on it, and `bad_rows: skip` does not."""


class LeftOut(Exception):
    """The row is sound but teaches nothing. The message ends the sentence "N rows were left out because ..."."""


@dataclass(frozen=True)
class Limits:
    renderer: Renderer
    max_length: int
    overflow: str
    vocabulary: int
    train_on: str = "assistant"

    def check_vocabulary(self, example: Example) -> None:
        if (highest := int(example.tokens.max(initial=0))) >= self.vocabulary:
            token = self.renderer.tokenizer.convert_ids_to_tokens(highest)
            raise BadRow(f"the tokenizer knows `{token}`, but the model has no embedding for it", "remove it")

    def fit(self, row: Row, sides: Sides, *, only_prompt: bool) -> tuple[list[Sides], bool]:
        """The rows to train on, within `max_length`, and whether anything was cut off."""
        for side in sides:
            for example in side:
                self.check_vocabulary(example)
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
            fix += self.renderer.media.shortening_advice * bool(row.attachments)
            what = "prompt" if only_prompt else "row"
            raise TooLong(f"the {what} has {longest:,} tokens, more than the limit of {self.max_length:,}", fix)
        if self.overflow == "drop" or only_prompt:
            raise LeftOut(f"they are longer than {self.max_length:,} tokens")
        limit = self.max_length
        cut = [[each for each in side if each.supervised.any()] for side in self._shortened(sides)]
        if not all(cut):
            raise LeftOut(f"truncating to {limit:,} tokens cuts off their whole answer")
        if _are_equal(cut):
            raise LeftOut(f"their two sides first differ beyond {limit:,} tokens")
        return [cut], True

    def _shortened(self, sides: Sides) -> Sides:
        if self.overflow == "truncate":
            return [list(map(self._cut, side)) for side in sides]
        answers = [int(example.supervised.sum()) for side in sides for example in side]
        is_plain_pair = len(sides) == len(answers) == 2
        shorten = partial(
            balanced,
            limit=self.max_length,
            media=self.renderer.media,
            longest_answer=max(answers) if is_plain_pair else 0,
            keeps_end=self.train_on == "last_turn",
        )
        return [
            [shorten(each) if len(each) > self.max_length or is_plain_pair else each for each in side] for side in sides
        ]

    def _cut(self, example: Example) -> Example:
        end = self.renderer.media.whole_length(example.tokens, self.max_length)
        return Example(example.tokens[:end], example.supervised[:end])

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
