"""Linear layers as one product in which their adapters ride along.

Going out from the hidden width, q, k and v (or gate and up) are one matrix `[W | sB]`, and their input has spare
columns that take `x A'`. Coming back, the matrix is `[W ; A]`, and the gradient has spare columns that take `g sB`.
So only tensors of the hidden width are read a second time for an adapter. Weights' gradients do not go through
autograd: the backward pass adds them where they live.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ft.kernels import gated, rms_norm
from ft.kernels.adapter_gradients import Slot, add_gradients
from ft.kernels.dispatch import Implementation, no_autocast, pick
from ft.kernels.gated import Activation
from ft.kernels.packed import PackedMatrix
from ft.kernels.products import linear, multiply
from ft.kernels.rms_norm import Norm

# As an input, it makes autograd call a backward pass that nothing else would need, as in the first layer.
_TRAINS = torch.empty(0, requires_grad=True)


@dataclass(frozen=True)
class Trained:
    """Where a joined product's gradients go: into the flat buffer `gradients`. `mark_used` is called first."""

    gradients: Tensor
    mark_used: Callable[[], None]
    slots: tuple[Slot, ...] = ()
    weight: Tensor | None = None
    biases: tuple[tuple[slice, Tensor], ...] = ()
    add: Callable[[Tensor, Tensor], None] | None = None  # for weights outside it: takes the input and `grad`


