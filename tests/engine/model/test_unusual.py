"""Checkpoints that differ from the usual in their tables, tokenizer files, layers or length."""

import inspect
import io
import json
import shlex
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES
from trl.generation.vllm_generation import VLLMGeneration

from ft import UserError
from ft.engine.generation.requests import Sampling
from ft.engine.generation.vllm import VllmSampler
from ft.engine.model.context import context_length
from ft.engine.model.load import load_model
from ft.engine.model.targets import Targets
from ft.recipes.patterns import ALL_LINEAR
from ft.tools.tiny import TINY_FAMILIES, save_tiny_model
from ft.tools.vllm_advice import vllm_advice
from tests.checkpoints import rewrite, save_with_experts, save_with_towers, tensors_of
from tests.pictures import save_vision_model, write_pictures
from tests.shipping import command
from tests.support import Run, job_for, plain_model, plain_training, save_own_adapter, write_jsonl

ONE_STEP = {"train": {"max_steps": 1}, "engine": {"kernels": "off", "packing": "padded"}}
GEMMA3N = {
    **{"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0, "laurel_rank": 4},
    **{"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 250, "activation_sparsity_pattern": [0.0] * 2},
}
DEEPSEEK_V4 = {
    **{"num_key_value_heads": 1, "head_dim": 16, "qk_rope_head_dim": 4, "q_lora_rank": 16, "o_lora_rank": 8},
    **{"o_groups": 2, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"index_n_heads": 2, "index_head_dim": 8, "index_topk": 4, "sliding_window": 12, "num_hash_layers": 0},
}


@pytest.mark.parametrize(
    ("kind", "settings", "lora"),
    [
        ("gemma4_text", TINY_FAMILIES["gemma4_text"], {}),
        ("gemma4_text", TINY_FAMILIES["gemma4_text"], False),
        ("gemma3n_text", GEMMA3N, {}),
    ],
    ids=["gemma4", "gemma4-every-weight", "gemma3n"],
)
def test_new_tokens_get_rows_in_the_table_of_the_layers(kind, settings, lora):
    base = save_tiny_model(Path("base").absolute(), kind, **settings)
    data = {"train": write_jsonl("rows.jsonl", [{"prompt": "A <new>", "completion": "<newer> b"}] * 4)}
    Run(base, data=data, model={"add_tokens": ["<new>", "<newer>"]}, lora=lora, **ONE_STEP)
    assert "logits differ" in command("export", "run", "--out", "out").stdout  # by less than rounding, or it refuses
    exported = plain_model("out")
    assert exported(torch.tensor([[258, 259]])).logits.shape == (1, 2, 260)
    if lora is not False:
        stored = plain_model(base).model.embed_tokens_per_layer.weight
        expected = stored.mean(dim=0) if kind == "gemma4_text" else stored[0]
        torch.testing.assert_close(exported.model.embed_tokens_per_layer.weight[259], expected)


def test_a_base_with_only_a_sentencepiece_file_trains_and_its_export_has_every_tokenizer_file():
    base = save_tiny_model(Path("base").absolute(), vocab_size=300, eos_token_id=2)
    options = {"vocab_size": 290, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentences = iter(["the quick brown fox jumps over the lazy dog"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=(file := io.BytesIO()), **options
    )
    for name in ("tokenizer.json", "chat_template.jinja"):
        (base / name).unlink()
    (base / "tokenizer.model").write_bytes(file.getvalue())
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (base / "added_tokens.json").write_text("{}")
    run = Run(base, model={"chat_template": "chatml"}, **ONE_STEP)
    command("export", "run", "--out", "out")
    assert {x.name for x in base.iterdir()} <= {x.name for x in Path("out").iterdir()}
    assert Path("out/tokenizer.model").read_bytes() == file.getvalue()
    trained, exported = map(AutoTokenizer.from_pretrained, (run.model, "out"))
    text = "<|im_start|>the dog<|im_end|> ü"
    assert (exported.encode(text), exported.special_tokens_map) == (trained.encode(text), trained.special_tokens_map)
    listed = json.loads(Path("out/tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (listed["291"]["content"], json.loads(Path("out/added_tokens.json").read_text())["<|im_end|>"]) == (
        "<|im_end|>",
        291,
    )


def test_mistral_commons_tokenizer_is_not_taken_where_it_is_installed(monkeypatch):
    base = save_tiny_model(Path("base").absolute(), "mistral")
    (base / "tekken.json").write_text("{}")
    module = "transformers.models.auto.tokenization_auto"
    monkeypatch.setattr(f"{module}.is_mistral_common_available", lambda: True)
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.tokenization_mistral_common.MistralCommonBackend.from_pretrained",
        lambda *args, **kwargs: "theirs",
    )
    assert AutoTokenizer.from_pretrained(base) == "theirs"
    assert len(job_for(base).corpus.train) == 10


def test_a_linear_layer_with_a_forward_of_its_own_is_left_out():
    base = save_tiny_model(Path("base").absolute(), "deepseek_v4", **DEEPSEEK_V4)
    adapter = save_own_adapter(base)
    Run(base, lora={"start_from": adapter}).assert_equals(plain_training(plain_model(base, adapter)))
    adapted = {key.split(".lora_")[0].rpartition(".")[2] for key in tensors_of(adapter)}
    assert ("o_a_proj" in adapted, "o_b_proj" in adapted) == (False, True)
    with pytest.raises(UserError, match="`o_a_proj` is no plain linear layer"):
        job_for(base, lora={"targets": ["o_a_proj"]}, output="other")


def test_a_forward_of_its_own_that_is_a_plain_product_is_adapted():
    with torch.device("meta"):
        config = AutoConfig.for_model("falcon", hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
        falcon = AutoModelForCausalLM.from_config(config)
    assert len(Targets(falcon, ALL_LINEAR).layers) == 4


def test_a_model_whose_prompt_attends_both_ways_is_refused():
    with pytest.raises(UserError, match="lets every token of a prompt see the later ones"):
        job_for(save_vision_model("paligemma"), data={"train": write_pictures()})


def test_rows_past_the_stated_length_train_where_yarn_reaches_them():
    base = save_tiny_model(Path("base").absolute(), "qwen3", max_position_embeddings=32)
    with pytest.raises(UserError, match="more than the limit of 32"):
        job_for(base)
    rewrite(base, rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32})
    adapter = save_own_adapter(base)
    Run(base, lora={"start_from": adapter}).assert_equals(plain_training(plain_model(base, adapter)))


@pytest.mark.parametrize(
    ("kind", "rope", "expected"),
    [
        ("qwen2", {"type": "yarn", "factor": 4.0}, 400),
        ("qwen2", {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 50}, 100),
        ("llama", {"rope_type": "linear", "factor": 2.0}, 200),
        ("llama", {"rope_type": "dynamic", "factor": 3.0}, 300),
        ("llama", {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 100),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 100),
        ("olmo3", {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 50}, 400),
    ],
)
def test_the_context_follows_the_scaling_of_positions(kind, rope, expected):
    assert context_length(AutoConfig.for_model(kind, max_position_embeddings=100, rope_scaling=rope)) == expected


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_moe"])
def test_vllm_is_sent_the_checkpoints_own_tensors(kind, monkeypatch):
    base = save_with_towers(kind) if kind == "qwen3_5" else save_with_experts(kind)
    job = job_for(base, lora={"train_tokens": []})
    sent = {}

    def connect(client, model, **settings):
        """TRL's own code sends the weights, to a stand-in for vLLM in this process."""
        inspect.signature(start).bind(client, model, **settings)
        vars(client).update(model=model, mode="colocate", enable_sleep_mode=False, accelerator=None, llm=Mock())
        client._dist = SimpleNamespace(is_fsdp=False, gather_params=lambda weights: nullcontext())
        client.llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights = sent.update

    start = VLLMGeneration.__init__
    monkeypatch.setattr(VLLMGeneration, "__init__", connect)
    model = load_model(job.base, "cpu", "float32")
    VllmSampler(model, job.base.tokenizer, job.recipe, Sampling(1, frozenset()), print)._client.sync_weights()
    torch.testing.assert_close(sent, {key: x for key, x in tensors_of(base).items() if "visual" not in key})


def test_a_run_says_how_vllm_serves_experts_and_trained_tokens(tiny):
    def ending(base, lora):
        recipe = {"model": str(base), "data": str(rows), "lora": lora, "output": "run", **ONE_STEP}
        Path("recipe.yaml").write_text(json.dumps(recipe))
        return command("run", "recipe.yaml", "--overwrite").output

    rows = write_jsonl("rows.jsonl", [{"prompt": "A", "completion": "b"}] * 4)
    assert vllm_advice(save_own_adapter(tiny())) is None
    assert "takes no adapter with trained tokens" in ending(tiny(), {"train_tokens": ["<|im_end|>"]})
    words = shlex.split(ending(tiny("qwen3_moe"), {"r": 24, "train_tokens": []}).partition("vllm serve")[2])
    assert words[2:5] == ["--enable-mixed-moe-lora-format", "--max-lora-rank", "32"]
    assert json.loads(words[-1]) == {
        "name": "tuned",
        "path": str(Path("run/model").absolute()),
        "is_3d_lora_weight": True,
    }
