"""Watches PyTorch's operations, also those of a backward pass: where they run, and whether the host must wait."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.device import call_site
from tests.gpu.memory import Place, mark, place_of, place_of_result, spoil, storage_id, tensors_in
from tests.gpu.streams import note_copy, note_operation

# The host needs their value, or the size of their result.
_READ_BY_THE_HOST = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_ANY_DEVICES = {"set_", "is_same_size", "_has_compatible_shallow_copy_type"}
_PRODUCTS = {"mm", "addmm", "addmm_"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def _product(function, *args, **kwargs):
    """A card reads only a matrix's own columns, where a CPU with AMX also reads those beside them."""
    *added, left, right = args
    return function(*added, left.contiguous(), right, **kwargs)


class Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        name = func.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        source = place_of_result(inputs)
        if source is Place.DEVICE:
            self._check(name, args, kwargs, inputs)
        if self.device.graph:
            self.device.graph.will_use(inputs)
        function = partial(_product, func) if name in _PRODUCTS and source is Place.DEVICE else func
        result = function(*args, **kwargs)
        place = self.device.destination or source
        known = set(map(storage_id, inputs))
        new = [tensor for tensor in tensors_in(result) if storage_id(tensor) not in known]
        for tensor in tensors_in(result):
            if storage_id(tensor) not in known or place_of(tensor) is Place.EITHER:
                mark(tensor, place)
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if place is Place.HOST or not (new or writes) or any(tensor.is_meta for tensor in new):
            return result
        if name == "copy_" and {place_of(args[0]), place_of(args[1])} == {Place.HOST, Place.DEVICE}:
            self._note_transfer(*args[:2])
        else:
            note_operation(self.device, [*inputs, *new])
        if name not in _ALLOCATIONS:
            self.device.launched(name, function, args, kwargs, result)
            return result
        spoil(result)
        if self.device.graph:
            self.device.graph.allocated(result)
        return result

    def _note_transfer(self, target, source):
        note_copy(self.device, target, source)
        if place_of(target) is Place.HOST and target.untyped_storage().data_ptr() in self.device.pinned:
            self.device.downloads.append(target.untyped_storage())

    def _check(self, name, args, kwargs, inputs):
        on_host = [tensor for tensor in inputs if place_of(tensor) is Place.HOST]
        if name in _READ_BY_THE_HOST:
            self.device.wait(name)
        if name == "repeat_interleave" and kwargs.get("output_size") is None:
            self.device.wait("repeat_interleave without output_size")
        if name in ("index_add", "index_add_") and len(args[2].unique()) < len(args[2]):
            self.device.unordered_sums.append(call_site())
        if name == "copy_":
            is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            if on_host and (is_blocking or self.device.graph):
                self.device.wait("a copy between host and device")
        elif name in _INDEXING:
            self._check_indexing(args[0], tensors_in(args[1]), tensors_in(args[2:]))
        elif name not in _TAKE_ANY_DEVICES and any(tensor.ndim for tensor in on_host):
            self.device.fail(f"device mismatch: {name} got tensors of the host and of the device")

    def _check_indexing(self, target, indices, values):
        host_values = [tensor for tensor in values if place_of(tensor) is Place.HOST]
        if place_of(target) is Place.HOST or any(tensor.ndim for tensor in host_values):
            self.device.fail("device mismatch: indexing got tensors of the host and of the device")
        if any(place_of(index) is Place.HOST for index in indices):
            self.device.wait("an index from the host")
        has_mask = any(index.dtype == torch.bool for index in indices)
        is_masked_fill = has_mask and len(indices) == 1 and host_values
        if (has_mask or host_values) and not is_masked_fill:
            self.device.wait("indexing with a mask" if has_mask else "storing a number at indices")
