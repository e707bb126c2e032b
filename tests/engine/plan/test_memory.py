"""Planning within a limit, and going on when the plan was wrong."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ft import Recipe, UserError
from ft.engine.core.events import Notice
from ft.engine.core.facts import DataFacts
from ft.engine.data.pack import micro_batches
from ft.engine.device.detect import group_limit
from ft.engine.generation.engine import CachedEngine
from ft.engine.methods import sft
from ft.engine.model.load import load_model
from ft.engine.model.score import score
from ft.engine.plan.choose import Planner
from ft.engine.train import fallback
from ft.errors import RunError
from ft.recipes.load import load_recipe
from ft.recipes.units import size_in_bytes
from ft.tools.tiny import save_tiny_model
from tests.machines import HUGE, LAPTOP, LARGE, SMALL, FakeProbe, card
from tests.properties import given, st
from tests.support import (
    Run,
    example,
    job_for,
    plain_model,
    plain_training,
    recipe_for,
    save_adapter,
    step_of,
    write_jsonl,
)

BUSY_LAPTOP = replace(LAPTOP, resident=500 * 10**6)


def plan(hardware, facts, longest, **blocks):
    recipe = Recipe(**{"model": "a/b", "data": "rows.csv", **blocks})
    facts = facts if recipe.lora else replace(facts, adapter_parameters=0)
    return Planner(recipe, hardware, facts, DataFacts(longest), FakeProbe()).provisional()


@pytest.mark.parametrize(
    ("text", "count"),
    [("6GB", 6e9), ("1.5 gib", 1.5 * 2**30), ("512MB", 512e6), ("24G", 24e9), (3 * 10**9, 3e9)]
    + [(text, None) for text in ("6", 6, "lots", "0GB", "-1GB", "6 GBs")],
)
def test_sizes(text, count, tiny):
    assert size_in_bytes(text) == count
    if count is None:
        with pytest.raises(UserError, match=r"engine\.memory_limit.*is not a size"):
            load_recipe(recipe_for(tiny(), engine={"memory_limit": text}))


def test_the_lowest_limit_of_the_control_groups_counts():
    for group, limit in (("", "max"), ("jobs", "4000"), ("jobs/7", "9000"), ("others", "10")):
        Path("root", group).mkdir(exist_ok=True)
        Path("root", group, "memory.max").write_text(limit + "\n")
    Path("membership").write_text("3:cpu:/others\n0::/jobs/7\n")
    assert group_limit(Path("root"), Path("membership")) == 4000
    assert group_limit(Path("root"), Path("missing")) is None


def test_memory_decides_micro_batch_chunks_and_recomputation():
    roomy, tight = (plan(card(name), LARGE, 4000).route for name in ("B200", "RTX 4090"))
    assert (roomy.micro_batch_tokens, roomy.recompute, roomy.mlp_tokens) == (16_384, 0, None)
    assert tight.micro_batch_tokens == 4000
    assert tight.recompute > 16
    assert tight.head_tokens < roomy.head_tokens


@given(longest=st.integers(2, 8192), gigabytes=st.integers(3, 12), more=st.integers(1, 4), full=st.booleans())
def test_a_plan_is_within_its_limit_and_more_memory_never_makes_it_slower(longest, gigabytes, more, full):
    limits = (gigabytes + 2 * full + extra for extra in (0, more))
    less, roomier = (
        plan(
            replace(BUSY_LAPTOP, total_memory=10**11),
            SMALL,
            longest,
            lora=not full,
            engine={"memory_limit": f"{limit}GB"},
        )
        for limit in limits
    )
    assert less.memory.peak <= (gigabytes + 2 * full) * 1e9
    assert roomier.route.recompute <= less.route.recompute
    assert roomier.route.micro_batch_tokens >= less.route.micro_batch_tokens >= longest


def test_what_cannot_fit_is_refused_with_changes_that_are_enough():
    with pytest.raises(UserError, match=r"needs about \d+\.\d GB \(weights") as refusal:
        plan(card("T4"), LARGE, 2000)
    assert "`model.quantize: 4bit`" in str(refusal.value)
    assert "data.max_length" not in str(refusal.value)
    assert plan(card("T4"), LARGE, 2000, model={"name": "a/b", "quantize": "4bit"}).memory.peak < 16e9
    with pytest.raises(UserError, match=r"`engine\.recompute: auto`") as refusal:
        plan(BUSY_LAPTOP, SMALL, 8000, engine={"memory_limit": "3GB", "recompute": "none"})
    length = int(re.search(r"at most ([\d,]+) tokens", str(refusal.value))[1].replace(",", ""))
    assert plan(BUSY_LAPTOP, SMALL, length, engine={"memory_limit": "3GB", "recompute": "none"})
    with pytest.raises(UserError, match="LoRA, in place of"):
        plan(card("H100"), LARGE, 2000, lora=False)


FOUR_BITS = {"model": {"name": "a/b", "quantize": "4bit"}}


@pytest.mark.parametrize(
    ("name", "facts", "longest", "blocks", "level"),
    [
        ("RTX 4090", LARGE, 16_384, FOUR_BITS, "none"),
        ("RTX 4090", LARGE, 131_072, FOUR_BITS, "activations"),
        ("H100", LARGE, 500_000, FOUR_BITS, "activations"),
        ("T4", LARGE, 2048, {}, "weights"),
        ("RTX 4090", HUGE, 32_768, FOUR_BITS, "all"),
        ("B200", replace(LARGE, parameters=12 * 10**9), 2048, {"lora": False}, "weights"),
    ],
)
def test_the_least_is_offloaded_that_fits_the_card_and_the_host(name, facts, longest, blocks, level):
    result = plan(card(name, host_memory=200 * 10**9), facts, longest, **blocks)
    assert result.choices["offload"].choice == level
    assert result.memory.offloaded < 200e9 and result.memory.peak < card(name).total_memory
    if level != "none":
        with pytest.raises(UserError) as refusal:
            plan(card(name, host_memory=10**9), facts, longest, **blocks)
        host = float(re.search(r"([\d.]+) GB free on the host", str(refusal.value))[1])
        assert plan(card(name, host_memory=int(host * 1e9)), facts, longest, **blocks)


def test_a_limit_is_offered_only_if_the_machine_has_it_and_a_length_counts_one_side():
    with pytest.raises(UserError, match="a device with") as refusal:
        plan(card("T4"), LARGE, 2000)
    assert "a limit of" not in str(refusal.value)
    with pytest.raises(UserError) as refusal:
        plan(BUSY_LAPTOP, SMALL, 40_000, method="dpo", engine={"memory_limit": "2.5GB"})
    limit = re.search(r"a limit of ([\d.]+ GB)", str(refusal.value))[1]
    assert plan(BUSY_LAPTOP, SMALL, 40_000, method="dpo", engine={"memory_limit": limit})
    length = int(re.search(r"at most ([\d,]+) tokens", str(refusal.value))[1].replace(",", ""))
    assert plan(BUSY_LAPTOP, SMALL, 2 * length, method="dpo", engine={"memory_limit": "2.5GB"})


def test_it_is_refused_before_the_weights_are_read(tiny, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"engine\.memory_limit"):
        Run(base, engine={"memory_limit": "10MB"})


@pytest.mark.parametrize("lora", [{}, False, {"dropout": 0.1}], ids=str)
@pytest.mark.parametrize(("kind", "rows", "length"), [("llama", 4, 200), ("qwen3", 1, 2000)])
def test_the_estimate_counts_what_autograd_keeps(tmp_path, lora, kind, rows, length):
    shape = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "max_position_embeddings": 4096}
    base = save_tiny_model(tmp_path / "base", kind, num_hidden_layers=4, **shape)
    tokens = [[index + 1] * length for index in range(rows)]
    data = write_jsonl("rows.jsonl", [{"input_ids": ids} for ids in tokens])
    job = job_for(base, data={"train": data}, lora=lora, engine={"device": "cpu"})
    model, route, kept = load_model(job.base, "cpu", "float32"), job.provisional_plan.route, {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with model.using(route), model.adapter_dropout(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        scores = [score(model, batch) for batch in micro_batches(step_of(*map(example, tokens)), route)]
    weights = {weight.untyped_storage().data_ptr() for weight in model.module.parameters()}
    counted = sum(size for pointer, size in kept.items() if pointer not in weights)
    assert len(scores) == 1
    layer = job.planner.model.widest_layer
    assert 4 * job.planner.memory.estimate._layer_bytes(layer, route, rows * length, 1) == pytest.approx(
        counted, rel=0.1
    )


def run_out_of_memory(monkeypatch, when, fails, error=torch.OutOfMemoryError):
    """Makes the passes for which `fails(route, batch)` holds fail, after part of their gradient has been added."""

    def fail(*_):
        raise error("DefaultCPUAllocator: can't allocate memory")

    def scoring(model, batch):
        embeddings = model.network.get_input_embeddings()
        if not fails(model.route, batch):
            return score(model, batch)
        if when == "forward":
            fail()
        with embeddings.register_forward_hook(
            lambda _, __, output: output.requires_grad_().register_hook(fail) and None
        ):
            return score(model, batch)

    monkeypatch.setattr(sft, "score", scoring)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(("full", "error"), [(False, torch.OutOfMemoryError), (True, RuntimeError)])
def test_a_step_that_runs_out_of_memory_is_redone_smaller_with_the_same_result(tiny, monkeypatch, when, full, error):
    run_out_of_memory(monkeypatch, when, lambda route, batch: route.mlp_tokens != 128 or len(batch.groups) > 1, error)
    adapter = None if full else save_adapter(tiny())
    run = Run(tiny(), lora=False if full else {"start_from": adapter})
    run.assert_equals(plain_training(plain_model(tiny(), adapter)))
    assert (run.plan["recompute"], run.plan["offload"], run.record["route"]["tiled"]) == (2, "activations", True)
    assert run.plan["micro_batch_tokens"] < 100
    assert any("ran out of memory" in event.text for event in run.events if isinstance(event, Notice))


def test_a_step_that_can_never_fit_fails_clearly(tiny, monkeypatch):
    run_out_of_memory(monkeypatch, "forward", lambda route, batch: True)
    with pytest.raises(RunError, match="ran out of memory"):
        Run(tiny())


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_mlp_in_chunks_gives_the_same(tiny, monkeypatch, family):
    run_out_of_memory(monkeypatch, "forward", lambda route, batch: not route.mlp_tokens)
    monkeypatch.setattr("ft.engine.plan.memory._TIGHT_MLP_TOKENS", {"cpu": 7, "cuda": 7})
    adapter = save_adapter(tiny(family))
    Run(tiny(family), lora={"start_from": adapter}).assert_equals(plain_training(plain_model(tiny(family), adapter)))


def test_going_over_the_limit_on_a_cpu_shrinks_the_plan(tiny, monkeypatch):
    peaks = iter([0, 10**15, 10**15, 10**15])
    monkeypatch.setattr(fallback, "peak_resident_bytes", lambda: next(peaks))
    run = Run(tiny(), engine={"device": "cpu"})
    assert run.plan["micro_batch_tokens"] < run.steps[0]["computed_tokens"]
    assert sum("over the limit" in event.text for event in run.events if isinstance(event, Notice)) == 1


def test_a_sampler_that_runs_out_of_memory_draws_the_same_in_smaller_waves(tiny, monkeypatch):
    def train():
        data = write_jsonl("prompts.jsonl", [{"prompt": f"Count to {index}"} for index in range(4)])
        grpo = {"rewards": [lambda completion_ids, **_: [sum(ids) for ids in completion_ids]], "generations": 3}
        run = Run(tiny(), method="grpo", data={"train": data}, grpo=grpo | {"max_new_tokens": 6})
        return [run.steps[0][name] for name in ("reward", "grad_norm")]

    def limited(self, positions):
        if len(positions) > 4:
            raise torch.OutOfMemoryError
        return decode(self, positions)

    expected, decode = train(), CachedEngine.decode
    monkeypatch.setattr(CachedEngine, "decode", limited)
    assert train() == pytest.approx(expected, rel=1e-4)
