"""Real processes over gloo give the run of one process."""

import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from ft.tools.tiny import save_tiny_model
from tests.faults import record_what_is_held
from tests.processes import run_ranks, start_ranks, steps_taken, wait_until, write_recipe
from tests.support import (
    MODELS,
    Run,
    Stored,
    method_blocks,
    needs_c,
    plain_model,
    recipe_for,
    save_adapter,
    write_jsonl,
)

CPU = {"device": "cpu"}


def assert_same_run(base, count, parallel, during=nullcontext, engine=CPU, **blocks):
    """Nine rows a step leave one for the last, which is fewer than there are processes."""
    blocks["train"] = {"batch_size": 9, "max_steps": 3, "weight_decay": 0.1} | blocks.get("train", {})
    alone = Run(base, engine=engine, output="alone", **blocks)
    # Small micro-batches give the processes unequal numbers of them. With the same rows they would only be slow.
    own = {"parallel": parallel, "micro_batch_tokens": 700 if parallel in ("tensor", "context") else 130}
    recipe = recipe_for(base, engine=engine | own, **blocks)
    run_ranks(count, "run", write_recipe(recipe), during=during)
    several = Stored()
    assert (several.plan["processes"], yaml.safe_load(several.plan["parallel"])) == (count, parallel)
    for key in ("packing", "share_prefixes", "attention", "kernels", "sampler"):  # none was lost in the comparison
        assert several.plan.get(key) == alone.plan.get(key), several.record["plan"][key]
    for own, expected in zip(several.steps + several.evaluations, alone.steps + alone.evaluations, strict=True):
        layout = dict.fromkeys(("seconds", "computed_tokens"), 0)
        assert own | layout == pytest.approx(expected | layout, rel=1e-4 if own["step"] < 2 else 1e-3, abs=2e-6)
    if blocks.get("method") == "grpo":
        assert (several.folder / "episodes.jsonl").read_text() == (alone.folder / "episodes.jsonl").read_text()
    assert {file.name for file in several.model.iterdir()} == {file.name for file in alone.model.iterdir()}
    own, expected = (load_file(next(run.model.glob("*.safetensors"))) for run in (several, alone))
    torch.testing.assert_close(own, expected, rtol=0, atol=5e-4)
    return several


# Each pair of mode, method, and adapter or full training occurs. The many messages of `tensor` are slow on few cores.
@pytest.mark.parametrize(
    ("parallel", "method", "count", "full"),
    [
        ("ddp", "sft", 2, False),
        ("ddp", "dpo", 3, True),
        ("ddp", "kto", 2, False),
        ("ddp", "grpo", 3, True),
        ("fsdp", "sft", 3, True),
        ("fsdp", "dpo", 2, False),
        ("fsdp", "kto", 3, True),
        ("fsdp", "grpo", 2, False),
        ("tensor", "sft", 3, True),
        ("tensor", "dpo", 2, False),
        ("tensor", "kto", 2, False),
        ("tensor", "grpo", 2, False),
        ("context", "dpo", 3, True),
        ("context", "kto", 2, False),
        ("context", "grpo", 2, False),
    ],
)
def test_every_mode_and_method(tiny, parallel, method, count, full):
    lora = False if full else {"start_from": save_adapter(tiny("sixes"))} if method == "dpo" else {}
    assert_same_run(tiny("sixes"), count, parallel, lora=lora, **method_blocks(method))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tensor", "context"])
@pytest.mark.parametrize("method", ["distill", "reward"])
def test_a_teacher_and_a_head_of_scores(tiny, parallel, method):
    lora = False if parallel == "fsdp" else {}
    assert_same_run(tiny("sixes"), 2, parallel, lora=lora, **method_blocks(method, tiny("wide")))


