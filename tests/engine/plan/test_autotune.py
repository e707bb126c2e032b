import json
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ft import Recipe
from ft.backends.attention import AttentionNeeds
from ft.engine.attention.backends import sdpa
from ft.engine.attention.backends import triton as triton_backend
from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.core.batch import Segments
from ft.engine.core.facts import DataFacts
from ft.engine.plan.autotune import AttentionBenchmark, autotune, fastest_pick
from ft.engine.plan.choose import Planner
from ft.engine.plan.probe import ChildProbe
from ft.kernels.tiles import Tile, short_lists, usual_tiles
from tests.engine.attention import stand_ins
from tests.machines import SMALL, card
from tests.support import DEVICE, needs_triton_loops

H100 = 128, 2, 227 * 1024
SMALL_HEADS = AttentionNeeds("float32", head_size=16, heads=2, key_heads=1)


def test_an_h100_starts_from_its_measured_tiles_and_other_cards_try_them():
    assert set(usual_tiles(*H100)) == {Tile(64, 64, 4, 2)}
    assert all(Tile(64, 64, 4, 2) in tiles and len(tiles) <= 4 for tiles in short_lists(128, 2, 99 * 1024))


@pytest.mark.parametrize(("splitting_costs", "first_fails"), [(-0.5, False), (0.5, False), (0.5, True)])
def test_each_kernel_gets_its_fastest_tile_but_not_for_noise_nor_one_that_fails(splitting_costs, first_fails):
    first, short = usual_tiles(*H100), Tile(64, 32, 4, 3)
    costs = [{short: 0.5}, {first.queries: 0.8, short: 0.79}, {first.keys: math.inf if first_fails else 1, short: 0.7}]

    def milliseconds(pick):
        return (
            sum(own.get(tile, 1.0) for own, tile in zip(costs, pick.tiles, strict=True)) + splitting_costs * pick.splits
        )

    best, _ = fastest_pick(milliseconds, first, short_lists(*H100), shares=True)
    assert best == Pick("triton", first._replace(forward=short, keys=short), splitting_costs < 0)


def test_a_kernel_that_differs_or_fails_is_never_timed(monkeypatch):
    track = AttentionBenchmark(Segments((9, 5, 4), (-1, 0, 0)), SMALL_HEADS, "cpu")

    def not_causal(*arguments, causal, **options):
        return stand_ins.flash_attn_varlen_func(*arguments, **options | {"window_size": (-1, -1)})

    stand_ins.install(
        monkeypatch, flash=not_causal, xformers=stand_ins.failing_in_backward(stand_ins.memory_efficient_attention)
    )
    assert [track.milliseconds(Pick(name)) < math.inf for name in ("varlen", "flash", "xformers", "cudnn")] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(("heads", "library_serves"), [({"value_head_size": 8}, True), ({"sinks": True}, False)])
def test_attention_is_timed_with_the_models_values_and_sinks(heads, library_serves, monkeypatch, twins_for_triton):
    stand_ins.install(monkeypatch)
    track = AttentionBenchmark(Segments((9, 5, 4), (-1, 0, 0)), replace(SMALL_HEADS, **heads), "cpu")
    assert track.expected[0].shape[2] == heads.get("value_head_size", 16)
    assert [track.milliseconds(Pick(name)) < math.inf for name in ("triton", "varlen")] == [True, library_serves]


@needs_triton_loops
def test_a_race_gives_a_pick_and_times_for_each_kind(monkeypatch):
    monkeypatch.setattr("ft.engine.plan.autotune.median_seconds", lambda calls, device, rounds: [1.0])
    monkeypatch.setattr("ft.engine.plan.autotune.short_lists", lambda *card: [[Tile(32, 16, 4, 2)], [], []])
    examples = {"equal": Segments((6, 6), (-1, -1)), "shared short": Segments((4, 3, 2), (-1, 0, 0))}
    timings = autotune(["sdpa", "cudnn"], SMALL_HEADS, DEVICE, examples)
    assert [Pick.from_json(each).splits for each in timings.values()] == [False, True]
    assert set(timings["shared short"]["milliseconds"]) == {"triton", "sdpa"}
    assert ("cudnn" in timings["equal"]["milliseconds"]) == (DEVICE == "cpu")  # a GPU's has no float32


def test_the_reference_holds_one_head_at_a_time(monkeypatch):
    heads = []
    prepare = sdpa.prepare

    def watched(*settings):
        return lambda query, *others: heads.append(query.shape[1]) or prepare(*settings)(query, *others)

    monkeypatch.setattr(sdpa, "prepare", watched)
    needs = replace(SMALL_HEADS, heads=6, key_heads=2, sinks=True)
    track = AttentionBenchmark(Segments((9, 5, 4), (-1, 0, 0)), needs, "cpu")
    assert heads == [1] * 6
    assert track.milliseconds(Pick("sdpa")) < math.inf


