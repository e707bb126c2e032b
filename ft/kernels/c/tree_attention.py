"""It takes any dtype, and sums in float32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ft.kernels.c.library import call, typed
from ft.kernels.tree_attention import Tree

_LARGEST_HEAD = 512


def forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    if sinks is not None and sinks.shape != (heads,):
        raise NotImplementedError(f"it has sinks of {tuple(sinks.shape)} for {heads} heads")
    dtype = _readable(query)
    output = query.new_empty(tokens, heads, value.shape[2], dtype=dtype)
    sums = query.new_empty(heads, tokens, dtype=torch.float32)
    wide_sinks = None if sinks is None else sinks.float().contiguous()
    _run((query, key, value, output), sums, wide_sinks, tree, scale, cap)
    return output.to(query.dtype), sums


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    tree: Tree,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = (x.new_empty(x.shape, dtype=_readable(query)) for x in (query, key, value))
    _run((query, key, value, output, grad, grad_query, grad_key, grad_value), sums, None, tree, scale, cap)
    return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype)


def _run(tensors: Sequence[Tensor], sums: Tensor, sinks: Tensor | None, tree: Tree, scale: float, cap: float) -> None:
    """`tensors` are the query, key, value and output, and in the backward pass four gradients."""
    query, key, value, _, *grads = tensors
    tokens, heads, size = query.shape
    _, key_heads, value_size = value.shape
    are_alike = key.shape == (tokens, key_heads, size) and tokens == len(tree.reach) == len(value)
    if max(size, value_size) > _LARGEST_HEAD or heads % key_heads or not are_alike:
        shapes = (tuple(x.shape) for x in (query, key, value))
        raise NotImplementedError("it has queries of {}, keys of {} and values of {}".format(*shapes))
    parts = _parts(heads, key_heads) if grads else 0
    dtype = _readable(query)
    matrices = [typed(x.to(dtype).flatten(1)) for x in tensors] + [typed(None)] * (4 - len(grads))
    words = [sums.new_empty((tokens + 1) * key_heads * width) for width in (size, value_size)]
    summed_in = [sums.new_empty(parts * x.numel()) if parts else None for x in (key, value)]
    arrays = *words, *summed_in, sinks, sums.view(-1), tree.reach, tree.positions
    sizes = tokens, heads, key_heads, size, value_size, tree.window, parts
    call("tree_attention", *matrices, *arrays, *sizes, float(scale), float(cap))


def _parts(heads: int, key_heads: int) -> int:
    """How many tasks share a key head's backward pass, so that all threads get the same number of tasks."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, key_heads), 2 * heads // key_heads)


def _readable(query: Tensor) -> torch.dtype:
    return torch.bfloat16 if query.dtype == torch.bfloat16 else torch.float32
