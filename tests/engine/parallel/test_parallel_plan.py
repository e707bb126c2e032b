"""How many processes, which mode, and which rows go where."""

from dataclasses import replace

import numpy as np
import pytest

from ft import Recipe, UserError
from ft.engine.core.facts import DataFacts, ExpertFacts, LayerFacts
from ft.engine.data.assign import assign_rows
from ft.engine.plan.choose import Planner
from tests.machines import HUGE, LAPTOP, LARGE, SMALL, FakeProbe, card, with_layers
from tests.properties import given, st
from tests.support import example

FOUR_BITS = {"name": "a/b", "quantize": "4bit"}
# Qwen3 235B-A22B, with an adapter on its attention.
MIXTURE = replace(
    HUGE,
    parameters=235 * 10**9,
    hidden=4096,
    layers=(LayerFacts(8 * 1536, 128, 512, 8192, experts=ExpertFacts(128, 8, 4096, 3072, 1536)),) * 94,
)


def planned(hardware, facts=SMALL, launched=None, longest=2048, **blocks):
    recipe = Recipe(**{"model": "a/b", "data": "rows.csv", **blocks})
    facts = facts if recipe.lora else replace(facts, adapter_parameters=0)
    return Planner(recipe, hardware, facts, DataFacts(longest), FakeProbe(), launched=launched).provisional()


@pytest.mark.parametrize(
    ("hardware", "facts", "blocks", "expected"),
    [
        (LAPTOP, SMALL, {}, (1, "none")),
        (LAPTOP, SMALL, {"engine": {"processes": 2}}, (2, "ddp")),
        (card("H100", count=8), LARGE, {}, (8, "ddp")),
        (card("H100", count=8), LARGE, {"lora": False}, (8, "fsdp")),
        (card("H100", count=8), HUGE, {}, (8, "fsdp")),
        (card("H100", count=8), HUGE, {"lora": False, "launched": 64}, (64, "fsdp")),
        (card("RTX 4090", count=8), LARGE, {"lora": False}, (8, "tensor")),
        (card("H100", count=8), MIXTURE, {}, (8, "{fsdp: 8, expert: 8}")),
        (
            card("H100", count=8, host_memory=2 * 10**12),
            LARGE,
            {"longest": 10**6, "model": FOUR_BITS},
            (8, "{ddp: 4, context: 2}"),
        ),
        (card("H100", count=8, host_memory=2 * 10**12), LARGE, {"longest": 200_000}, (8, "ddp")),
        (card("RTX 4090", count=2, host_memory=128 * 10**9), HUGE, {"model": FOUR_BITS}, (2, "fsdp")),
        (LAPTOP, SMALL, {"engine": {"parallel": {"context": 2}}}, (2, "context")),
        (card("H100", count=8), LARGE, {"engine": {"parallel": {"context": 2}}}, (8, "{ddp: 4, context: 2}")),
        (card("H100", count=8), HUGE, {"engine": {"parallel": {"context": 2}}}, (8, "{fsdp: 4, context: 2}")),
        (card("H100", count=8), SMALL, {"method": "grpo", "grpo": {"rewards": [lambda **_: []]}}, (1, "none")),
    ],
)
def test_auto_takes_every_gpu_and_the_cheapest_mode_that_fits(hardware, facts, blocks, expected):
    choices = planned(hardware, facts, **blocks).choices
    assert (choices["processes"].choice, choices["parallel"].choice) == expected


@pytest.mark.parametrize(
    ("facts", "blocks", "message"),
    [
        (SMALL, {"engine": {"processes": 3}}, "has 2 GPUs, not 3"),
        (SMALL, {"engine": {"processes": 2}, "launched": 4}, "launcher started 4"),
        (SMALL, {"engine": {"parallel": "tensor"}, "model": FOUR_BITS}, "quantized"),
        (SMALL, {"engine": {"parallel": {"fsdp": 2, "context": 2}}}, "make 4 processes, and the run has 2"),
        (SMALL, {"engine": {"parallel": {"context": 2, "expert": 2}}}, "does not divide ddp x fsdp"),
        (SMALL, {"engine": {"parallel": "expert"}}, "finds none"),
        (with_layers(SMALL, experts=ExpertFacts(3, 2, 576, 64, 32)), {"engine": {"parallel": "expert"}}, "3 experts"),
        (SMALL, {"engine": {"parallel": "context", "packing": "padded"}}, "flat rows"),
        (replace(SMALL, rope_switches_above=1024), {"engine": {"parallel": "context"}}, "rotary"),
        (SMALL, {"engine": {"parallel": "tensor", "offload": "weights"}}, "cannot offload"),
        (SMALL, {"engine": {"parallel": "fsdp"}, "train": {"optimizer": "adafactor"}, "lora": False}, "adafactor"),
        (SMALL, {"engine": {"parallel": "tensor"}, "lora": {"dora": True}}, "DoRA"),
        (with_layers(SMALL, has_only_linears=False), {"engine": {"parallel": "tensor"}}, "plain linear"),
        (SMALL, {"engine": {"processes": 2}, "method": "grpo", "trl": {"use_vllm": True}}, "vLLM"),
        (
            replace(LARGE, parameters=5 * 10**9),
            {"engine": {"parallel": "ddp"}, "lora": False},
            "`engine.parallel: fsdp`",
        ),
    ],
)
def test_a_combination_that_cannot_work_is_refused(facts, blocks, message):
    with pytest.raises(UserError, match=message):
        planned(card("H100", count=2), facts, **blocks)


def rows_of(*specs):
    """Each is (prefix, its length, own tokens)."""
    return [
        (example(np.concatenate([np.full(shared, prefix), np.full(own, 100 + index)])),)
        for index, (prefix, shared, own) in enumerate(specs)
    ]


@given(
    specs=st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 40, 300]), st.integers(2, 200)), max_size=20),
    hands=st.integers(1, 5),
    share=st.booleans(),
)
def test_each_row_is_dealt_once_and_no_hand_is_a_row_heavier_than_need_be(specs, hands, share):
    groups = rows_of(*specs)
    dealt = assign_rows(groups, hands, share)
    assert sorted(index for hand in dealt for index in hand) == list(range(len(groups)))
    assert len(dealt) == hands
    if not share:
        loads = [sum(len(groups[index][0]) for index in hand) for hand in dealt]
        assert max(loads) - min(loads) <= max((len(group[0]) for group in groups), default=0)


def test_rows_with_one_prefix_stay_together_only_where_that_is_faster():
    assert sorted(assign_rows(rows_of(*[(index % 2, 400, 20) for index in range(8)]), 2, True)) == [
        [0, 2, 4, 6],
        [1, 3, 5, 7],
    ]
    assert list(map(len, assign_rows(rows_of(*[(0, 20, 200)] * 8), 2, True))) == [4, 4]