@dataclass(frozen=True)
class Joined:
    """`thin` is the adapters' matrix that does not ride: A going out, and sB coming back.

    Where tokens have different adapters, `foreign` gives for so many tokens a mask of the spare columns of the others.
    """

    inputs: int
    outputs: int
    spare: int
    matrix: Callable[[], Tensor]  # called in each pass, so that a quantized weight is never kept unpacked
    thin: Tensor
    bias: Tensor | None
    trained: Trained | None
    foreign: Callable[[int], Tensor] | None = None
    packed: PackedMatrix | None = None  # the same matrix, if its weights are in 4 bits

    def without_adapters(self) -> "Joined":
        bias = None if self.bias is None else self.bias[: self.outputs]
        bare = replace(self, spare=0, bias=bias, packed=self.packed and PackedMatrix(self.packed.weights))
        return replace(bare, matrix=lambda: self.matrix()[: self.outputs, : self.inputs])

    def linear(self, x: Tensor, implementation: Implementation) -> Tensor:
        if self.packed and self.packed.serves(x, implementation):
            return self.packed.linear(x, self.bias, implementation)
        return linear(x, self.matrix(), self.bias, implementation)

    def new(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty(len(like), width, dtype=self.thin.dtype)


def project_out(
    x: Tensor, update: Tensor | None, norm: Norm | None, joined: Joined, implementation: Implementation
) -> tuple[Tensor, Tensor]:
    """The layers' outputs side by side for `norm(x + update)`, and that sum. Without a norm there is no update.

    `update` may have spare columns. Its gradient then has them too.
    """
    trains = _TRAINS if joined.trained else None
    return _Out.apply(x, update, norm and norm.weight, trains, norm, joined, implementation)


def project_back(
    x: Tensor, activation: Activation | None, joined: Joined, implementation: Implementation, *, spare: bool = False
) -> Tensor:
    """The layer's output. With an activation, `x` is gate and up side by side.

    With `spare`, the output keeps its spare columns for `project_out`, which saves a copy of its gradient.
    """
    return _Back.apply(x, _TRAINS if joined.trained else None, activation, joined, implementation, spare)


class _Out(torch.autograd.Function):
    """The normed input is not kept: the norm's backward pass writes it again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor | None,
        norm_weight: Tensor | None,
        trains: Tensor | None,
        norm: Norm | None,
        joined: Joined,
        implementation: Implementation,
    ) -> tuple[Tensor, Tensor]:
        width, inverse_rms = joined.inputs, None
        ctx.settings = norm, joined, implementation, width if update is None else update.shape[1]
        ctx.set_materialize_grads(False)
        with no_autocast(x):
            both = joined.new(x, width + joined.spare) if norm or joined.spare else x.to(joined.thin.dtype)
            own, low = both[:, :width], both[:, width:]
            if norm:
                added = None if update is None else update[:, :width]
                x, inverse_rms = pick(rms_norm.forward, implementation)(x, added, norm, own)
            elif joined.spare:
                own.copy_(x)
            if joined.spare:
                multiply(own, joined.thin.T, implementation, out=low)
                ctx.foreign = joined.foreign(len(x)) if joined.foreign else None
                _keep_own(low, ctx.foreign)
            output = joined.linear(both, implementation)
        if _has_backward(ctx):
            ctx.save_for_backward(*((x, _kept(low), inverse_rms) if norm else (own if joined.trained else None, low)))
        return output, x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        (norm, joined, implementation, update_width), (x, low, *inverse_rms) = ctx.settings, ctx.saved_tensors
        both, grad_norm = multiply(grad, joined.matrix(), implementation), None
        grad_x, grad_low = both[:, : joined.inputs], both[:, joined.inputs :]
        if joined.spare:
            multiply(_keep_own(grad_low, ctx.foreign), joined.thin, implementation, into=grad_x)
        grad_update, own = None, x
        if norm:
            own = joined.new(x, joined.inputs) if joined.trained else None
            grad_normed, grad_update = grad_x, x.new_empty(len(x), update_width)
            grad_x = grad_update[:, : joined.inputs]
            arguments = grad_normed, grad_total, x, norm, *inverse_rms, grad_x, own
            grad_norm = pick(rms_norm.backward, implementation)(*arguments)
        elif grad_total is not None:
            grad_x = grad_x + grad_total
        _add_gradients(joined, own, low, grad, grad_low, implementation)
        return grad_x, grad_update if ctx.needs_input_grad[1] else None, grad_norm, *(None,) * 4


class _Back(torch.autograd.Function):
    """The activation is not kept: its backward pass writes it again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        trains: Tensor | None,
        activation: Activation | None,
        joined: Joined,
        implementation: Implementation,
        spare: bool,
    ) -> Tensor:
        ctx.settings = activation, joined, implementation
        with no_autocast(x):
            x = x.to(joined.thin.dtype)
            active = pick(gated.forward, implementation)(*x.chunk(2, dim=1), activation) if activation else x
            both = joined.linear(active, implementation)
            output, low = both[:, : joined.outputs], both[:, joined.outputs :]
            if joined.spare:
                ctx.foreign = joined.foreign(len(x)) if joined.foreign else None
                multiply(_keep_own(low, ctx.foreign), joined.thin.T, implementation, into=output)
        if _has_backward(ctx):
            ctx.save_for_backward(x, _kept(low))
        return both if spare else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (activation, joined, implementation), (x, low) = ctx.settings, ctx.saved_tensors
        width = joined.outputs
        both = grad.contiguous() if grad.shape[1] == width + joined.spare else joined.new(grad, width + joined.spare)
        own, grad_low = both[:, :width], both[:, width:]
        if grad.shape != both.shape:
            own.copy_(grad)
        if joined.spare:
            multiply(own, joined.thin, implementation, out=grad_low)
            _keep_own(grad_low, ctx.foreign)
        grad_x, active = multiply(both, joined.matrix(), implementation), x
        if activation:
            grad_active, grad_x = grad_x, x.new_empty(x.shape)
            active = joined.new(x, joined.inputs) if joined.trained else None
            arguments = grad_active, *x.chunk(2, dim=1), activation, *grad_x.chunk(2, dim=1), active
            pick(gated.backward, implementation)(*arguments)
        _add_gradients(joined, active, low, own, grad_low, implementation)
        return grad_x, *(None,) * 5


def _has_backward(ctx: Any) -> bool:
    """`needs_input_grad` holds under `no_grad` too, where a function is linked to nothing."""
    return bool(ctx.next_functions)


def _keep_own(low: Tensor, foreign: Tensor | None) -> Tensor:
    return low if foreign is None else low.masked_fill_(foreign, 0)


def _kept(low: Tensor) -> Tensor:
    """A copy, because a view would keep the whole buffer alive."""
    return low.clone(memory_format=torch.contiguous_format)


def _add_gradients(
    joined: Joined, x: Any, low: Tensor, grad: Tensor, grad_low: Tensor, implementation: Implementation
) -> None:
    if (trained := joined.trained) is None:
        return
    trained.mark_used()
    if trained.add:
        trained.add(x, grad)
    if trained.slots:
        pick(add_gradients, implementation)(trained.gradients, trained.slots, x, low, grad, grad_low)
    if trained.weight is not None:
        multiply(grad.T, x, implementation, into=trained.weight)
    if trained.biases:
        sums = grad.sum(0, dtype=torch.float32)
        for outputs, gradient in trained.biases:
            gradient.add_(sums[outputs])
