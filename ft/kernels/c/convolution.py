from torch import Tensor

from ft.kernels.c.library import as_rows, call, typed
from ft.kernels.convolution import Taps, convolve_one_token, weight_gradient

__all__ = ["backward", "convolve_one_token", "forward", "weight_gradient"]


def forward(x: Tensor, weight: Tensor, bias: Tensor, taps: Taps, silu: bool, grad: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(taps.sources), len(bias))
    matrices = map(typed, (as_rows(x, out.shape), None if grad is None else as_rows(grad, out.shape), out))
    call("convolve", *matrices, weight, bias.contiguous(), taps.sources.flatten(), *out.shape, len(weight), silu)
    return out


def backward(grad: Tensor, weight: Tensor, taps: Taps) -> Tensor:
    out = grad.new_empty(len(taps.sources), weight.shape[1])
    call("convolve_back", typed(as_rows(grad, out.shape)), typed(out), weight, *taps.readers, *out.shape, len(weight))
    return out
