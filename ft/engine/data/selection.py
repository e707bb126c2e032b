"""Which of a source's records its slice and its `sample` take."""

import heapq
import random
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import count, repeat

from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import Record
from ft.errors import UserError
from ft.recipes.split import Split


class Selection:
    """Numbers the records of all inputs in turn, so `taken` is called once for each input, in order."""

    def __init__(self, inputs: list[Input], wanted: frozenset[str]) -> None:
        source = inputs[0].source
        is_sliced_already = inputs[0].kind == "hub"
        split = Split() if is_sliced_already else Split.parse(source.split) or Split()
        self.takes_all = not (split.bounds or source.sample)
        total = sum(_count(each, wanted) for each in inputs) if split.needs_count or source.sample else sys.maxsize
        self._rows = split.rows(total)
        if total and not self._rows:
            raise UserError(source.path, f"`split: {split}` takes no row", "widen the slice")
        self._copies = _sampled(self._rows, source.sample) if source.sample and total else None
        self._numbers = count()

    def taken(self, records: Iterator[Record]) -> Iterator[Record]:
        for record, number in zip(records, self._numbers, strict=False):
            if number >= self._rows.stop:
                return
            if number in self._rows:
                yield from repeat(record, 1 if self._copies is None else self._copies[number])


def _count(each: Input, wanted: frozenset[str]) -> int:
    return len(each.dataset) if each.kind == "hub" else sum(1 for _ in each.records(wanted, lambda note: None))


def _sampled(rows: range, sample: float) -> Counter[int]:
    """How often each row is taken. It draws only with `random`, whose numbers Python promises never to change."""
    size = int(sample) if sample >= 1 else max(1, int(sample * len(rows)))
    whole, extra = divmod(size, len(rows))
    draw = random.Random(0).random
    copies = Counter(heapq.nsmallest(extra, rows, key=lambda _: draw()))
    copies.update(dict.fromkeys(rows, whole) if whole else {})
    return copies
