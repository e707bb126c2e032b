import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from ft import UserError
from ft.engine.core.events import Planned
from ft.tools.tiny import save_tiny_model
from tests.support import (
    CHATS,
    DEVICE,
    TOKENIZER,
    Run,
    chat_tokens,
    job_for,
    plain_loss,
    plain_model,
    plain_training,
    save_adapter,
    write_chats,
)

END = TOKENIZER.eos_token_id


def adapter_config(run):
    return json.loads((run.model / "adapter_config.json").read_text())


def test_every_lora_key_reaches_the_adapter(tiny):
    lora = {
        "r": 2,
        "alpha": 5,
        "dropout": 0.1,
        "targets": ["q_proj"],
        "dora": True,
        "rslora": True,
        "modules_to_save": ["norm"],
    }
    config = adapter_config(Run(tiny(), lora=lora))
    names = "r", "lora_alpha", "lora_dropout", "target_modules", "use_dora", "use_rslora", "modules_to_save"
    assert [config[name] for name in names] == list(lora.values())


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"targets": ["q_proj", "v_prj"]}, r"(?s)`v_prj` matches no layer.*`v_proj`"),
        ({"modules_to_save": ["lm_haed"]}, r"(?s)`lm_haed`.*`lm_head`"),
        ({"train_tokens": ["<none>"]}, "model.add_tokens"),
        ({"start_from": "."}, "adapter_config.json"),
    ],
)
def test_a_bad_lora_block_is_refused_before_the_weights_load(tiny, lora, message):
    with pytest.raises(UserError, match=message):
        job_for(tiny(), lora=lora)


def test_an_adapter_of_another_model_is_refused(tiny):
    deeper = save_tiny_model(Path("deeper").absolute(), num_hidden_layers=3)
    for base, adapter in ((tiny(), deeper), (tiny(), tiny("wide"))):
        with pytest.raises(UserError, match="does not load onto this model"):
            Run(base, lora={"start_from": save_adapter(adapter)})


def test_lora_dropout_acts_in_training_only_and_under_recomputation_too(tiny):
    blocks = {
        "lora": {"start_from": save_adapter(tiny()), "dropout": 0.5},
        "data": {"eval": str(write_chats("held.jsonl", CHATS[:4]))},
    }
    run = Run(tiny(), **blocks)
    plain = plain_loss(plain_model(tiny(), "adapter"), list(map(chat_tokens, CHATS[:4]))).item()
    assert run.evaluations[0]["eval_loss"] == pytest.approx(plain, rel=1e-5)
    assert run.steps[0]["loss"] != pytest.approx(plain, rel=1e-5)
    Run(tiny(), engine={"recompute": "all"}, **blocks).assert_equals(
        [(line["loss"], line["grad_norm"]) for line in run.steps]
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("r", 16),
        ("dora", True),
        ("targets", ["q_proj"]),
        ("layers", [0]),
        ("exclude", ["mlp"]),
        ("modules_to_save", ["norm"]),
        ("train_tokens", ["<|im_end|>"]),
    ],
)
def test_a_key_that_contradicts_the_starting_adapter_is_refused(tiny, key, value):
    with pytest.raises(UserError, match=rf"lora\.{key}: the adapter in"):
        job_for(tiny(), lora={"start_from": save_adapter(tiny()), key: value})


def test_the_keys_that_made_an_adapter_do_not_contradict_it(tiny):
    lora = {"r": 2, "targets": [".*_proj"], "exclude": ["mlp"], "layers": [-1], "train_tokens": ["<|im_end|>"]}
    lora["modules_to_save"] = ["input_layernorm"]
    Run(tiny(), lora=lora, output="first", train={"max_steps": 1})
    assert job_for("first", lora=lora).recipe.lora.r == 2
    assert job_for(tiny(), lora={"start_from": save_adapter(tiny()), "targets": "all-linear"}).recipe.lora.r == 4


@pytest.mark.parametrize("how", ["start_from", "model"])
def test_a_run_goes_on_from_an_earlier_one_as_one_adapter(tiny, how):
    first = Run(tiny(), lora={"r": 2, "targets": ["v_proj"]}, output="first")
    blocks = {"lora": {"start_from": "first", "r": 2}} if how == "start_from" else {"model": {"name": "first"}}
    second = Run(tiny(), **blocks)
    second.assert_equals(plain_training(plain_model(tiny(), first.model)))
    assert (adapter_config(second)["r"], adapter_config(second)["base_model_name_or_path"]) == (2, str(tiny()))
    with pytest.raises(UserError, match="would replace the model that it starts from"):
        Run(tiny(), **blocks, output="first")


