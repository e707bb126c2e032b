"""Each backend against dense attention under a mask that is built from the definition of a segment."""

import inspect

import pytest
import torch

from ft.backends.attention import AttentionNeeds, backend_problem, fastest_first
from ft.engine.attention.backends.sdpa import SdpaAttention
from ft.engine.attention.picks import EXAMPLES, Pick, kind_of
from ft.engine.attention.segments import SegmentAttention, StaticAttention
from ft.engine.attention.tables import Layout, Tables
from ft.engine.core.batch import Segments
from ft.engine.device.detect import detect
from ft.engine.plan.probe import ChildProbe, try_call
from ft.kernels.tiles import Tile, Tiles
from ft.kernels.tree_attention import Tree
from tests.engine.attention import stand_ins
from tests.machines import card
from tests.properties import given, settings, st
from tests.support import DEVICE, needs_c, needs_triton_loops

FASTEST_FIRST = fastest_first(card("H100"))
ON_A_CPU = (*FASTEST_FIRST, "sdpa on a GPU", "triton's twin")


@st.composite
def trees(draw):
    lengths = draw(st.lists(st.sampled_from([1, 2, 5, 17, 90]), min_size=1, max_size=6))
    parents, path = [], [-1]
    for index in range(len(lengths)):  # depth first, as the packer lays them out
        path = path[: draw(st.integers(1, len(path)))]
        parents.append(path[-1])
        path.append(index)
    return Segments(tuple(lengths), tuple(parents))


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


