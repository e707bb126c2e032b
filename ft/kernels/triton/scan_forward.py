"""The scan's forward pass. Only `_walk` goes from chunk to chunk; the other kernels take all chunks at once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.triton.common import dot
from ft.kernels.triton.scan_chunks import (
    CHUNK,
    LANES,
    PARENT,
    REST,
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

_DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)


class Factors(NamedTuple):
    """What does not depend on a state. It is small, and is kept for the backward pass."""

    since_start: Tensor
    to_end: Tensor
    inverse: Tensor


def prepare(given: Operands) -> Factors:
    columns = CHUNK.value if given.skip is None else 1
    inverse = given.value.new_empty(*given.beta.shape, columns)
    factors = Factors(torch.empty_like(given.beta), torch.empty_like(given.beta), inverse)
    _prepare[(given.chunks * given.heads,)](
        given.table, given.key, given.log_decay, given.beta, *factors, given.key.stride(0),
        KEYS=given.block(given.key_size, 64), **given.constants,
    )  # fmt: skip
    return factors


def walk(given: Operands, factors: Factors, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """What each token writes, and each chunk's last state. `initial` states get the places after the chunks'."""
    written = given.value.new_empty(given.value.shape)
    count = given.chunks + (0 if initial is None else len(initial))
    states = given.value.new_empty(count, given.heads, given.key_size, given.value_size)
    if initial is not None:
        states[given.chunks :] = initial
    for stage in (0, 1):
        _walk[given.walk_grid](
            given.table, given.key, given.value, given.beta, *factors, written, states,
            given.key.stride(0), given.value.stride(0), stage, **given.walk_blocks, **given.constants,
        )  # fmt: skip
    return written, states


def read_out(given: Operands, factors: Factors, written: Tensor, states: Tensor) -> Tensor:
    output = torch.empty_like(written)
    values = given.block(given.value_size, 128)
    _read_out[(given.chunks * given.heads, triton.cdiv(given.value_size, values))](
        given.table, given.query, given.key, given.value, given.log_decay, factors.since_start,
        given.beta if given.skip is None else given.skip, written, states, output,
        given.query.stride(0), given.key.stride(0), given.value.stride(0),
        KEYS=given.block(given.key_size, 64), VALUES=values, **given.constants,
    )  # fmt: skip
    return output


@triton.jit
def _inverted(lower, dtype: tl.constexpr):
    """The inverse of `I + lower`. Each round joins the inverses of pairs of diagonal blocks.

    The entries are at most about 1, so in 16 bits the products take float16, which has more digits than bfloat16.
    """
    narrow: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for doubling in range(1, _DOUBLINGS):
        corner = narrowed(tl.where(apart >> doubling == 1, lower, 0.0), narrow)
        blocks = narrowed(inverse, narrow)
        inverse -= dot(narrowed(dot(blocks, corner), narrow), blocks)
    return inverse


@triton.jit(do_not_specialize=["table_ptr"])
def _prepare(
    table_ptr, key_ptr, log_decay_ptr, beta_ptr, since_start_ptr, to_end_ptr, inverse_ptr, key_stride,
    KEYS: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    chunk = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    length = chunk_length(field(table_ptr, chunk, REST))
    if length > 0:
        start = field(table_ptr, chunk, START)
        at = start * HEADS + head
        running = running_log_decay(log_decay_ptr + at, HEADS, length, dtype)
        whole = tl.sum(tl.where(tl.arange(0, CHUNK) == length - 1, running, 0.0), axis=0)
        store_numbers(since_start_ptr + at, tl.exp(running.to(tl.float32)), HEADS, length)
        store_numbers(to_end_ptr + at, tl.exp((whole - running).to(tl.float32)), HEADS, length)
        if DELTA:
            own_key_ptr = key_ptr + start * key_stride + head // SHARING * KEY
            lower = tl.zeros([CHUNK, CHUNK], tl.float32)
            for first in range(0, KEY, KEYS):
                key = load_tile(own_key_ptr, key_stride, length, first, KEY, CHUNK, KEYS)
                lower = dot(key, tl.trans(key), lower)
            lower *= decays(running, 1, False) * load_numbers(beta_ptr + at, HEADS, length)[:, None]
            store_tile(inverse_ptr + at * CHUNK, _inverted(lower, dtype), HEADS * CHUNK, length, 0, CHUNK)


@triton.jit(do_not_specialize=["table_ptr", "stage"])
def _walk(
    table_ptr, key_ptr, value_ptr, beta_ptr, since_start_ptr, to_end_ptr, inverse_ptr, written_ptr, states_ptr,
    key_stride, value_stride, stage, KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one head's state through a lane's segments."""
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    first = tl.program_id(0) * VALUES
    head = tl.program_id(1)
    lane_ptr = table_ptr + stage * LANES + tl.program_id(2)
    chunk = tl.load(lane_ptr)
    end = tl.load(lane_ptr + 1)
    key_ptr += head // SHARING * KEY
    value_ptr += head * VALUE
    while chunk < end:
        segment_start = field(table_ptr, chunk, START)
        tokens = field(table_ptr, chunk, REST).to(tl.int32)
        parent = field(table_ptr, chunk, PARENT)
        parent_ptr = states_ptr + (parent * HEADS + head) * (KEY * VALUE)
        state = load_tile(parent_ptr, VALUE, rows_if_any(parent, KEY), first, VALUE, KEYS, VALUES).to(tl.float32)
        count = (tokens + CHUNK - 1) // CHUNK
        for step in range(count):
            start = segment_start + step * CHUNK
            length = chunk_length(tokens - step * CHUNK)
            at = start * HEADS + head
            key = load_tile(key_ptr + start * key_stride, key_stride, length, 0, KEY, CHUNK, KEYS)
            value = load_tile(value_ptr + start * value_stride, value_stride, length, first, VALUE, CHUNK, VALUES)
            written = value.to(tl.float32)
            if DELTA:
                written -= dot(key, narrowed(state, dtype)) * load_numbers(since_start_ptr + at, HEADS, length)[:, None]
            written *= load_numbers(beta_ptr + at, HEADS, length)[:, None]
            if DELTA:
                inverse = load_tile(inverse_ptr + at * CHUNK, HEADS * CHUNK, length, 0, CHUNK, CHUNK, CHUNK)
                written = dot(inverse, narrowed(written, dtype))
            store_tile(written_ptr + at * VALUE, written, HEADS * VALUE, length, first, VALUE)
            written *= load_numbers(to_end_ptr + at, HEADS, length)[:, None]
            state *= tl.load(since_start_ptr + at + (length - 1) * HEADS)
            state = dot(tl.trans(key), narrowed(written, dtype), state)
            store_tile(states_ptr + ((chunk + step) * HEADS + head) * (KEY * VALUE), state, VALUE, KEY, first, VALUE)
        chunk += count
        tl.debug_barrier()  # the next segment may start from a state that other threads have just stored


