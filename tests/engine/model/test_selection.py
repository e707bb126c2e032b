"""Targets by pattern, by layer and without experts; partial freezing; special tokens."""

import re
from pathlib import Path

import pytest
import torch
from tokenizers import processors
from transformers import AutoTokenizer

import ft
from ft import UserError
from ft.engine.model.load import load_model
from tests.checkpoints import save_with_experts, save_with_towers, tensors_of
from tests.engine.model.test_targets import changed_weights, saved_with_random_values
from tests.support import Run, job_for, plain_model, plain_training, write_jsonl


@pytest.mark.parametrize(
    ("kind", "lora", "changed"),
    [
        ("llama", {"targets": r".*\.[qv]_proj", "layers": 0}, r"\.0\..*\.[qv]_proj"),
        ("llama", {"targets": ["all-linear", "lm_head"], "exclude": "self_attn"}, r"mlp|lm_head"),
        ("qwen3_moe", {"experts": False}, r"self_attn\.._proj"),
        ("qwen3_moe", {"targets": ".*experts.down_proj", "layers": [-1]}, r"\.1\..*experts\.down_proj"),
        ("deepseek_v3", {"experts": False, "exclude": "self_attn"}, r"(mlp|shared_experts)\.\w+_proj\."),
    ],
)
def test_the_adapter_changes_just_what_the_keys_select(tiny, kind, lora, changed):
    base = tiny() if kind == "llama" else save_with_experts(kind)
    job = job_for(base, lora=lora)
    model = load_model(job.base, "cpu", "float32")
    expected = {name for name in plain_model(base).state_dict() if re.search(changed, name)}
    assert changed_weights(base, saved_with_random_values(model)) == expected != set()
    assert job.planner.model.adapter_parameters == sum(weight.numel() for weight in model.trainable.values())


def test_a_pattern_may_have_the_names_of_the_checkpoints_own_class():
    job = job_for(save_with_towers("qwen3_5"), lora={"targets": r"model\.language_model\.layers\.0\.mlp\.up_proj"})
    assert list(job.targets.values()) == [{"up_proj": 1}]


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        ({"lora": {"targets": "q_proj|v_proj"}}, "matches no layer"),
        ({"lora": {"targets": "(q_proj"}}, "nor a regular expression"),
        ({"lora": {"exclude": "mpl"}}, "lora.exclude"),
        ({"lora": {"targets": "up_proj", "exclude": "mlp"}}, "leaves out all"),
        ({"lora": {"layers": [2]}}, "has 2 layers"),
        ({"train": {"only_layers": 0}}, "needs `lora: false`"),
        ({"lora": False, "train": {"only_modules": "mpl"}}, "matches no weight"),
    ],
)
def test_a_selection_that_does_not_fit_is_refused(tiny, blocks, words):
    with pytest.raises(UserError, match=words):
        job_for(tiny(), **blocks)


@pytest.mark.parametrize(
    ("keys", "trained", "engine"),
    [
        ({"only_layers": [-1]}, r"layers\.1\.", {"recompute": "all"}),
        ({"only_layers": 0, "only_modules": ["mlp", r".*\.k_proj", "norm"]}, r"0\.(mlp|.*k_proj)|model\.norm", {}),
    ],
)
def test_partial_training_equals_plain_pytorch_on_the_fast_path(tiny, keys, trained, engine):
    run = Run(tiny(), lora=False, train=keys, engine=engine)
    plain = plain_model(tiny())
    for name, weight in plain.named_parameters():
        weight.requires_grad_(bool(re.search(trained, name)))
    run.assert_equals(plain_training(plain))
    assert run.plan["kernels"] != "off"
    facts = job_for(tiny(), lora=False, train=keys).planner.model
    assert facts.frozen_parameters == sum(weight.numel() for weight in plain.parameters() if not weight.requires_grad)


def test_frozen_weights_come_through_16_bits_and_resuming_unchanged(tiny):
    blocks = {"lora": False, "model": {"dtype": "bfloat16"}}
    Run(tiny(), **blocks, train={"only_layers": 1, "max_steps": 1})
    run = Run(tiny(), overwrite=False, **blocks, train={"max_steps": 2})
    before = tensors_of(tiny())
    changed = {name for name, weight in tensors_of(run.model).items() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if ".layers.1." in name}


def test_special_tokens_frame_the_text_and_reach_the_export(tiny):
    plain_model(tiny()).save_pretrained("base")
    tokenizer = AutoTokenizer.from_pretrained(tiny(), bos_token="<|im_start|>")
    opening = [("<|im_start|>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=opening
    )
    tokenizer.save_pretrained("base")
    model = {"special_tokens": {"bos_token": "<go>", "eos_token": "<stop>"}, "add_special_tokens": ["<sep>"]}
    blocks = {"model": model, "data": {"train": write_jsonl("text.jsonl", [{"text": "a<sep>b"}])}}
    [[example]] = job_for(Path("base").absolute(), **blocks).corpus.train.sides(0)
    folder = ft.export(Run(Path("base").absolute(), **blocks).folder, out="merged")
    shipped = AutoTokenizer.from_pretrained(folder)
    assert shipped.convert_ids_to_tokens(example.tokens) == ["<go>", "a", "<sep>", "b", "<stop>"]
    assert shipped("a<sep>b")["input_ids"] + [shipped.eos_token_id] == example.tokens.tolist()
    assert shipped.decode(example.tokens, skip_special_tokens=True) == "ab"
    assert shipped.eos_token_id in plain_model(folder).generation_config.eos_token_id
