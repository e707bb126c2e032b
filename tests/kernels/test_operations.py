"""Each Triton or C kernel and its PyTorch twin, forward and backward, against a plain float64 formula."""

from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from ft.kernels.gated import gated
from ft.kernels.head import Replaced, all_logits, head_log_probs, head_loss
from ft.kernels.logprobs import LogitTransform
from ft.kernels.products import linear
from ft.kernels.projections import Projection, Recompute, project
from ft.kernels.rms_norm import Norm, add_rms_norm, rms_norm
from ft.kernels.rope import rope
from tests.support import DEVICE, needs_c

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
_IN_TORCH = [("torch", dtype) for dtype in _DTYPES]
_IN_TRITON = [pytest.param("triton", dtype, marks=needs_triton) for dtype in _DTYPES]
_IN_C = [pytest.param("c", dtype, marks=needs_c) for dtype in (torch.float32, torch.bfloat16)]
implementations = pytest.mark.parametrize(("implementation", "dtype"), _IN_TORCH + _IN_TRITON + _IN_C, ids=str)
without_triton = pytest.mark.parametrize(("implementation", "dtype"), _IN_TORCH + _IN_C, ids=str)
layouts = pytest.mark.parametrize("layout", ["contiguous", "wide rows", "strided"])
_TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def random(*shape, dtype=torch.float32, layout="contiguous", scale=1.0):
    size = shape[-1]
    whole = (torch.randn(*shape[:-1], 2 * size + 3, device=DEVICE) * scale).to(dtype)
    views = {"contiguous": whole[..., :size].contiguous(), "wide rows": whole[..., 3 : size + 3]}
    return views.get(layout, whole[..., : 2 * size : 2]).requires_grad_()


def assert_matches(fast, plain, *inputs, dtype=torch.float32, terms=1):
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    before = [x.detach().clone() for x in inputs]
    output, expected = fast(*inputs), plain(*wide)
    upstream = random(*output.shape, dtype=output.dtype, layout="strided").detach()
    grads = torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)
    expected_grads = torch.autograd.grad(expected, [x for x in wide if x.requires_grad], upstream.double())
    for own, true in zip((output, *grads), (expected, *expected_grads), strict=True):
        assert own.shape == true.shape
        assert (own - true).norm() <= max(_TOLERANCE[dtype], 1e-9 * terms) * true.norm()  # long sums round more
    assert all(map(torch.equal, inputs, before))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@implementations
@layouts
@pytest.mark.parametrize(
    ("shape", "offset", "trained"), [((2, 7, 37), 0.0, True), ((19, 2100), 1.0, True), ((70, 3, 64), 1.0, False)]
)
def test_rms_norm(implementation, dtype, layout, shape, offset, trained):
    assert_matches(
        lambda x, weight: rms_norm(x, Norm(weight, 1e-2, offset), implementation),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt() * (weight + offset),
        random(*shape, dtype=dtype, layout=layout),
        random(shape[-1], dtype=dtype, layout=layout).requires_grad_(trained),
        dtype=dtype,
    )


