"""Multimodal checkpoints that are trained on text, and adapters that other tools made."""

import warnings
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from ft import UserError
from ft.engine.model.load import load_model
from ft.tools.tiny import save_tiny_model
from tests.checkpoints import WITH_TOWERS, save_with_towers, tensors_of
from tests.shipping import command
from tests.support import CHATS, TOKENIZER, Run, chat_tokens, job_for, plain_loss, plain_model, write_chats

INPUTS = torch.arange(12)[None]
ONE_STEP = {"train": {"max_steps": 1, "learning_rate": 0.02}, "engine": {"kernels": "off", "packing": "padded"}}


def whole(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def loaded(base, adapter):
    job = job_for(base, lora={"start_from": adapter})
    return load_model(job.base, "cpu", "float32").module


def save_adapter_on(model, save_embedding_layers=False, **settings):
    adapted = get_peft_model(model, LoraConfig(r=2, **settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05
    adapted.save_pretrained("adapter", save_embedding_layers=save_embedding_layers)
    return adapted, Path("adapter").absolute()


@pytest.mark.parametrize("kind", WITH_TOWERS)
def test_the_adapter_loads_on_the_checkpoints_own_class_and_as_documented_and_the_export_is_whole(kind):
    base = save_with_towers(kind)
    lora = {"train_tokens": ["<|im_end|>"], "modules_to_save": ["norm"]} if kind == "qwen3_5" else {}
    run = Run(base, lora=lora, data={"eval": write_chats("held.jsonl", CHATS[:2])}, **ONE_STEP)
    names = [key for key in tensors_of(run.model) if "lm_head" not in key]
    assert all(key.startswith("base_model.model.model.language_model.") for key in names)  # as vLLM maps them
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        models = PeftModel.from_pretrained(whole(base), run.model), AutoPeftModelForCausalLM.from_pretrained(run.model)
    command("export", "run", "--out", "out")
    first, last = (line["eval_loss"] for line in run.evaluations)
    assert last != pytest.approx(first, rel=1e-3)
    for model in (*models, whole("out")):
        assert plain_loss(model, list(map(chat_tokens, CHATS[:2]))).item() == pytest.approx(last, rel=1e-4)
    assert tensors_of("out").keys() == tensors_of(base).keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {r"language_model\.layers\.1.*up_proj": 3}},
        {"target_modules": r".*language_model.*\.v_proj", "modules_to_save": ["language_model.embed_tokens"]},
        {"target_modules": "all-linear"},  # with the vision tower
    ],
)
def test_an_adapter_of_the_multimodal_class_is_trained_on_with_every_tensor(settings):
    base = save_with_towers("qwen3_5")
    adapted, adapter = save_adapter_on(whole(base), **settings)
    run = Run(base, lora={"start_from": adapter}, **ONE_STEP | {"train": {"max_steps": 1, "learning_rate": 0}})
    torch.testing.assert_close(tensors_of(run.model), tensors_of(adapter))
    rows = list(map(chat_tokens, CHATS[:4]))
    assert run.steps[0]["loss"] == pytest.approx(plain_loss(adapted, rows).item(), rel=1e-4)
    assert run.steps[0]["loss"] == pytest.approx(
        plain_loss(PeftModel.from_pretrained(whole(base), run.model), rows).item()
    )


def test_a_tensor_without_a_place_and_a_place_without_a_tensor_are_errors():
    base = save_with_towers("qwen3_5")
    _, adapter = save_adapter_on(whole(base), target_modules=["up_proj"])
    stored, file = tensors_of(adapter), adapter / "adapter_model.safetensors"
    save_file({key.replace("layers.1.", "layers.7."): value for key, value in stored.items()}, file)
    with pytest.raises(UserError, match=r"no place for 2 of its tensors, such as .*layers\.7"):
        loaded(base, adapter)
    save_file({key: value for key, value in stored.items() if "layers.1." not in key}, file)
    with pytest.raises(UserError, match=r"lacks 2 of the matrices .*layers\.1"):
        loaded(base, adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
)
def test_an_adapter_whose_base_was_cut_to_its_tokenizer_loads(settings):
    base = save_tiny_model(Path("base").absolute(), vocab_size=320)
    model = plain_model(base)
    model.resize_token_embeddings(len(TOKENIZER) + 1)
    model.lm_head.weight.data *= 2
    adapted, adapter = save_adapter_on(model, save_embedding_layers=True, **settings)
    torch.testing.assert_close(loaded(base, adapter)(INPUTS).logits[..., : len(TOKENIZER) + 1], adapted(INPUTS).logits)


def test_an_adapter_with_more_embeddings_than_the_model_is_refused_with_both_sizes(tiny):
    model = plain_model(tiny())
    model.resize_token_embeddings(320, mean_resizing=False)
    _, adapter = save_adapter_on(model, save_embedding_layers=True, target_modules=["q_proj"])
    with pytest.raises(UserError, match=f"320 tokens, and this model has {len(TOKENIZER)}"):
        loaded(tiny(), adapter)
