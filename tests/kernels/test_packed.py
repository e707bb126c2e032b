"""Products that read 4-bit weights, against float64 products with what bitsandbytes unpacks."""

import pytest
import torch

from ft.engine.model.codes import Decode, Encoding
from ft.kernels.dispatch import pick
from ft.kernels.packed import Packed, PackedMatrix, multiply_packed_groups, sampling
from tests.kernels.test_operations import needs_triton, random, seeded  # noqa: F401
from tests.support import DEVICE, needs_c

functional = pytest.importorskip("bitsandbytes.functional")
in_torch_and_triton = pytest.mark.parametrize("implementation", ["torch", pytest.param("triton", marks=needs_triton)])


def quantized(*shape, dtype, kind="nf4", nested=True, size=64):
    weight = random(*shape, dtype=dtype).detach() * torch.rand(*shape[:-1], 1, device=DEVICE).to(dtype)
    values, state = functional.quantize_4bit(weight, blocksize=size, compress_statistics=nested, quant_type=kind)
    return Packed(values, state, shape), functional.dequantize_4bit(values, state).double().view(shape)


def assert_close(own, expected):
    assert (own - expected).norm() <= max(3e-6, torch.finfo(own.dtype).eps) * expected.norm()


@in_torch_and_triton
@pytest.mark.parametrize(
    ("rows", "dtype", "storage", "adapters"),
    [
        (1, torch.bfloat16, {}, "beside"),
        (70, torch.bfloat16, {"size": 128}, "below"),
        (17, torch.float32, {"kind": "fp4", "nested": False}, "beside"),
        (3, torch.float16, {}, None),
    ],
    ids=str,
)
def test_weights_one_above_the_other_with_their_adapters(implementation, rows, dtype, storage, adapters):
    depth = 640 if dtype == torch.bfloat16 else 128  # more than a step, and more than one block of scales
    weights, plain = zip(*(quantized(outputs, depth, dtype=dtype, **storage) for outputs in (37, 8)), strict=True)
    matrix = torch.cat(plain)
    riding = {}
    if adapters:
        riding[adapters] = random(*((45, 40) if adapters == "beside" else (16, depth)), dtype=dtype).detach()
        matrix = torch.cat([matrix, riding[adapters]], dim=int(adapters == "beside"))
    x = random(rows, matrix.shape[1], dtype=dtype, layout="wide rows").detach()
    bias = random(len(matrix), dtype=dtype).detach() * (torch.arange(len(matrix), device=DEVICE) < 45)
    packed = PackedMatrix(weights, **riding)
    output = packed.linear(x, bias if adapters else None, implementation)
    assert_close(output, x.double() @ matrix.T + bias * bool(adapters))


@in_torch_and_triton
@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_that_get_several_tiles_of_rows_one_row_or_none(implementation, is_transposed):
    weight, plain = quantized(4, 40, 128, dtype=torch.bfloat16)
    matrices = plain if is_transposed else plain.mT
    groups = torch.tensor([0] * 18 + [2] + [3] * 2, device=DEVICE)
    ends = torch.tensor([18, 18, 19, 21], dtype=torch.int32, device=DEVICE)
    rows = random(21, matrices.shape[1], dtype=torch.bfloat16).detach()
    output = pick(multiply_packed_groups, implementation)(rows, weight._replace(is_transposed=is_transposed), ends)
    assert_close(output, (rows.double()[:, None] @ matrices[groups])[:, 0])


def test_training_many_rows_and_blocks_that_cross_rows_are_left_to_unpacking():
    weight = quantized(8, 64, dtype=torch.bfloat16)[0]
    assert not weight.serves(torch.empty(1, 64), "triton")
    with sampling():
        assert weight.serves(torch.empty(128, 64), "triton")
        assert not weight.serves(torch.empty(129, 64), "triton")
        assert not quantized(8, 48, dtype=torch.bfloat16)[0].serves(torch.empty(1, 48), "triton")


def coded(*shape, encoding):
    """A random weight in that encoding, and its values as PyTorch's own number types give them."""
    *rows, columns = shape
    if encoding.values == "e2m1":
        codes = torch.randint(16, shape, dtype=torch.uint8)
        values = codes[..., ::2] + 16 * codes[..., 1::2]
        exponents, fractions = (codes % 8 // 2).double(), codes % 2 / 2
        plain = torch.where(exponents == 0, fractions, (1 + fractions) * 2 ** (exponents - 1)) * (1 - codes // 8 * 2.0)
    else:
        plain = torch.randn(shape).to({"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[encoding.values])
        values = plain.view(torch.uint8)
    types = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn, "float32": torch.float32}
    scales = (0.1 + torch.rand(*rows, columns // encoding.block)).to(types[encoding.scales])
    factors = torch.ones(*rows, 1) if encoding.scales == "float32" else torch.rand(*rows, 1)
    decode = Decode(encoding, scales.view(torch.uint8), factors.view(torch.uint8), torch.float32).to(DEVICE)
    plain = plain.double() * scales.double().repeat_interleave(encoding.block, dim=-1) * factors
    return decode.packed(values.to(DEVICE)), plain.to(DEVICE)


@pytest.mark.parametrize(
    "implementation", ["torch", pytest.param("triton", marks=needs_triton), pytest.param("c", marks=needs_c)]
)
@pytest.mark.parametrize(
    ("encoding", "dtype", "is_transposed"),
    [
        (Encoding("e2m1", "e4m3", 16), torch.bfloat16, True),
        (Encoding("e2m1", "e8m0", 32), torch.float32, False),
        (Encoding("e4m3", "float32", 32), torch.bfloat16, False),
        (Encoding("e5m2", "e8m0", 32), torch.float32, True),
    ],
    ids=str,
)
def test_published_encodings_unpack_and_multiply(implementation, encoding, dtype, is_transposed):
    weight, plain = coded(3, 20, 96, encoding=encoding)
    assert_close(weight.unpacked(dtype, implementation), plain.mT)
    matrices = plain if is_transposed else plain.mT
    ends = torch.tensor([2, 2, 3], dtype=torch.int32, device=DEVICE)
    rows = random(3, matrices.shape[1], dtype=dtype).detach()
    output = pick(multiply_packed_groups, implementation)(rows, weight._replace(is_transposed=is_transposed), ends)
    assert_close(output, (rows.double()[:, None] @ matrices[[0, 0, 2]])[:, 0])