def assert_matches(
    backend, segments, window=None, softcap=None, key_heads=2, device="cpu", dtype=torch.float32, size=16, pick=None,
    value_size=None, sinks=False,
):  # fmt: skip
    torch.manual_seed(0)
    shapes = (4, size), (key_heads, size), (key_heads, value_size or size)
    plain = [torch.randn(sum(segments.lengths), *shape, requires_grad=True) for shape in shapes]
    plain += [torch.tensor([-2.0, 0.5, 3.0, 6.0], requires_grad=True)] * sinks
    fast = [x.detach().to(device, dtype).requires_grad_() for x in plain]
    *inputs, own_sinks = fast if sinks else (*fast, None)
    expected = stand_ins.dense(*plain[:3], visibility(segments, window), 0.3, softcap, *plain[3:])
    if backend == "sdpa on a GPU":
        output = SdpaAttention(segments, window, torch.device(device), dtype)(*inputs, 0.3, softcap, own_sinks)
    elif backend == "triton's twin":
        attend = Tables.of(segments, Pick("triton"), device).tree_kernel(window, "torch")
        output = attend(*inputs, 0.3, softcap, own_sinks)
    elif backend.endswith("in a graph"):
        layout = Layout.of(segments, pick or Pick(backend.removesuffix(" in a graph")))
        tables = (
            torch.from_numpy(x).to(device) for x in (segments.reach, segments.positions, layout.offsets(segments))
        )
        output = StaticAttention(Tables(layout, *tables))(*inputs, 0.3, window, softcap, own_sinks)
    else:
        attention = SegmentAttention(backend, segments, pick and dict.fromkeys(EXAMPLES, pick.as_json()))
        output = attention(*inputs, 0.3, window, softcap, own_sinks)
    output = output.float().cpu()
    upstream = torch.randn_like(expected)
    tolerance = 1e-4 if dtype == torch.float32 else 8e-2
    own = output, *(grad.float().cpu() for grad in torch.autograd.grad(output, fast, upstream))
    torch.testing.assert_close(
        own, (expected, *torch.autograd.grad(expected, plain, upstream)), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("backend", ON_A_CPU)
@given(segments=trees(), window=st.sampled_from([None, 1, 4, 50]), key_heads=st.sampled_from([1, 2, 4]))
def test_grouped_heads_windows_and_shared_prefixes(backend, segments, window, key_heads):
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_ins.install(monkeypatch)
        assert_matches(backend, segments, window, key_heads=key_heads)


@pytest.mark.parametrize("backend", ["sdpa", "sdpa on a GPU", "triton's twin"])
@given(
    segments=trees(),
    window=st.sampled_from([None, 1, 4, 50]),
    softcap=st.sampled_from([None, 0.5]),
    key_heads=st.sampled_from([1, 2, 4]),
    value_size=st.sampled_from([8, 16, 24]),
    sinks=st.booleans(),
)
def test_sinks_and_values_of_another_size(backend, segments, window, softcap, key_heads, value_size, sinks):
    assert_matches(backend, segments, window, softcap, key_heads, value_size=value_size, sinks=sinks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sink_that_goes_in_as_a_key_is_not_rounded_to_16_bits(dtype):
    query, key, value = torch.zeros(1, 1, 8, dtype=dtype), *torch.ones(2, 1, 1, 8, dtype=dtype)
    query[..., 0], sinks = 300.0, torch.tensor([90.03])
    output = SdpaAttention(Segments((1,), (-1,)), None, query.device, dtype)(query, key, value, 0.3, None, sinks)
    assert output[0, 0, 0].item() == pytest.approx(torch.sigmoid(torch.tensor(-0.03)).item(), abs=2e-3)


@pytest.mark.parametrize("backend", ["flash", "flash3", "flash4", "varlen", "xformers", "cudnn", "flash in a graph"])
@pytest.mark.parametrize("value_size", [8, 24])
def test_the_libraries_take_values_of_another_size_and_refuse_sinks(backend, value_size, monkeypatch):
    stand_ins.install(monkeypatch)
    assert_matches(backend, Segments((9, 9), (-1, -1)), value_size=value_size)
    with pytest.raises(NotImplementedError, match="no sinks"):
        assert_matches(backend, Segments((9, 9), (-1, -1)), sinks=True)


@pytest.mark.parametrize("backend", ["sdpa", "sdpa on a GPU"])
@pytest.mark.parametrize("window", [100, None])
def test_a_long_segment_behind_a_prefix(backend, window):
    assert_matches(backend, Segments((30, 1200, 40), (-1, 0, 0)), window=window)


def test_what_a_long_row_keeps_for_the_backward_pass_grows_with_its_length_and_no_faster():
    def kept_bytes(length):
        attention, sizes = SegmentAttention("sdpa", Segments((30, length), (-1, 0))), []
        inputs = torch.randn(3, 30 + length, 2, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            attention(*inputs, 0.3, None, None)
        return sum(sizes) + sum(mask.nbytes for mask in attention._prepared[None, torch.float32, 8, 8]._masks.values())

    assert kept_bytes(4000) < 2 * kept_bytes(2000)


@needs_triton_loops
@settings(max_examples=12)
@given(segments=trees(), window=st.sampled_from([None, 1, 4, 50]), key_heads=st.sampled_from([1, 4]))
def test_our_triton_kernel(segments, window, key_heads):
    assert_matches("triton", segments, window, key_heads=key_heads, device=DEVICE)


@needs_triton_loops
@pytest.mark.parametrize(
    ("dtype", "size", "window", "softcap"),
    [(torch.bfloat16, 64, None, None), (torch.float16, 72, 200, None), (torch.float32, 8, None, 0.5)],
)
def test_our_triton_kernel_with_blocks_that_need_no_mask(dtype, size, window, softcap):
    segments = Segments((150, 140, 3, 60, 9), (-1, 0, 1, 0, -1))
    assert_matches("triton", segments, window, softcap, device=DEVICE, dtype=dtype, size=size)


@needs_triton_loops
@pytest.mark.parametrize(("dtype", "size", "window"), [(torch.float32, 16, None), (torch.bfloat16, 24, 100)])
def test_the_keys_gradient_split_under_a_shared_prefix(dtype, size, window):
    segments, tiles = (
        Segments((40, 70, 9, 80, 11), (-1, 0, 1, 0, -1)),
        Tiles(*[Tile(64, 32, 4, 2)] * 2, Tile(32, 16, 4, 2)),
    )
    tree = Tree(torch.from_numpy(segments.reach), torch.from_numpy(segments.positions), window)
    assert tree.walks(16, 32, 128).extra_ends[0] > 1
    assert_matches("triton", segments, window, device=DEVICE, dtype=dtype, size=size, pick=Pick("triton", tiles, True))


@needs_triton_loops
@pytest.mark.parametrize(
    ("dtype", "size", "value_size", "window", "sinks"),
    [
        (torch.bfloat16, 16, 40, 4, True),
        (torch.float32, 184, 128, None, True),
        (torch.float32, 512, 512, None, False),
    ],
)
def test_our_triton_kernel_with_sinks_and_wide_keys(dtype, size, value_size, window, sinks):
    segments, pick = Segments((20, 50, 9, 3), (-1, 0, 0, -1)), Pick("triton", Tiles(*[Tile(32, 16, 4, 2)] * 3), True)
    tree = Tree(torch.from_numpy(segments.reach), torch.from_numpy(segments.positions), window)
    assert window or tree.walks(16, 32, 128).extra_ends[0]  # so that the keys' gradient comes in parts
    options = {"size": size, "value_size": value_size, "sinks": sinks, "pick": pick}
    assert_matches("triton", segments, window, device=DEVICE, dtype=dtype, **options)


@given(segments=trees(), window=st.sampled_from([None, 40]), extra=st.sampled_from([0, 1, 3, 50]))
def test_each_visit_of_a_block_of_keys_falls_to_one_program(segments, window, extra):
    tree = Tree(torch.from_numpy(segments.reach), torch.from_numpy(segments.positions), window)
    totals, (tasks, ends) = tree.visits(4, 8, by_key=True).total.tolist(), tree.walks(4, 8, extra)
    for block, (total, start, end) in enumerate(zip(totals, [0, *ends], ends, strict=False)):
        own = tasks[[extra + block, *range(start, end)]].tolist()
        assert [(owner, visit) for owner, *span in own for visit in range(*span)] == [(block, n) for n in range(total)]
    assert all(first >= end for _, first, end in tasks[ends[-1] : extra])
    assert not extra or (tasks[:, 2] - tasks[:, 1]).max() <= max(4, sum(totals) // extra + 1)


@pytest.mark.parametrize("backend", ["flash in a graph", "varlen in a graph", "cudnn in a graph", "cudnn"])
@pytest.mark.parametrize("window", [None, 4])
def test_the_libraries_on_rows_that_share_nothing(backend, window, monkeypatch, twins_for_triton):
    stand_ins.install(monkeypatch)
    lengths = (9, 9, 9) if "cudnn" in backend else (5, 17, 3)
    assert_matches(backend, Segments(lengths, (-1,) * 3), window)


def test_each_timed_example_is_of_its_own_kind():
    assert list(map(kind_of, EXAMPLES.values())) == list(EXAMPLES)
    assert kind_of(Segments((2048, 2048, 128), (-1,) * 3)) == kind_of(Segments((2047,) * 2, (-1,) * 2)) == "long"


@needs_c
@pytest.mark.usefixtures("c_layout")
@given(
    segments=trees(),
    window=st.sampled_from([None, 1, 4, 50]),
    softcap=st.sampled_from([None, 0.5]),
    key_heads=st.sampled_from([1, 2, 4]),
    size=st.sampled_from([2, 16, 40, 256]),
    value_size=st.sampled_from([None, 7, 128]),
    sinks=st.booleans(),
)
def test_our_c_kernel(segments, window, softcap, key_heads, size, value_size, sinks):
    assert_matches("c", segments, window, softcap, key_heads, size=size, value_size=value_size, sinks=sinks)


@needs_c
def test_our_c_kernel_takes_heads_of_512_and_no_more():
    assert_matches("c", Segments((20, 40, 9), (-1, 0, 0)), size=512)
    with pytest.raises(NotImplementedError, match="values of"):
        assert_matches("c", Segments((3,), (-1,)), value_size=520)


@needs_c
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_c_kernel_on_a_long_segment_behind_a_prefix(dtype):
    assert_matches("c", Segments((130, 700, 40), (-1, 0, 0)), dtype=dtype)


@given(segments=trees(), window=st.sampled_from([None, 3, 40]), sizes=st.sampled_from([(4, 8), (16, 4), (8, 8)]))
def test_a_block_is_skipped_only_if_none_of_it_is_seen_and_unmasked_only_if_all_is(segments, window, sizes):
    tree = Tree(torch.from_numpy(segments.reach), torch.from_numpy(segments.positions), window)
    visible, visits = visibility(segments, window), tree.visits(*sizes)
    for rows, order, whole, count in zip(visible.split(sizes[0]), *visits, strict=True):
        blocks = rows.split(sizes[1], dim=1)
        assert all(blocks[index].all() and blocks[index].shape[1] == sizes[1] for index in order[:whole])
        assert not any(blocks[index].any() for index in order[count:])


def test_packed_rows_do_not_visit_each_other_and_a_prefix_needs_no_mask():
    segments = Segments((16, 8, 8, 8), (-1, 0, 0, -1))
    visits = Tree(torch.from_numpy(segments.reach), torch.from_numpy(segments.positions), None).visits(8, 8)
    assert (visits.whole.tolist(), visits.total.tolist()) == ([0, 1, 2, 2, 0], [1, 2, 3, 3, 1])


def test_torch_2_11_has_no_grouped_heads(monkeypatch):
    stand_ins.install(monkeypatch, varlen=stand_ins.varlen_attn_2_11)
    assert_matches("varlen", Segments((5, 3, 4), (-1, 0, 0)), window=4)


def test_the_varlen_stand_in_has_the_installed_signature():
    from torch.nn.attention.varlen import varlen_attn

    real = inspect.signature(varlen_attn).parameters
    for name, own in inspect.signature(stand_ins.varlen_attn_2_11).parameters.items():
        assert (real[name].kind, real[name].default) == (own.kind, own.default)


@pytest.mark.parametrize("backend", ON_A_CPU)
@pytest.mark.parametrize("segments", [Segments((5, 3, 4), (-1, 0, 0)), Segments((9,), (-1,))])
def test_soft_capping_is_honoured_or_refused(backend, segments, monkeypatch):
    stand_ins.install(monkeypatch)
    if backend not in ("varlen", "xformers"):
        assert_matches(backend, segments, softcap=0.5)
    else:
        with pytest.raises(NotImplementedError, match="soft-cap"):
            assert_matches(backend, segments, softcap=0.5)


@pytest.mark.parametrize("backend", ["flash", "varlen", "xformers"])
def test_the_probe_passes_a_working_kernel_and_catches_a_failing_backward(backend, monkeypatch):
    stand_ins.install(monkeypatch)
    try_call(backend, "bfloat16", "cpu")
    kernels = stand_ins.flash_attn_varlen_func, stand_ins.varlen_attn_2_11, stand_ins.memory_efficient_attention
    stand_ins.install(monkeypatch, *(stand_ins.failing_in_backward(kernel) for kernel in kernels))
    with pytest.raises(RuntimeError, match="no kernel image"):
        try_call(backend, "bfloat16", "cpu")


def test_the_probe_tries_unusual_heads_as_they_are(monkeypatch):
    def without_wide_heads(query, *arguments, **options):
        assert query.shape[2] <= 128, "too wide"
        return stand_ins.flash_attn_varlen_func(query, *arguments, **options)

    def probe(backend, **heads):
        try_call(AttentionNeeds("bfloat16", **heads).probe_name(backend), "bfloat16", "cpu")

    stand_ins.install(monkeypatch, flash=without_wide_heads)
    probe("flash", head_size=128)
    probe("sdpa", head_size=192, value_head_size=128, sinks=True)
    with pytest.raises(AssertionError, match="too wide"):
        probe("flash", head_size=192, value_head_size=128)
    with pytest.raises(NotImplementedError, match="no sinks"):
        probe("flash", sinks=True)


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
    if problem := backend_problem(
        backend, hardware, AttentionNeeds("float16", sliding_window=bool(window)), lambda *_: None
    ):
        pytest.skip(f"{backend} {problem}")
    assert_matches(backend, Segments((40, 9, 130, 5), (-1, 0, 0, -1)), window, device="cuda", dtype=torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", *FASTEST_FIRST])
@pytest.mark.parametrize(
    ("size", "value_size", "sinks"), [(64, 64, True), (192, 128, False), (256, 256, False), (512, 512, False)]
)
def test_the_real_kernels_with_sinks_and_wide_keys(backend, size, value_size, sinks):
    needs = AttentionNeeds("float16", size, value_head_size=value_size, sinks=sinks)
    if problem := backend_problem(backend, detect("cuda"), needs, lambda *_: None):
        pytest.skip(f"{backend} {problem}")
    options = {"device": "cuda", "dtype": torch.float16, "size": size, "value_size": value_size, "sinks": sinks}
    assert_matches(backend, Segments((140, 9, 330, 5), (-1, 0, 0, -1)), **options)
