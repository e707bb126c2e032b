import json
from dataclasses import asdict, replace

import pytest
import torch

from ft import Recipe, UserError
from ft.backends.attention import xformers_problem
from ft.engine.attention.picks import EXAMPLES
from ft.engine.core.facts import DataFacts
from ft.engine.device.detect import detect
from ft.engine.plan.choose import Planner
from ft.recipes.schema import Engine
from tests.machines import LAPTOP, LARGE, LINUX_PC, SMALL, FakeProbe, card, timed, with_layers
from tests.support import job_for

OURS_WINS = {"triton": 1.0, "varlen": 2.0}
AS_ON_AN_H100 = {"triton": 2.42, "varlen": 2.38, "cudnn": 1.4}  # for heads of 256


def plan(
    hardware, model=SMALL, probe=None, compare=lambda route: None, longest=300, settings=None, autotune=None, **engine
):
    lora = engine.pop("lora", {})
    recipe = Recipe(model={"name": "a/b", **(settings or {})}, data="rows.csv", lora=lora, engine=engine)
    planner = Planner(recipe, hardware, model, DataFacts(longest, 8 * longest), probe or FakeProbe(), timed(autotune))
    return planner.verified(compare)


def chosen(*arguments, **options):
    return {key: each.choice for key, each in plan(*arguments, **options).choices.items()}


def test_the_plan_explains_dtype_and_every_engine_key():
    choices = plan(LAPTOP).choices
    assert set(choices) == {"dtype", *Engine.model_fields}
    assert all(each.reason for each in choices.values())


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (LAPTOP, ("float32", "sdpa", "torch")),
        (replace(LAPTOP, fast_bf16=True), ("bfloat16", "sdpa", "torch")),
        (LINUX_PC, ("float32", "c", "c")),
        (replace(LINUX_PC, fast_bf16=True), ("bfloat16", "c", "c")),
        (replace(LINUX_PC, c_compiler=False), ("float32", "sdpa", "torch")),
        (replace(LAPTOP, device="mps"), ("float32", "sdpa", "torch")),
        (card("T4"), ("float16", "sdpa", "triton")),
        (card("T4", "flash-attn", "xformers"), ("float16", "xformers", "triton")),
        (card("RTX 4090", "xformers"), ("bfloat16", "varlen", "triton")),
        (card("H100", "flash-attn"), ("bfloat16", "flash", "triton")),
        (card("H100", "flash-attn", "flash-attn-3"), ("bfloat16", "flash3", "triton")),
        (card("B200", "flash-attn-4"), ("bfloat16", "flash4", "triton")),
        (card("H100", c_compiler=False), ("bfloat16", "varlen", "torch")),
        (card("H100", python_headers=False), ("bfloat16", "varlen", "torch")),
        (card("H100", installed=()), ("bfloat16", "varlen", "torch")),
        (card("H100", triton_interpreter=True), ("bfloat16", "varlen", "torch")),
    ],
)
def test_auto_by_device(hardware, expected):
    choices = chosen(hardware)
    assert (choices["dtype"], choices["attention"], choices["kernels"]) == expected


def test_the_c_kernels_are_passed_over_if_they_fail_differ_or_would_not_repay_compiling():
    def differs(route):
        return "differs" if "c" in (route.kernels, route.attention) else None

    probe, small = FakeProbe(), replace(SMALL, parameters=SMALL.embedding_parameters + 10**5)
    for options in ({"probe": FakeProbe("c")}, {"compare": differs}, {"model": small, "probe": probe}):
        choices = chosen(LINUX_PC, **options)
        assert (choices["attention"], choices["kernels"]) == ("sdpa", "torch")
    assert not probe.calls


@pytest.mark.parametrize(
    ("hardware", "cause"),
    [
        (card("H100"), "only on a CPU"),
        (LAPTOP, "AVX2"),
        (replace(LINUX_PC, c_compiler=False), "apt install gcc"),
    ],
)
def test_c_kernels_that_are_asked_for_and_cannot_work_are_refused(hardware, cause):
    with pytest.raises(UserError, match=cause):
        plan(hardware, kernels="c")


