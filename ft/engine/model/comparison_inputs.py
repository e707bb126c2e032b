"""Inputs on which a fault of a fast path shows: rows, windows that are shorter than they, and each pick forced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ft.backends.attention import BACKENDS
from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.plan import Route
from ft.engine.model.model import Model

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")


class Sizes(NamedTuple):
    """In tokens: one row alone, and two that share a prefix."""

    alone: int
    prefix: int
    endings: tuple[int, int]
    window: int  # shorter than the rows, so that a window which is ignored shows


SHORT = Sizes(7, 9, (6, 3), 5)  # a leak fades with distance
LONG = Sizes(301, 419, (450, 333), 150)  # a GPU's kernels cut these into many blocks, and split some among programs


def sizes_for(model: Model) -> tuple[Sizes, ...]:
    """Long rows would take a CPU minutes, and running out of memory in a shared pass would end the run."""
    context = getattr(model.network.config.get_text_config(), "max_position_embeddings", None)
    holds_them = context is None or context >= LONG.prefix + max(LONG.endings)
    is_affordable = model.device.type == "cuda" and not model.parallelism.shares_passes
    return (SHORT, LONG) if is_affordable and holds_them else (SHORT,)


def short_rows(model: Model) -> Step:
    return rows_of(model, SHORT)


def rows_of(model: Model, sizes: Sizes, seed: int = 0, *, two_attachments: bool = True) -> Step:
    """If the model takes attachments, the first row has one, and with `two_attachments` so has the prefix."""
    random = np.random.RandomState(seed)
    vocabulary = model.network.config.get_text_config().vocab_size
    lengths = sizes.alone, sizes.prefix, *sizes.endings
    first, prefix, *endings = (random.randint(vocabulary // 20, vocabulary // 2, length) for length in lengths)
    rows = [first, *(np.concatenate([prefix, ending]) for ending in endings)]
    for index in range(len(rows) if two_attachments else 1):
        rows[index] = model.tower.media.with_sample(rows[index], min(index, 1))
    return Step.of(Example(row.astype(np.int32, copy=False), (row >= 0) & (np.arange(len(row)) > 0)) for row in rows)


def with_each_pick(route: Route) -> list[Route]:
    """Returns a route for each pick that forces it on any rows. cuDNN gets one row at a time."""
    routes: list[Route] = []
    for pick in route.picks.values():
        forced = replace(route, picks=dict.fromkeys(route.picks, pick))
        if BACKENDS[pick["backend"]].equal_rows_only:
            forced = replace(forced, packing="padding_free", micro_batch_tokens=1)
        routes += [forced] * (forced not in routes)
    return routes or [route]


@contextmanager
def shrunk_windows(model: Model, sizes: Sizes = SHORT) -> Iterator[None]:
    with ExitStack() as undo:
        for holder in (model.network.config.get_text_config(), *model.network.modules()):
            for name in _WINDOW_SETTINGS:
                if isinstance(window := vars(holder).get(name), int) and window > sizes.window:
                    undo.callback(setattr, holder, name, window)
                    setattr(holder, name, sizes.window)
        yield