@implementations
@pytest.mark.parametrize("is_joined", [False, True], ids=["apart", "joined"])
@pytest.mark.parametrize("norms", [None, "frozen", "trained"])
@pytest.mark.parametrize(("heads", "size", "layout"), [((3, 1, 1), 10, "wide rows"), ((8, 2, 2), 128, "contiguous")])
def test_rope_at_positions_that_restart_and_branch(implementation, dtype, is_joined, norms, heads, size, layout):
    assert_rope_matches(implementation, dtype, is_joined, norms, heads, size, layout, size // 2)


@pytest.mark.parametrize(
    "implementation", ["torch", *(pytest.param(x, marks=y) for x, y in (("triton", needs_triton), ("c", needs_c)))]
)
@pytest.mark.parametrize(("is_joined", "norms"), [(True, None), (False, "trained")])
@pytest.mark.parametrize(("pairs", "interleaved"), [(3, False), (3, True), (10, True)])
def test_partial_and_interleaved_rope(implementation, is_joined, norms, pairs, interleaved):
    assert_rope_matches(implementation, torch.float32, is_joined, norms, (3, 1, 1), 20, "wide rows", pairs, interleaved)


def assert_rope_matches(implementation, dtype, is_joined, norms, heads, size, layout, pairs, interleaved=False):
    positions = torch.tensor([0, 1, 2, 3, 4, 3, 0, 9000], device=DEVICE)
    angles = positions[:, None] * 10_000 ** -torch.linspace(0, 1, pairs, device=DEVICE)
    cos, sin = (torch.cat([x, x], dim=1).to(dtype)[:, :pairs] for x in (angles.cos(), angles.sin()))

    def fast(x, *weights):
        projected = [x.clone()] if is_joined else x.split([size * count for count in heads], dim=1)
        own = [Norm(weight, 1e-2, offset) for offset, weight in enumerate(weights)]
        return torch.cat(rope(projected, heads, cos, sin, own, implementation, interleaved=interleaved), dim=1)

    def plain(x, *weights):
        *parts, value = x.unflatten(1, (-1, size)).split(heads, dim=1)
        for offset, weight in enumerate(weights):
            parts[offset] = F.rms_norm(parts[offset], [size], weight + offset, 1e-2)
        rotated, rest = torch.cat(parts, 1).split([2 * pairs, size - 2 * pairs], dim=-1)
        shape, side = ((pairs, 2), 3) if interleaved else ((2, pairs), 2)
        turned = (
            torch.complex(*rotated.unflatten(2, shape).unbind(side))
            * torch.complex(cos.double(), sin.double())[:, None]
        )
        return torch.cat(
            [torch.cat([torch.stack([turned.real, turned.imag], side).flatten(2), rest], dim=-1), value], dim=1
        )

    weights = [random(size, dtype=dtype).requires_grad_(norms == "trained") for _ in range(2 * bool(norms))]
    x = random(len(positions), sum(heads) * size, dtype=dtype, layout=layout)
    assert_matches(fast, plain, x, *weights, dtype=dtype)


@implementations
@layouts
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid"])
@pytest.mark.parametrize("scale", [1.0, 30.0])
def test_swiglu_geglu_and_the_output_gate(implementation, dtype, layout, activation, scale):
    activate = {"silu": F.silu, "sigmoid": F.sigmoid}.get(activation, lambda x: F.gelu(x, approximate="tanh"))
    assert_matches(
        lambda gate, up: gated(gate, up, activation, implementation),
        lambda gate, up: activate(gate) * up,
        random(1, 9, 301, dtype=dtype, layout=layout, scale=scale),
        random(1, 9, 301, dtype=dtype, layout=layout),
        dtype=dtype,
    )


@needs_triton
@pytest.mark.parametrize(
    "operation",
    [
        lambda x, how: rms_norm(x, Norm(x[0, 0].detach(), 1e-2), how),
        lambda x, how: gated(x, x.detach(), "silu", how),
        lambda x, how: rope([x.flatten(1)] * 3, [4] * 3, x[:, 0, :32].detach(), x[:, 1, :32].detach(), (), how)[0],
    ],
)
def test_bfloat16_is_rounded_to_the_nearest(operation):
    x, upstream = (random(9, 4, 64, dtype=torch.bfloat16) for _ in range(2))
    wide = x.detach().float().requires_grad_()
    output, expected = operation(x, "triton"), operation(wide, "torch")
    output.backward(upstream), expected.backward(upstream.float())
    for own, true in ((output, expected), (x.grad, wide.grad)):
        assert (own == true.bfloat16()).float().mean() > 0.98  # cut short, half would differ


def assert_head_matches(implementation, vocab, transform, *, trained, dtype=torch.float32, layout="contiguous"):
    targets = torch.tensor([0, vocab - 1, 5, vocab // 2, 5], device=DEVICE)

    def plain(hidden, weight, bias):
        logits = F.linear(hidden, weight, bias) * transform.scale
        logits = (logits / transform.cap).tanh() * transform.cap if transform.cap else logits
        return -F.cross_entropy(logits, targets, reduction="none")

    assert_matches(
        lambda hidden, weight, bias: head_log_probs(hidden, weight, bias, targets, transform, 2, implementation),
        plain,
        random(5, 9, dtype=dtype, layout=layout),
        random(vocab, 9, dtype=dtype, layout=layout, scale=0.5).requires_grad_(trained),
        random(vocab, dtype=dtype).requires_grad_(trained),
        dtype=dtype,
        terms=vocab,
    )


@implementations
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "transform", [LogitTransform(), LogitTransform(0.25), LogitTransform(2.0, 3.0), LogitTransform(1.0, 50.0)]
)
def test_head_honours_scaling_and_soft_capping(implementation, dtype, trained, transform):
    assert_head_matches(implementation, 77, transform, trained=trained, dtype=dtype, layout="strided")


@pytest.mark.parametrize("implementation", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("vocab", [65_537, 151_936])
def test_head_on_a_real_vocabulary(implementation, vocab):
    assert_head_matches(implementation, vocab, LogitTransform(), trained=vocab < 100_000)


@needs_triton
def test_the_head_kernel_reaches_logits_beyond_2_to_the_31():
    from ft.kernels.triton.head import cross_entropy_

    stride = 2**30 + 16  # the pages between the rows are never touched
    logits = torch.empty(2 * stride + 100, dtype=torch.float16, device=DEVICE).as_strided((3, 100), (stride, 1))
    logits.copy_(torch.randn(3, 100))
    targets = torch.tensor([1, 2, 99], device=DEVICE)
    expected = -F.cross_entropy(logits.float(), targets, reduction="none")
    torch.testing.assert_close(cross_entropy_(logits, targets, None, LogitTransform(), None), expected)


@implementations
@pytest.mark.parametrize("transform", [LogitTransform(1.5), LogitTransform(2.0, 3.0)], ids=["streamed", "capped"])
def test_trained_tokens_stand_in_for_rows_of_a_frozen_head(implementation, dtype, transform):
    weight, bias = (random(*shape, dtype=dtype, scale=0.5).detach() for shape in ((4201, 8), (4201,)))
    ids = torch.tensor([4200, 3, 2048], device=DEVICE)
    targets = torch.tensor([3, 4, 4200], device=DEVICE)

    def logits(x, rows):
        return transform(F.linear(x, weight.double().index_copy(0, ids, rows), bias.double()))

    def fast(x, rows):
        return head_log_probs(x, weight, bias, targets, transform, 2, implementation, None, Replaced(ids, rows))

    inputs = random(3, 8, dtype=dtype), random(3, 8)
    assert_matches(fast, lambda *both: -F.cross_entropy(logits(*both), targets, reduction="none"), *inputs, dtype=dtype)
    with torch.no_grad():
        own = all_logits(inputs[0], weight, bias, transform, implementation, Replaced(ids, inputs[1]))
        expected = logits(*(x.double() for x in inputs))
    assert (own - expected).norm() <= _TOLERANCE[dtype] * expected.norm()
    assert (own - expected)[:, ids].norm() <= _TOLERANCE[dtype] * expected[:, ids].norm()


def test_rows_of_logits_are_aligned_on_a_gpu_whatever_the_vocabulary():
    hidden, weight = (random(rows, 8).detach() for rows in (3, 77))
    seen = [all_logits(hidden, weight, None, LogitTransform(scale), "triton") for scale in (1.0, 0.5)]
    head_loss(hidden, weight, None, lambda logits, *_: seen.append(logits) or logits[:, 0], 3, "triton")
    assert [(x.shape, x.stride()) for x in seen] == [((3, 77), (80, 1))] * 3


def test_the_head_keeps_nothing_of_the_vocabularys_size():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        targets = torch.zeros(50, dtype=torch.long, device=DEVICE)
        head_log_probs(random(50, 8), random(1000, 8).detach(), None, targets, LogitTransform(), 16, "torch")
    assert kept == [50 * 8]


@without_triton
@pytest.mark.parametrize("remade", [False, True])
def test_projections_with_and_without_an_adapter(implementation, dtype, remade):
    weights = [random(size, 11, dtype=dtype).detach() for size in (5, 7, 3)]
    bias = random(5, dtype=dtype).detach()

    def fast(half, down_0, up_0, down_2, up_2):
        projections = [
            Projection(lambda: weights[0], bias, down_0, up_0, 0.5),
            Projection(lambda: weights[1]),
            Projection(lambda: weights[2], None, down_2, up_2, 3.0),
        ]
        remake = Recompute(lambda x: x * 2, (half,)) if remade else None
        return torch.cat(project(half * 2, projections, implementation, remake), dim=-1)

    def plain(half, down_0, up_0, down_2, up_2):
        merged = [weights[0] + 0.5 * up_0 @ down_0, weights[1].double(), weights[2] + 3.0 * up_2 @ down_2]
        return F.linear(half * 2, torch.cat(merged), F.pad(bias.double(), (0, 10)))

    adapters = random(2, 11), random(5, 2), random(4, 11), random(3, 4)
    assert_matches(fast, plain, random(2, 6, 11, dtype=dtype, layout="strided"), *adapters, dtype=dtype)


@implementations
@pytest.mark.parametrize("with_update", [False, True])
def test_the_residual_sum_with_its_norm(implementation, dtype, with_update):
    def plain(x, weight, update=0):
        total = x + update
        return torch.cat([total / (total.square().mean(-1, keepdim=True) + 1e-2).sqrt() * weight, total])

    assert_matches(
        lambda x, weight, update=None: torch.cat(add_rms_norm(x, update, Norm(weight, 1e-2), implementation)),
        plain,
        random(2, 7, 37, dtype=dtype),
        random(37, dtype=dtype),
        *[random(2, 7, 37, dtype=dtype, layout="wide rows")] * with_update,
        dtype=dtype,
    )


@pytest.mark.parametrize("rows", [1, 5, 64, 65])
def test_a_product_of_few_rows(rows):
    x, weight, bias = torch.randn(rows, 24), torch.randn(128, 24), torch.randn(128)
    torch.testing.assert_close(linear(x, weight, bias, "torch"), x @ weight.T + bias)


@without_triton
@pytest.mark.parametrize("tokens", [3, 1100])
def test_a_frozen_head_over_several_blocks_of_the_vocabulary(implementation, dtype, tokens):
    weight, bias = (random(*shape, dtype=dtype, scale=0.5).detach() for shape in ((4500, 8), (4500,)))
    targets = torch.linspace(0, 4499, tokens, device=DEVICE).long()
    assert_matches(
        lambda x: head_log_probs(x, weight, bias, targets, LogitTransform(1.5), 128, implementation),
        lambda x: -F.cross_entropy(F.linear(x, weight.double(), bias.double()) * 1.5, targets, reduction="none"),
        random(tokens, 8, dtype=dtype),
        dtype=dtype,
    )
