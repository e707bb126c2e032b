"""The generation engine, for every model that takes flat rows."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import to_device
from ft.engine.core.tolerances import tolerance
from ft.engine.device.graphs import BucketedGraphs
from ft.engine.device.recorded import RecordedSteps
from ft.engine.generation.cache import Cache
from ft.engine.generation.next_token import Draw
from ft.engine.generation.prefixes import SCRATCH_SLOT, Node
from ft.engine.generation.requests import Engine, Handle, Sampling
from ft.engine.generation.states import LaneStates
from ft.engine.model.model import Model
from ft.engine.model.score import flat_logits
from ft.kernels.cached_attention import Layout

_LEAST_IDLE_NODES = 8
# Forced tokens for each row, on average, from which a pass over them is faster than steps that are replayed as graphs,
# or that update recurrent states in place.
_FORCED_FOR_A_PASS = 3


@dataclass(frozen=True)
class Room:
    """What an engine can hold."""

    lanes: int  # rows that are sampled at once
    slots: int  # tokens in the cache
    longest: int  # tokens in one row, with its completion


@dataclass(frozen=True)
class _Row:
    handle: Handle
    prompt: Node
    slots: np.ndarray  # for its completion

    @property
    def is_done(self) -> bool:
        return self.handle.is_finished or self.handle.drawn == self.handle.sampling.max_new_tokens


class CachedEngine(Engine):
    """The running rows are always the first lanes. A row gets all its slots when it joins, so it never has to give way.

    With `looks_ahead`, each step is queued before the last one's tokens are read, so the device does not wait for the
    host. A row that has ended then gets one more token, which is dropped. Under a constraint the last tokens are read
    before the next are drawn, so the masks are made while the layers run.
    """

    def __init__(self, model: Model, room: Room, *, looks_ahead: bool | None = None) -> None:
        self.model, self.room = model, room
        self.looks_ahead = model.device.type == "cuda" if looks_ahead is None else looks_ahead
        self._waiting: deque[Handle] = deque()
        self._running: list[_Row] = []
        self._pending: Draw | None = None
        self._served: dict[Handle, None] = {}  # in this step
        self.cache = Cache(model, room.slots, max(room.lanes, _LEAST_IDLE_NODES))
        self._states = LaneStates(room.lanes, self.cache.kernels)
        self._table = torch.full((room.lanes, room.longest), SCRATCH_SLOT, dtype=torch.int32, device=model.device)
        self._tokens, self._adapters = torch.zeros(2, room.lanes, dtype=torch.long, device=model.device)
        self._visible = room.longest
        has_shifts = model.tower.shifts_positions
        self._shifts = [torch.zeros_like(self._tokens)] if has_shifts else []  # from a row's places to its positions
        buckets = [min(room.lanes, 1 << power) for power in range((room.lanes - 1).bit_length() + 1)]
        self.graphs = BucketedGraphs(self.decode, buckets, [(0,)], [(0,)], enabled=False)
        self._recorded = (
            RecordedSteps(self.decode, room.lanes) if self.cache.kernels == "c" and model.is_dense else None
        )

    @torch.no_grad()
    def capture(self) -> str | None:
        """Captures decoding as CUDA graphs, or returns why it cannot. No row may be running."""
        positions = torch.zeros_like(self._tokens)
        self._tokens.fill_(1)
        (eager,) = self.decode(positions)  # it also makes the cache, which must not belong to a graph
        self.graphs.enabled = True
        self.graphs.warm_up(positions)
        for stored in self._states.stored.values():
            stored.zero_()
        problem, allowed = self.graphs.problem, tolerance("decoding graph", self.model.dtype)
        if not problem and not torch.allclose(self.graphs(positions)[0], eager, rtol=allowed, atol=allowed):
            problem = "a replay differs from an eager step"
        self.graphs.enabled = not problem
        return problem

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running or self._pending)

    def submit(self, handle: Handle) -> Handle:
        length = len(handle.request.prompt) + handle.sampling.max_new_tokens
        if not len(handle.request.prompt) or length > min(self.room.longest, self.room.slots):
            raise ValueError(f"a row of {length} tokens does not fit in {self.room}")
        self._waiting.append(handle)
        return handle

    def extend(self, handle: Handle, tokens: Sequence[int], sampling: Sampling | None = None) -> Handle:
        """The row goes before those that wait, because its keys stay only until their room is needed."""
        extended = self.submit(handle.continued(tokens, sampling))
        self._waiting.rotate(1)
        return extended

    @torch.no_grad()
    def step(self) -> list[Handle]:
        self._served = {}
        self._retire()
        draw = self._start(joining) if (joining := self._admit()) else self._go_on()
        self._deliver()
        self._pending = draw
        if not self.looks_ahead:
            self._deliver()
        self._retire()
        return list(self._served)

    def forget(self) -> None:
        """Empties the cache, as is needed once the weights have changed. No row may be running."""
        self.cache.tree.make_room(self.room.slots)

    def decode(self, positions: Tensor) -> tuple[Tensor]:
        """The logits after one new token in each of the first lanes."""
        rows = len(positions)
        attention = self.cache.attention(Layout(self._table[:rows, : self._visible], positions))
        positions = sum((shifts[:rows] for shifts in self._shifts), positions)
        inputs = self._tokens[None, :rows], positions[None], attention, self._states, None, self._adapters[:rows]
        return (flat_logits(self.model, *inputs),)

    def _admit(self) -> list[_Row]:
        """Each joining is a pass of its own, so rows wait until all of them, or a quarter of the lanes, can join."""
        free, rows = self.room.lanes - len(self._running), list[_Row]()
        if self._running and free < min(len(self._waiting), max(1, self.room.lanes // 4)):
            return rows
        while self._waiting and len(rows) < free:
            if not (handle := self._waiting[0]).is_cancelled:
                spare = handle.sampling.max_new_tokens
                if (node := self.cache.tree.place(handle.request.prompt, handle.request.adapter, spare)) is None:
                    break
                rows.append(_Row(handle, node, self.cache.tree.take(spare)))
            self._waiting.popleft()
        return rows

    def _start(self, rows: list[_Row]) -> Draw:
        first, prompts, device = len(self._running), [row.prompt for row in rows], self.model.device
        logits, lanes = self.cache.compute_prompts(prompts), slice(first, first + len(rows))
        table = np.zeros((len(rows), max(len(row.prompt) + len(row.slots) for row in rows)), np.int32)
        for line, row in zip(table, rows, strict=True):
            line[: len(row.prompt) + len(row.slots)] = np.concatenate([row.prompt.slots, row.slots])
        self._table[lanes, : table.shape[1]] = to_device(table, device)
        self._adapters[lanes] = to_device([node.adapter for node in prompts], device)
        for shifts in self._shifts:
            shifts[lanes] = to_device([self.model.tower.position_shift(x.handle.request.prompt) for x in rows], device)
        self._states.load(first, prompts)
        self._running += rows
        return self._draw(lanes, logits)

    def _go_on(self) -> Draw | None:
        forced = sum(row.handle.forced_tokens for row in self._running)
        has_quick_steps = self.graphs.enabled or self.model.has_mixers
        if forced and (not has_quick_steps or forced >= _FORCED_FOR_A_PASS * len(self._running)):
            counts = self._add_forced()
            if any(counts[row.handle] for row in self._running):
                return self._advance_by([1 + counts[row.handle] for row in self._running])
        return self._advance() if self._running else None

    def _add_forced(self) -> dict[Handle, int]:
        """Gives the rows their forced tokens, as far as one pass holds them. Returns how many each has got."""
        self._deliver()
        counts = {}
        room = self.cache.pass_tokens
        for handle in (row.handle for row in self._running):
            counts[handle] = handle.add_forced(room)
            room -= counts[handle]
            if counts[handle]:
                self._served[handle] = None
        self._retire()
        return counts

    def _advance(self) -> Draw:
        places = [len(row.prompt) + row.handle.drawn - 1 for row in self._running]
        self._visible = self.room.longest if self.graphs.enabled else max(places) + 1
        (logits,) = (self._recorded or self.graphs)(to_device(np.array(places), self.model.device))
        return self._draw(slice(len(places)), logits)

    def _advance_by(self, counts: list[int]) -> Draw:
        """One pass over each row's last so many tokens."""
        device = self.model.device
        lanes = slice(len(counts))
        tokens, ends = [], []
        for row, count in zip(self._running, counts, strict=True):
            row.handle.drawn += count - 1
            tokens.append(np.array(row.handle.completion.tokens[-count:]))
            ends.append(len(row.prompt) + row.handle.drawn)
        places = np.concatenate([np.arange(end - count, end) for count, end in zip(counts, ends, strict=True)])
        columns = np.stack([np.concatenate(tokens), places, np.repeat(np.arange(len(counts)), counts)])
        ids, at, owners = to_device(columns, device, torch.long)
        attention = self.cache.attention(Layout(self._table[lanes], at, tuple(counts), tuple(ends), owners))
        positions = sum((shifts[owners] for shifts in self._shifts), at)
        lasts = to_device(np.cumsum(counts) - 1, device, torch.long)
        with self._states.extended(tokens, device, self.model.route.scan) as recurrence:
            inputs = ids[None], positions[None], attention, recurrence, lasts, self._adapters[owners]
            logits = flat_logits(self.model, *inputs)
        return self._draw(lanes, logits)

    def _draw(self, lanes: slice, logits: Tensor) -> Draw:
        handles = [row.handle for row in self._running[lanes]]
        if any(handle.cursor for handle in handles):
            self._deliver()
        return Draw(handles, logits, self._tokens[lanes], self.cache.kernels)

    def _deliver(self) -> None:
        if draw := self._pending:
            self._pending = None
            self._served |= dict.fromkeys(draw.deliver())

    def _retire(self) -> None:
        """Frees the rows that are done, and moves the last rows into their lanes."""
        rows = self._running
        if not (done := [lane for lane, row in enumerate(rows) if row.is_done]):
            return
        for lane in done:
            self._free(rows[lane], lane)
        count = len(rows) - len(done)
        holes = [lane for lane in done if lane < count]
        movers = dict(zip(holes, sorted(set(range(count, len(rows))) - set(done)), strict=True))
        if movers:
            targets, sources = to_device([holes, list(movers.values())], self.model.device)
            for stored in (self._table, self._tokens, self._adapters, *self._shifts, *self._states.stored.values()):
                stored[targets] = stored[sources]
        self._table[count : len(rows), 0] = SCRATCH_SLOT
        self._running = [rows[movers.get(lane, lane)] for lane in range(count)]

    def _free(self, row: _Row, lane: int) -> None:
        tree, handle, tokens = self.cache.tree, row.handle, row.handle.completion.tokens
        computed = handle.drawn - 1
        kept = computed if handle.request.may_go_on and computed <= len(tokens) else 0
        if kept:
            node = tree.add(row.prompt, np.array(tokens[:kept], np.int32), row.slots[:kept])
            node.is_computed, node.states = True, self._states.of_lane(lane)
            tree.hold(node)
            tree.release(node)
        tree.give_back(row.slots[kept:])
        tree.release(row.prompt)
