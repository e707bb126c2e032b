import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _write_own_number(out_ptr):
    tl.store(out_ptr, tl.program_id(0) + tl.program_id(1))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card has its own order")
def test_kernels_are_tested_last_program_first_and_on_memory_full_of_nan():
    out = torch.zeros(1).new_empty(2)
    _write_own_number[3, 2](out)
    assert out[0] == 0
    assert out[1].isnan()
