"""Convolutions and scans over a tree of segments, against each row alone in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ft.engine.core.batch import Segments
from ft.engine.recurrence.lanes import chunk_table, static_table
from ft.engine.recurrence.tree import TreeRecurrence
from ft.kernels.convolution import convolve_one_token
from ft.kernels.dispatch import pick
from ft.kernels.group_norm import GroupNorm, group_norm
from ft.kernels.scan import CHUNK, LANES, ChunkRow, ScanInputs, scan_one_token
from ft.kernels.scan_gates import Decay, scan_gates
from tests.kernels.test_operations import assert_matches, implementations, needs_triton, random, seeded  # noqa: F401
from tests.properties import given, settings, st
from tests.support import DEVICE, needs_c, needs_triton_loops

# Segments shorter than a convolution and longer than a chunk, three deep, and a second root.
TREE = Segments((2, 1, 3, 1, 70, 5, 4), (-1, 0, 1, 1, 0, 4, -1))
SMALL = Segments((2, 1, 3, 1, 2, 4), (-1, 0, 1, 1, 0, -1))
FORK = Segments((67, 3, 2), (-1, 0, 0))
both_rules = pytest.mark.parametrize("is_delta", [True, False], ids=["delta rule", "mamba-2"])
in_torch_and_triton = pytest.mark.parametrize("implementation", ["torch", pytest.param("triton", marks=needs_triton)])


@st.composite
def trees(draw, most=5):
    lengths = draw(st.lists(st.sampled_from([1, 2, 5, 64, 65]), min_size=1, max_size=most))
    parents = []
    path = []
    for index in range(len(lengths)):
        path = path[: draw(st.integers(0, len(path)))]
        parents.append(path[-1] if path else -1)
        path.append(index)
    return Segments(tuple(lengths), tuple(parents))


def recurrence(segments, kernels="torch", scanner="torch"):
    tree = torch.from_numpy(static_table(segments)).to(DEVICE) if scanner == "triton" else segments
    return TreeRecurrence(torch.from_numpy(segments.positions).to(DEVICE), tree, kernels, scanner)


def row_by_row(segments, function, *tensors):
    rows = ([x[torch.from_numpy(keys)] for x in tensors] for keys in segments.keys)
    return torch.cat([function(*row)[-length:] for row, length in zip(rows, segments.lengths, strict=True)])


def token_by_token(query, key, value, log_decay, beta, skip=None, state=None):
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1) for x in (query, key))
    state = value.new_zeros(*key.shape[1:], value.shape[2]) if state is None else state
    outputs = []
    for at in range(len(value)):
        state = state * log_decay[at].exp()[:, None, None]
        error = value[at] - torch.einsum("hk,hkv->hv", key[at], state) if skip is None else value[at]
        state = state + key[at][:, :, None] * (beta[at][:, None] * error)[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query[at], state))
    return torch.stack(outputs) + (0 if skip is None else skip[:, None] * value), state


def scan_inputs(tokens, is_delta, sizes=(5, 3), decay=0.2, heads=(2, 4), dtype=torch.float32):
    """Keys point much the same way, so that the delta rule has much to correct."""
    vectors = (F.normalize(random(tokens, heads[0], sizes[0]) + 1, dim=2) for _ in range(2))
    value = random(tokens, heads[1] * sizes[1], dtype=dtype, layout="wide rows").unflatten(1, (heads[1], -1))
    log_decay, beta = torch.rand(2, tokens, heads[1], device=DEVICE)
    tensors = [*(x.to(dtype) for x in vectors), value, -decay * log_decay, beta]
    return [x.detach().requires_grad_() for x in tensors] + [random(heads[1], dtype=dtype)] * (not is_delta)


def assert_scan_matches(segments, scanner, is_delta, dtype=torch.float32, **shape):
    inputs = scan_inputs(sum(segments.lengths), is_delta, dtype=dtype, **shape)
    inputs[3].requires_grad_(bool(segments.positions.any()))  # a first token has no state to decay

    def plain(*tensors):
        return row_by_row(segments, lambda *row: token_by_token(*row, *tensors[5:])[0], *tensors[:5])

    def fast(*tensors):
        return recurrence(segments, scanner=scanner).scan("", ScanInputs(*tensors))

    assert_matches(fast, plain, *inputs, dtype=dtype, terms=10_000)


@implementations
@pytest.mark.parametrize(("width", "silu", "has_bias"), [(4, True, False), (3, False, True)])
def test_a_convolution_reads_only_a_tokens_own_row(implementation, dtype, width, silu, has_bias):
    def plain(x, weight, bias=None):
        total = row_by_row(
            SMALL, lambda row: F.conv1d(F.pad(row.T, (width - 1, 0)), weight[:, None], bias, groups=37).T, x
        )
        return F.silu(total) if silu else total

    assert_matches(
        lambda x, weight, bias=None: recurrence(SMALL, implementation).convolve("", x, weight, bias, silu),
        plain,
        random(sum(SMALL.lengths), 37, dtype=dtype, layout="wide rows"),
        *(random(*shape, dtype=dtype) for shape in [(37, width), (37,)][: 1 + has_bias]),
        dtype=dtype,
    )


@given(trees())
def test_a_tokens_taps_are_its_last_ancestors(segments):
    padded = [np.concatenate([[-1] * 3, keys]) for keys in segments.keys]
    windows = (
        np.lib.stride_tricks.sliding_window_view(x, 4)[-own:] for x, own in zip(padded, segments.lengths, strict=True)
    )
    assert recurrence(segments).taps(4).sources.tolist() == np.concatenate(list(windows)).tolist()


@pytest.mark.parametrize("scanner", ["torch", pytest.param("c", marks=needs_c)])
@settings(max_examples=8)
@given(trees(), st.booleans())
def test_a_scan_starts_each_segment_from_its_parents_state(scanner, segments, is_delta):
    assert_scan_matches(segments, scanner, is_delta)


@needs_c
@both_rules
@pytest.mark.parametrize("decay", [0.01, 3.0])
def test_the_c_scan_with_states_of_several_blocks(c_layout, is_delta, decay):
    assert_scan_matches(TREE, "c", is_delta, sizes=(70, 67), decay=decay)


@needs_triton_loops
@pytest.mark.parametrize(
    ("segments", "is_delta", "dtype", "shape"),
    [
        (TREE, True, torch.float32, {"heads": (1, 1), "decay": 0.01}),
        (TREE, False, torch.bfloat16, {"heads": (1, 1)}),
        (FORK, True, torch.float32, {"heads": (1, 1), "sizes": (35, 67), "decay": 3.0}),
        (FORK, True, torch.bfloat16, {"heads": (1, 1), "sizes": (70, 20), "decay": 0.01}),
        (Segments((3, 2), (-1, 0)), False, torch.float32, {}),
        (Segments((3, 2), (-1, 0)), True, torch.float16, {}),
    ],
)
def test_the_triton_scan(segments, is_delta, dtype, shape):
    assert_scan_matches(segments, "triton", is_delta, dtype, **shape)


@needs_triton_loops
def test_in_bfloat16_the_rounding_of_pairs_does_not_pile_up_in_the_gradient_of_the_decay_rate():
    segments = Segments((64,), (-1,))
    inputs = scan_inputs(64, True, sizes=(16, 16), decay=8.0, dtype=torch.bfloat16)
    upstream = random(64, 4, 16, dtype=torch.bfloat16).detach()
    outputs = (recurrence(segments, scanner=name).scan("", ScanInputs(*inputs)) for name in ("triton", "torch"))
    own, true = (torch.autograd.grad(output, inputs[3], upstream)[0] * inputs[3] for output in outputs)
    assert (own - true).sum(dim=0).norm() <= 0.015 * true.norm()


@given(trees(most=60))
def test_a_chunks_parent_is_earlier_in_its_lane_or_in_the_first_stage(segments):
    table = static_table(segments)
    bounds = table[: 2 * LANES + 1]
    rows = ChunkRow(*table[2 * LANES + 1 :].reshape(-1, len(ChunkRow._fields))[: bounds[-1]].T)
    chunks = np.arange(bounds[-1])
    lanes = np.searchsorted(bounds, chunks, side="right") - 1
    assert bounds[0] == 0 and (np.diff(bounds) >= 0).all() and (lanes % LANES < len(chunks)).all()
    ends = rows.start + np.minimum(rows.rest, CHUNK)
    assert sorted(np.concatenate(list(map(np.arange, rows.start, ends)))) == list(range(sum(segments.lengths)))
    before = recurrence(segments).taps(2).sources[:, 0].tolist()
    for chunk, parent in enumerate(rows.parent):
        assert before[rows.start[chunk]] == (-1 if parent < 0 else ends[parent] - 1)
        assert parent < 0 or (parent < chunk and lanes[parent] == lanes[chunk]) or lanes[parent] < LANES <= lanes[chunk]
        children = [rows.child[chunk]]
        while children[-1] >= 0:
            children.append(rows.sibling[children[-1]])
        assert sorted(children[:-1]) == chunks[rows.parent == chunk].tolist()


def test_rows_under_one_prompt_get_a_lane_each_and_share_a_graph_with_other_rows():
    segments = Segments((100, *[500] * 8), (-1, *[0] * 8))
    table = static_table(segments)
    assert np.diff(table[LANES : 2 * LANES + 1]).tolist() == [8] * 8 + [0] * (LANES - 8)
    assert len(table) == len(static_table(Segments((100,) * 41, (-1,) * 41)))


@needs_triton_loops
@both_rules
def test_the_triton_scan_goes_on_from_given_states(is_delta):
    from ft.kernels.triton.scan import scan_from

    segments = Segments((3, 66, 2), (-1, -1, 0))  # not depth first, as the generation engine may have them
    inputs = [x.detach() for x in scan_inputs(71, is_delta, heads=(1, 1))]
    initial = random(2, 1, 5, 3).detach()
    table, lasts = chunk_table(segments, has_initial_states=True)
    output, states = scan_from(ScanInputs(*inputs), torch.from_numpy(table).to(DEVICE), initial)
    for keys, length, last, root in zip(segments.keys, segments.lengths, lasts, (0, 1, 0), strict=True):
        expected, state = token_by_token(*(x[keys] for x in inputs[:5]), *inputs[5:], state=initial[root])
        torch.testing.assert_close((output[keys[-length:]], states[last]), (expected[-length:], state))


@in_torch_and_triton
@both_rules
def test_a_sampled_token_updates_its_rows_state_in_place(implementation, is_delta):
    inputs = [x.detach() for x in scan_inputs(2, is_delta, sizes=(70, 37))]
    states = random(3, 4, 70, 37).detach()
    before = states.clone()
    output = pick(scan_one_token, implementation)(ScanInputs(*inputs), states[:2])
    for row in range(2):
        expected, state = token_by_token(*(x[row, None] for x in inputs[:5]), *inputs[5:], state=before[row])
        torch.testing.assert_close((output[row], states[row]), (expected[0], state))
    assert torch.equal(states[2], before[2])


@in_torch_and_triton
@pytest.mark.parametrize(("width", "silu", "has_bias"), [(4, True, False), (3, False, True)])
def test_a_convolution_token_by_token(implementation, width, silu, has_bias):
    x = random(2, 5, 600, layout="wide rows").detach()
    weight = random(600, width).detach()
    bias = random(600).detach() if has_bias else None
    window = x.new_zeros(2, width, 600)
    outputs = [pick(convolve_one_token, implementation)(token, weight, bias, window, silu) for token in x.unbind(1)]
    total = F.conv1d(F.pad(x.double().mT, (width - 1, 0)), weight.double()[:, None], groups=600).float()
    total += bias[:, None] if has_bias else 0
    torch.testing.assert_close(torch.stack(outputs, dim=2), F.silu(total) if silu else total)


@implementations
@pytest.mark.parametrize(("weights", "gates_first"), [(0, False), (70, False), (210, True)])
def test_a_norm_over_groups_with_its_gate(implementation, dtype, weights, gates_first):
    def fast(x, gate=None, weight=0.3):
        return pick(group_norm, implementation)(x, gate, GroupNorm(70, 1e-2, weight, gates_first))

    def plain(x, gate=None, weight=None):
        active = 1 if gate is None else F.silu(gate)
        normed = F.rms_norm((x * active if gates_first else x).unflatten(1, (3, 70)), [70], eps=1e-2)
        scaled = (normed * (0.3 if weight is None else weight.view(-1, 70))).flatten(1)
        return scaled if gates_first else scaled * active

    x, gate = (random(19, 210, dtype=dtype, layout="wide rows") for _ in range(2))
    assert_matches(fast, plain, x, *([gate, random(weights, dtype=dtype)] if weights else []), dtype=dtype)


@implementations
@pytest.mark.parametrize("limits", [(0.0, float("inf")), (0.01, 5.0)])
def test_the_gates_of_a_scan(implementation, dtype, limits):
    def fast(step, log_rate, bias, strength=None):
        return torch.stack(pick(scan_gates, implementation)(step, strength, Decay(log_rate, bias, limits))).abs().log()

    def plain(step, log_rate, bias, strength=None):
        time_step = F.softplus(step + bias).clamp(*limits)
        return torch.stack([log_rate.exp() * time_step, time_step if strength is None else strength.sigmoid()]).log()

    step, strength = (random(90, 6, dtype=dtype, layout="wide rows", scale=scale) for scale in (6, 1))
    weights = (random(6, dtype=dtype) for _ in range(2))
    assert_matches(fast, plain, step, *weights, *[strength] * (limits[0] == 0), dtype=dtype)
