"""Keeps every process in every pass, which gathering weights and sending tokens to experts both need."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.process_group import ProcessGroup
from ft.engine.data.pack import micro_batches
from ft.engine.model.model import Model
from ft.engine.model.score import score

T = TypeVar("T")


class _Pass(IntEnum):
    NONE = 0
    PLAIN = 1
    REFERENCE = 2
    LEARNING = 3


class Lockstep:
    """Each pass is announced, and a rank that has run out of rows joins it with a dummy row whose loss is multiplied
    by 0. A pass runs inside `root`, if there is one."""

    def __init__(self, process_group: ProcessGroup, model: Model, root: Callable[..., Any] | None) -> None:
        self._process_group, self._model, self._root = process_group, model, root
        self._is_inside = self._is_filling = False
        own_forward = model.network.forward  # which transformers' `generate` calls
        model.network.forward = wraps(own_forward)(lambda *args, **kw: self.run(lambda: own_forward(*args, **kw)))

    def run(self, forward: Callable[[], T]) -> T:
        if self._is_inside:
            return forward()
        if not self._is_filling:
            plain = _Pass.REFERENCE if self._model.is_reference else _Pass.PLAIN
            self._announce(_Pass.LEARNING if torch.is_grad_enabled() else plain)
        self._is_inside = True
        try:
            return self._root(forward) if self._root else forward()
        finally:
            self._is_inside = False

    def finish_passes(self) -> None:
        while kind := self._announce(_Pass.NONE):
            filler = Step.of([Example.of(np.zeros(1, dtype=np.int32), [0])])
            with ExitStack() as inside:
                self._is_filling = True
                inside.callback(setattr, self, "_is_filling", False)
                inside.enter_context(torch.set_grad_enabled(kind == _Pass.LEARNING))
                if kind == _Pass.REFERENCE:  # the others use this process's weights too
                    inside.enter_context(self._model.as_reference())
                log_probs = score(self._model, next(micro_batches(filler, self._model.route)))
                if kind == _Pass.LEARNING:
                    (log_probs.sum() * 0).backward()

    def _announce(self, kind: _Pass) -> int:
        wanted = torch.tensor(int(kind))
        dist.all_reduce(wanted, dist.ReduceOp.MAX, group=self._process_group.cpu_group)
        return int(wanted)
