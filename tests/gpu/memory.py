"""Where a tensor lies. The stand-in's memory is the host's, so each storage carries a mark."""

from enum import Enum

import torch
from torch import Tensor

CUDA = torch.device("cuda", 0)


class Place(Enum):
    HOST = "cpu"
    DEVICE = "cuda"
    EITHER = "either"  # made inside a function of PyTorch's, which saw the true device; it fits both


def _has_storage(tensor):
    return not tensor.is_meta and torch._C._has_storage(tensor) and not torch._C._functorch.is_batchedtensor(tensor)


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", Place.HOST) if _has_storage(tensor) else Place.EITHER


def is_on_device(value):
    return isinstance(value, Tensor) and place_of(value) is Place.DEVICE


class Allocated:
    """Counts the bytes on the device. Each storage there holds one of these, which goes when it does."""

    now = peak = 0

    def __init__(self, count):
        self.count = count
        Allocated.now += count
        Allocated.peak = max(Allocated.peak, Allocated.now)

    def __del__(self):
        type(self).now -= self.count


def mark(tensor, place):
    if _has_storage(tensor):
        storage = tensor.untyped_storage()
        if place is not Place.DEVICE:
            vars(storage).pop("allocated", None)
        elif not hasattr(storage, "allocated"):
            storage.allocated = Allocated(storage.nbytes())
        storage.place = place
    return tensor


def storage_id(tensor):
    return tensor.untyped_storage()._cdata if _has_storage(tensor) else None


def place_named(device):
    """The place for a `device` argument. None for `meta`."""
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return None if kind == "meta" else Place(kind)


def place_of_result(inputs):
    """A result lies on the device if any input does. A scalar of the host goes with anything."""
    places = [place_of(tensor) for tensor in inputs]
    if Place.DEVICE in places:
        return Place.DEVICE
    if any(place is Place.HOST and tensor.ndim for tensor, place in zip(inputs, places, strict=True)):
        return Place.HOST
    return Place.HOST if places and Place.EITHER not in places else Place.EITHER


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, part) for key, part in value.items()}
    if isinstance(value, tuple | list) and tensors_in(value):
        parts = [map_tensors(function, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else parts if isinstance(value, list) else tuple(parts)
    return value


def spoil(tensor):
    """Fills memory that holds nothing yet with values that show if they are read."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)