def test_a_stored_plan_with_c_kernels_is_not_reused_once_the_compiler_is_gone():
    def planner(hardware):
        return Planner(Recipe(model="a/b", data="rows.csv"), hardware, SMALL, DataFacts(300), FakeProbe())

    first = planner(LINUX_PC).provisional()
    record = {"route": asdict(first.route), "plan": first.as_json(), "planned_for": planner(LINUX_PC).settings()}
    assert planner(LINUX_PC).reused(record, lambda route: None).route == first.route
    assert planner(replace(LINUX_PC, c_compiler=False)).reused(record, lambda route: None) is None


def test_emulated_bfloat16_does_not_count(monkeypatch):
    answers = {"is_available": True, "is_bf16_supported": True, "mem_get_info": (1, 2), "get_device_name": "T4"}
    for name, answer in {**answers, "get_device_capability": (7, 5), "device_count": 1, "get_arch_list": []}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert (detect().device, detect().fast_bf16) == ("cuda", False)


def test_gemma_3_is_kept_out_of_float16(tiny):
    assert chosen(card("T4"), job_for(tiny("gemma3")).planner.model)["dtype"] == "float32"


@pytest.mark.parametrize("name", ["T4", "RTX 4090", "H100", "B200"])
def test_below_capability_12_xformers_is_kept_and_never_probed(name):
    probe = FakeProbe("flash", "varlen", "xformers")
    assert chosen(card(name, "xformers"), probe=probe)["attention"] == "xformers"
    assert "xformers" not in dict(probe.calls)


@pytest.mark.parametrize(("fast_bf16", "dtype"), [(True, "bfloat16"), (False, "float16")])
@pytest.mark.parametrize("works", [True, False])
def test_from_capability_12_xformers_is_dropped_only_if_its_probe_fails(fast_bf16, dtype, works):
    probe = FakeProbe() if works else FakeProbe("xformers")
    assert (xformers_problem(card("RTX 5090", "xformers", fast_bf16=fast_bf16), probe) is None) == works
    assert probe.calls == [("xformers", dtype)]


def test_a_slower_backend_is_not_probed_when_a_faster_one_works():
    probe = FakeProbe()
    plan(card("RTX 5090", "flash-attn", "xformers"), probe=probe)
    assert set(dict(probe.calls)) == {"flash", "triton", "triton attention"}


def test_failed_probes_are_passed_over_with_their_reason():
    choices = plan(
        card("RTX 5090", "flash-attn", "xformers"), probe=FakeProbe("flash", "varlen", "xformers", "triton")
    ).choices
    assert (choices["attention"].choice, choices["kernels"].choice) == ("sdpa", "torch")
    assert choices["attention"].reason.startswith(
        "triton: differed from plain PyTorch when it was timed; flash4, flash3: is not installed; "
        "flash, varlen, xformers: failed a test"
    )
    assert "no kernel image" in choices["kernels"].reason


@pytest.mark.parametrize(
    ("hardware", "changes", "settings", "expected"),
    [
        (card("H100", "xformers"), {"softcap": True}, {}, "sdpa"),
        (card("H100", "flash-attn"), {"softcap": True}, {}, "flash"),
        (card("T4", "xformers"), {"sliding_window": True}, {}, "sdpa"),
        (card("H100", "flash-attn"), {"head_size": 512}, {}, "sdpa"),
        (card("H100", "flash-attn", "xformers"), {}, {"dtype": "float32"}, "xformers"),
    ],
)
def test_a_backend_says_what_it_cannot_do(hardware, changes, settings, expected):
    assert chosen(hardware, with_layers(SMALL, **changes), settings=settings)["attention"] == expected


@pytest.mark.parametrize(
    ("is_wrong", "expected"),
    [
        (
            lambda route: route.attention == "varlen",
            {"attention": "sdpa", "packing": "padding_free", "kernels": "triton"},
        ),
        (lambda route: route.share_prefixes, {"attention": "varlen", "share_prefixes": False}),
        (lambda route: route.kernels == "triton", {"attention": "varlen", "kernels": "torch"}),
        (lambda route: route.kernels != "off", {"share_prefixes": True, "kernels": "off"}),
        (lambda route: route.packing != "padded", {"packing": "padded", "attention": "sdpa", "kernels": "triton"}),
        (lambda route: route.attention != "eager", {"packing": "padded", "attention": "eager"}),
        (lambda route: route.micro_batch_tokens > 1, {"packing": "padded", "micro_batch_tokens": 1}),
        (lambda route: route.chunked_head, {"packing": "padding_free", "kernels": "triton"}),
    ],
)
def test_only_the_path_that_differs_is_dropped(is_wrong, expected):
    result = plan(card("H100"), compare=lambda route: "differs" if is_wrong(route) else None)
    assert not is_wrong(result.route)
    assert {key: result.choices[key].choice for key in expected} == expected
    assert any("differs" in each.reason for each in result.choices.values())