@pytest.mark.parametrize(
    ("parallel", "count", "family", "blocks"),
    [
        ("ddp", 3, "llama", {"data": {"eval": 0.2}, "lora": {"dora": True}}),
        ("fsdp", 2, "gpt2", {"lora": {"dora": True, "modules_to_save": ["c_fc"], "targets": ["c_attn"]}}),
        ("fsdp", 2, "mixtral", {"lora": False, "data": {"eval": 0.2}}),
        ("fsdp", 2, "llama", {"lora": False, "train": {"only_layers": -1, "only_modules": ["mlp", "q_proj"]}}),
        ("fsdp", 3, "qwen2", {"model": {"add_tokens": ["<x>"]}, "engine": CPU | {"offload": "activations"}}),
        # Under seed 0 one draw lies within rounding of the border between two tokens.
        ("fsdp", 2, "lfm2", lambda method: method_blocks(method) | {"train": {"seed": 1}}),
        # Adam would make whole steps of the rounding errors in this adapter's smallest gradients.
        ("fsdp", 2, "qwen3_5_moe", {"train": {"router_loss": 0.5, "optimizer": "sgd", "learning_rate": 0.3}}),
        ("ddp", 2, "qwen3_5_moe", {"train": {"router_loss": 0.5}, "lora": False, "engine": CPU | {"offload": "all"}}),
        ("tensor", 2, "olmo2", {"lora": False}),
        ("tensor", 2, "qwen2", {"model": {"add_tokens": ["<x>"]}, "engine": CPU | {"offload": "activations"}}),
        ("tensor", 3, "gemma3", {"lora": False, "model": {"add_tokens": ["<x>"]}, "data": {"eval": 0.2}}),
        ("tensor", 2, "biased", {"lora": False}),
        ("tensor", 2, "phi3", {"engine": CPU | {"kernels": "off"}}),
        *(
            pytest.param(parallel, 2, "sixes", {"engine": CPU | {"kernels": "c", "attention": "c"}}, marks=needs_c)
            for parallel in ("fsdp", "tensor")
        ),
    ],
)
def test_other_models_and_settings(tiny, parallel, count, family, blocks):
    assert_same_run(tiny(family), count, parallel, **blocks("grpo") if callable(blocks) else blocks)


SGD = {"optimizer": "sgd", "learning_rate": 0.3}
RECOMPUTED = CPU | {"recompute": "all"}


@pytest.mark.parametrize(
    ("parallel", "count", "family", "blocks"),
    [
        # Four heads in three processes, with sinks and windows.
        ("context", 3, "gpt_oss", {"lora": False, "engine": RECOMPUTED, "data": {"eval": 0.2}}),
        ("context", 3, "nemotron_h", {"lora": False, "train": SGD}),
        ("expert", 2, "gpt_oss", lambda method: method_blocks(method) | {"train": SGD}),
        ({"ddp": 2, "context": 2, "expert": 2}, 4, "qwen3_5_moe", {"train": SGD | {"router_loss": 0.5}}),
        ({"ddp": 2, "tensor": 2, "expert": 2}, 4, "gpt_oss", {"lora": False, "train": SGD}),
        ({"fsdp": 4, "expert": 2}, 4, "glm4_moe", {"lora": False, "engine": RECOMPUTED}),
        ({"fsdp": 2, "tensor": 2}, 4, "qwen2", {"lora": False}),
        ({"fsdp": 2, "context": 2}, 4, "gemma4", {}),
        ({"tensor": 2, "context": 2}, 4, "sixes", {}),
        ("context", 2, "qwen3_5", {"engine": CPU | {"offload": "all"}, "train": SGD}),
    ],
)
def test_rows_and_experts_are_split_also_with_other_axes(tiny, parallel, count, family, blocks):
    assert_same_run(tiny(family), count, parallel, **blocks("grpo") if callable(blocks) else blocks)


