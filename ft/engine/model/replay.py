"""Replays the layers of a pass as CUDA graphs. The head stays outside, so it runs only where it is supervised."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ft.backends.attention import BACKENDS, TUNED
from ft.engine.attention.picks import Pick, pick_for
from ft.engine.attention.segments import StaticAttention
from ft.engine.attention.tables import Layout, Tables
from ft.engine.core.batch import Batch, Segments, to_device
from ft.engine.core.tolerances import tolerance
from ft.engine.data.pack import micro_batches
from ft.engine.device.graphs import Capture, Outputs
from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.model.comparison_inputs import short_rows, with_each_pick
from ft.engine.model.model import Model
from ft.engine.model.score import flat_states, score
from ft.engine.recurrence.lanes import static_table
from ft.errors import brief

_PLAIN_LAYOUT = Layout(Pick(TUNED))


class _Shape(NamedTuple):
    """What must be the same for two passes to share a graph."""

    tokens: int
    layout: Layout
    learns: bool  # else it is the reference's pass
    chunk_values: int  # the size of the scan's table

    @property
    def kernels(self) -> object:
        """Identifies the kernels to warm up before a capture. cuDNN builds one for each size."""
        return self.layout if BACKENDS[self.layout.pick.backend].equal_rows_only else self.layout.pick, self.learns


@dataclass(frozen=True)
class _Graphs:
    table: Tensor  # token ids, positions, reach, the scan's table and offsets, end to end
    forward: Callable[[], None]
    backward: Callable[[], None] = lambda: None
    used: Collection[Tensor] = ()


class ReplayedPass:
    """Captures each shape of pass on first use, and replays it. The graphs share one memory pool and one buffer for
    hidden states and their gradient, so a pass's backward graph must run before the next pass."""

    on_failure: Callable[[str], None] = staticmethod(lambda problem: None)  # called if a later capture fails

    def __init__(self, model: Model) -> None:
        assert model.flat is not None
        self.model = model
        self.flat = model.flat
        self._capture = Capture()
        self._graphs: dict[_Shape, _Graphs] = {}
        self._warmed_up: set[object] = set()
        self._states = torch.empty(0)
        self._largest = 0

    def start(self, largest: int) -> str | None:
        """Turns replay on for passes of up to `largest` tokens, or returns why it cannot be used."""
        model, self._largest = self.model, largest
        try:
            problem = self._difference()
        except Exception as error:  # any fault of a fast path is a reason to go without it
            problem = brief(error)
        model.module.zero_grad(set_to_none=True)
        model.replay = None if problem else self
        if problem:
            self.drop_graphs()
        return problem

    def __call__(self, batch: Batch, places: Tensor) -> Tensor | None:
        """The last hidden states at these places. None if the pass is to be made eagerly."""
        if not (torch.is_grad_enabled() or self.model.is_reference):
            return None
        try:
            return self._replay(batch, places)
        except Exception as error:  # any fault of a fast path is a reason to go without it
            if is_out_of_memory(error):
                raise
            problem = brief(error)
        self.model.replay = None
        self.drop_graphs()
        self.on_failure(problem)
        return None

    def _replay(self, batch: Batch, places: Tensor) -> Tensor:
        segments, route = batch.segments, self.model.route
        assert segments is not None
        layout = Layout.of(segments, pick_for(segments, TUNED, route.picks))
        chunks = self._chunks(segments)
        shape = _Shape(batch.computed_tokens, layout, torch.is_grad_enabled(), len(chunks))
        by_token = batch.input_ids[0].numpy(), batch.position_ids[0].numpy(), segments.reach
        table = to_device(np.concatenate([*by_token, chunks, layout.offsets(segments)]), self.model.device, torch.long)
        graphs = self._graphs.get(shape) or self._add(shape, table)
        graphs.table.copy_(table)
        graphs.forward()
        states = self._states.index_select(0, places)

        def backward(grad: Tensor) -> None:
            # Rows that share a prefix share places, which `index_add_` would sum in no fixed order.
            self._states[: shape.tokens].zero_().index_put_((places,), grad, accumulate=True)
            self.flat.mark_used(graphs.used)
            graphs.backward()

        return _Replayed.apply(states.requires_grad_(), backward) if shape.learns else states

    def _chunks(self, segments: Segments) -> np.ndarray:
        return static_table(segments) if self.model.has_scans else np.zeros(0, np.int64)

    def _add(self, shape: _Shape, table: Tensor) -> _Graphs:
        if shape.kernels not in self._warmed_up or shape.tokens > self._largest:
            self.drop_graphs()  # a rehearsal needs the memory that the graphs hold
            self._largest = max(self._largest, shape.tokens)
            self._warm_up(shape, table)
        if shape.learns and not any(each.learns for each in self._graphs):
            # The largest pass goes first, so that the others fit in its memory.
            chunk_values = len(self._chunks(Segments((self._largest,), (-1,))))
            largest = _Shape(self._largest, _PLAIN_LAYOUT, learns=True, chunk_values=chunk_values)
            self._graphs[largest] = self._captured(largest, table.new_zeros(3 * self._largest + chunk_values + 1))
        if shape not in self._graphs:
            self._graphs[shape] = self._captured(shape, table.clone())
        return self._graphs[shape]

    def _warm_up(self, shape: _Shape, table: Tensor) -> None:
        """Runs the pass eagerly, leaving the gradients and the random state as they were."""

        def warm_up() -> None:
            for each in {shape, shape._replace(layout=_PLAIN_LAYOUT)}:
                states = self._pass(each, table)
                if shape.learns:
                    states.backward(torch.zeros_like(states))
            self._states = states.new_zeros(self._largest, states.shape[1])

        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._with_gradients_in_place(lambda: self._capture.warm_up(warm_up))
        self._warmed_up.add(shape.kernels)

    def _captured(self, shape: _Shape, table: Tensor) -> _Graphs:
        buffer = self._states[: shape.tokens]

        def forward() -> Outputs:
            states = self._pass(shape, table)
            buffer.copy_(states.detach())
            return (states,)

        def backward() -> Outputs:
            states.backward(buffer)
            return (buffer,)

        (states,), replay = self._capture(forward)
        if not shape.learns:
            return _Graphs(table, replay)
        buffer.zero_()
        (_, replay_backward), used = self._with_gradients_in_place(lambda: self._capture(backward))
        return _Graphs(table, replay, replay_backward, used)

    def _pass(self, shape: _Shape, table: Tensor) -> Tensor:
        input_ids, positions, reach = table[: 3 * shape.tokens].view(3, -1)
        chunks, offsets = table[3 * shape.tokens :].tensor_split([shape.chunk_values])
        attention = StaticAttention(Tables(shape.layout, reach, positions, offsets))
        return flat_states(self.model, input_ids[None], positions[None], attention, chunks)

    def _with_gradients_in_place(self, work: Callable[[], Any]) -> tuple[Any, frozenset[Tensor]]:
        """Runs `work` with every `grad` in the flat buffer. Also returns the weights that it used."""
        flat, before = self.flat, set(self.flat.used)
        flat.mark_used(flat.starts)
        flat.used.clear()
        try:
            return work(), frozenset(flat.used)
        finally:
            flat.used.update(before)

    def drop_graphs(self) -> None:
        """Frees their memory. Each is captured again when its shape next comes."""
        self._graphs.clear()
        self._capture = Capture()
        free_memory(self.model.device)

    def _difference(self) -> str | None:
        """Compares a replay with an eager pass, for ft's attention and for each library that was picked."""
        route = self.model.route
        whole = replace(route, micro_batch_tokens=1024)
        libraries = [each for each in with_each_pick(whole) if {x["backend"] for x in each.picks.values()} - {TUNED}]
        try:
            for each in (whole, *(replace(library, share_prefixes=False) for library in libraries)):
                self.model.resize(each)
                if not self._matches(next(micro_batches(short_rows(self.model), each))):
                    return "a replay differs from an eager pass"
        finally:
            self.model.resize(route)
        return None

    def _matches(self, batch: Batch) -> bool:
        """Forward and backward, on other tokens than were captured."""
        eager = self._figures(batch, None)
        self._figures(replace(batch, input_ids=batch.input_ids + 1), self._replay)
        replayed = self._figures(batch, self._replay)
        # A replay draws other dropout masks than an eager pass does.
        allowed = tolerance("training graph", self.model.dtype) + 0.5 * self.model.has_dropout
        return all((own - true).norm() <= allowed * true.norm() for own, true in zip(replayed, eager, strict=True))

    def _figures(self, batch: Batch, replay: Callable[[Batch, Tensor], Tensor] | None) -> tuple[Tensor, Tensor]:
        """The log-probabilities, and the norm of each gradient."""
        model = self.model
        model.replay = replay
        model.clear_gradients()
        with model.adapter_dropout():
            torch.manual_seed(0)
            log_probs = score(model, batch)
            (log_probs.sum() / 8).backward()
        norms = [weight.grad.norm() for weight in model.trainable.values() if weight.grad is not None]
        return log_probs.detach(), torch.stack(norms)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, backward: Callable[[Tensor], None]) -> Tensor:
        ctx.backward_pass = backward
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.backward_pass(grad)
        return None, None
