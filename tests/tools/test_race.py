"""`ft bench --quality`."""

import json
import math
from io import StringIO
from pathlib import Path

import pytest
import yaml
from rich.console import Console
from typer.testing import CliRunner

import ft
from ft import UserError
from ft.cli.app import app
from ft.cli.race import _print_race
from ft.recipes.load import load_recipe
from ft.tools.bench.laps import Lap
from ft.tools.bench.quality import search_lengths, steps_to, sweep_rates
from ft.tools.bench.tasks import write_tasks
from tests.support import recipe_for


def lap(steps, rate, loss):
    return Lap(steps, rate, [loss], 1.0, 1.0)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--quality", *arguments], catch_exceptions=False)


def printed(race):
    console = Console(file=StringIO(), width=200)
    _print_race(console, "own", race)
    return console.file.getvalue()


def write(name, base, **blocks):
    recipe = recipe_for(base, **{"data": {"eval": 0.3}, "lora": {"r": 4}, **blocks})
    Path(name).write_text(yaml.safe_dump(json.loads(json.dumps(recipe, default=str))))


@pytest.mark.parametrize("start", [1, 8, 256])
def test_the_best_rate_ends_up_between_two_worse_ones(start):
    laps = sweep_rates(lambda rate: lap(10, rate, math.inf if rate > 32 else abs(rate - 8)), start)
    rates = [each.learning_rate for each in laps]
    assert rates == sorted(set(rates)) and {4, 8, 16} <= set(rates)


@pytest.mark.parametrize(("needed", "found"), [(0.5, 1), (30, 30), (100, 100), (170, 170), (300, None)])
def test_the_steps_to_a_loss_are_found_from_either_side(needed, found):
    def lap_of(steps):
        return lap(steps, 1, 10 - math.log(steps))

    target = 10 - math.log(needed)
    assert steps_to(target, search_lengths(lap_of, lap_of(100), target)) == (found and pytest.approx(found))


def test_a_race_reports_the_losses_of_ordinary_runs(tiny):
    write("own.yaml", tiny(), train={"optimizer": "polora", "scheduler": "cosine", "learning_rate": 0.02})
    result = bench("own.yaml", "train.learning_rate=[0.02,1e-9,1e30]", "--steps", "2", "--json")
    race = json.loads(result.stdout)["quality"]["own"]
    baseline, _, idle, diverging = race["recipes"]
    assert race["rates"][0]["loss"] > race["target_loss"] == min(each["loss"] for each in race["rates"])
    assert baseline["speedup"] == 1 and baseline["processor_seconds"] > 0
    assert (idle["name"], idle["steps"], idle["speedup"]) == ("own train.learning_rate=1e-09", None, None)
    assert [each["steps"] for each in idle["laps"]] == [2, 3, 5]
    assert [each["loss"] for each in diverging["laps"]] == [None]
    assert "diverged" in printed(race)
    assert not Path("run").exists()
    overrides = ["train.optimizer=adamw", "train.max_steps=2", f"train.learning_rate={baseline['learning_rate']}"]
    assert ft.run(load_recipe("own.yaml", overrides)).eval_loss == pytest.approx(race["target_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.yaml", "data.eval=null"], "judged on held-out rows"),
        (["a.yaml", "b.yaml"], "its held-out loss is not that of a"),
        (["a.yaml", "--kernels"], "different measurements"),
        (["--workload", "lables"], "did you mean `labels`"),
    ],
)
def test_a_race_that_could_say_nothing_is_refused(tiny, arguments, cause):
    write("a.yaml", tiny())
    write("b.yaml", tiny(), data={"eval": 0.5})
    with pytest.raises(UserError, match=cause):
        bench(*arguments)


def test_the_built_in_tasks_are_recipes_with_held_out_rows(tmp_path):
    recipes = {name: load_recipe(file) for name, file in write_tasks(tmp_path).items()}
    assert list(recipes) == ["labels", "extraction", "chat"]
    for recipe in recipes.values():
        prompts = {json.loads(line)["prompt"] for line in Path(recipe.data.train[0].path).read_text().splitlines()}
        assert recipe.data.eval and len(prompts) > 1000
