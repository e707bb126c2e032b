"""The scan's backward pass. `grad_error` is the gradient of what `inverse` is applied to.

A token reads the state and earlier tokens, and is read by later tokens and the next state. Each of the two roles has
a kernel. Both must round the weight of a pair of tokens alike, because in the decays' gradient most pairs cancel.

The place of a chunk in `grad_states` holds the gradient of its parent's last state: first its own share, and for a
first child the sum over all children.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.triton.common import dot
from ft.kernels.triton.scan_chunks import (
    CHILD,
    CHUNK,
    FIRST,
    LANES,
    PARENT,
    REST,
    SIBLING,
    START,
    Operands,
    chunk_length,
    decays,
    field,
    load_numbers,
    load_tile,
    narrowed,
    rows_if_any,
    running_log_decay,
    store_numbers,
    store_tile,
)
from ft.kernels.triton.scan_forward import Factors, walk

_LEAST_BETA = tl.constexpr(1e-30)  # it is a sigmoid, whose own slope is as small there


def gradients(grad: Tensor, given: Operands, factors: Factors) -> tuple[Tensor, ...]:
    """Those of query, key, value, log decay and beta. The first two are [tokens, key heads, size]."""
    written, states = walk(given, factors)
    grad_error, grad_states = _walk_backward(grad, given, factors)
    tokens, heads = given.beta.shape
    by_head = grad.new_empty(2, tokens, heads, given.key_size)
    grad_value = torch.empty_like(written)
    grad_running, grad_log_decay, grad_beta = (torch.empty_like(given.beta) for _ in range(3))
    shared = given.table, given.query, given.key, given.log_decay, given.beta, written, states, grad, grad_error
    strides = given.query.stride(0), given.key.stride(0)
    constants = {"KEYS": given.block(given.key_size, 64), "VALUES": given.block(given.value_size, 64)} | given.constants
    _as_reader[(given.chunks * heads,)](
        *shared, given.value, factors.since_start, given.beta if given.skip is None else given.skip,
        by_head[0], by_head[1], grad_value, grad_beta, grad_running, *strides, given.value.stride(0), **constants,
    )  # fmt: skip
    _as_source[(given.chunks * heads,)](
        *shared, grad_states, factors.since_start, factors.to_end, grad_running, by_head[1], grad_log_decay, *strides,
        **constants,
    )  # fmt: skip
    if (sharing := given.constants["SHARING"]) > 1:
        by_head = by_head.unflatten(2, (-1, sharing)).sum(dim=3)
    return by_head[0], by_head[1], grad_value, grad_log_decay, grad_beta


def _walk_backward(grad: Tensor, given: Operands, factors: Factors) -> tuple[Tensor, Tensor]:
    within = torch.empty_like(grad)
    grad_error = torch.empty_like(grad)
    grad_states = grad.new_empty(given.chunks, given.heads, given.key_size, given.value_size)
    strides = given.query.stride(0), given.key.stride(0)
    _within_chunks[(given.chunks * given.heads,)](
        given.table, given.query, given.key, given.log_decay, grad, within, *strides,
        KEYS=given.block(given.key_size, 64), VALUES=given.block(given.value_size, 64), **given.constants,
    )  # fmt: skip
    for stage in (1, 0):
        _walk_back[given.walk_grid](
            given.table, given.query, given.key, given.beta, *factors, grad, within, grad_error, grad_states,
            *strides, stage, **given.walk_blocks, **given.constants,
        )  # fmt: skip
    return grad_error, grad_states


@triton.jit(do_not_specialize=["table_ptr"])
def _within_chunks(
    table_ptr, query_ptr, key_ptr, log_decay_ptr, grad_ptr, within_ptr, query_stride, key_stride,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """The gradient of what a token writes, through the outputs of its own chunk."""
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    chunk = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    length = chunk_length(field(table_ptr, chunk, REST))
    if length > 0:
        start = field(table_ptr, chunk, START)
        at = start * HEADS + head
        own_query_ptr = query_ptr + start * query_stride + head // SHARING * KEY
        own_key_ptr = key_ptr + start * key_stride + head // SHARING * KEY
        scores = tl.zeros([CHUNK, CHUNK], tl.float32)
        for row in range(0, KEY, KEYS):
            query = load_tile(own_query_ptr, query_stride, length, row, KEY, CHUNK, KEYS)
            key = load_tile(own_key_ptr, key_stride, length, row, KEY, CHUNK, KEYS)
            scores = dot(key, tl.trans(query), scores)
        running = running_log_decay(log_decay_ptr + at, HEADS, length, dtype)
        decayed = narrowed(scores * decays(running, 0, True), dtype)
        for first in range(0, VALUE, VALUES):
            grad = load_tile(grad_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            store_tile(within_ptr + at * VALUE, dot(decayed, grad), HEADS * VALUE, length, first, VALUE)


@triton.jit(do_not_specialize=["table_ptr", "stage"])
def _walk_back(
    table_ptr, query_ptr, key_ptr, beta_ptr, since_start_ptr, to_end_ptr, inverse_ptr, grad_ptr, within_ptr,
    grad_error_ptr, grad_states_ptr, query_stride, key_stride, stage, KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    first = tl.program_id(0) * VALUES
    head = tl.program_id(1)
    lane_ptr = table_ptr + stage * LANES + tl.program_id(2)
    begin = tl.load(lane_ptr)
    last = tl.load(lane_ptr + 1) - 1
    query_ptr += head // SHARING * KEY
    key_ptr += head // SHARING * KEY
    grad_states_ptr += head * (KEY * VALUE)
    state_size: tl.constexpr = HEADS * KEY * VALUE
    while last >= begin:
        grad_state = tl.zeros([KEYS, VALUES], tl.float32)
        first_child = field(table_ptr, last, CHILD)
        child = first_child
        while child >= 0:
            share = load_tile(grad_states_ptr + child * state_size, VALUE, KEY, first, VALUE, KEYS, VALUES)
            grad_state += share.to(tl.float32)
            child = field(table_ptr, child, SIBLING)
        tl.debug_barrier()
        sum_ptr = grad_states_ptr + first_child * state_size
        store_tile(sum_ptr, grad_state, VALUE, rows_if_any(first_child, KEY), first, VALUE)
        chunk = field(table_ptr, last, FIRST)
        segment_start = field(table_ptr, chunk, START)
        tokens = field(table_ptr, chunk, REST).to(tl.int32)
        count = (tokens + CHUNK - 1) // CHUNK
        for done in range(count):
            step = count - 1 - done
            start = segment_start + step * CHUNK
            length = chunk_length(tokens - step * CHUNK)
            at = start * HEADS + head
            query = load_tile(query_ptr + start * query_stride, query_stride, length, 0, KEY, CHUNK, KEYS)
            key = load_tile(key_ptr + start * key_stride, key_stride, length, 0, KEY, CHUNK, KEYS)
            grad = load_tile(grad_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            within = load_tile(within_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            since_start = load_numbers(since_start_ptr + at, HEADS, length)[:, None]
            to_end = load_numbers(to_end_ptr + at, HEADS, length)[:, None]
            grad_error = dot(key, narrowed(grad_state, dtype)) * to_end + within.to(tl.float32)
            grad_state *= tl.load(since_start_ptr + at + (length - 1) * HEADS)
            grad_state = dot(tl.trans(query), narrowed(grad.to(tl.float32) * since_start, dtype), grad_state)
            if DELTA:
                inverse = load_tile(inverse_ptr + at * CHUNK, HEADS * CHUNK, length, 0, CHUNK, CHUNK, CHUNK)
                grad_error = dot(tl.trans(inverse), narrowed(grad_error, dtype))
                weight = -since_start * load_numbers(beta_ptr + at, HEADS, length)[:, None]
                grad_state = dot(tl.trans(key), narrowed(grad_error * weight, dtype), grad_state)
            store_tile(grad_error_ptr + at * VALUE, grad_error, HEADS * VALUE, length, first, VALUE)
            store_tile(grad_states_ptr + (chunk + step) * state_size, grad_state, VALUE, KEY, first, VALUE)
        last = chunk - 1
        tl.debug_barrier()  # the next segment may be the parent, which reads what other threads have just stored


@triton.jit(do_not_specialize=["table_ptr"])
def _as_reader(
    table_ptr, query_ptr, key_ptr, log_decay_ptr, beta_ptr, written_ptr, states_ptr, grad_ptr, grad_error_ptr,
    value_ptr, since_start_ptr, skip_ptr, grad_query_ptr, grad_key_ptr, grad_value_ptr, grad_beta_ptr, grad_running_ptr,
    query_stride, key_stride, value_stride, KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """A token reads with its query, and under the delta rule also with its key."""
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    chunk = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    length = chunk_length(field(table_ptr, chunk, REST))
    if length > 0:
        start = field(table_ptr, chunk, START)
        parent = field(table_ptr, chunk, PARENT)
        at = start * HEADS + head
        own_query_ptr = query_ptr + start * query_stride + head // SHARING * KEY
        own_key_ptr = key_ptr + start * key_stride + head // SHARING * KEY
        own_value_ptr = value_ptr + start * value_stride + head * VALUE
        state_ptr = states_ptr + (parent * HEADS + head) * (KEY * VALUE)
        beta = load_numbers(beta_ptr + at, HEADS, length)
        by_query = tl.zeros([CHUNK, CHUNK], tl.float32)
        by_key = tl.zeros([CHUNK, CHUNK], tl.float32)
        grad_beta = tl.zeros([CHUNK], tl.float32)
        for first in range(0, VALUE, VALUES):
            written = load_tile(written_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            grad = load_tile(grad_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            grad_error = load_tile(grad_error_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            value = load_tile(own_value_ptr, value_stride, length, first, VALUE, CHUNK, VALUES)
            by_query = dot(grad, tl.trans(written), by_query)
            grad_beta += tl.sum(grad_error.to(tl.float32) * value.to(tl.float32), axis=1)
            grad_value = grad_error.to(tl.float32) * beta[:, None]
            if DELTA:
                by_key = dot(grad_error, tl.trans(written), by_key)
            else:
                grad_value += grad.to(tl.float32) * tl.load(skip_ptr + head).to(tl.float32)
            store_tile(grad_value_ptr + at * VALUE, grad_value, HEADS * VALUE, length, first, VALUE)
        running = running_log_decay(log_decay_ptr + at, HEADS, length, dtype)
        query_weights = narrowed(by_query * decays(running, 0, False), dtype)
        key_weights = narrowed(-by_key * decays(running, 1, False) * beta[:, None], dtype)
        since_start = load_numbers(since_start_ptr + at, HEADS, length)[:, None]
        grad_running = tl.zeros([CHUNK], tl.float32)
        for row in range(0, KEY, KEYS):
            grad_query = tl.zeros([CHUNK, KEYS], tl.float32)
            grad_key = tl.zeros([CHUNK, KEYS], tl.float32)
            rows = rows_if_any(parent, KEY - row)
            for first in range(0, VALUE, VALUES):
                state = tl.trans(load_tile(state_ptr + row * VALUE, VALUE, rows, first, VALUE, KEYS, VALUES))
                grad = load_tile(grad_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
                grad_query = dot(grad, state, grad_query)
                if DELTA:
                    error = load_tile(grad_error_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
                    grad_key = dot(error, state, grad_key)
            query = load_tile(own_query_ptr, query_stride, length, row, KEY, CHUNK, KEYS)
            key = load_tile(own_key_ptr, key_stride, length, row, KEY, CHUNK, KEYS)
            grad_query = dot(query_weights, key, grad_query * since_start)
            grad_running += tl.sum(grad_query * query.to(tl.float32), axis=1)
            store_tile(grad_query_ptr + at * KEY, grad_query, HEADS * KEY, length, row, KEY)
            if DELTA:
                grad_key = dot(key_weights, key, grad_key * (-since_start * beta[:, None]))
                along = tl.sum(grad_key * key.to(tl.float32), axis=1)
                grad_beta += along / tl.maximum(beta, _LEAST_BETA)
                grad_running += along
                store_tile(grad_key_ptr + at * KEY, grad_key, HEADS * KEY, length, row, KEY)
        store_numbers(grad_beta_ptr + at, grad_beta, HEADS, length)
        store_numbers(grad_running_ptr + at, grad_running, HEADS, length)


@triton.jit(do_not_specialize=["table_ptr"])
def _as_source(
    table_ptr, query_ptr, key_ptr, log_decay_ptr, beta_ptr, written_ptr, states_ptr, grad_ptr, grad_error_ptr,
    grad_states_ptr, since_start_ptr, to_end_ptr, grad_running_ptr, grad_key_ptr, grad_log_decay_ptr,
    query_stride, key_stride, KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """Completes the gradients of the keys and the decays, which `_as_reader` has begun."""
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    chunk = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    length = chunk_length(field(table_ptr, chunk, REST))
    if length > 0:
        start = field(table_ptr, chunk, START)
        parent = field(table_ptr, chunk, PARENT)
        child = field(table_ptr, chunk, CHILD)
        at = start * HEADS + head
        own_query_ptr = query_ptr + start * query_stride + head // SHARING * KEY
        own_key_ptr = key_ptr + start * key_stride + head // SHARING * KEY
        state_ptr = states_ptr + (parent * HEADS + head) * (KEY * VALUE)
        grad_state_ptr = grad_states_ptr + (child * HEADS + head) * (KEY * VALUE)
        by_query = tl.zeros([CHUNK, CHUNK], tl.float32)
        by_key = tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, VALUE, VALUES):
            written = load_tile(written_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            grad = load_tile(grad_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
            by_query = dot(written, tl.trans(grad), by_query)
            if DELTA:
                error = load_tile(grad_error_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
                by_key = dot(written, tl.trans(error), by_key)
        running = running_log_decay(log_decay_ptr + at, HEADS, length, dtype)
        beta = load_numbers(beta_ptr + at, HEADS, length)
        query_weights = narrowed(by_query * decays(running, 0, True), dtype)
        key_weights = narrowed(-by_key * decays(running, 1, True) * beta[None, :], dtype)
        to_end = load_numbers(to_end_ptr + at, HEADS, length)[:, None]
        grad_running = load_numbers(grad_running_ptr + at, HEADS, length)
        into_state = tl.zeros([CHUNK], tl.float32)
        past_chunk = tl.zeros([KEYS], tl.float32)
        for row in range(0, KEY, KEYS):
            grad_key = tl.zeros([CHUNK, KEYS], tl.float32)
            rows = rows_if_any(child, KEY - row)
            for first in range(0, VALUE, VALUES):
                written = load_tile(written_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
                grad_state = load_tile(grad_state_ptr + row * VALUE, VALUE, rows, first, VALUE, KEYS, VALUES)
                state = load_tile(state_ptr + row * VALUE, VALUE, rows_if_any(parent, rows), first, VALUE, KEYS, VALUES)
                grad_key = dot(written, tl.trans(grad_state), grad_key)
                past_chunk += tl.sum(state.to(tl.float32) * grad_state.to(tl.float32), axis=1)
            query = load_tile(own_query_ptr, query_stride, length, row, KEY, CHUNK, KEYS)
            key = load_tile(own_key_ptr, key_stride, length, row, KEY, CHUNK, KEYS)
            grad_key *= to_end
            into_state += tl.sum(grad_key * key.to(tl.float32), axis=1)
            grad_key = dot(query_weights, query, grad_key)
            if DELTA:
                grad_key = dot(key_weights, key, grad_key)
            grad_running -= tl.sum(grad_key * key.to(tl.float32), axis=1)
            if DELTA:
                grad_key += load_tile(grad_key_ptr + at * KEY, HEADS * KEY, length, row, KEY, CHUNK, KEYS)
                tl.debug_barrier()
            store_tile(grad_key_ptr + at * KEY, grad_key, HEADS * KEY, length, row, KEY)
        whole = tl.load(since_start_ptr + at + (length - 1) * HEADS)
        grad_whole = tl.sum(into_state, axis=0) + whole * tl.sum(past_chunk, axis=0)
        from_here_on = tl.sum(grad_running, axis=0) - tl.cumsum(grad_running, axis=0) + grad_running
        store_numbers(grad_log_decay_ptr + at, from_here_on + grad_whole, HEADS, length)
