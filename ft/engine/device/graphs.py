"""Replays a function as CUDA graphs, one for each of a few sizes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from ft.errors import brief

Outputs = tuple[Tensor, ...]
Axes = Sequence[tuple[int, ...]]


class Capture:
    """One owner's graphs. They share a memory pool, so their outputs must be copied out before the next replay.

    Destroying a graph frees the cuBLAS workspace of the stream that it was captured on, whose address the other graphs
    of that stream hold (pytorch#193402). So each owner has its own stream, and its graphs are destroyed together.
    """

    _living: ClassVar[WeakSet["Capture"]] = WeakSet()

    def __init__(self) -> None:
        taken = {other._stream_number for other in self._living}
        self._stream_number: int = next(number for number in count() if number not in taken)
        self._living.add(self)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm_up(self, call: Callable[[], object]) -> None:
        """Runs `call` eagerly. Libraries set themselves up on first use, which cannot be captured."""
        with self._on_own_stream():
            call()
            with _forbidding_syncs():  # a capture would fail there too, and less cleanly
                call()

    def __call__(self, call: Callable[[], Outputs]) -> tuple[Outputs, Callable[[], None]]:
        """Records `call`. Returns its outputs, and a function that runs the same work again on the same memory."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # Other threads, such as NCCL's, may go on using CUDA.
        with self._on_own_stream() as stream, torch.cuda.graph(graph, self._pool, stream, "thread_local"):
            outputs = call()
        return outputs, partial(self._replay, len(self._graphs) - 1)

    def _replay(self, index: int) -> None:
        self._graphs[index].replay()

    @contextmanager
    def _on_own_stream(self) -> Iterator[torch.cuda.Stream]:
        """Restores the current stream even if a capture fails."""
        stream = _stream(torch.cuda.current_device(), self._stream_number)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                yield stream
        finally:
            torch.cuda.current_stream().wait_stream(stream)


@cache
def _stream(device: int, number: int) -> torch.cuda.Stream:
    """Streams are used again, because PyTorch has only 32 and would in time hand out one that is taken."""
    return torch.cuda.Stream(device)


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it says that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@dataclass(frozen=True)
class _Graph:
    inputs: tuple[Tensor, ...]
    outputs: Outputs
    replay: Callable[[], None]


class BucketedGraphs:
    """Calls `function`, through a graph where there is one and eagerly elsewhere.

    `input_axes` and `output_axes` name, for each tensor, the axes that have the bucketed size: none for a constant,
    two for a square mask. Inputs are padded with zeros up to the smallest bucket that holds them.
    """

    def __init__(
        self,
        function: Callable[..., Outputs],
        buckets: Sequence[int],
        input_axes: Axes,
        output_axes: Axes,
        *,
        enabled: bool = True,
    ) -> None:
        self.function = function
        self.buckets = sorted(set(buckets))
        self.input_axes = input_axes
        self.output_axes = output_axes
        self.enabled = enabled
        self.problem: str | None = None
        self._graphs: dict[int, _Graph] = {}

    @torch.no_grad()
    def warm_up(self, *examples: Tensor) -> None:
        """Captures every bucket, on zeros of the examples' types and shapes. A failure is kept in `problem`."""
        self._graphs = {}
        if not self.enabled or not all(example.is_cuda for example in examples):
            return
        try:
            capture = Capture()
            for bucket in reversed(self.buckets):  # largest first, so that the others fit in its memory
                self._graphs[bucket] = self._captured(capture, examples, bucket)
        except Exception as error:
            self._graphs = {}
            self.problem = brief(error)

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Outputs:
        size = next(x.shape[axes[0]] for x, axes in zip(inputs, self.input_axes, strict=True) if axes)
        graph = self._graphs.get(self.bucket_for(size) or 0) if self.enabled else None
        windows = [_cut(x, axes, size) for x, axes in zip(graph.inputs, self.input_axes, strict=True)] if graph else []
        if graph is None or list(map(_kind, windows)) != list(map(_kind, inputs)):
            return self.function(*inputs)
        for buffer, window, x in zip(graph.inputs, windows, inputs, strict=True):
            if window.shape != buffer.shape:
                buffer.zero_()
            window.copy_(x)
        graph.replay()
        return tuple(_copied(_cut(x, axes, size)) for x, axes in zip(graph.outputs, self.output_axes, strict=True))

    def bucket_for(self, size: int) -> int | None:
        return next((bucket for bucket in self.buckets if bucket >= size), None)

    def _captured(self, capture: Capture, examples: Sequence[Tensor], bucket: int) -> _Graph:
        inputs = self._buffers(examples, bucket)
        capture.warm_up(lambda: self.function(*inputs))
        return _Graph(inputs, *capture(lambda: self.function(*inputs)))

    def _buffers(self, examples: Sequence[Tensor], bucket: int) -> tuple[Tensor, ...]:
        buffers = []
        for x, axes in zip(examples, self.input_axes, strict=True):
            shape = [bucket if axis in axes or axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]
            buffers.append(x.new_zeros(shape))
        return tuple(buffers)


def _cut(x: Tensor, axes: tuple[int, ...], size: int) -> Tensor:
    for axis in axes:
        x = x.narrow(axis, 0, size)
    return x


def _copied(x: Tensor) -> Tensor:
    """With the same strides, which `clone` would not keep if they are padded."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _kind(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.device