@pytest.mark.parametrize(
    ("hardware", "options", "message"),
    [
        (LAPTOP, {"attention": "flash"}, "engine.attention.*CUDA"),
        (LAPTOP, {"kernels": "triton"}, "engine.kernels.*not installed"),
        (card("H100", python_headers=False), {"kernels": "triton"}, "Python.h"),
        (card("T4"), {"attention": "varlen"}, "capability 8"),
        (card("T4"), {"settings": {"dtype": "bfloat16"}}, "model.dtype"),
        (LAPTOP, {"recompute": 31}, "30 layers"),
        (
            LAPTOP,
            {"packing": "packed", "compare": lambda route: route.packing != "padded" and "leaks"},
            "engine.packing.*leaks",
        ),
        (
            LAPTOP,
            {"share_prefixes": True, "compare": lambda route: route.share_prefixes and "leaks"},
            "share_prefixes.*leaks",
        ),
        (
            LAPTOP,
            {"kernels": "torch", "compare": lambda route: route.kernels != "off" and "differs"},
            "engine.kernels.*differs",
        ),
    ],
)
def test_an_explicit_value_that_cannot_work_is_an_error(hardware, options, message):
    with pytest.raises(UserError, match=message):
        plan(hardware, **options)


def test_a_micro_batch_has_room_to_share_a_long_prefix():
    assert plan(LAPTOP, longest=2000).route.micro_batch_tokens > 2500


@pytest.mark.parametrize(
    ("options", "expected", "reason"),
    [
        ({"autotune": OURS_WINS}, "triton", "tiles were timed on this card"),
        ({"autotune": {"triton": 4.0, "varlen": 1.0}}, "varlen", "long rows (1.00 ms against 4.00)"),
        ({"autotune": {"varlen": 1.0}}, "varlen", "triton: differed from plain PyTorch"),
        ({"autotune": OURS_WINS, "probe": FakeProbe("triton attention")}, "varlen", "triton: failed a test call"),
        ({"autotune": OURS_WINS, "compare": lambda route: route.attention == "triton" and "leaks"}, "varlen", "leaks"),
    ],
)
def test_our_attention_is_preferred_only_where_it_matched_and_was_timed_faster(options, expected, reason):
    choice = plan(card("H100"), **options).choices["attention"]
    assert choice.choice == expected
    assert reason in choice.reason


def test_a_failed_timing_costs_only_the_tuning_and_the_plan_says_why():
    result = plan(card("H100"), autotune="the search for others ran out of memory")
    assert (result.route.attention, result.route.picks, result.route.graphs) == ("triton", {}, True)
    assert "usual tiles, because the search for others ran out of memory" in result.choices["attention"].reason


@pytest.mark.parametrize(
    ("model", "run_tokens", "is_timed"), [(SMALL, 10**6, False), (SMALL, 10**9, True), (LARGE, 10**7, True)]
)
def test_only_a_run_that_repays_it_is_timed(model, run_tokens, is_timed):
    data = DataFacts(300, run_tokens=run_tokens)
    planner = Planner(Recipe(model="a/b", data="rows.csv"), card("H100"), model, data, FakeProbe(), timed(OURS_WINS))
    route = planner.provisional().route
    assert (route.attention, route.graphs, bool(route.picks)) == ("triton", True, is_timed)


def backends(route):
    return [route.picks[kind]["backend"] for kind in EXAMPLES]


@pytest.mark.parametrize("has_router", [False, True])
def test_a_faster_library_takes_the_batches_that_it_can_and_graphs_stay(has_router):
    model = replace(SMALL, has_router=has_router)
    route, eager = (
        plan(card("H100"), model, autotune=AS_ON_AN_H100, cuda_graphs=asked).route for asked in ("auto", False)
    )
    assert (route.graphs, backends(route)) == (True, ["varlen", "varlen", "cudnn", "triton", "triton"])
    assert (eager.attention, backends(eager)) == ("varlen", ["varlen", "varlen", "cudnn", "varlen", "varlen"])
    assert backends(plan(card("H100"), autotune=AS_ON_AN_H100, attention="triton").route) == ["triton"] * 5