@triton.jit(do_not_specialize=["table_ptr"])
def _read_out(
    table_ptr, query_ptr, key_ptr, value_ptr, log_decay_ptr, since_start_ptr, skip_ptr, written_ptr, states_ptr,
    output_ptr, query_stride, key_stride, value_stride, KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = key_ptr.dtype.element_ty
    chunk = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    first = tl.program_id(1) * VALUES
    length = chunk_length(field(table_ptr, chunk, REST))
    if length > 0:
        start = field(table_ptr, chunk, START)
        parent = field(table_ptr, chunk, PARENT)
        at = start * HEADS + head
        own_query_ptr = query_ptr + start * query_stride + head // SHARING * KEY
        own_key_ptr = key_ptr + start * key_stride + head // SHARING * KEY
        state_ptr = states_ptr + (parent * HEADS + head) * (KEY * VALUE)
        scores = tl.zeros([CHUNK, CHUNK], tl.float32)
        output = tl.zeros([CHUNK, VALUES], tl.float32)
        for row in range(0, KEY, KEYS):
            query = load_tile(own_query_ptr, query_stride, length, row, KEY, CHUNK, KEYS)
            key = load_tile(own_key_ptr, key_stride, length, row, KEY, CHUNK, KEYS)
            state = load_tile(
                state_ptr + row * VALUE, VALUE, rows_if_any(parent, KEY - row), first, VALUE, KEYS, VALUES
            )
            scores = dot(query, tl.trans(key), scores)
            output = dot(query, state, output)
        output *= load_numbers(since_start_ptr + at, HEADS, length)[:, None]
        scores *= decays(running_log_decay(log_decay_ptr + at, HEADS, length, dtype), 0, False)
        written = load_tile(written_ptr + at * VALUE, HEADS * VALUE, length, first, VALUE, CHUNK, VALUES)
        output = dot(narrowed(scores, dtype), written, output)
        if not DELTA:
            own_value_ptr = value_ptr + start * value_stride + head * VALUE
            value = load_tile(own_value_ptr, value_stride, length, first, VALUE, CHUNK, VALUES)
            output += value.to(tl.float32) * tl.load(skip_ptr + head).to(tl.float32)
        store_tile(output_ptr + at * VALUE, output, HEADS * VALUE, length, first, VALUE)
