"""What only the C kernels can get wrong. `test_operations.py` holds them against the same formulas as the others."""

import math
from pathlib import Path

import pytest
import torch

from ft.engine.attention.segments import SegmentAttention
from ft.engine.core.batch import Segments
from ft.kernels.c import products
from ft.kernels.c.library import CompileError, build, compiler
from ft.kernels.gated import gated
from ft.kernels.head import head_log_probs
from ft.kernels.logprobs import LogitTransform
from ft.kernels.products import multiply
from ft.kernels.rms_norm import Norm, rms_norm
from ft.kernels.tree_attention import Tree, tree_attention
from tests.properties import given, settings, st
from tests.support import needs_c

pytestmark = needs_c
sizes = st.sampled_from([1, 5, 6, 16, 31, 33, 65, 193, 289, 600])


def matrix(rows, columns, layout, dtype):
    """A view with a margin around it, and all its memory."""
    memory = torch.randn(2 * (rows + 2) * (columns + 2)).to(dtype)
    strides = {"rows": (columns + 2, 1), "columns": (1, rows + 2), "neither": (2 * columns + 2, 2)}[layout]
    return memory.as_strided((rows, columns), strides, 1), memory


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.usefixtures("c_layout")
@settings(max_examples=300)
@given(
    shape=st.tuples(sizes, sizes, sizes) | st.permutations([7, 20, 3500]) | st.permutations([48, 101, 1568]),
    layouts=st.lists(st.sampled_from(["rows", "columns", "neither"]), min_size=3, max_size=3),
    dtypes=st.sampled_from([(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]),
    scale=st.sampled_from([1.0, 0.5]),
    adds=st.booleans(),
    count=st.sampled_from([1, 3]),
)
def test_a_product_of_any_shape_and_layout_writes_only_its_own_places(
    threads, shape, layouts, dtypes, scale, adds, count
):
    torch.manual_seed(0)
    threads(count)
    rows, depth, columns = shape
    a, _ = matrix(rows, depth, layouts[0], dtypes[0])
    b, _ = matrix(depth, columns, layouts[1], dtypes[0])
    out, memory = matrix(rows, columns, layouts[2], dtypes[1])
    expected = memory.double()
    expected.as_strided(out.shape, out.stride(), 1).mul_(adds).add_(scale * a.double() @ b.double())
    products.multiply(a, b, out, scale, adds=adds)
    rounding = 1e-5 if out.dtype == torch.float32 else 2**-8
    rounds_partial_sums = out.dtype == torch.bfloat16 and depth > 1600
    atol = (4 * rounding if rounds_partial_sums else 2e-5) * math.sqrt(depth)
    torch.testing.assert_close(memory.double(), expected, atol=atol, rtol=rounding)


@pytest.mark.usefixtures("c_layout")
@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 130), min_size=1, max_size=4),
    window=st.sampled_from([None, 3, 50]),
    softcap=st.sampled_from([0.0, 2.0]),
    key_heads=st.sampled_from([1, 3]),
    head_sizes=st.sampled_from([(32, 32), (96, 64), (40, 40)]),
    count=st.sampled_from([1, 2]),
)
def test_attention_in_bfloat16_is_its_twins_but_for_rounding(
    threads, lengths, window, softcap, key_heads, head_sizes, count
):
    torch.manual_seed(0)
    threads(count)
    segments = Segments(tuple(lengths), (-1, 0, 0, -1)[: len(lengths)])
    tree = Tree(torch.from_numpy(segments.reach), torch.from_numpy(segments.positions), window)
    size, value_size = head_sizes
    shapes = (3, size), (key_heads, size), (key_heads, value_size), (3, value_size)
    *inputs, grad = (torch.randn(sum(lengths), *shape).bfloat16() for shape in shapes)

    def outcome(implementation, dtype):
        own = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = tree_attention(*own, None, tree, size**-0.5, softcap, implementation)
        return [x.float() for x in (output, *torch.autograd.grad(output, own, grad.to(dtype)))]

    for found, exact in zip(outcome("c", torch.bfloat16), outcome("torch", torch.float32), strict=True):
        assert (found - exact).norm() <= 1e-2 * max(exact.norm(), 1)


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=str)
@pytest.mark.parametrize("implementation", ["torch", "c"])
def test_the_streamed_head_over_several_blocks_of_words(implementation, dtype, allowed):
    hidden = torch.randn(37, 24).to(dtype).requires_grad_()
    weight = (torch.randn(4500, 24) * torch.linspace(0.1, 0.4, 4500)[:, None]).to(dtype)  # so that the top rises
    bias = torch.randn(4500).to(dtype)
    targets = torch.tensor([0, 2047, 2048, 4499, *range(7, 4500, 137)])
    found = head_log_probs(hidden, weight, bias, targets, LogitTransform(0.5), 8, implementation)
    logits = 0.5 * (hidden.double() @ weight.double().T + bias.double())
    exact = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(found.double(), exact, atol=allowed, rtol=allowed)
    gradients = (torch.autograd.grad(x.sum(), hidden)[0] for x in (found, exact))
    torch.testing.assert_close(*gradients, atol=allowed, rtol=allowed)


