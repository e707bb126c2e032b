"""A layer's routed experts as grouped products. The adapter is a pair of thin products, and is never added to a weight.

A token has a row for each of its experts, and the rows are sorted by expert. Only the first product's output is kept
for the backward pass. A routing weight is applied before the second product, so that its gradient needs no output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ft.kernels import grouped
from ft.kernels.dispatch import Implementation, no_autocast, pick, product_dtype
from ft.kernels.packed import Packed, multiply_packed_groups


@dataclass(frozen=True)
class ExpertProjection:
    """`x @ weight()[e] + bias[e] + scale * x @ down[e] @ up[e]` for expert e."""

    weight: Callable[[], Tensor]  # called in each pass, so that a quantized weight is never kept unpacked
    is_trained: bool = False
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    operands: tuple[Tensor, ...] = ()  # `as_operand` of `down` and `up`, if someone keeps those up to date
    packed: Packed | None = None  # the same weight, if the kernels unpack it

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """What may get a gradient."""
        return self.weight() if self.is_trained else None, self.bias, self.down, self.up


def as_operand(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """In the run's dtype, and with each expert's matrix in one piece."""
    return (matrices if 1 in matrices.stride()[1:] else matrices.mT.contiguous().mT).to(dtype)


class _Rows(NamedTuple):
    """The sorted rows. `order` has each one's place among the tokens' choices, and `places` is its inverse."""

    experts: Tensor
    ends: Tensor
    order: Tensor
    places: Tensor

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> "_Rows":
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=chosen.device), right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(experts, ends, order, places.view(chosen.shape))

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.order // self.places.shape[1])

    def collect(self, rows: Tensor) -> Tensor:
        """Sums each token's rows, in a fixed order."""
        return rows.index_select(0, self.places.flatten()).unflatten(0, self.places.shape).sum(dim=1)


def apply_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    count: int,
    first: ExpertProjection,
    activate: Callable[[Tensor], Tensor],
    second: ExpertProjection,
    implementation: Implementation,
) -> Tensor:
    """The weighted sum of `second(activate(first(x)))` over each token's `chosen` experts, out of `count`."""
    rows = _Rows.of(chosen, count)
    products = (_Product(each, rows, product_dtype(x), implementation) for each in (first, second))
    return _Experts.apply(x, weights, rows, activate, *products, *first.inputs, *second.inputs)


class _Product:
    """One projection in one pass."""

    def __init__(self, own: ExpertProjection, rows: _Rows, dtype: torch.dtype, implementation: Implementation) -> None:
        self.own, self.rows, self.dtype, self.implementation = own, rows, dtype, implementation

    def forward(self, x: Tensor, bias_weights: Tensor | None = None) -> tuple[Tensor, ...]:
        """The output, and what `backward` needs of the adapter."""
        own = self.own
        if own.packed and own.packed.serves(x, self.implementation):
            output = pick(multiply_packed_groups, self.implementation)(x, own.packed, self.rows.ends)
        else:
            output = self._times(x, own.weight().to(self.dtype))
        if own.bias is not None:
            bias = own.bias.index_select(0, self.rows.experts)
            output.add_(bias if bias_weights is None else bias * bias_weights)
        if own.down is None:
            return (output,)
        down, up = self._adapter()
        low = self._times(x, down).mul_(own.scale)
        return self._times(low, up, into=output), low

    def backward(
        self, grad: Tensor, x: Callable[[], Tensor], low: Tensor | None, bias_weights: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """The gradient of the input, and those of the projection's `inputs`."""
        own, grad_x = self.own, self._times(grad, self.own.weight().to(self.dtype).mT)
        grad_weight = grad_bias = grad_down = grad_up = None
        if own.is_trained:
            grad_weight = self._outer(grad, x()).mT
        if own.bias is not None and own.bias.requires_grad:
            factors = grad.new_ones(len(grad), 1) if bias_weights is None else bias_weights.to(self.dtype)
            grad_bias = self._outer(grad, factors)[..., 0]
        if low is not None:
            down, up = self._adapter()
            grad_low = self._times(grad, up.mT).mul_(own.scale)
            self._times(grad_low, down.mT, into=grad_x)
            grad_down, grad_up = self._outer(x(), grad_low), self._outer(grad, low).mT
        return grad_x, (grad_weight, grad_bias, grad_down, grad_up)

    def _adapter(self) -> tuple[Tensor, ...]:
        pair: Any = self.own.operands or (self.own.down, self.own.up)
        return tuple(as_operand(x, self.dtype) for x in pair)

    def _times(self, x: Tensor, matrices: Tensor, into: Tensor | None = None) -> Tensor:
        return pick(grouped.multiply_groups, self.implementation)(x, matrices, self.rows.ends, into)

    def _outer(self, left: Tensor, right: Tensor) -> Tensor:
        return pick(grouped.sum_outer_products, self.implementation)(left, right, self.rows.ends)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        rows: _Rows,
        activate: Callable[[Tensor], Tensor],
        first: _Product,
        second: _Product,
        *trained: Tensor | None,
    ) -> Tensor:
        ctx.settings = rows, activate, first, second
        with no_autocast(x):
            narrow, shares = x.to(first.dtype), weights.flatten().index_select(0, rows.order)[:, None]
            wide, *first_low = first.forward(rows.spread(narrow))
            output, *second_low = second.forward(activate(wide).mul_(shares), shares)
            lows = (next(iter(each), None) for each in (first_low, second_low))
            ctx.save_for_backward(narrow, shares, wide, *lows)
            return rows.collect(output).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, activate, first, second), (x, shares, wide, first_low, second_low) = ctx.settings, ctx.saved_tensors
        with torch.enable_grad():
            active = activate(wide := wide.detach().requires_grad_())
        grad = rows.spread(grad.to(first.dtype))
        grad_active, second_grads = second.backward(grad, lambda: (active * shares).to(first.dtype), second_low, shares)
        grad_shares = (grad_active * active).sum(dim=1, dtype=torch.float32)
        if (bias := second.own.bias) is not None:
            grad_shares += (grad * bias.index_select(0, rows.experts)).sum(dim=1)
        del grad
        (grad_wide,) = torch.autograd.grad(active, wide, grad_active.mul_(shares))
        grad_rows, first_grads = first.backward(grad_wide, lambda: rows.spread(x), first_low)
        grad_weights = grad_shares.index_select(0, rows.places.flatten()).view(rows.places.shape)
        return rows.collect(grad_rows), grad_weights, *(None,) * 4, *first_grads, *second_grads
