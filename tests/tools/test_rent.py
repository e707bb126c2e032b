"""`ft check --gpu`: plans for cards that are not here, on folders that have a config and no weights."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from ft.tools.rent.cards import CARDS, rentals
from ft.tools.tiny import save_tiny_model
from tests.checkpoints import rewrite
from tests.shipping import command, refusal
from tests.support import write_jsonl

# Few layers, so that its skeleton is quick to build. It has 3.4B weights.
WIDE = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 4, "num_attention_heads": 64}
WIDE |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 1 << 16, "dtype": "bfloat16"}
IN_LAYERS = 4 * 8192 * (3 * 28_672 + 2 * 8192 + 2 * 1024)


@pytest.fixture(autouse=True)
def recipe(isolated):
    base = rewrite(save_tiny_model(Path("base").absolute()), **WIDE)
    (base / "model.safetensors").unlink()
    write_jsonl("rows.jsonl", [{"input_ids": [10 + row] + [20] * 511} for row in range(16)])
    blocks = {"model": str(base), "data": "rows.jsonl", "train": {"batch_size": 16, "max_steps": 20_000}}
    Path("recipe.yaml").write_text(yaml.safe_dump(blocks))


def check(*arguments):
    return json.loads(command("check", "recipe.yaml", *arguments, "--json").stdout)


def test_the_hours_follow_from_the_arithmetic_and_the_published_rate():
    found = check("engine.device=cuda", "--gpu", "H100", "--price", "2.5")
    at_full_rate = 20_000 * 16 * 512 * 4 * IN_LAYERS / 989e12 / 3600
    low, high = found["hours"]
    assert found["fits"] and (found["plan"]["device"]["choice"], found["plan"]["dtype"]["choice"]) == (
        "cuda",
        "bfloat16",
    )
    assert 2 * at_full_rate < low < 2.4 * at_full_rate and 5 * at_full_rate < high < 6 * at_full_rate
    assert found["cost"] == pytest.approx([2.5 * low, 2.5 * high], abs=0.01)
    assert found["memory"]["weights_bytes"] == pytest.approx(2 * IN_LAYERS, rel=0.03)
    assert "estimate" in found["estimate"] and not Path("runs").exists()
    four = check("--gpu", "H100x4")
    assert four["plan"]["parallel"]["choice"] == "ddp" and low / 4 <= four["hours"][0] < low / 3


def test_sampling_and_recomputing_take_longer():
    plain = check("--gpu", "4090")["hours"]
    assert check("engine.recompute=all", "--gpu", "4090")["hours"][0] == pytest.approx(1.5 * plain[0], rel=0.1)
    write_jsonl("rows.jsonl", [{"prompt": f"Count to {row}"} for row in range(16)])
    grpo = ["method=grpo", "grpo.rewards=[length]", "--gpu", "4090"]
    short, long = (check(f"grpo.max_new_tokens={tokens}", *grpo)["hours"] for tokens in (64, 256))
    assert 0 < short[0] < short[1] and 2.5 * short[1] < long[1] < 4.5 * short[1]


def test_where_nothing_fits_it_answers_and_each_machine_that_it_names_does():
    found = check("lora=false", "--gpu", "T4", "--host-memory", "32GB")
    assert (found["fits"], found["plan"], found["hours"]) == (False, None, None)
    assert found["memory"]["peak_bytes"] > found["memory"]["limit_bytes"] and "LoRA" in found["problem"]["fix"]
    assert len(found["fits_on"]) >= 2
    assert all(check("lora=false", *shlex.split(flags))["fits"] for flags in found["fits_on"])
    shown = command("check", "recipe.yaml", "lora=false", "--gpu", "T4", "--host-memory", "32GB").stdout
    assert found["fits_on"][0] in shown and "This is an estimate" in shown


def test_all_is_a_table_in_which_a_card_that_cannot_run_the_recipe_says_why():
    cards = {each["gpu"]: each for each in check("model.dtype=bfloat16", "--gpu", "all")["cards"]}
    assert list(cards) == [card.name for card in CARDS]
    assert cards.pop("T4")["problem"]["where"] == "model.dtype" and all(each["fits"] for each in cards.values())
    assert all(each["memory"]["peak_bytes"] < each["memory"]["limit_bytes"] for each in cards.values())
    shown = command("check", "recipe.yaml", "--gpu", "all", "--price", "1").stdout
    assert all(name in shown for name in cards)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("h100x2", "H100x2"),
        ("8 x NVIDIA H100 80GB HBM3", "H100x8"),
        ("GeForce RTX 4090", "4090"),
        ("4090x2", "4090x2"),
        ("2xRTX3090", "3090x2"),
        ("A100-SXM4-40GB", "A100-40GB"),
        ("A100-80GB:4", "A100x4"),
        ("H200 141GB", "H200"),
        ("RTX PRO 6000 Blackwell", "PRO6000"),
    ],
)
def test_cards_are_known_as_shops_and_drivers_spell_them(given, meant):
    assert list(map(str, rentals(given, None))) == [meant]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu H1000", "no figures for 'H1000'"),
        ("--gpu 4090-48GB", "no figures"),
        ("--gpu H100x0", "number of cards"),
        ("--gpu H100 --host-memory 64", "not a size"),
        ("--gpu H100 --price nan", "not a price"),
        ("--price 2", "add `--gpu NAME`"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    assert message in refusal("check", "recipe.yaml", *flags.split())


def test_the_host_must_hold_a_quantized_model_for_each_process_that_shards_it():
    sharded = ["model.quantize=4bit", "engine.parallel=fsdp", "--gpu", "4090x4", "--host-memory"]
    needed = check(*sharded, "1TB")["host_memory"]
    assert needed > 4 * IN_LAYERS / 2 + rentals("4090x4", None)[0].host_in_use
    assert not check(*sharded, f"{0.9 * needed / 1e9:.1f}GB")["fits"]


@pytest.mark.parametrize("machine", ["engine.memory_limit=6GB --gpu 4090", "--gpu 4090x4"])
def test_a_host_that_is_too_small_is_named_with_the_size_that_will_do(machine):
    found = check(*machine.split(), "--host-memory", "6GB")
    size = re.search(r"--host-memory (\w+)", found["problem"]["fix"])[1]
    assert not found["fits"] and check(*machine.split(), "--host-memory", size)["fits"]


def test_a_step_of_one_very_long_row_is_planned_for_that_row():
    rewrite(Path("base"), max_position_embeddings=1 << 18)
    write_jsonl("rows.jsonl", [{"input_ids": [20] * 140_000}])
    one_row = ["train.batch_size=1", "train.max_steps=2", "engine.offload=activations", "--gpu", "B200"]
    assert check(*one_row)["memory"] == check("engine.micro_batch_tokens=140000", *one_row)["memory"]