def test_graphs_give_way_to_much_faster_attention_that_cannot_be_captured():
    result = plan(card("H100"), settings={"dtype": "float32"}, autotune={"triton": 44.9, "sdpa": 10.1})
    assert (result.route.attention, result.route.graphs) == ("sdpa", False)
    assert "4.4 times as slow" in result.choices["cuda_graphs"].reason


@pytest.mark.parametrize(
    ("is_wrong", "expected"),
    [(lambda route: route.picks and "cudnn" in backends(route), {"triton"}), (lambda route: route.picks, set())],
)
def test_picks_that_differ_on_the_real_weights_are_dropped(is_wrong, expected):
    result = plan(card("H100"), autotune=AS_ON_AN_H100, compare=lambda route: "differs" if is_wrong(route) else None)
    assert {pick["backend"] for pick in result.route.picks.values()} == expected
    assert "differs" in result.choices["attention"].reason


def test_a_resumed_run_keeps_its_tiles_whatever_the_card_is_timed_at_now():
    def planner(autotune):
        return Planner(
            Recipe(model="a/b", data="rows.csv"), card("H100"), SMALL, DataFacts(300), FakeProbe(), timed(autotune)
        )

    first = planner(AS_ON_AN_H100).provisional()
    record = {"route": asdict(first.route), "plan": first.as_json(), "planned_for": planner(None).settings()}
    assert planner(OURS_WINS).provisional().route != first.route
    assert planner(OURS_WINS).reused(json.loads(json.dumps(record)), lambda route: None).route == first.route


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "so are gate and up, with the adapter in the same products"),
        ({"lora": False}, "q, k and v are one product"),
        ({"recompute": "all", "settings": {"quantize": "4bit"}}, "in the same products"),
        ({"lora": {"dropout": 0.1}}, "joining them does not support `lora.dropout`"),
        ({"lora": {"dora": True}}, "joining them does not support `lora.dora`"),
        ({"compare": lambda route: route.joined and "differs"}, "joining them differs"),
    ],
)
def test_the_plan_says_whether_products_are_joined(options, words):
    result = plan(card("H100"), **options)
    assert words in result.choices["kernels"].reason
    assert (result.route.kernels, result.route.joined) == ("triton", "joining" not in words)


def test_our_attention_needs_a_card_with_tensor_cores_for_it():
    assert chosen(card("T4"), autotune=OURS_WINS)["attention"] == "sdpa"
    assert chosen(card("RTX 5090"), attention="triton")["attention"] == "triton"
    with pytest.raises(UserError, match="capability 8"):
        plan(card("T4"), attention="triton")


def test_graphs_are_chosen_wherever_they_fit():
    for model, engine in ((SMALL, {}), (LARGE, {}), (LARGE, {"recompute": "all"})):
        result = plan(card("H100"), model, autotune=OURS_WINS, longest=2048, **engine)
        assert (result.route.graphs, result.route.packing, result.choices["packing"].choice) == (
            True,
            "packed",
            "packed",
        )
    assert not plan(card("H100"), autotune=OURS_WINS, cuda_graphs=False).route.graphs
    asked = plan(card("H100", "flash-attn"), LARGE, cuda_graphs=True).route
    assert (asked.graphs, asked.packing, asked.attention) == (True, "packed", "triton")


@pytest.mark.parametrize(
    ("hardware", "options", "message"),
    [
        (LAPTOP, {}, "CUDA GPU"),
        (card("T4"), {}, "capability 8"),
        (card("H100"), {"packing": "padding_free"}, "packed"),
        (card("H100"), {"attention": "varlen"}, "triton"),
        (card("H100"), {"recompute": "all", "lora": {"dropout": 0.1}}, "recompute"),
        (card("H100"), {"model": replace(SMALL, rope_switches_above=4096)}, "rotary"),
    ],
)
def test_graphs_that_cannot_work_are_refused(hardware, options, message):
    with pytest.raises(UserError, match=f"engine.cuda_graphs.*{message}"):
        plan(hardware, cuda_graphs=True, **options)


def test_the_c_kernels_are_refused_in_float16():
    with pytest.raises(UserError, match="needs float32 or bfloat16"):
        plan(LINUX_PC, kernels="c", settings={"dtype": "float16"})
