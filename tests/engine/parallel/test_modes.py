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
from tests import faults
from tests.checkpoints import to_fp8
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
IN_C = CPU | {"kernels": "c", "attention": "c"}
RECOMPUTED = CPU | {"recompute": "all"}


@pytest.mark.parametrize(
    ("parallel", "count", "family", "blocks"),
    [
        # Four heads in three processes, with sinks and windows.
        ("context", 3, "gpt_oss", {"lora": False, "engine": RECOMPUTED, "data": {"eval": 0.2}}),
        pytest.param("context", 3, "nemotron_h", {"lora": False, "train": SGD, "engine": IN_C}, marks=needs_c),
        ("expert", 2, "gpt_oss", lambda method: method_blocks(method) | {"train": SGD}),
        ({"ddp": 2, "context": 2, "expert": 2}, 4, "qwen3_5_moe", {"train": SGD | {"router_loss": 0.5}}),
        # At this rate PoLoRA moves a weight about as far as Adam does in the other cases.
        ({"fsdp": 2, "tensor": 2}, 4, "sixes", {"train": {"optimizer": "polora", "learning_rate": 5e-4}}),
        ({"ddp": 2, "fsdp": 2}, 4, "biased", {"lora": False, "engine": CPU | {"offload": "all"}}),
        ("context", 2, "qwen3_5", {"engine": CPU | {"offload": "all"}, "train": SGD}),
    ],
)
def test_rows_and_experts_are_split_also_with_other_axes(tiny, parallel, count, family, blocks):
    blocks = blocks("grpo") if callable(blocks) else blocks
    assert_same_run(tiny(family), count, parallel, **blocks | {"train": {"max_steps": 2, **blocks.get("train", {})}})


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


@pytest.mark.parametrize(
    ("parallel", "lora", "during"),
    [
        ("fsdp", False, faults.record_what_is_held),
        ("fsdp", {}, faults.record_what_is_held),
        ("fsdp", {}, faults.every_adapter_is_large),
        ("tensor", False, faults.record_what_is_held),
    ],
)
def test_each_of_two_processes_holds_about_half(tmp_path, parallel, lora, during):
    base = save_tiny_model(tmp_path / "base", "qwen3", **MODELS["sixes"][1] | {"num_hidden_layers": 2})
    run = assert_same_run(base, 2, parallel, during=during, lora=lora)
    shares = [float(share) for rank in (0, 1) for share in Path(f"held-{rank}").read_text().split()]
    assert all(0.4 < share <= 0.6 for share in shares)
    assert run.record["route"]["joined"] == (parallel == "fsdp" and during is faults.record_what_is_held)


@pytest.mark.parametrize(("count", "form", "offload"), [(3, "4bit", "none"), (2, "8bit", "weights"), (2, "fp8", "all")])
def test_frozen_weights_of_any_form_are_gathered_through_fewer_slots_than_layers(tiny, count, form, offload):
    base = shutil.copytree(tiny("deep"), Path("base").absolute())
    if form == "fp8":
        to_fp8(base)
    blocks = {
        "model": {"quantize": form if form != "fp8" else None},
        "lora": {"start_from": save_adapter(tiny("deep"))},
    }
    run = assert_same_run(base, count, "fsdp", engine=CPU | {"offload": offload}, **blocks, train={"max_steps": 2})
    assert run.record["route"]["joined"] and run.record["route"]["gathers_ahead"]


def test_recomputing_sends_each_token_where_it_went_before(tiny):
    during = faults.choosing_other_experts_when_recomputed
    run = assert_same_run(tiny("glm4_moe"), 2, "expert", during, RECOMPUTED, train=SGD | {"retain": 30})
    assert run.plan["recompute"] == "all"


def test_a_split_with_the_right_loss_and_wrong_gradients_is_refused(tiny):
    recipe = write_recipe(recipe_for(tiny("sixes"), engine=CPU | {"parallel": "context"}))
    ranks = start_ranks(2, "run", recipe, before=faults.keeping_the_gradients_of_other_slices)
    assert [rank.wait() for rank in ranks] == [2, 2]
    assert "of the gradient" in ranks[0].output


@pytest.mark.parametrize(
    ("family", "lora", "layouts"),
    [
        ("sixes", {}, [(3, "fsdp"), (2, "tensor"), (2, "context"), (2, "ddp")]),
        ("glm4_moe", False, [(4, "{fsdp: 2, tensor: 2, expert: 2}"), (2, "fsdp"), (2, "ddp")]),
    ],
    ids=["lora", "full"],
)
def test_a_checkpoint_resumes_with_any_other_processes(tiny, family, lora, layouts):
    blocks = method_blocks("dpo") | {"lora": lora, "engine": CPU}
    unbroken = Run(tiny(family), **blocks, train={"max_steps": 6}, output="unbroken")
    Run(tiny(family), **blocks, train={"max_steps": 1})
    write_recipe(recipe_for(tiny(family), **blocks))
    shapes = []
    for steps, (count, parallel) in enumerate(layouts, start=2):
        offload = "weights" if parallel == "fsdp" else "none"
        keys = f"train.max_steps={steps}", f"engine.parallel={parallel}", f"engine.offload={offload}"
        run_ranks(count, "run", "recipe.yaml", *keys)
        files = sorted(Path(f"run/checkpoints/step-{steps:06d}").glob("*.safetensors"))
        shapes.append({file.name: {name: x.shape for name, x in load_file(file).items()} for file in files})
    assert all(each == shapes[0] for each in shapes)
    Run(tiny(family), overwrite=False, **blocks, train={"max_steps": 6}).assert_equals(unbroken.history)


def test_a_run_on_several_axes_resumes_bit_for_bit(tiny):
    parallel, train = {"fsdp": 2, "context": 2, "expert": 2}, {"max_steps": 2, "batch_size": 3, "save_every": 1}
    unbroken = assert_same_run(tiny("gpt_oss"), 4, parallel, train=train).outcome
    run_ranks(4, "run", "recipe.yaml", "train.max_steps=1", "--overwrite")
    run_ranks(4, "run", "recipe.yaml")
    assert Stored().outcome == unbroken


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