def test_each_held_out_row_is_judged_as_by_one_process(tiny):
    rows = [{"prompt": f"Ticket {number}?", "completion": ["no", "yes", "yet"][number % 3]} for number in range(24)]
    data = {"train": write_jsonl("labels.jsonl", rows), "eval": 0.4}
    run = assert_same_run(tiny("sixes"), 2, "fsdp", data=data, train={"max_steps": 1})
    assert 0 < run.evaluations[-1]["eval_accuracy"] < 1
    assert (run.folder / "eval_rows.jsonl").read_text() == (run.folder.parent / "alone/eval_rows.jsonl").read_text()


@pytest.mark.parametrize("parallel", ["fsdp", "tensor"])
def test_16_bit_files_and_arithmetic(tmp_path, tiny, parallel):
    base = shutil.copytree(tiny("sixes"), tmp_path / "base")
    plain_model(base).bfloat16().save_pretrained(base)
    exact = assert_same_run(base, 2, parallel).history
    run_ranks(2, "run", "recipe.yaml", "model.dtype=bfloat16", "--overwrite")
    Stored().assert_equals(exact, first=0.03, later=0.03)
    assert (Stored().plan["packing"], Stored().plan["kernels"]) == ("padding_free", "torch")


@pytest.mark.parametrize(("parallel", "lora"), [("fsdp", False), ("fsdp", {}), ("tensor", False)], ids=str)
def test_each_of_two_processes_holds_about_half(tmp_path, parallel, lora):
    base = save_tiny_model(tmp_path / "base", "qwen3", **MODELS["sixes"][1] | {"num_hidden_layers": 2})
    assert_same_run(base, 2, parallel, during=record_what_is_held, lora=lora)
    shares = [float(share) for rank in (0, 1) for share in Path(f"held-{rank}").read_text().split()]
    assert all(0.4 < share <= 0.6 for share in shares)


@pytest.mark.parametrize("lora", [False, {}], ids=["full", "lora"])
def test_a_checkpoint_resumes_with_any_other_processes(tiny, lora):
    blocks = method_blocks("dpo") | {"lora": lora, "engine": CPU}
    unbroken = Run(tiny("sixes"), **blocks, train={"max_steps": 5}, output="unbroken")
    Run(tiny("sixes"), **blocks, train={"max_steps": 1})
    write_recipe(recipe_for(tiny("sixes"), **blocks))
    layouts = []
    for steps, (count, parallel) in enumerate([(3, "fsdp"), (2, "tensor"), (2, "ddp")], start=2):
        run_ranks(count, "run", "recipe.yaml", f"train.max_steps={steps}", f"engine.parallel={parallel}")
        files = sorted(Path(f"run/checkpoints/step-{steps:06d}").glob("*.safetensors"))
        layouts.append({file.name: {name: x.shape for name, x in load_file(file).items()} for file in files})
    assert layouts[0] == layouts[1] == layouts[2]
    Run(tiny("sixes"), overwrite=False, **blocks, train={"max_steps": 5}).assert_equals(unbroken.history)


def test_a_signal_to_any_one_process_saves_on_all(tiny):
    recipe = recipe_for(tiny("sixes"), engine=CPU | {"parallel": "fsdp"}, train={"max_steps": 500})
    ranks = start_ranks(2, "run", write_recipe(recipe))
    wait_until(lambda: steps_taken() >= 2)
    ranks[1].signal(signal.SIGTERM)
    assert [rank.wait() for rank in ranks] == [143, 143]
    assert (Stored().record["status"], Stored().checkpoints) == ("stopped", [steps_taken()])


@pytest.mark.parametrize(("lora", "cause"), [({"targets": ["nothing"]}, "matches no layer"), ({"alhpa": 1}, "`alpha`")])
def test_a_refusal_is_shown_by_one_process(tiny, lora, cause):
    ranks = start_ranks(2, "run", write_recipe(recipe_for(tiny(), engine=CPU, lora=lora)))
    assert [rank.wait() for rank in ranks] == [2, 2]
    assert [cause in rank.output for rank in ranks] == [True, False]
