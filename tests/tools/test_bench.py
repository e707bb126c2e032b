import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from torch.utils.flop_counter import FlopCounterMode

import ft
from ft.errors import RunError
from ft.recipes.load import load_recipe
from ft.tools.arithmetic import step_arithmetic
from ft.tools.bench import generation, ours, peer
from ft.tools.bench.benchmark import Options, TimedRun, _Benchmark, _take_turns, other_peers
from ft.tools.bench.kernels import time_kernels
from ft.tools.bench.scaling import run_scaling
from ft.tools.bench.tuning import Tuner
from ft.tools.bench.workloads import built_in_workloads
from tests.machines import LAPTOP, card
from tests.processes import write_recipe
from tests.shipping import command
from tests.support import (
    DEVICE,
    example,
    job_for,
    method_blocks,
    needs_c,
    plain_loss,
    plain_model,
    recipe_for,
    step_of,
    write_chats,
    write_jsonl,
)


def told(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [json.loads(line.partition(" ")[2]) for line in lines if line.startswith("ft-bench")]


def test_both_sides_learn_the_same_from_the_same_rows(tiny, monkeypatch):
    monkeypatch.setattr("ft.tools.bench.ceiling._SHAPES", {DEVICE: [(64, 64, 64)]})
    recipe = {"model": {"name": str(tiny()), "dtype": "float32"}, "data": str(write_chats())}
    Path("small.yaml").write_text(yaml.safe_dump({**recipe, "train": {"batch_size": 2, "learning_rate": 0.01}}))
    result = command("bench", "small.yaml", "--steps", 2, "--rounds", 1, "--trl-micro-batch", 1, "--json")
    figures = json.loads(result.stdout)["workloads"]["small"]
    own, theirs = figures["ft"], figures["trl"]
    assert len(own["losses"]) == 3
    assert own["losses"] == pytest.approx(theirs["losses"], rel=1e-4)
    assert figures["speedup"] == theirs["step_seconds"] / own["step_seconds"]
    assert figures["fastest_peer"] == "trl"
    assert 0 < theirs["share_of_ceiling"] == figures["ceiling"]["step_seconds"] / theirs["step_seconds"]
    assert not Path("runs").exists()


@pytest.mark.parametrize("engine", [{}, pytest.param({"kernels": "c", "attention": "c"}, marks=needs_c)], ids=str)
def test_the_profile_sorts_a_steps_time_by_kind(tiny, engine, capsys):
    recipe = write_recipe(recipe_for(tiny(), engine=engine, train={"max_steps": 2}))
    ours.train({"recipe": recipe, "device": DEVICE, "profile": True})
    assert {"matrix products", "attention", "optimizer", "elementwise"} <= told(capsys)[-1]["profile"].keys()


def test_uneven_steps_are_regrouped_for_both_sides(tiny, tmp_path):
    benchmark = _Benchmark(load_recipe(recipe_for(tiny())), 3, tmp_path, lambda event: None)
    own = [json.loads(line)["input_ids"] for line in Path(benchmark.recipe.data.train[0].path).read_text().splitlines()]
    theirs = json.loads(Path("rows.json").read_text())["input_ids"]
    assert len(own) == 12
    assert [sorted(own[at : at + 4]) for at in (0, 4, 8)] == [sorted(theirs[at : at + 4]) for at in (0, 4, 8)]


def test_the_built_in_workloads(tmp_path):
    workloads = built_in_workloads(tmp_path)
    assert (workloads["chat"].data.system, workloads["intent"].data.system.count(",")) == (None, 76)
    assert [(each.method, each.train.batch_size) for each in workloads.values()] == [
        ("sft", 8),
        ("sft", 8),
        ("dpo", 4),
        ("kto", 8),
        ("grpo", 2),
        ("sft", 1),
        ("sft", 8),
        ("reward", 4),
        ("distill", 8),
        ("distill", 8),
        ("grpo", 2),
        *[("sft", 8)] * 3,
    ]


@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
def test_the_peer_trains_every_method_on_the_same_rows(tiny, tmp_path, method, capsys):
    fields = {"dpo": {"chosen": "yes", "rejected": "no"}, "kto": {"completion": "yes", "label": True}, "grpo": {}}[
        method
    ]
    data = write_jsonl("rows.jsonl", [{"prompt": f"Question {index}", **fields} for index in range(8)])
    own = {"grpo": {"rewards": ["length"], "generations": 2, "max_new_tokens": 4}} if method == "grpo" else {}
    benchmark = _Benchmark(
        load_recipe(recipe_for(tiny(), method=method, data={"train": data}, **own)), 2, tmp_path, lambda event: None
    )
    peer.train(benchmark._peer_task(list(benchmark._candidates(recompute=False))[-1]))
    losses = [message["loss"] for message in told(capsys) if "loss" in message]
    assert len(losses) == 2
    if method != "grpo":  # each side samples its own completions
        assert losses[1] == pytest.approx(ft.run(benchmark.recipe).loss, rel=1e-4)


@pytest.mark.parametrize("method", ["reward", "distill"])
def test_the_peer_trains_reward_models_and_students_alike(tiny, tmp_path, method, capsys):
    blocks = method_blocks(method, tiny("wide")) | {"train": {"batch_size": 2}}
    benchmark = _Benchmark(load_recipe(recipe_for(tiny(), **blocks)), 2, tmp_path, lambda event: None)
    peer.train(benchmark._peer_task(list(benchmark._candidates(recompute=False))[-1]))
    assert told(capsys)[-1]["loss"] == pytest.approx(ft.run(benchmark.recipe).loss, rel=1e-3)


def test_the_arithmetic_is_what_pytorch_counts_less_what_no_trainer_needs(tiny):
    job, ids = job_for(tiny("wide"), lora=False), list(range(40))
    with FlopCounterMode(display=False) as counter:
        plain_loss(plain_model(tiny("wide")), [(ids, ids)]).backward()
    hidden_by_the_mask = 3 * 4 * (40 * 39 / 2) * 64 * 2
    needed = step_arithmetic(job.recipe, job.planner.model, step_of(example(ids)))
    assert needed == pytest.approx(counter.get_total_flops() - hidden_by_the_mask, rel=0.01)
    sharing = step_arithmetic(job.recipe, job.planner.model, step_of(example(ids, 39), example([*ids[:39], 0], 39)))
    assert sharing < needed


def test_scaling_takes_turns_with_one_thread_for_each_process(tiny, monkeypatch):
    asked = []

    def lap(self, override, **variables):
        asked.append((override, variables["OMP_NUM_THREADS"]))
        return TimedRun(1.0, [6.0 / int(override[-1])], [2.0], 1)

    monkeypatch.setattr(_Benchmark, "time_ft", lap)
    recipe = load_recipe(recipe_for(tiny(), engine={"device": "cpu"}))
    assert run_scaling(recipe, 3, Options(), lambda event: None)["speedup"] == 3
    assert asked == [(f"engine.processes={count}", "1") for count in (1, 3, 3, 1)]


def test_every_operation_in_the_table_equals_its_reference(tiny):
    operations = time_kernels(job_for(tiny()))["operations"]
    assert len(operations) == 6
    assert all(each["relative_error"] < 1e-5 for each in operations.values())


def test_further_peers_run_where_they_are_installed_and_know_the_device(tiny, monkeypatch):
    lora, full = (load_recipe(recipe_for(tiny(), lora=lora)) for lora in ({}, False))
    monkeypatch.setattr("ft.tools.bench.benchmark.find_spec", lambda name: True)
    assert other_peers(lora, card("H100")) == ["liger_kernel", "unsloth"]
    assert (other_peers(full, card("H100")), other_peers(lora, LAPTOP)) == (["liger_kernel"], ["unsloth"])
    monkeypatch.setattr("ft.tools.bench.benchmark.find_spec", lambda name: None)
    assert other_peers(lora, card("H100")) == []
    monkeypatch.setenv("FT_UNSLOTH_PATH", "elsewhere")
    assert other_peers(lora, card("H100")) == ["unsloth"]


def test_only_its_own_peer_gets_a_path(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FT_UNSLOTH_PATH", "own")
    monkeypatch.setenv("PYTHONPATH", "common")
    monkeypatch.setattr(_Benchmark, "_time", lambda *_, PYTHONPATH, **others: PYTHONPATH.split(os.pathsep))
    benchmark = _Benchmark(load_recipe(recipe_for(tiny())), 1, tmp_path, lambda event: None)
    assert [benchmark.time_peer({}, peer) for peer in ("unsloth", "liger_kernel", None)] == [
        ["own", "common"],
        ["common"],
        ["common"],
    ]


def test_each_peer_is_tuned_apart_and_the_fastest_leads(tiny, monkeypatch):
    def lap(self, side, module, task, **variables):
        if side == "ft":
            ft.run(self.recipe, overwrite=True)
            return TimedRun(1.0, [1.0], [2.0, 1.0], 1)
        size = task["settings"]["micro_batch"]
        assert variables["UNSLOTH_DISABLE_STATISTICS"] == "1"
        seconds = {"TRL": 4.0 * size, "Unsloth": 6.0 / size - int(variables.get("UNSLOTH_CPU_COMPILE", 0))}[side]
        return TimedRun(1.0, [seconds + task["settings"]["padding_free"]], [2.0, 1.0], 1)

    monkeypatch.setattr(_Benchmark, "_time", lap)
    monkeypatch.setattr(_Benchmark, "product_rate", lambda self: 1e9)
    monkeypatch.setenv("FT_UNSLOTH_PATH", "elsewhere")
    monkeypatch.setenv("UNSLOTH_CPU_FROZEN_BF16", "0")
    recipe = write_recipe(recipe_for(tiny(), train={"batch_size": 2}, engine={"device": "cpu"}))
    result = command("bench", recipe, "--steps", 1, "--rounds", 1, "--json")
    figures = json.loads(result.stdout)["workloads"]["recipe"]
    unsloth = figures["other_peers"]["unsloth"]
    assert (figures["fastest_peer"], figures["speedup"], unsloth["speedup"]) == ("unsloth", 4, 2)
    assert figures["trl"]["settings"] == {"micro_batch": 1, "padding_free": False, "recompute": False}
    assert unsloth["settings"] == figures["trl"]["settings"] | {"micro_batch": 2, "UNSLOTH_CPU_COMPILE": "1"}
    assert result.stderr.index("2.00x as fast as Unsloth") < result.stderr.index("4.00x as fast as TRL")


@pytest.mark.parametrize(
    ("laps", "best"),
    [
        ({1: [10.5, 9.0], 2: [10.0, 10.0], 4: [13.0]}, 1),  # one noisy lap does not decide
        ({1: [20.0], 2: [10.0], 4: [7.0], 8: [None]}, 4),
        ({1: [None]}, None),
    ],
)
def test_tuning_climbs_until_it_gets_slower_and_times_close_settings_again(laps, best):
    def time(settings):
        if (seconds := laps[settings["micro_batch"]].pop(0)) is None:
            raise RunError("out of memory")
        return seconds

    assert Tuner(time).tune([{"micro_batch": size} for size in (1, 2, 4, 8)]) == (best and {"micro_batch": best})
    assert not any(laps.values())


def test_a_further_peer_that_fails_does_not_end_the_contest():
    def broken():
        raise RunError("no kernel")

    sides = {"ft": lambda: 1, "trl": lambda: 2, "unsloth": broken}
    laps, failures, _ = _take_turns(sides, 2, lambda: 1.0, lambda event: None)
    assert (laps, failures) == ({"ft": [1, 1], "trl": [2, 2]}, {"unsloth": "no kernel"})


_UNSLOTH = """
import peft, transformers
class FastLanguageModel:
    def from_pretrained(model_name, max_seq_length, dtype, load_in_4bit, load_in_8bit):
        return transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype), None
    def get_peft_model(model, use_gradient_checkpointing, target_modules="all-linear", **lora):
        print("unsloth adds rank", lora["r"])
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=target_modules, **lora))
"""


def test_unsloth_loads_and_adapts_the_model_its_own_way(tiny, tmp_path, monkeypatch, capsys):
    Path("unsloth.py").write_text(_UNSLOTH)
    monkeypatch.syspath_prepend(tmp_path)
    benchmark = _Benchmark(load_recipe(recipe_for(tiny())), 1, tmp_path, lambda event: None)
    peer.train(benchmark._peer_task(benchmark.tune_peer("trl", micro_batch=2)["settings"], "unsloth"))
    del sys.modules["unsloth"]
    printed = capsys.readouterr().out
    assert "unsloth adds rank 16" in printed
    assert '"loss"' in printed


def test_generation_is_timed_beside_generate_and_vllm_on_the_same_prompts(tiny, monkeypatch):
    asked = []

    def engine(name, **options):
        return SimpleNamespace(generate=lambda prompts, sampling, use_tqdm: asked.append((len(prompts), sampling)))

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=engine, SamplingParams=dict))
    monkeypatch.setattr(generation, "_has_vllm", lambda model: True)
    monkeypatch.setattr(generation, "BATCHES", (2,))
    monkeypatch.setattr(generation, "NEW_TOKENS", 4)
    recipe = write_recipe(recipe_for(tiny()))
    found = json.loads(command("bench", recipe, "--workload", "generate", "--rounds", 1, "--json").stdout)
    ((rows, rates, speedup),) = (each.values() for each in found["generation"]["batches"])
    assert (rows, list(rates), speedup) == (2, ["ft", "transformers", "vllm"], rates["ft"] / rates["transformers"])
    assert (2, {"max_tokens": 5, "ignore_eos": True, "detokenize": False}) in asked
