"""Runs whose products are joined, against the plain PyTorch loop."""

from dataclasses import replace

import pytest
import torch

from ft.engine.core.plan import PLAIN_ROUTE
from ft.engine.data.pack import micro_batches
from ft.engine.model.comparison_inputs import short_rows
from ft.engine.model.load import load_model
from ft.engine.model.score import score, score_reference
from ft.engine.plan.verify import Comparison
from tests.support import (
    DEVICE,
    Run,
    job_for,
    needs_triton_loops,
    plain_model,
    plain_training,
    save_adapter,
    save_own_adapter,
)


def loaded(base, dtype="float32", quantize=None, device=DEVICE, **blocks):
    job = job_for(base, model={"dtype": dtype, "quantize": quantize}, **blocks)
    return load_model(job.base, device, dtype), replace(job.provisional_plan.route, graphs=False)


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        ("biased", {"r": 3}),
        ("biased", None),
        ("qwen3", {"target_modules": ["v_proj", "down_proj"]}),
        ("qwen3", {"modules_to_save": ["q_norm", "post_attention_layernorm"]}),
        ("qwen2", {"rank_pattern": {"k_proj": 11}, "alpha_pattern": {"up_proj": 1}, "use_rslora": True}),
        ("gemma3", None),
    ],
    ids=str,
)
def test_biases_ranks_and_partial_targets_stay_joined(tiny, family, adapter):
    folder = adapter and save_adapter(tiny(family), **adapter)
    run = Run(tiny(family), lora={"start_from": folder} if folder else False, engine={"recompute": 1})
    run.assert_equals(plain_training(plain_model(tiny(family), folder)))
    assert run.record["route"]["joined"]


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=needs_triton_loops)])
@pytest.mark.parametrize(("lora", "quantize"), [({"r": 5}, None), (False, None), ({}, "4bit"), ({}, "8bit")], ids=str)
def test_every_block_is_joined_and_matches_in_16_bits(tiny, kernels, lora, quantize):
    if quantize:
        pytest.importorskip("bitsandbytes")
    model, route = loaded(tiny("wide"), "bfloat16", quantize, lora=lora)
    assert Comparison(model, "")(replace(route, kernels=kernels, joined=True)) is None
    assert len(model.joined.blocks) == 2 * model.network.config.num_hidden_layers


def test_an_adapter_that_cannot_ride_keeps_its_own_products_and_the_plan_says_so(tiny):
    run = Run(tiny(), lora={"start_from": (folder := save_adapter(tiny(), lora_bias=True))})
    run.assert_equals(plain_training(plain_model(tiny(), folder)))
    assert not run.record["route"]["joined"]
    assert "joining them does not support this model" in run.record["plan"]["kernels"]["reason"]


@pytest.mark.parametrize(
    ("start", "dtype"), [("new", "float32"), ("trained", "float32"), (None, "float32"), (None, "bfloat16")]
)
def test_the_reference_stays_as_it_was_and_the_policy_follows_its_weights(tiny, start, dtype):
    lora = {"new": {}, "trained": {"start_from": save_adapter(tiny("biased"))}, None: False}[start]
    model, route = loaded(tiny("biased"), dtype, lora=lora)

    @torch.no_grad()
    def log_probs(function):
        return torch.cat([function(model, batch) for batch in micro_batches(short_rows(model), model.route)])

    with model.using(route):
        model.keep_reference()
        before = log_probs(score)
        model.flat.values.add_(torch.randn_like(model.flat.values), alpha=0.1)
        model.refresh()
        reference, policy = log_probs(score_reference), log_probs(score)
    with model.using(replace(route, joined=False)):
        torch.testing.assert_close(policy, log_probs(score), atol=0.05 if dtype == "bfloat16" else 1e-4, rtol=0)
    torch.testing.assert_close(reference, before, atol=1e-5, rtol=0)
    assert (policy - before).abs().mean() > 0.1


def test_the_base_is_held_once_and_reads_as_before(tiny):
    model, route = loaded(tiny("biased"))
    before = {name: weight.clone() for name, weight in model.module.state_dict().items()}
    with model.using(route), model.using(PLAIN_ROUTE):
        attention = model.network.model.layers[0].self_attn
        matrix = model.joined.blocks[attention].out.matrix()
    assert attention.k_proj.base_layer.weight.untyped_storage().data_ptr() == matrix.untyped_storage().data_ptr()
    torch.testing.assert_close(model.module.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_moe", "bfloat16"), ("gpt_oss", "float32")])
def test_experts_read_a_copy_of_their_adapters_that_follows_refresh_and_the_reference(tiny, family, dtype):
    model, route = loaded(tiny(family), dtype, lora={"start_from": save_own_adapter(tiny(family))})
    batch = next(micro_batches(short_rows(model), route))
    model.keep_reference()
    with model.using(replace(route, joined=False)), torch.no_grad():
        before = score(model, batch)
        for name, weight in model.trainable.items():
            weight.mul_(3 if ".experts." in name else 1)
        assert torch.equal(score(model, batch), before)
        model.refresh()
        after = score(model, batch)
        assert not torch.equal(after, before)
        assert torch.equal(score_reference(model, batch), before)
        assert torch.equal(score(model, batch), after)
