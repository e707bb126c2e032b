"""Inputs on which a fault of a fast path shows: short rows, and windows that are shorter still."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.model.model import Model

_WINDOW = 5  # shorter than the rows, so that a window which is ignored shows
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")


def short_rows(model: Model, *, two_attachments: bool = True) -> Step:
    """One row alone, then two that share a prefix. They are short, because a leak fades with distance.

    If the model takes attachments, the first has one, and with `two_attachments` so has the prefix.
    """
    random, vocabulary = np.random.RandomState(0), model.network.config.get_text_config().vocab_size
    first, prefix, left, right = (random.randint(vocabulary // 20, vocabulary // 2, size) for size in (7, 9, 6, 3))
    rows = [first, np.concatenate([prefix, left]), np.concatenate([prefix, right])]
    rows = [
        model.tower.media.with_sample(row, min(at, 1)) if two_attachments or not at else row
        for at, row in enumerate(rows)
    ]
    return Step.of(Example(row.astype(np.int32, copy=False), (row >= 0) & (np.arange(len(row)) > 0)) for row in rows)


@contextmanager
def shrunk_windows(model: Model) -> Iterator[None]:
    with ExitStack() as undo:
        for holder in (model.network.config.get_text_config(), *model.network.modules()):
            for name in _WINDOW_SETTINGS:
                if isinstance(window := vars(holder).get(name), int) and window > _WINDOW:
                    undo.callback(setattr, holder, name, window)
                    setattr(holder, name, _WINDOW)
        yield
