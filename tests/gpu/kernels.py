"""The kernels that only a card has. A Triton function is its PyTorch twin as one launch, or runs in the interpreter."""

from dataclasses import replace
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ft.kernels import dispatch
from ft.kernels.cached_attention import Layout
from tests.engine.attention.stand_ins import varlen_attn
from tests.gpu import scans
from tests.gpu.device import as_a_kernel, unobserved
from tests.gpu.memory import Place, mark, place_of, tensors_in
from tests.gpu.streams import note_operation

_WITH_OWN_BACKWARD = ("group_norm", "scan_gates")


def install(device, patch, interpreted):
    """`interpreted` names the modules of `ft.kernels.triton` whose own kernels run, or is "all"."""
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch_kernel(executor, *args, **kwargs):
        _launch(device, executor.fn.__name__, partial(interpret, executor), *args, **kwargs)

    def module_for(name):
        package, _, module = name.rpartition(".")
        if package != "ft.kernels.triton" or interpreted == "all" or module in interpreted:
            return import_module(name)
        return _Twins(device, module)

    patch.setattr("torch.nn.attention.varlen.varlen_attn", _as_one_operation(device, "varlen", varlen_attn))
    if interpreted != "all" and "scan" not in interpreted:
        for name in ("scan_table", "scan_from"):
            twin = _as_one_operation(device, f"scan.{name}", getattr(scans, name))
            patch.setattr(f"ft.kernels.triton.scan.{name}", twin)
    patch.setattr(GridExecutor, "__call__", launch_kernel)
    patch.setattr(dispatch, "importlib", SimpleNamespace(import_module=module_for))


class _Twins:
    def __init__(self, device, module):
        self._device = device
        self._module = module

    def __getattr__(self, name):
        getattr(import_module(f"ft.kernels.triton.{self._module}"), name)  # a card would need it
        twin = getattr(import_module(f"ft.kernels.{self._module}"), name)
        name = f"{self._module}.{name}"

        def call(*args, **kwargs):
            # A twin keeps what it has worked out in the layout, where a replay would find it stale.
            args = [replace(each, kept={}) if isinstance(each, Layout) else each for each in args]
            return self._device.faulty.get(name, twin)(*args, **kwargs)

        if self._module in _WITH_OWN_BACKWARD:
            return _as_one_operation(self._device, name, call)
        return partial(_launch, self._device, name, call)


def _as_one_operation(device, name, function):
    """Makes a plain function one launch in each direction, as a kernel with its own backward pass is."""

    @wraps(function)
    def call(*args, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))
        others = [(isinstance(leaf, torch.Tensor), None if isinstance(leaf, torch.Tensor) else leaf) for leaf in leaves]

        def on_tensors(*tensors):
            remaining = iter(tensors)
            args, kwargs = tree_unflatten([next(remaining) if is_tensor else x for is_tensor, x in others], structure)
            return function(*args, **kwargs)

        return _Operation.apply(partial(_launch, device, name), on_tensors, *tensors_in(leaves))

    return call


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, launch, function, *tensors):
        ctx.save_for_backward(*tensors)
        ctx.launch = launch
        ctx.function = function
        return launch(function, *tensors)

    @staticmethod
    def backward(ctx, *grads):
        needed = ctx.needs_input_grad[2:]
        found = iter(ctx.launch(partial(_gradients, ctx.function, needed), grads, ctx.saved_tensors))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)


def _gradients(function, needed, grads, tensors):
    inputs = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in zip(tensors, needed, strict=True)]
    with torch.enable_grad():
        outputs = tensors_in(function(*inputs))
        total = sum((output.float() * grad).sum() for output, grad in zip(outputs, grads, strict=True))
        return torch.autograd.grad(total, [x for x in inputs if x.requires_grad], materialize_grads=True)


def _launch(device, name, function, /, *args, **kwargs):
    with unobserved():
        inputs = tensors_in((args, kwargs, [getattr(each, "__dict__", None) for each in args]))
        if any(place_of(tensor) is Place.HOST for tensor in inputs):
            device.fail(f"device mismatch: the kernel {name} got a tensor of the host")
        if device.graph:
            device.graph.will_use(inputs)
        with as_a_kernel():
            result = function(*args, **kwargs)
        if callable(result):  # it has prepared a launch
            return partial(_launch, device, name, result)
        for tensor in tensors_in(result):
            mark(tensor, Place.DEVICE)
        note_operation(device, [*inputs, *tensors_in(result)])
        device.launched(name, function, args, kwargs, result)
    return result
