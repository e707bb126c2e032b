import math

from torch import Tensor

from ft.kernels.c.library import as_rows, call, typed

_GELU = 2 * math.sqrt(2 / math.pi)
_COEFFICIENTS = {"silu": (1.0, 0.0, 0.0), "gelu_tanh": (_GELU, _GELU * 0.044715, 0.0), "sigmoid": (1.0, 0.0, 1.0)}


def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = gate.new_empty(gate.shape)
    matrices = (typed(as_rows(x, out.shape)) for x in (gate, up, out))
    call("gated_forward", *matrices, *out.shape, *_COEFFICIENTS[activation])
    return out


def backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    grad_gate: Tensor,
    grad_up: Tensor,
    output: Tensor | None = None,
) -> None:
    inputs = [as_rows(x, grad_gate.shape) for x in (gate, up, grad)]
    matrices = map(typed, (*inputs, grad_gate, grad_up, output))
    call("gated_backward", *matrices, *grad_up.shape, *_COEFFICIENTS[activation])
