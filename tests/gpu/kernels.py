"""The kernels that only a card has. A Triton function is its PyTorch twin as one launch, or runs in the interpreter."""

from dataclasses import replace
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace

import torch

from ft.kernels import dispatch
from ft.kernels.cached_attention import Layout
from tests.engine.attention.stand_ins import varlen_attn
from tests.gpu.device import as_a_kernel, unobserved
from tests.gpu.memory import Place, mark, place_of, tensors_in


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

        return partial(_launch, self._device, name, call)


def _as_one_operation(device, name, function):
    """Makes a plain function of query, key and value one launch in each direction, as a library's kernel is."""

    def backward(grad, query, key, value, *others, **options):
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        with torch.enable_grad():
            return torch.autograd.grad(function(*inputs, *others, **options), inputs, grad)

    class Operation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, query, key, value, others, options):
            ctx.save_for_backward(query, key, value)
            ctx.others = others
            ctx.options = options
            return _launch(device, name, function, query, key, value, *others, **options)

        @staticmethod
        def backward(ctx, grad):
            return *_launch(device, name, backward, grad, *ctx.saved_tensors, *ctx.others, **ctx.options), None, None

    return wraps(function)(
        lambda query, key, value, *others, **options: Operation.apply(query, key, value, others, options)
    )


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
        device.launched(name, function, args, kwargs, result)
    return result
