"""`data.overflow: balance`: a long row's prompt and answer share the limit, as in LLaMA-Factory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.media import Media


class _Turn(NamedTuple):
    start: int
    answer_start: int
    end: int


def balanced(
    example: Example, limit: int, media: Media, *, longest_answer: int = 0, keeps_end: bool = False
) -> Example:
    """Turn by turn, each gets the room that the earlier ones left.

    The sides of a pair pass the `longest_answer` of both, so that they keep one prompt. `keeps_end` cuts the start of
    a prompt, and not its end.
    """
    kept: list[int] = []
    for turn in _turns(example):
        prompt = turn.answer_start - turn.start
        answer = turn.end - turn.answer_start
        room = limit - len(kept)
        for_answer = _room_for_answer(prompt, max(answer, longest_answer), room)
        for_prompt = min(prompt, room - for_answer)
        if keeps_end and for_prompt < prompt and not media:
            kept += range(turn.answer_start - for_prompt, turn.answer_start)
        else:
            kept += range(turn.start, media.whole_length(example.tokens, turn.start + for_prompt))
        kept += range(turn.answer_start, turn.answer_start + min(answer, for_answer))
    supervised = example.supervised[kept]
    supervised[:1] = False
    return Example(example.tokens[kept], supervised)


def _room_for_answer(prompt: int, answer: int, room: int) -> int:
    """One that needs less than half of the room stays whole. Two longer ones are cut in proportion."""
    if 2 * answer < room:
        return answer
    return min(answer, room - prompt if 2 * prompt < room else int(room * (answer / (prompt + answer))))


def _turns(example: Example) -> Iterator[_Turn]:
    edges = np.flatnonzero(np.diff(example.supervised, prepend=False, append=False)).tolist()
    for start, answer_start, end in zip([0, *edges[1::2]], edges[::2], edges[1::2], strict=False):
        yield _Turn(start, answer_start, end)
