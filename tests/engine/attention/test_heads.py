"""Models with sinks, with keys wider than values, and with heads that differ from layer to layer."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from ft.backends.attention import AttentionNeeds, backend_problem
from ft.engine.attention import hook
from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.attention.segments import SegmentAttention
from ft.engine.attention.tables import Layout
from ft.engine.core.batch import Segments
from ft.engine.core.facts import DataFacts, LayerFacts
from ft.engine.core.plan import Route
from ft.engine.model.load import load_model
from ft.engine.plan.attention import AttentionTimings, needs_of, timings_of_each
from ft.engine.plan.choose import Planner
from ft.engine.plan.sampler import sampler_difference
from ft.engine.plan.verify import Comparison
from ft.kernels.tiles import usual_tiles
from ft.recipes.schema import Recipe
from ft.tools.tiny import save_tiny_model
from tests.engine.attention import stand_ins
from tests.engine.attention.test_attention import assert_matches
from tests.machines import SMALL, FakeProbe, card, with_layers
from tests.support import job_for, needs_c

_MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "kv_lora_rank": 8, "q_lora_rank": 8}
MODELS = {
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 2, "initializer_range": 0.3},
    "deepseek_v3": {**_LATENT, "head_dim": ..., "num_key_value_heads": 4, "first_k_dense_replace": 2},
}
SLIDING, GLOBAL = LayerFacts(1536, 256, 1024, 2048, sliding_window=True), LayerFacts(1536, 512, 512, 4096)
TWO_SHAPES = replace(SMALL, layers=(*[SLIDING] * 5, GLOBAL) * 5)


@pytest.mark.parametrize("backend", ["sdpa", pytest.param("c", marks=needs_c)])
@pytest.mark.parametrize("kind", MODELS)
def test_flat_rows_and_the_sampler_match_the_models_own_attention(kind, backend, tmp_path):
    job = job_for(save_tiny_model(tmp_path / kind, kind, **MODELS[kind]), lora=False, engine={"device": "cpu"})
    model, route = load_model(job.base, "cpu", "float32"), Route("padding_free", True, 512, backend)
    assert any("sinks" in name for name in model.trainable) == (kind == "gpt_oss")
    assert Comparison(model, None)(route) is None
    with model.using(route):
        assert sampler_difference(model) is None


@pytest.mark.parametrize("argument", ["indices", "s_aux"])
def test_the_hook_refuses_what_it_would_get_wrong(argument):
    x, attention = torch.ones(1, 2, 3, 8), SegmentAttention("sdpa", Segments((3,), (-1,)))
    with pytest.raises(NotImplementedError, match=r"`indices`|one sink for each head"):
        hook._attention(None, x, x, x, None, ft_attention=attention, **{argument: torch.zeros(1, 3)})


def test_each_shape_of_heads_has_needs_of_its_own_and_other_layers_have_none():
    recurrent = LayerFacts(1536, 1024, 1024, 1024, mixer="linear_attention", softcap=True)
    assert needs_of([recurrent, *TWO_SHAPES.layers], "bfloat16").shapes == (
        AttentionNeeds("bfloat16", 512, heads=8, key_heads=1, layers=5),
        AttentionNeeds("bfloat16", 256, sliding_window=True, heads=8, key_heads=4, layers=25),
    )
    assert needs_of([recurrent], "bfloat16") == AttentionNeeds("bfloat16")


@pytest.mark.parametrize(
    ("model", "dtype", "problems"),
    [
        (with_layers(SMALL, sinks=True), "bfloat16", dict.fromkeys(("cudnn", "flash", "varlen", "xformers"), "sinks")),
        (with_layers(SMALL, head_size=192, value_head_size=128), "bfloat16", {}),
        (TWO_SHAPES, "bfloat16", {"flash": "size 512", "varlen": "size 512"}),
        (TWO_SHAPES, "float32", {"triton": "512 in float32", "flash": "16", "varlen": "16", "xformers": "window"}),
    ],
)
def test_a_backend_names_what_it_lacks(model, dtype, problems):
    for name in ("triton", "cudnn", "flash", "varlen", "xformers", "sdpa"):
        found = backend_problem(
            name, card("H100", "flash-attn", "xformers"), needs_of(model.layers, dtype), FakeProbe()
        )
        assert problems[name] in found if name in problems else found is None


def test_a_probe_that_fails_for_one_shape_rules_the_backend_out():
    needs = needs_of(TWO_SHAPES.layers, "bfloat16")
    assert backend_problem("triton", card("H100"), needs, FakeProbe()) is None
    for each in needs.shapes:
        assert "failed" in backend_problem(
            "triton", card("H100"), needs, FakeProbe(each.probe_name("triton attention"))
        )


def tiles_for(size):
    return usual_tiles(size, 2, 227 * 1024)


def race(by_size):
    """Timings in which each shape of heads has tiles and times of its own."""

    def of(size, kind):
        times = {name: x for name, x in by_size[size].items() if name != "cudnn" or kind == "equal"}
        return Pick("triton", tiles_for(size)).as_json() | {"milliseconds": times}

    return lambda alternatives, needs, may_time=True: timings_of_each(
        {each: {kind: of(each.head_size, kind) for kind in EXAMPLES} for each in needs.shapes}
    )


def planner(autotune, **engine):
    recipe = Recipe(model="a/b", data="rows.csv", engine=engine)
    return Planner(recipe, card("H100"), TWO_SHAPES, DataFacts(300), FakeProbe(), autotune)


def test_each_shape_gets_its_own_backend_and_tiles_and_a_resumed_run_keeps_them():
    autotune = race({256: {"triton": 2, "sdpa": 9, "cudnn": 1}, 512: {"triton": 9, "sdpa": 6}})
    for graphs, widest in ((False, "sdpa"), ("auto", "triton")):
        plan = planner(autotune, cuda_graphs=graphs).provisional()
        assert plan.route.graphs == bool(graphs)
        for kind, narrow in (("long", "triton"), ("equal", "cudnn")):
            pick = Pick.from_json(plan.route.picks[kind])
            assert pick.for_heads(256, 256) == Pick(narrow, tiles_for(256))
            assert pick.for_heads(512, 512) == Pick(widest, tiles_for(512))
        assert "cudnn takes equal rows with heads of 256 (1.00 ms against 2.00)" in plan.choices["attention"].reason
    record = {"route": asdict(plan.route), "plan": plan.as_json(), "planned_for": planner(None).settings()}
    assert planner(None).reused(json.loads(json.dumps(record)), lambda route: None).route == plan.route


def test_what_graphs_cost_is_weighed_by_the_layers_of_each_shape():
    timings = race({256: {"triton": 1, "sdpa": 9}, 512: {"triton": 7, "sdpa": 1}})((), planner(None).needs)
    assert AttentionTimings(timings).slowdown_in_graphs == (25 * 1 + 5 * 7) / (25 * 1 + 5 * 1)


def test_our_kernel_must_have_been_timed_for_every_shape():
    choice = planner(race({256: {"sdpa": 9}, 512: {"triton": 1, "sdpa": 6}})).provisional().choices["attention"]
    assert (choice.choice, "when it was timed" in choice.reason) == ("sdpa", True)


def test_a_stored_pick_that_names_no_shape_serves_every_layer():
    stored = {"backend": "triton", "tiles": [[64, 64, 4, 2]] * 3, "splits": True}
    assert Pick.from_json(stored).for_heads(128, 128).as_json() == stored


@pytest.mark.parametrize("mode", ["eager", "in a graph"])
def test_layers_of_one_pass_go_to_different_backends(mode, monkeypatch, twins_for_triton):
    served, segments = [], Segments((9, 9, 9), (-1,) * 3)
    pick = Pick.of_each({"8": Pick("triton"), "24/16": Pick("varlen"), "32": Pick("cudnn")})

    def varlen(query, *arguments, **options):
        served.append(query.shape[2])
        return stand_ins.varlen_attn(query, *arguments, **options)

    stand_ins.install(monkeypatch, varlen=varlen)
    assert Layout.of(segments, pick)[1:] == (3, 9)  # not rounded up, which cuDNN could not take
    for size, value_size in ((8, 8), (24, 16), (32, 32), (40, 40)):
        assert_matches(mode, segments, size=size, value_size=value_size, pick=pick)
    assert served == [24]
