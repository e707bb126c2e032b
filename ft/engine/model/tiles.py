"""A recomputed layer in which all that acts on single tokens takes a tile of them at a time.

Only attention, or what takes its place, sees the whole row. So a long row needs a few tensors of the hidden width.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ft.engine.device.resident import release_free_pages
from ft.engine.device.stash import Stash
from ft.kernels.dispatch import product_dtype
from ft.kernels.tree_attention import remembering

# Takes and gives tensors with a row for each token.
ByToken = Callable[..., Sequence[Tensor]]
# As an input, it makes autograd call the first layer's backward pass, although that layer's own input is frozen.
_TRAINS = torch.empty(0, requires_grad=True)


@dataclass(frozen=True)
class TiledLayer:
    """Computes `after(x, mix(before(x)))`."""

    before: ByToken
    mix: Callable[[Sequence[Tensor]], Tensor]
    after: ByToken
    tile: int
    is_trained: bool
    has_dropout: bool
    stash: Stash | None
    keeps_attention: bool

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (x.requires_grad or self.is_trained):
            return _Recomputed.apply(x, _TRAINS, self)
        return self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mix(self.by_tiles(self.before, x))
        return self.by_tiles(self.after, x, mixed)[0]

    def by_tiles(self, function: ByToken, *inputs: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        for rows in self.tiles(inputs[0]):
            parts = function(*(x[rows] for x in inputs))
            outputs = outputs or [part.new_empty(len(inputs[0]), part.shape[1]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[rows] = part
        return outputs

    def tiles(self, x: Tensor) -> list[slice]:
        """They are about equal, so that the last is not a sliver."""
        count = -(-len(x) // self.tile)
        size = -(-len(x) // count)
        return [slice(start, start + size) for start in range(0, len(x), size)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trains: Tensor, layer: TiledLayer) -> Tensor:
        ctx.layer = layer
        is_narrow = torch.is_autocast_enabled(x.device.type)
        ctx.autocast = torch.autocast(x.device.type, product_dtype(x) if is_narrow else None, is_narrow)
        ctx.random = _generator_for(x).get_rng_state() if layer.has_dropout else None
        attention: list[Tensor] = []
        with remembering(attention) if layer.keeps_attention else nullcontext():
            output = layer.forward(x)
        if layer.stash:
            ctx.take = layer.stash.put([x, *attention])
        else:
            ctx.save_for_backward(x, *attention)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        layer: TiledLayer = ctx.layer
        x, *attention = ctx.take() if layer.stash else ctx.saved_tensors
        _release_holes(x)
        with _same_dropout(ctx.random, x):
            with ctx.autocast:
                projected = [each.requires_grad_() for each in layer.by_tiles(layer.before, x)]
                with torch.enable_grad(), remembering(attention) if attention else nullcontext():
                    mixed = layer.mix(projected)
            grad_x, grad_mixed = torch.zeros_like(x), torch.zeros_like(mixed)
            _backward_by_tiles(ctx, layer.after, [x, mixed], [grad], [grad_x, grad_mixed])
        _release_holes(x)
        mixed.backward(grad_mixed)
        grads: Any = [each.grad for each in projected]
        del projected, mixed, grad_mixed, attention
        with _same_dropout(ctx.random, x):
            _backward_by_tiles(ctx, layer.before, [x], grads, [grad_x])
        return grad_x, None, None


def _backward_by_tiles(
    ctx: Any, function: ByToken, inputs: Sequence[Tensor], grads: Sequence[Tensor], totals: Sequence[Tensor]
) -> None:
    """Runs `function` again, and backward from `grads`. The gradients of its inputs are added to `totals`."""
    for rows in ctx.layer.tiles(inputs[0]):
        parts = [x[rows].detach().requires_grad_() for x in inputs]
        with ctx.autocast, torch.enable_grad():
            outputs = function(*parts)
        torch.autograd.backward(outputs, [grad[rows] for grad in grads])
        for total, part in zip(totals, parts, strict=True):
            total[rows].add_(part.grad)  # type: ignore[arg-type]


@contextmanager
def _same_dropout(state: Tensor | None, like: Tensor) -> Iterator[None]:
    """Inside the block, random numbers are those of the forward pass."""
    if state is None:
        yield
        return
    generator = _generator_for(like)
    before = generator.get_rng_state()
    try:
        generator.set_rng_state(state)
        yield
    finally:
        generator.set_rng_state(before)


def _generator_for(x: Tensor) -> Any:
    return torch if x.is_cpu else getattr(torch, x.device.type)


def _release_holes(like: Tensor) -> None:
    if like.is_cpu:
        release_free_pages()
