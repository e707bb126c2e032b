"""`ft bench --quality`: from the command's arguments to the recipes that race, and the table of results."""

import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console

from ft.cli.display import Display
from ft.cli.terminal import only_json_on_stdout, plain, print_json, print_table
from ft.errors import UserError, suggest
from ft.recipes.draft import override_key
from ft.recipes.grid import Combination, is_grid, load_grid
from ft.recipes.load import load_recipe
from ft.recipes.rules import spelled
from ft.recipes.schema import Recipe
from ft.tools.trusting import admit_recipe


def run_races(arguments: list[str], only: list[str], seeds: int, *, as_json: bool, trust: bool) -> None:
    """`arguments` are recipes' files and overrides. Without a file, each built-in task has a race."""
    files = [Path(text) for text in arguments if not override_key(text)]
    overrides = [text for text in arguments if Path(text) not in files]
    if files and only:
        raise UserError("--workload", "it chooses among the built-in tasks", "leave out either it or the recipe")
    with tempfile.TemporaryDirectory(prefix="ft-bench-") as name, only_json_on_stdout(as_json), Display() as display:
        folder = Path(name)
        tasks = {files[0].stem: files} if files else _built_in(folder, only)
        races = {task: _recipes(own, overrides, trust=trust) for task, own in tasks.items()}
        from ft.engine.store.cache import versions
        from ft.tools.bench.quality import race

        results: dict[str, Any] = {"versions": versions(), "quality": {}}
        for task, recipes in races.items():
            results["quality"][task] = race(recipes, seeds, folder, display)
            _print_race(display.console, task, results["quality"][task])
    if as_json:
        print_json(results)


def _built_in(folder: Path, only: list[str]) -> dict[str, list[Path]]:
    from ft.tools.bench.tasks import write_tasks

    tasks = write_tasks(folder)
    if unknown := [name for name in only if name not in tasks]:
        raise UserError("--workload", f"there is no task `{unknown[0]}`", suggest(unknown[0], tasks))
    return {name: [tasks[name]] for name in only or tasks}


def _recipes(files: list[Path], overrides: list[str], *, trust: bool) -> dict[str, Recipe]:
    """One for each file and each combination of the overrides' lists."""
    has_equal_names = len({file.stem for file in files}) < len(files)
    recipes = {}
    for file in files:
        name = str(file) if has_equal_names else file.stem
        grid = load_grid(file, overrides) if is_grid(overrides) else [Combination({}, load_recipe(file, overrides))]
        for combination in grid:
            admit_recipe(combination.recipe, file, trust=trust)
            values = [f"{key}={spelled(value)}" for key, value in combination.overrides.items()]
            recipes[" ".join([name, *values])] = combination.recipe
    return recipes


def _print_race(console: Console, task: str, result: dict[str, Any]) -> None:
    def loss(lap: dict[str, Any]) -> str:
        return "diverged" if lap["loss"] is None else f"{lap['loss']:.4f}"

    rows: list[Any] = [[plain(text, "bold") for text in ("", "rate", "steps", "seconds", "speed")]]
    notes = ["AdamW by rate: " + ", ".join(f"{x['learning_rate']:g}: {loss(x)}" for x in result["rates"])]
    for entry in result["recipes"]:
        figures = [f"not in {entry['laps'][-1]['steps']:,}", "", ""]
        if entry["steps"]:
            figures = [f"{entry['steps']:,.1f}", f"{entry['seconds']:,.1f}", f"{entry['speedup']:.2f}x"]
        rows.append([plain(entry["name"]), f"{entry['learning_rate']:g}", *figures])
        notes.append(f"{entry['name']}, by steps: " + ", ".join(f"{x['steps']}: {loss(x)}" for x in entry["laps"]))
    seeds = f"the mean of {result['seeds']} seeds" if result["seeds"] > 1 else "one seed"
    title = f"\n{task}: to a held-out loss of {result['target_loss']:.4f}; {result['device']}, {result['dtype']}"
    print_table(console, f"{title}, {seeds}", rows)
    console.print(plain("\n".join(f"  {note}" for note in notes)))
