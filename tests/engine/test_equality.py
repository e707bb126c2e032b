"""Loss and gradient norm equal those of a plain row-by-row loop, for every family and engine setting."""

import itertools
from importlib.util import find_spec

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from ft import UserError
from ft.tools.tiny import save_tiny_model, tiny_tokenizer
from tests.support import (
    CHATS,
    TOKENIZER,
    Run,
    chat_tokens,
    needs_c,
    needs_triton_loops,
    plain_model,
    plain_training,
    save_adapter,
    save_own_adapter,
    write_chats,
    write_jsonl,
)

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "gpt2"]
ENGINES = [
    {},
    {"packing": "packed", "micro_batch_tokens": 150},
    {"packing": "packed", "share_prefixes": False, "recompute": 1, "attention": "sdpa"},
    {"packing": "padding_free", "micro_batch_tokens": 1, "kernels": "off"},
    {"packing": "padding_free", "share_prefixes": True, "kernels": "off", "recompute": "all"},
    {"packing": "padded", "kernels": "torch", "recompute": "all", "micro_batch_tokens": 170},
    {"packing": "padded", "kernels": "off"},
]


def assert_trains_as_plain(base, engine, full=False, **adapter_settings):
    adapter = None if full else save_adapter(base, **adapter_settings)
    run = Run(base, engine=engine, lora=False if full else {"start_from": adapter})
    run.assert_equals(plain_training(plain_model(base, adapter)))
    assert {key: run.plan[key] for key in engine} == engine
    return run


@pytest.mark.parametrize(
    ("family", "full", "engine"),
    [
        pytest.param(family, full, engine, id=f"{family}-{'full' if full else 'lora'}-{list(engine.values())}")
        for (row, family), (column, engine) in itertools.product(enumerate(FAMILIES), enumerate(ENGINES))
        for full in ([(row + column) % 2 == 0] if engine else [False, True])
    ],
)
def test_families_and_engine_settings(tiny, family, full, engine):
    run = assert_trains_as_plain(tiny(family), engine, full)
    if not engine:
        assert (run.plan["packing"], run.plan["share_prefixes"]) == ("padding_free", True)
        assert run.plan["kernels"] != "off"
        assert "own head" not in run.record["plan"]["kernels"]["reason"]
        assert all(line["computed_tokens"] < line["tokens"] for line in run.steps)


def assert_two_short_rows_train_as_plain(base, engine, full=False):
    """For Triton's interpreter, which is slow."""
    chats, adapter = [CHATS[3], CHATS[7]], None if full else save_adapter(base)
    blocks = {"data": {"train": write_chats("short.jsonl", chats)}, "train": {"batch_size": 1}}
    run = Run(base, engine=engine, lora=False if full else {"start_from": adapter}, **blocks)
    run.assert_equals(plain_training(plain_model(base, adapter), list(map(chat_tokens, chats)), batch_size=1))
    assert {key: run.plan[key] for key in engine} == engine


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("family", "full"), [("qwen3", False), ("gemma3", True), ("gpt2", False)])
def test_the_triton_kernels(tiny, family, full):
    assert_two_short_rows_train_as_plain(tiny(family), {"kernels": "triton"}, full)


@needs_triton_loops
def test_the_triton_attention_with_a_window_and_a_soft_cap(tiny):
    assert_two_short_rows_train_as_plain(tiny("gemma2"), {"attention": "triton"})


@needs_c
@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "biased", "qwen3_moe"])
@pytest.mark.parametrize(("full", "engine"), [(False, {}), (True, {"packing": "packed", "recompute": 1})], ids=str)
def test_the_c_kernels(tiny, family, full, engine):
    assert_trains_as_plain(tiny(family), {"kernels": "c", "attention": "c", **engine}, full)


@pytest.mark.parametrize(
    ("name", "packing"),
    [(name, "padding_free") for name in ("gemma", "gemma2", "granite", "cohere", "phi3", "mixtral", "opt")]
    + [(name, "padded") for name in ("bloom", "mamba")],
)
def test_other_models_take_the_fastest_path_that_matches(tiny, name, packing):
    run = assert_trains_as_plain(tiny(name), {}, full=True)
    assert (run.plan["packing"], run.plan["kernels"] != "off") == (packing, True)
    assert "own head" not in run.record["plan"]["kernels"]["reason"]


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_packing_a_model_that_would_leak_is_refused(tiny, name):
    with pytest.raises(UserError, match=r"engine\.packing"):
        Run(tiny(name), engine={"packing": "packed"})


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"target_modules": ["q_proj", "v_proj", "down_proj"]},
        {"target_modules": ["k_proj", "lm_head"]},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"trainable_token_indices": [TOKENIZER.eos_token_id]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 1}},
        {"bias": "all"},
    ],
    ids=lambda settings: str(next(iter(settings.items()))),
)
def test_kinds_of_adapter_on_tied_embeddings(tiny, settings):
    assert_trains_as_plain(tiny("qwen2"), {"kernels": "torch"}, **settings)


