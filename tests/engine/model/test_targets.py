"""What `lora.targets` reaches in models with experts, routers and Mamba layers."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file

from ft import UserError
from ft.engine.core.events import Notice
from ft.engine.model.adapter import lora_arguments
from ft.engine.model.load import load_model
from ft.engine.model.save import save_adapter_or_config
from ft.tools.bench.peer import _lora_config
from ft.tools.check import summarise
from tests.checkpoints import WITH_EXPERTS, save_with_experts
from tests.support import Run, job_for, plain_model, save_adapter

INPUTS = torch.arange(12)[None]


def loaded(job):
    return load_model(job.base, "cpu", "float32")


def shapes(model):
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


def changed_weights(base, adapter):
    before = plain_model(base).state_dict()
    after = plain_model(base, adapter).merge_and_unload().state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


def saved_with_random_values(model, folder="adapter"):
    for weight in model.trainable.values():
        weight.data.normal_(std=0.1)
    Path(folder).mkdir()
    save_adapter_or_config(model, Path(folder))
    return Path(folder).absolute()


@pytest.mark.parametrize("kind", WITH_EXPERTS)
def test_all_linear_adapts_every_expert_and_no_router_and_plain_peft_loads_it(kind):
    base = save_with_experts(kind)
    job = job_for(base)
    adapter = saved_with_random_values(model := loaded(job))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        torch.testing.assert_close(plain_model(base, adapter)(INPUTS).logits, model.module(INPUTS).logits)
    matrices = {name for name, weight in plain_model(base).named_parameters() if weight.ndim > 1}
    frozen = r"embed|lm_head|\.gate\.|router|expert_gate|conv\w*\.weight|_bias|mixer\.out_proj"
    assert changed_weights(base, adapter) == {name for name in matrices if not re.search(frozen, name)}
    assert job.planner.model.adapter_parameters == sum(weight.numel() for weight in model.trainable.values())
    peer = get_peft_model(network := plain_model(base), _lora_config(lora_arguments(job.recipe.lora), network, {}))
    assert shapes(peer) == shapes(model.module)


def test_a_deep_models_adapter_keeps_its_ranks_when_it_is_loaded_and_saved_again():
    base = save_with_experts("glm4_moe", num_hidden_layers=14)
    targets = [
        "experts.gate_up_proj",
        *(f"{layer}.mlp.shared_experts.{x}_proj" for layer in range(1, 13) for x in ("gate", "up")),
    ]
    first = loaded(job_for(base, lora={"targets": targets}))
    second = loaded(job_for(base, lora={"start_from": saved_with_random_values(first)}))
    assert shapes(plain_model(base, saved_with_random_values(second, "again"))) == shapes(first.module)


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral", "qwen3_moe"])
def test_the_names_of_an_mlps_layers_reach_the_experts_and_the_plan_counts_them(kind):
    base = save_with_experts(kind)
    job = job_for(base, lora={"targets": ["q_proj", "gate_proj", "up_proj", "down_proj"]})
    changed = changed_weights(base, saved_with_random_values(loaded(job)))
    ends = "self_attn.q_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
    assert changed == {f"model.layers.{layer}.{end}" for layer in (0, 1) for end in ends}
    assert job.description()["targets"].splitlines()[:2] == [
        "q_proj: 2 modules",
        "gate_proj: 2 modules (2 experts.gate_up_proj)",
    ]
    assert summarise(job)["targets"]["down_proj"] == {"experts.down_proj": 2}


def test_naming_half_of_a_fused_weight_gets_a_notice():
    job_for(save_with_experts("gpt_oss"), events := [], lora={"targets": ["up_proj"]})
    assert any(isinstance(event, Notice) and "`up_proj` adapts both" in event.text for event in events)


def test_dropout_reaches_all_but_the_routed_experts_and_says_so():
    base = save_with_experts("glm4_moe")
    run, without = Run(base, lora={"dropout": 0.5}), Run(base, output="without")
    assert "`lora.dropout` applies to all but the routed experts" in run.notices
    assert shapes(plain_model(base, run.model)) == shapes(plain_model(base, without.model))
    assert run.history[0][0] == pytest.approx(without.history[0][0])  # B is still zero
    assert run.history[0][1] != pytest.approx(without.history[0][1], rel=0.01)


def test_dora_leaves_the_routed_experts_frozen_and_says_so_unless_they_are_named():
    base = save_with_experts("glm4_moe")
    names = " ".join(loaded(job_for(base, events := [], lora={"dora": True})).trainable)
    assert "shared_experts.up_proj" in names and "0.mlp.up_proj" in names and ".experts." not in names
    assert any(isinstance(event, Notice) and "routed experts stay frozen" in event.text for event in events)
    with pytest.raises(UserError, match=r"lora\.dora: .* expert"):
        job_for(base, lora={"dora": True, "targets": ["up_proj"]})


def test_start_from_keeps_its_own_targets_with_their_router():
    base = save_with_experts("qwen3_moe")
    adapter = save_adapter(base)
    job = job_for(base, lora={"start_from": adapter})
    torch.testing.assert_close(loaded(job).module(INPUTS).logits, plain_model(base, adapter)(INPUTS).logits)
    assert job.targets["stored"]["gate"] == 2
    stored = load_file(adapter / "adapter_model.safetensors")
    assert job.planner.model.adapter_parameters == sum(weight.numel() for weight in stored.values())
    assert loaded(job_for(base, events := [], lora={"start_from": adapter, "dropout": 0.1})).has_dropout
    assert any(isinstance(event, Notice) and "all but the routed experts" in event.text for event in events)


@pytest.mark.parametrize(("target", "message"), [("out_proj", "Mamba"), ("gate_proj", "matches no layer")])
def test_a_target_that_would_not_be_trained_is_refused(target, message):
    with pytest.raises(UserError, match=message):
        job_for(save_with_experts("nemotron_h"), lora={"targets": ["q_proj", target]})