def test_threads_that_take_tasks_in_any_order_give_the_same_bits(threads):
    threads(3)
    inputs = [torch.randn(300, heads, 32, requires_grad=True) for heads in (4, 2, 2)]

    def outcome():
        output = SegmentAttention("c", Segments((100, 120, 80), (-1, 0, 0)))(*inputs, 0.2, None, None)
        rows = output.detach().flatten(1)
        return output, *torch.autograd.grad(output, inputs, output), multiply(rows, rows.T, "c")

    first = outcome()
    assert all(all(map(torch.equal, first, outcome())) for _ in range(5))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_never_hidden(bad):
    x = torch.ones(3, 1, 40)
    x[1, 0, 35] = bad
    attention = SegmentAttention("c", Segments((3,), (-1,)))
    for output in (
        gated(x, torch.ones_like(x), "silu", "c"),
        rms_norm(x, Norm(torch.ones(40), 1e-6), "c"),
        attention(x, *torch.ones(2, 3, 1, 40), 1.0, None, None),
    ):
        assert output.isfinite().all(dim=2)[:, 0].tolist() == [True, False, True]


def test_the_exponential_over_its_whole_range():
    x = torch.linspace(-60, 200, 20_001)
    exact = torch.nn.functional.silu(x.double()).float()
    torch.testing.assert_close(gated(x, torch.ones_like(x), "silu", "c"), exact, rtol=5e-7, atol=0)
    assert gated(torch.tensor([-1e4]), torch.ones(1), "silu", "c").abs() < 1e-30


def test_what_it_would_misread_is_refused():
    x = torch.ones(2, 8)
    with pytest.raises(NotImplementedError, match="float16"):
        gated(x.half(), x.half(), "silu", "c")
    with pytest.raises(NotImplementedError, match="in place of"):
        rms_norm(x, Norm(torch.ones(4), 1e-6), "c")
    with pytest.raises(NotImplementedError, match="513"):
        SegmentAttention("c", Segments((3,), (-1,)))(*torch.ones(3, 3, 1, 513), 1.0, None, None)
    with pytest.raises(ValueError, match="times"):
        multiply(x, x, "c")


@pytest.mark.parametrize("chip", ["haswell", "skylake-avx512"])
def test_it_compiles_for_avx2_and_avx512_without_a_warning(chip):
    assert build(compiler(), [f"-march={chip}", "-Wall", "-Wextra", "-Werror"]).tree_attention


def test_a_compiler_that_fails_or_is_missing_says_why():
    Path("cc").write_text("#!/bin/sh\necho 'fatal error: stdint.h: No such file' >&2\nexit 1\n")
    Path("cc").chmod(0o755)
    for name, cause in ((Path("cc").absolute(), "stdint"), ("no-such-cc", "no-such-cc")):
        with pytest.raises(CompileError, match=cause):
            build(name)


def test_a_build_is_kept_for_its_chip_and_source(monkeypatch):
    Path("source").mkdir()
    monkeypatch.setattr("ft.kernels.c.library._FOLDER", Path("source").absolute())
    Path("cc").write_text(f'#!/bin/sh\ncase "$*" in *-dM*) ;; *) echo >> compiled;; esac\nexec {compiler()} "$@"\n')
    Path("cc").chmod(0o755)

    def answer_and_builds(answer, *flags, folder="kept"):
        Path("source/answer.c").write_text(f"int answer(void) {{ return {answer}; }}")
        return build("./cc", flags, Path(folder).absolute()).answer(), len(Path("compiled").read_text())

    assert answer_and_builds(1) == (1, 1)
    (first,) = Path("kept").iterdir()
    assert answer_and_builds(1) == (1, 1)
    assert answer_and_builds(2) == (2, 2)
    assert answer_and_builds(2, "-mno-avx2") == (2, 3)
    Path("damaged").mkdir()
    Path("damaged", first.name).write_text("not a library")
    assert answer_and_builds(1, folder="damaged") == (1, 4)
    assert answer_and_builds(1, folder="damaged") == (1, 4)
    assert answer_and_builds(1, folder="cc/no-such-folder") == (1, 5)
