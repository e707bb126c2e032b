"""Answers Python's calls as a CUDA build of PyTorch would: devices, moves, and autocast's rules."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tests.gpu.device import call_site
from tests.gpu.memory import (
    CUDA,
    Place,
    is_on_device,
    map_tensors,
    mark,
    place_named,
    place_of,
    place_of_result,
    storage_id,
    tensors_in,
)

_ON_THE_DEVICE = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_FROM_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__float__}
# CUDA's autocast runs these in float32, and the CPU's does not.
_WIDENED_NAMES = (
    *("softmax", "log_softmax", "logsumexp", "softplus", "sum", "cumsum", "prod", "cumprod", "norm", "layer_norm"),
    *("group_norm", "exp", "expm1", "log", "log1p", "log2", "pow", "__pow__", "rsqrt", "reciprocal", "nll_loss"),
)
_WIDENED = {getattr(owner, name) for owner in (torch, Tensor, F) for name in _WIDENED_NAMES if hasattr(owner, name)}


class Functions(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self._special = {
            Tensor.to: self._to,
            Tensor.cpu: lambda tensor: self._move(tensor, Place.HOST),
            Tensor.cuda: lambda tensor, device=None, non_blocking=False: self._to(tensor, CUDA, None, non_blocking),
            Tensor.type_as: self._to,
            Tensor.pin_memory: Tensor.clone,
            torch.histc: _histc,
            F.scaled_dot_product_attention: self._attention,
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _ON_THE_DEVICE and is_on_device(args[0]):
            return _ON_THE_DEVICE[func]
        if getattr(func, "__name__", "") in ("__get__", "__set__"):
            return func(*args)
        if isinstance(func, torch._ops.OpOverload):  # from a dispatch mode, whose arguments name the true device
            return func(*args, **kwargs)
        if func in self._special:
            return self._special[func](*args, **kwargs)
        if func in _FROM_DATA:
            return self._from_data(func, args, kwargs)
        if func in _READS:
            self._check_read(func, args[0])
        if func in _WIDENED and torch.is_autocast_enabled("cpu") and is_on_device(args[0]) and not kwargs.get("dtype"):
            args = map_tensors(_widened, args)
            kwargs = map_tensors(_widened, kwargs)
        inputs = tensors_in((args, kwargs))
        if kwargs.get("device") is None and inputs:
            return _settled(func(*args, **kwargs), inputs)
        place = Place.HOST if kwargs.get("device") is None else place_named(kwargs["device"])
        with self.device.placing(place):
            return func(*args, **kwargs | ({"device": "cpu"} if place is Place.DEVICE else {}))

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            return self._move(tensor, place_of(args[0]), args[0].dtype, copy=copy)
        args = [CUDA if type(each) is int else each for each in args]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type == "meta" or tensor.is_meta:
            return Tensor.to(tensor, *args, copy=copy, **kwargs)
        return self._move(tensor, place_named(device), dtype, non_blocking=non_blocking, copy=copy)

    def _move(self, tensor, place, dtype=None, *, non_blocking=False, copy=False):
        crosses = {place_of(tensor), place} == {Place.HOST, Place.DEVICE}
        with self.device.placing(place):
            moved = Tensor.to(tensor, dtype or tensor.dtype, copy=copy or crosses)
        if crosses and (not non_blocking or self.device.graph):
            self.device.wait("an upload" if place is Place.DEVICE else "a download")
        elif crosses and place is Place.HOST:
            self.device.downloads.append(moved.untyped_storage())
        return moved if place is Place.EITHER else mark(moved, place)

    def _from_data(self, func, args, kwargs):
        """A tensor of Python's numbers is made on the host, and uploaded."""
        made = func(*args, **{name: value for name, value in kwargs.items() if name != "device"})
        if kwargs.get("device") is not None:
            return self._to(made, kwargs["device"])
        return self._move(made, place_of(args[0])) if func is Tensor.new_tensor else made

    def _check_read(self, func, tensor):
        if any(storage_id(tensor) == storage._cdata for storage in self.device.downloads):
            self.device.fail("a download is read before the host has waited for it")
        if is_on_device(tensor) and func in (Tensor.numpy, Tensor.__array__):
            self.device.fail("device mismatch: NumPy got a tensor of the device")
        if is_on_device(tensor) and func is Tensor.tolist:
            self.device.wait("tolist")

    def _attention(self, *args, **kwargs):
        backends = torch.backends.cuda
        is_free_to_choose = backends.cudnn_sdp_enabled() and backends.math_sdp_enabled()
        if is_free_to_choose and any(map(is_on_device, tensors_in((args, kwargs)))):
            self.device.unpicked_cudnn.append(call_site())
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # those that a CPU has
            return F.scaled_dot_product_attention(*args, **kwargs)


def _settled(result, inputs):
    """What a function made from nothing lies where its inputs do."""
    for tensor in tensors_in(result):
        if place_of(tensor) is Place.EITHER:
            mark(tensor, place_of_result(inputs))
    return result


def _widened(tensor):
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _histc(tensor, *args, **kwargs):
    """CUDA's takes integers too."""
    return torch.histc(tensor.float(), *args, **kwargs).to(tensor.dtype)
