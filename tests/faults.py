"""Faults that a test process brings on itself."""

import os
import sys
import time
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from unittest.mock import patch

_watchers = []


@contextmanager
def before_each_change(folder, action):
    """Calls `action(needs_room)` before a file under `folder` is opened to write, and before a rename or a removal."""
    is_acting = False

    def watch(event, arguments):
        nonlocal is_acting
        writes = event == "open" and arguments[2] & os.O_CREAT
        changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
        path = str(arguments[0]) if writes or changes else ""
        if path.startswith(f"{folder}/") and not path.endswith(".lock") and not is_acting:
            is_acting = True
            try:
                action(bool(writes))
            finally:
                is_acting = False

    _install_the_hook()
    _watchers.append(watch)
    try:
        yield
    finally:
        _watchers.remove(watch)


@cache
def _install_the_hook():
    """An audit hook cannot be taken off again."""
    sys.addaudithook(lambda *event: _watchers and _watchers[0](*event))


def hang_in_step(number):
    _before_step(number, lambda: time.sleep(600))


def count_tokenizing():
    from ft.engine.data.build import SourceBuilder

    build = SourceBuilder.build

    def counted(*arguments):
        with Path("tokenized").open("a") as file:
            file.write("x")
        time.sleep(0.5)  # so that the other process comes while this one is at it
        build(*arguments)

    SourceBuilder.build = counted


def _before_step(number, action):
    from ft.engine.train.step import Stepper

    backward = Stepper.backward

    def acting(self, step, following=None):
        if step.number == number:
            action()
        return backward(self, step, following)

    Stepper.backward = acting


@contextmanager
def record_what_is_held():
    """Writes, at each save, the share of the weights and of the optimizer's state that this process holds."""
    from ft.engine.core.sharding import local
    from ft.engine.model.base import decoder_layers
    from ft.engine.model.streaming import streamed_by_layer
    from ft.engine.train.state import TrainingState

    is_finite, rank = TrainingState.is_finite, os.environ["RANK"]

    def share(tensors):
        held = sum(local(x).untyped_storage().nbytes() for x in tensors)
        return held / sum(x.numel() * x.element_size() for x in tensors)

    def recording(self):
        state = [x for own in self.wrapper.optimizer.state.values() for x in own.values() if x.ndim]
        shares = [share(list(self.model.module.parameters())), share(state)]
        if stream := self.model.stream:  # the adapter and the embeddings are whole, and the layers have a few slots
            frozen = chain(*streamed_by_layer(decoder_layers(self.model.network)))
            shares = [sum(x.nbytes for x in stream.shards) / sum(x.nbytes for x in frozen)]
        Path(f"held-{rank}").write_text(" ".join(map(str, shares)))
        return is_finite(self)

    with patch.object(TrainingState, "is_finite", recording):
        yield


@contextmanager
def every_adapter_is_large():
    with patch("ft.engine.plan.shares._LARGE_ADAPTER", 0), record_what_is_held():
        yield


@contextmanager
def choosing_other_experts_when_recomputed():
    """Rank 0's routers send every token to the first experts in a backward pass."""
    from torch.utils.module_tracker import ModuleTracker

    from ft.engine.parallel.expert import Exchange

    call, is_first = Exchange.__call__, os.environ["RANK"] == "0"

    def flipping(self, apply, x, chosen, weights):
        return call(self, apply, x, chosen * (not (is_first and ModuleTracker().is_bw)), weights)

    with patch.object(Exchange, "__call__", flipping):
        yield


def keeping_the_gradients_of_other_slices():
    """Under `context`, gradients do not find their way back to the other processes' tokens."""
    patch("ft.engine.parallel.exchange._AllToAll.backward", lambda ctx, grad: (grad, None, None, None)).start()
