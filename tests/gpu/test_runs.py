"""Whole runs on the stand-in: each method and each kind of layer at least once, against the same run on the CPU."""

import pytest

from ft.tools.tiny import save_tiny_model
from tests.checkpoints import to_fp4
from tests.families import FAMILIES
from tests.gpu.stand_in import CardRun
from tests.support import Run, method_blocks, save_own_adapter, write_jsonl

FLOAT32 = {"dtype": "float32"}


@pytest.mark.parametrize(
    ("method", "family", "blocks"),
    [
        ("sft", "lfm2_moe", {"engine": {"micro_batch_tokens": 128, "recompute": "all"}}),  # convolutions and experts
        ("dpo", "gemma3", {"train": {"retain": 20}}),  # windows
        ("kto", "qwen2", {"lora": False}),
        ("sft", "llama", {"lora": False, "train": {"only_layers": [-1]}}),
        ("grpo", "qwen3", {}),  # its reference's graphs are captured after the sampler's, and drop the first ones
        ("grpo", "qwen3_5", {"engine": {"recompute": "all"}}),  # the gated delta rule
        ("kto", "nemotron_h", {"lora": False}),  # Mamba-2
        ("reward", "qwen3_moe", {}),
        ("distill", "deepseek_v3", {}),  # latent attention
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_in_float32_a_run_keeps_every_fast_path_and_equals_the_cpus(tiny, method, family, blocks):
    blocks = {"model": FLOAT32, **method_blocks(method, tiny("llama")), **blocks}
    if method in ("sft", "dpo", "grpo") and "lora" not in blocks:
        blocks["lora"] = {"start_from": save_own_adapter(tiny(family))}
    run = CardRun(tiny(family), **blocks)
    run.assert_fast()
    run.assert_equals(Run(tiny(family), **blocks).history)


@pytest.mark.parametrize(
    ("method", "family", "blocks", "fast"),
    [
        ("dpo", "gpt_oss", {}, {}),  # sinks and experts
        ("sft", "wide", {"model": {"quantize": "4bit"}}, {}),
        ("sft", "gpt2", {"lora": {"dropout": 0.1}}, {"joined": False}),  # the model's own layers
        ("sft", "qwen3_next", {}, {}),  # the gated delta rule
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_in_bfloat16_a_run_keeps_its_fast_paths(tiny, method, family, blocks, fast):
    run = CardRun(tiny(family), **method_blocks(method), **blocks)
    assert run.plan["dtype"] == "bfloat16"
    run.assert_fast(**fast)


@pytest.mark.parametrize(("method", "family"), [("grpo", "gemma3"), ("distill", "granite")], ids=["tied", "untied"])
def test_trained_tokens_keep_the_graphs_and_the_fused_head(tiny, method, family):
    lora = {"train_tokens": ["<|im_end|>", "a", "T"]}
    blocks = {"model": FLOAT32, "lora": lora, **method_blocks(method, tiny("llama"))}
    run = CardRun(tiny(family), **blocks)
    run.assert_fast()
    run.assert_equals(Run(tiny(family), **blocks, engine={"kernels": "off"}).history)  # PEFT's own layers
    assert all({"head.cross_entropy_", "divergence.divergence_"} & set(step.launches) for step in run.gpu.steps)


@pytest.mark.parametrize("is_published", [False, True])
def test_a_sampled_token_reads_4_bit_weights_packed(tmp_path, is_published):
    kind, settings = FAMILIES["qwen3_moe"]
    sizes = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    base = save_tiny_model(tmp_path / "base", kind, **settings | sizes)
    if is_published:
        to_fp4(base, "modelopt")
    run = CardRun(base, model={"quantize": None if is_published else "4bit"}, **method_blocks("grpo"))
    run.assert_fast()
    replayed = run.gpu.sampling.replayed
    assert replayed["packed.multiply_packed"] == 2 * replayed["packed.multiply_packed_groups"] > 0
    assert not [name for name in replayed if "dequantize" in name]


def test_an_old_card_trains_in_float16_and_waits_once_a_step(tiny):
    run = CardRun(tiny(), "T4")
    assert (run.plan["dtype"], run.plan["attention"], run.plan["kernels"]) == ("float16", "sdpa", "triton")
    run.assert_waits_once()
    assert not (run.gpu.unordered_sums or run.gpu.unpicked_cudnn)


def test_the_accuracy_of_labels_equals_the_cpus(tiny):
    rows = [{"prompt": f"Ticket {number}?", "completion": ["no", "yes", "yet"][number % 3]} for number in range(12)]
    data = {"train": write_jsonl("labels.jsonl", rows), "eval": 0.3}
    blocks = {"model": FLOAT32, "data": data, "train": {"max_steps": 1}}
    on_card = CardRun(tiny(), **blocks).evaluations[-1]
    assert "eval_accuracy" in on_card
    assert on_card == pytest.approx(Run(tiny(), **blocks).evaluations[-1], rel=1e-3)