def test_tiles_that_cannot_run_are_a_failure_with_a_cause_and_tiles_that_differ_are_not(monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    examples = {"short": Segments((6, 5), (-1, -1))}
    monkeypatch.setattr(triton_backend, "prepare", fail)
    with pytest.raises(RuntimeError, match="short rows: OutOfMemoryError"):
        autotune([], SMALL_HEADS, "cpu", examples)
    monkeypatch.setattr(triton_backend, "prepare", lambda *_: lambda query, key, value, *rest: query + key + value)
    assert autotune([], SMALL_HEADS, "cpu", examples)["short"]["milliseconds"] == {}


TIMINGS = {"long": {"milliseconds": {"triton": 2}}}
NEEDS = AttentionNeeds("bfloat16")


@pytest.fixture
def children(monkeypatch):
    """Stands in for child processes. Each gives `answer` to all its calls, or crashes if that is None."""
    children = SimpleNamespace(calls=[], answer={"result": TIMINGS})

    def run(command, **options):
        calls = json.loads(command[-1])[1]
        children.calls.append(calls)
        output = f"a library's warning\nft-probe: {json.dumps(children.answer)}\n" * len(calls) * bool(children.answer)
        return SimpleNamespace(stdout=output.encode(), stderr=b"...\nan illegal memory access\n", returncode=-6)

    monkeypatch.setattr("ft.engine.plan.probe.subprocess.run", run)
    return children


def test_a_card_is_timed_once_for_each_shape_of_heads(children):
    for name, size in (("H100", 64), ("H100", 64), ("H100", 128), ("B200", 64)):
        assert ChildProbe(card(name)).autotune(("varlen",), AttentionNeeds("bfloat16", size)) == TIMINGS
    needs = AttentionNeeds("bfloat16", 512, others=(replace(NEEDS, head_size=256), replace(NEEDS, layers=9)))
    assert list(ChildProbe(card("H100")).autotune(("varlen",), needs)["long"]["heads"]) == ["512", "256", "64"]
    assert list(map(len, children.calls)) == [1, 1, 1, 2]


def test_a_short_run_times_nothing_but_takes_what_a_long_one_found(children):
    probe = ChildProbe(card("H100"))
    assert "too short" in probe.autotune((), NEEDS, may_time=False)
    assert children.calls == []
    assert probe.autotune((), NEEDS) == probe.autotune((), NEEDS, may_time=False) == TIMINGS


@pytest.mark.parametrize(
    ("answer", "cause"), [(None, "status -6: an illegal memory access"), ({"problem": "had no memory"}, "no memory")]
)
def test_a_failed_timing_gives_its_cause_and_is_not_tried_again_for_a_day(children, answer, cause, monkeypatch):
    children.answer = answer
    for _ in range(2):
        assert cause in ChildProbe(card("H100")).autotune((), NEEDS)
    assert len(children.calls) == 1
    children.answer = {"result": TIMINGS}
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr("ft.engine.plan.probe.time", SimpleNamespace(time=lambda: tomorrow))
    assert ChildProbe(card("H100")).autotune((), NEEDS) == TIMINGS


def test_on_a_card_that_admits_one_process_this_one_probes_and_times(children, monkeypatch):
    children.answer = {"problem": "failed (CUDA error: CUDA-capable device(s) is/are busy or unavailable)"}
    monkeypatch.setattr("ft.engine.plan.autotune.autotune", lambda *asked: TIMINGS)
    probe = ChildProbe(replace(card("H100"), device="cpu"))
    assert probe.autotune((), NEEDS) == TIMINGS
    assert probe("sdpa", "float32") is None
    assert "No module named" in probe("flash4", "float32")


def test_the_probes_of_a_usual_plan_share_one_child_process(children):
    hardware = card("H100")
    probe = ChildProbe(hardware)
    data = DataFacts(300, run_tokens=1000)
    plan = Planner(Recipe(model="a/b", data="rows.csv"), hardware, SMALL, data, probe, probe.autotune).provisional()
    assert (plan.route.attention, plan.route.kernels, len(children.calls)) == ("triton", "triton", 1)


@pytest.mark.gpu
def test_the_real_race_finds_tiles_that_match():
    from ft.engine.device.detect import detect

    if (hardware := detect("cuda")).capability < (8, 0):
        pytest.skip("ft's attention needs compute capability 8.0")
    timings = ChildProbe(hardware).autotune(("varlen", "cudnn"), AttentionNeeds("bfloat16", 128))
    assert ["triton" in timings[kind]["milliseconds"] for kind in EXAMPLES] == [True] * len(EXAMPLES)
