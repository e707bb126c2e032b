"""Each backend against dense attention under a mask that is built from the definition of a segment."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ft.engine.attention.backends import FASTEST_FIRST, Needs, backend_problem
from ft.engine.attention.hook import SegmentAttention
from ft.engine.batch import Segments
from ft.engine.plan.hardware import detect
from ft.engine.plan.probe import ChildProbe, try_call
from tests.engine.attention import stand_ins


@st.composite
def trees(draw):
    lengths = draw(st.lists(st.sampled_from([1, 2, 5, 17, 90]), min_size=1, max_size=6))
    return Segments(tuple(lengths), tuple(draw(st.integers(-1, index - 1)) for index in range(len(lengths))))


def visibility(segments, window):
    visible = torch.zeros(sum(segments.lengths), sum(segments.lengths), dtype=torch.bool)
    histories, place = [], 0
    for length, parent in zip(segments.lengths, segments.parents, strict=True):
        histories.append(history := list(histories[parent]) if parent >= 0 else [])
        for place in range(place, place + length):  # noqa: B020
            history.append(place)
            visible[place, history[-window:] if window else history] = True
        place += 1
    return visible


def assert_matches(backend, segments, window=None, softcap=None, key_heads=2, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    plain = [torch.randn(sum(segments.lengths), heads, 16, requires_grad=True) for heads in (4, key_heads, key_heads)]
    fast = [x.detach().to(device, dtype).requires_grad_() for x in plain]
    expected = stand_ins.dense(*plain, visibility(segments, window), 0.3, softcap)
    output = SegmentAttention(backend, segments)(*fast, 0.3, window, softcap).float().cpu()
    upstream = torch.randn_like(expected)
    tolerance = 1e-4 if dtype == torch.float32 else 8e-2
    own = output, *(grad.float().cpu() for grad in torch.autograd.grad(output, fast, upstream))
    torch.testing.assert_close(
        own, (expected, *torch.autograd.grad(expected, plain, upstream)), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("backend", FASTEST_FIRST)
@given(segments=trees(), window=st.sampled_from([None, 1, 4, 50]), key_heads=st.sampled_from([1, 2, 4]))
def test_grouped_heads_windows_and_shared_prefixes(backend, segments, window, key_heads):
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_ins.install(monkeypatch)
        assert_matches(backend, segments, window, key_heads=key_heads)


def test_a_segment_much_longer_than_its_window():
    assert_matches("sdpa", Segments((30, 1200, 40), (-1, 0, 0)), window=100)


def test_torch_2_11_has_no_grouped_heads(monkeypatch):
    stand_ins.install(monkeypatch, varlen=stand_ins.varlen_attn_2_11)
    assert_matches("varlen", Segments((5, 3, 4), (-1, 0, 0)), window=4)


def test_the_varlen_stand_in_has_the_installed_signature():
    from torch.nn.attention.varlen import varlen_attn

    real = inspect.signature(varlen_attn).parameters
    for name, own in inspect.signature(stand_ins.varlen_attn_2_11).parameters.items():
        assert (real[name].kind, real[name].default) == (own.kind, own.default)


@pytest.mark.parametrize("backend", FASTEST_FIRST)
@pytest.mark.parametrize("segments", [Segments((5, 3, 4), (-1, 0, 0)), Segments((9,), (-1,))])
def test_soft_capping_is_honoured_or_refused(backend, segments, monkeypatch):
    stand_ins.install(monkeypatch)
    if backend in ("flash", "sdpa"):
        assert_matches(backend, segments, softcap=0.5)
    else:
        with pytest.raises(NotImplementedError, match="soft-cap"):
            assert_matches(backend, segments, softcap=0.5)


@pytest.mark.parametrize("backend", ["flash", "varlen", "xformers"])
def test_the_probe_passes_a_working_kernel_and_catches_a_failing_backward(backend, monkeypatch):
    stand_ins.install(monkeypatch)
    assert try_call(backend, "bfloat16", "cpu") is None
    kernels = stand_ins.flash_attn_varlen_func, stand_ins.varlen_attn_2_11, stand_ins.memory_efficient_attention
    stand_ins.install(monkeypatch, *(stand_ins.failing_in_backward(kernel) for kernel in kernels))
    assert "no kernel image" in try_call(backend, "bfloat16", "cpu")


def test_a_probe_that_crashes_costs_only_its_child_and_runs_once(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("import os\nopen('calls', 'a').write('x')\nos._exit(139)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    probe = ChildProbe(detect("cpu"))
    assert probe("flash", "float16") == probe("flash", "float16") == "crashed in a test call (exit status 139)"
    assert (tmp_path / "calls").read_text() == "x"


@pytest.mark.gpu
def test_the_real_xformers_probe_passes_below_capability_12():
    pytest.importorskip("xformers")
    hardware = detect("cuda")
    if hardware.capability >= (12, 0):
        pytest.skip("here the probe may rightly fail")
    assert ChildProbe(hardware)("xformers", "bfloat16" if hardware.fast_bf16 else "float16") is None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", FASTEST_FIRST)
@pytest.mark.parametrize("window", [None, 7])
def test_the_real_kernels(backend, window):
    hardware = detect("cuda")
    if problem := backend_problem(backend, hardware, Needs("float16", sliding_window=bool(window)), lambda *_: None):
        pytest.skip(f"{backend} {problem}")
    assert_matches(backend, Segments((40, 9, 130, 5), (-1, 0, 0, -1)), window, device="cuda", dtype=torch.float16)
