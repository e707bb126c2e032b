"""Graphs. Like a real graph, this one runs no Python, and knows memory only by its address."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.gpu.device import as_a_kernel, unobserved
from tests.gpu.memory import Place, map_tensors, place_of, storage_id, tensors_in
from tests.gpu.streams import Stream

_CUBLAS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_POOLED_STREAMS = 32  # PyTorch hands out the same ones again and again


class Graph:
    def __init__(self, device):
        self.device = device
        self.stream = None
        self._calls = []
        self._own = {}  # a tensor of each storage that the capture made
        self._borrowed = {}  # weak references to all other storages
        self._before = []  # those storages' bytes as the capture found them
        self._workspace = None

    def allocated(self, tensor):
        self._own.setdefault(storage_id(tensor), tensor.data)

    def will_use(self, tensors):
        """Notes the memory that was there before the capture. Call it before an operation writes there."""
        for tensor in tensors:
            key = storage_id(tensor)
            if key not in self._own and key not in self._borrowed and place_of(tensor) is not Place.HOST:
                storage = tensor.untyped_storage()
                self._borrowed[key] = StorageWeakRef(storage)
                with unobserved():
                    self._before.append((storage, storage.clone()))

    def record(self, name, function, args, kwargs, result):
        with unobserved():
            for tensor in tensors_in(result):
                if storage_id(tensor) not in self._borrowed:
                    self.allocated(tensor)
            self._calls.append((name, function, *map_tensors(_by_address, (args, kwargs, tensors_in(result)))))
        if name in _CUBLAS:
            self._workspace = self.device.workspaces.setdefault(
                self.stream.cuda_stream, SimpleNamespace(is_freed=False)
            )

    def end_capture(self):
        """A real capture computes nothing, so all that this one wrote is taken back."""
        with unobserved():
            for storage, values in self._before:
                storage.copy_(values)
            for tensor in self._own.values():
                if tensor.is_floating_point() and place_of(tensor) is Place.DEVICE:
                    tensor.fill_(torch.nan)
        self._before.clear()

    def replay(self):
        if self._workspace and self._workspace.is_freed:
            self.device.fail("stale graph: its cuBLAS workspace was freed with another graph of its stream")
        if any(reference.expired() for reference in self._borrowed.values()):
            self.device.fail("stale graph: it reads a tensor that has been freed")
        self.device.replayed(call[0] for call in self._calls)
        with as_a_kernel():
            for _, function, args, kwargs, results in self._calls:
                for kept, new in zip(results, tensors_in(function(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

    def __del__(self):
        """From torch 2.13, destroying a graph frees the cuBLAS workspace of the stream that it was captured on."""
        if self.stream and (workspace := self.device.workspaces.pop(self.stream.cuda_stream, None)):
            workspace.is_freed = True


def _by_address(tensor):
    """The same memory, without keeping it alive. A scalar of the host is passed by value."""
    if place_of(tensor) is Place.HOST:
        return tensor.detach().clone()
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.requires_grad_(tensor.requires_grad)  # some twins ask


def cuda_functions(device):
    """What takes the place of `torch.cuda`'s functions for streams and graphs."""
    device.stream = device.main_stream = Stream(device, 0)
    made = []

    def new_stream(index=None):
        made.append(Stream(device, 1 + len(made) % _POOLED_STREAMS))
        return made[-1]

    @contextmanager
    def on_stream(stream):
        before = device.stream
        device.stream = stream
        try:
            yield
        finally:
            device.stream = before

    @contextmanager
    def capturing(graph, pool, stream, capture_error_mode):
        graph.stream = stream
        device.graph = graph
        device.activity.captures += 1
        try:
            yield
        finally:
            device.graph = None
            graph.end_capture()

    return {
        "Stream": new_stream,
        "stream": on_stream,
        "current_stream": lambda index=None: device.stream,
        "CUDAGraph": lambda: Graph(device),
        "graph": capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: bool(device.graph),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
    }
