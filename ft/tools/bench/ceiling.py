"""The limit of a step's speed: this device's rate of matrix products."""

from functools import partial

import torch

from ft.engine.plan.autotune import median_seconds
from ft.kernels.products import multiply

# Rows, inner size and columns. A CPU's caches are at their worst with powers of two.
_SHAPES = {
    "cpu": ((1536, 576, 1536), (1920, 960, 960), (1920, 1920, 1920)),
    "mps": ((2048, 2048, 2048), (4096, 4096, 4096)),
    "cuda": ((8192, 4096, 4096), (8192, 8192, 8192), (16384, 4096, 14336)),
}


def product_rate(device: str, dtype: str, kernels: str) -> float:
    """Operations per second, for the shape that is fastest here, in torch or in ft's C kernel if the run takes that."""
    calls, operations = [], []
    for rows, inner, columns in _SHAPES[device]:
        sizes = (rows, inner), (columns, inner), (rows, columns)
        x, weight, out = (torch.randn(size, device=device).to(getattr(torch, dtype)) for size in sizes)
        own = [partial(torch.mm, x, weight.T, out=out)]
        own += [partial(multiply, x, weight.T, "c", into=out)] * (kernels == "c")
        calls += own
        operations += [2 * rows * inner * columns] * len(own)
    times = median_seconds(calls, device, rounds=15)
    return max(count / seconds for count, seconds in zip(operations, times, strict=True))