@pytest.mark.parametrize("micro_batch_tokens", [1, 60, 90, 1000])
def test_rows_of_1_3_9_and_27_targets_weigh_by_token_however_they_are_split(tiny, micro_batch_tokens):
    answers = [[*TOKENIZER.encode("x" * count)] for count in (1, 3, 9, 27)]
    rows = [([5] * 20 + answer, [-100] * 20 + answer) for answer in answers]
    data = write_jsonl("tokens.jsonl", [{"input_ids": ids, "labels": labels} for ids, labels in rows])
    run = Run(tiny(), data={"train": data}, lora=False, engine={"micro_batch_tokens": micro_batch_tokens})
    run.assert_equals(plain_training(plain_model(tiny()), rows))
    assert run.steps[0]["supervised_tokens"] == 40


def test_a_flat_row_may_be_longer_than_the_context(tiny):
    run = Run(
        tiny("gpt2"), train={"batch_size": 10}, lora=False, engine={"packing": "packed", "micro_batch_tokens": 2000}
    )
    run.assert_equals(plain_training(plain_model(tiny("gpt2")), batch_size=10))
    assert run.steps[0]["computed_tokens"] > 2 * 128


@pytest.mark.parametrize("packing", ["padded", "packed"])
@pytest.mark.parametrize("pad_token", [None, "<|im_end|>"])
def test_the_pad_token_may_be_eos_or_missing(tmp_path, packing, pad_token):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = pad_token
    run = assert_trains_as_plain(save_tiny_model(tmp_path / "base", tokenizer=tokenizer), {"packing": packing})
    assert run.steps[0]["supervised_tokens"] == sum(len(chat[-1]["content"]) + 1 for chat in CHATS[:4])


def test_rotary_frequencies_that_switch_with_length_are_each_rows_own(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 50, **factors}
    base = save_tiny_model(tmp_path / "base", "phi3", rope_parameters=rope, original_max_position_embeddings=50)
    assert min(len(chat_tokens(chat)[0]) for chat in CHATS[:4]) < 50 < len(chat_tokens(CHATS[0])[0])
    assert_trains_as_plain(base, {}, full=True)


def test_the_text_part_of_a_multimodal_model_trains_alone(tiny, tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    text = AutoConfig.from_pretrained(tiny("gemma3")).to_dict() | {"final_logit_softcapping": None}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    TOKENIZER.save_pretrained("base")
    first = Run(tmp_path / "base", data={"train": write_chats()}, output="first")
    assert first.plan["packing"] == "padding_free"
    assert b"vision" not in (first.model / "adapter_model.safetensors").read_bytes()
    second = Run(tmp_path / "base", lora={"start_from": first.folder})
    second.assert_equals(plain_training(plain_model(tmp_path / "base", first.model)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("full", [False, True])
def test_16_bit_training_stays_close_and_keeps_float32_weights(tiny, dtype, full):
    adapter = None if full else save_adapter(tiny())
    run = Run(tiny(), model={"dtype": dtype}, lora=False if full else {"start_from": adapter})
    run.assert_equals(plain_training(plain_model(tiny(), adapter)), first=0.03, later=0.03)
    assert (run.plan["packing"], run.plan["kernels"] != "off") == ("padding_free", True)
    header = next(run.model.glob("*.safetensors")).read_bytes()[:5000]
    assert b'"F32"' in header
    assert b'F16"' not in header


@needs_c
@pytest.mark.parametrize(
    ("family", "full"), [("llama", False), ("gemma2", True), ("qwen3_5_moe", False), ("lfm2", True)]
)
def test_the_c_kernels_train_in_bfloat16(tiny, family, full):
    adapter = None if full else save_own_adapter(tiny(family))
    lora = False if full else {"start_from": adapter}
    run = Run(tiny(family), model={"dtype": "bfloat16"}, lora=lora, engine={"kernels": "c", "attention": "c"})
    allowed = 0.2 if "moe" in family else 0.03  # rounding sends a few tokens to another expert
    run.assert_equals(plain_training(plain_model(tiny(family), adapter)), first=allowed, later=allowed)
    assert run.record["route"]["joined"]
