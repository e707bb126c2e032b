import json
from pathlib import Path

import pytest
import yaml

import ft
from ft.recipes.load import load_recipe
from ft.tools.bench import peer
from ft.tools.bench.contest import _Contest
from ft.tools.bench.workloads import built_in_workloads
from tests.support import ft_command, recipe_for, write_chats, write_jsonl


def test_both_sides_learn_the_same_from_the_same_rows(tiny):
    recipe = {"model": {"name": str(tiny()), "dtype": "float32"}, "data": str(write_chats())}
    Path("small.yaml").write_text(yaml.safe_dump({**recipe, "train": {"batch_size": 2, "learning_rate": 0.01}}))
    result = ft_command("bench", "small.yaml", "--steps", 2, "--rounds", 1, "--json")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)["workloads"]["small"]
    ours, theirs = figures["ft"], figures["trl"]
    assert len(ours["losses"]) == 3
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4)
    assert figures["speedup"] == theirs["step_seconds"] / ours["step_seconds"]
    assert {**theirs["settings"], "seconds": min(trial["seconds"] for trial in theirs["trials"])} in theirs["trials"]
    assert len(theirs["trials"]) == 3
    assert not Path("runs").exists()


def test_uneven_steps_are_regrouped_for_both_sides(tiny, tmp_path):
    contest = _Contest(load_recipe(recipe_for(tiny())), 3, tmp_path, lambda event: None)
    ours = [json.loads(line)["input_ids"] for line in Path(contest.recipe.data.train[0].path).read_text().splitlines()]
    theirs = json.loads(Path("rows.json").read_text())["input_ids"]
    assert len(ours) == 12
    assert [sorted(ours[at : at + 4]) for at in (0, 4, 8)] == [sorted(theirs[at : at + 4]) for at in (0, 4, 8)]


def test_the_built_in_workloads(tmp_path):
    workloads = built_in_workloads(tmp_path)
    assert (workloads["chat"].data.system, workloads["intent"].data.system.count(",")) == (None, 76)
    assert [(each.method, each.train.batch_size) for each in workloads.values()] == [
        ("sft", 8),
        ("sft", 8),
        ("dpo", 4),
        ("kto", 8),
        ("grpo", 2),
    ]


@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
def test_the_peer_trains_every_method_on_the_same_rows(tiny, tmp_path, method, capsys):
    fields = {"dpo": {"chosen": "yes", "rejected": "no"}, "kto": {"completion": "yes", "label": True}, "grpo": {}}[
        method
    ]
    data = write_jsonl("rows.jsonl", [{"prompt": f"Question {index}", **fields} for index in range(8)])
    own = {"grpo": {"rewards": ["length"], "generations": 2, "max_new_tokens": 4}} if method == "grpo" else {}
    contest = _Contest(
        load_recipe(recipe_for(tiny(), method=method, data={"train": data}, **own)), 2, tmp_path, lambda event: None
    )
    peer.train(contest._peer_task(2, list(contest._candidates(recompute=False))[-1:]))
    messages = [
        json.loads(line.partition(" ")[2])
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("ft-bench")
    ]
    losses = [message["loss"] for message in messages if "loss" in message]
    assert len(losses) == 2
    if method != "grpo":  # each side samples its own completions
        assert losses[1] == pytest.approx(ft.run(contest.recipe).loss, rel=1e-4)