@pytest.mark.parametrize("tied", [False, True])
def test_an_end_of_turn_token_that_the_base_never_learned_is_trained_so_the_result_stops(tied):
    base = save_tiny_model(Path("base").absolute(), tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data[[0, 1, END]] = 0.01  # one row for all the tokens that were never seen
    model.save_pretrained(base)
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "ok"}]]
    run = Run(base, data={"train": write_chats("one.jsonl", chats)}, train={"max_steps": 80, "learning_rate": 0.01})
    assert "<|im_end|>" in next(event for event in run.events if isinstance(event, Planned)).job["trained"]
    prompt = TOKENIZER.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt")
    output = AutoPeftModelForCausalLM.from_pretrained(run.model).generate(**prompt, max_new_tokens=9, do_sample=False)
    assert TOKENIZER.decode(output[0]).endswith("assistant\nok<|im_end|>")


def test_a_learned_end_of_turn_token_is_left_alone_unless_it_is_named(tiny):
    assert adapter_config(Run(tiny()))["trainable_token_indices"] is None
    named = adapter_config(Run(tiny(), lora={"train_tokens": ["<|im_end|>"]}))
    assert named["trainable_token_indices"] == {"model.embed_tokens": [END], "lm_head": [END]}


@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}, False], ids=["lora", "whole head", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3"])
def test_added_tokens_are_trained_saved_and_load_without_ft(tiny, family, lora):
    chats = [[{"role": "user", "content": "<ask>"}, {"role": "assistant", "content": "<yes>"}]]
    data = write_chats("one.jsonl", chats)
    run = Run(
        tiny(family),
        model={"add_tokens": ["<ask>", "<yes>"]},
        data={"train": data, "eval": data},
        lora=lora,
        train={"epochs": 3},
    )
    saved = (AutoModelForCausalLM if lora is False else AutoPeftModelForCausalLM).from_pretrained(run.model)
    ids = AutoTokenizer.from_pretrained(run.model).apply_chat_template(chats[0])["input_ids"]
    assert run.steps[0]["supervised_tokens"] == 2
    labels = [-100] * (len(ids) - 3) + ids[-3:-1] + [-100]
    assert plain_loss(saved, [(ids, labels)]).item() == pytest.approx(run.evaluations[-1]["eval_loss"], rel=1e-4)
    assert run.evaluations[-1]["eval_loss"] < run.evaluations[0]["eval_loss"]


def test_embeddings_that_another_tools_adapter_brings_are_kept(tiny):
    model = plain_model(tiny(), save_adapter(tiny()))
    model.get_input_embeddings().weight.data += 1
    model.save_pretrained("adapter", save_embedding_layers=True)
    saved = plain_model(tiny(), Run(tiny(), lora={"start_from": "adapter"}).model)
    assert torch.equal(saved.get_input_embeddings().weight, model.get_input_embeddings().weight)


def dequantized(base, bits):
    """The plain float32 model that has the values of the quantized one."""
    from peft.utils.integrations import dequantize_module_weight

    four = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True}, **four)
    quantized = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map={"": DEVICE})
    plain = AutoModelForCausalLM.from_pretrained(base)
    for name, module in quantized.named_modules():
        if "bit" in type(module).__name__:
            plain.get_submodule(name).weight.data = dequantize_module_weight(module).float().cpu()
    plain.save_pretrained("dequantized")
    return quantized


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("engine", [{"kernels": "torch"}, {"kernels": "off", "packing": "padded"}])
def test_qlora_equals_lora_on_the_dequantized_weights(tiny, bits, engine):
    pytest.importorskip("bitsandbytes")
    dequantized(tiny("wide"), bits)
    adapter = save_adapter(tiny("wide"))
    run = Run(
        tiny("wide"),
        model={"quantize": bits},
        lora={"start_from": adapter},
        engine=engine,
        data={"eval": write_chats()},
    )
    run.assert_equals(plain_training(plain_model("dequantized", adapter)))
    assert all(weight.dtype == torch.float32 for weight in load_file(run.model / "adapter_model.safetensors").values())


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("dora", [False, True])
def test_a_checkpoint_that_is_already_quantized_trains_in_bfloat16(tiny, bits, dora):
    pytest.importorskip("bitsandbytes")
    dequantized(tiny("wide"), bits).save_pretrained("quantized")
    TOKENIZER.save_pretrained("quantized")
    run = Run("quantized", model={"dtype": "bfloat16"}, lora={"dora": dora}, train={"batch_size": 10, "epochs": 3})
    assert run.steps[-1]["loss"] < run.steps[0]["loss"]
    assert run.plan["packing"] == "padding_free"
    with pytest.raises(UserError, match="quantized"):
        job_for("quantized", lora=False)


def test_a_checkpoint_without_its_head_is_refused(tiny):
    AutoModel.from_pretrained(tiny()).save_pretrained("headless")
    TOKENIZER.save_pretrained("headless")
    with pytest.raises(UserError, match="lm_head"):
        Run("headless")


def test_a_model_that_cannot_be_loaded_gets_one_message(tiny):
    Path("empty").mkdir()
    for name in ("empty", "nobody/no-such-model"):
        with pytest.raises(UserError, match=r"model\.name: cannot load"):
            job_for(name)
    AutoModel.from_pretrained(tiny()).save_pretrained("bare")
    with pytest.raises(UserError, match="tokenizer"):
        job_for("bare")
