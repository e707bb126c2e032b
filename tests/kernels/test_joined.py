"""Joined products and the kernels around them, against plain float64 formulas."""

import pytest
import torch

from ft.kernels.adapter_gradients import Slot, add_gradients
from ft.kernels.dequantize import dequantize
from ft.kernels.dispatch import pick
from ft.kernels.products import linear, multiply
from ft.kernels.refresh import Copy, copier
from tests.kernels.test_operations import implementations
from tests.support import DEVICE


@pytest.mark.parametrize("width", [16, 17, 34, 80])
def test_a_product_takes_nothing_from_beside_its_columns(width):
    both = torch.full((130, width + 16), torch.nan, dtype=torch.bfloat16)
    own = both[:, :width].fill_(1)
    assert (linear(own, own.new_ones(16, width), None, "torch") == width).all()
    multiply(own, own.new_ones(width, 16), "torch", out=both[:, width:])
    assert (both[:, width:] == width).all()


@implementations
@pytest.mark.parametrize(("tokens", "ranks"), [(7, (3, 5)), (1100, (16, 16)), (70, (72, 8))])
def test_adapter_gradients_are_added_in_their_places_and_nowhere_else(implementation, dtype, tokens, ranks):
    torch.manual_seed(0)
    width, spare = 136, 96
    x, low, grad, grad_low = (
        torch.randn(tokens, size + 8, device=DEVICE).to(dtype)[:, 8:] for size in (width, spare, 200, spare)
    )
    gradients = torch.randn(40_000, device=DEVICE)
    slots = Slot(0, 24, 0, ranks[0], 8, 10_000, 2.0), Slot(56, 144, 80, ranks[1], 20_000, 30_000, 0.5)
    expected = gradients.double()
    for first, outputs, first_rank, rank, down_at, up_at, scale in slots:
        own_grad, own_low, own_grad_low = (
            each.narrow(1, *span).double()
            for each, span in ((grad, (first, outputs)), (low, (first_rank, rank)), (grad_low, (first_rank, rank)))
        )
        expected[down_at:][: rank * width] += (own_grad_low.T @ x.double()).flatten()
        expected[up_at:][: outputs * rank] += scale * (own_grad.T @ own_low).flatten()
    is_untouched = expected == gradients
    pick(add_gradients, implementation)(gradients, slots, x, low, grad, grad_low)
    assert torch.equal(gradients[is_untouched], expected[is_untouched].float())
    # Triton sums in float32 to the end. A library's product rounds its sum to the type of its operands.
    allowed = 1e-5 if implementation == "triton" or dtype == torch.float32 else 5e-3
    assert (gradients - expected).norm() <= allowed * expected.norm()


@implementations
def test_one_refresh_writes_every_copy_rounded_to_the_nearest(implementation, dtype):
    values = torch.randn(9000, device=DEVICE)
    wide, thin = torch.zeros(700, 20, dtype=dtype, device=DEVICE), torch.zeros(4, 33, dtype=dtype, device=DEVICE)
    pick(copier, implementation)([Copy(8, wide[:, 12:19], 1.5), Copy(8000, thin[1:])])(values)
    assert torch.equal(wide[:, 12:19].flatten(), (values[8:4908] * 1.5).to(dtype))
    assert torch.equal(thin[1:].flatten(), values[8000:8099].to(dtype))
    assert not any(x.any() for x in (wide[:, :12], wide[:, 19], thin[0]))


@implementations
@pytest.mark.parametrize(("columns", "kind", "nested"), [(192, "nf4", True), (64, "fp4", False), (48, "nf4", True)])
def test_4_bit_weights_unpack_into_a_wider_matrix_as_bitsandbytes_does(implementation, dtype, columns, kind, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(100, columns, device=DEVICE).to(dtype)
    packed, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=nested, quant_type=kind)
    wide = torch.zeros(100, columns + 16, dtype=dtype, device=DEVICE)
    pick(dequantize, implementation)(packed, state, wide[:, :columns])
    torch.testing.assert_close(wide[:, :columns], functional.dequantize_4bit(packed, state))
    assert not wide[:, columns:].any()
