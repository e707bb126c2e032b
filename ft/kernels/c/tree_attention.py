"""It takes any dtype, and computes in float32."""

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
    readable = _readable(query)
    output = readable.new_empty(tokens, heads, value.shape[2])
    sums = query.new_empty(heads, tokens, dtype=torch.float32)
    wide_sinks = None if sinks is None else sinks.float().contiguous()
    _run(readable, key, value, output, sums, tree, scale, cap, wide_sinks)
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
    readable = _readable(query)
    grad_query, grad_key, grad_value = (readable.new_empty(x.shape) for x in (query, key, value))
    grads = _readable(grad), grad_query, grad_key, grad_value
    _run(readable, key, value, _readable(output), sums, tree, scale, cap, None, grads)
    return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    tree: Tree,
    scale: float,
    cap: float,
    sinks: Tensor | None,
    grads: Sequence[Tensor] = (),
) -> None:
    tokens, heads, size = query.shape
    _, key_heads, value_size = value.shape
    are_alike = key.shape == (tokens, key_heads, size) and tokens == len(tree.reach) == len(value)
    if max(size, value_size) > _LARGEST_HEAD or heads % key_heads or not are_alike:
        shapes = (tuple(x.shape) for x in (query, key, value))
        raise NotImplementedError("it has queries of {}, keys of {} and values of {}".format(*shapes))
    parts = _parts(heads, key_heads) if grads else 0
    matrices = [typed(x.flatten(1)) for x in (query, output, *grads)] + [typed(None)] * (4 - len(grads))
    by_head = [sums.new_empty(key_heads, tokens, x.shape[2]).copy_(x.transpose(0, 1)) for x in (key, value)]
    summed_in = [sums.new_empty(parts * x.numel()) for x in (key, value)]
    arrays = *by_head, sinks, sums.view(-1), *summed_in, tree.reach, tree.positions
    sizes = tokens, heads, key_heads, size, value_size, tree.window, parts
    call("tree_attention", *matrices, *arrays, *sizes, float(scale), float(cap))


def _parts(heads: int, key_heads: int) -> int:
    """How many tasks share a key head's backward pass, so that all threads get the same number of tasks."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, key_heads), 2 * heads // key_heads)


def _readable(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bfloat16 else x.float()
