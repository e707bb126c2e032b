from pathlib import Path
from typing import Annotated

import typer

from ft.cli.options import AcceptChanges, RecipePath, Trust, complete_key
from ft.cli.terminal import near, plain, print_table, typed
from ft.engine.core.imports import heavy_imports
from ft.engine.model.libraries import use_huge_pages
from ft.engine.store.folder import REPORT, StartFlags
from ft.recipes.grid import load_grid
from ft.tools.trusting import admit_recipe


def sweep(
    recipe: RecipePath,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=[A,B,...]... [KEY=VALUE]...",
            help="The values to try, such as 'train.learning_rate=[1e-4,3e-4,1e-3]', and overrides for all trials.",
            show_default=False,
            autocompletion=complete_key,
        ),
    ] = None,
    keep_all: Annotated[bool, typer.Option("--keep-all", help="Train every trial to its end.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the sweep that is in the output folder.")
    ] = False,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Train every combination of some values, and find the best."""
    grid = load_grid(recipe, overrides or [])
    for combination in grid:
        admit_recipe(combination.recipe, recipe, trust=trust)
    use_huge_pages()
    with heavy_imports():
        from ft.cli.standings import SweepDisplay, spelled_overrides
        from ft.engine.store.sweep import BEST_RECIPE
        from ft.engine.sweep.run import run_sweep
        from ft.tools.report.page import write_sweep_report

    folder = Path(str(grid[0].recipe.output))
    with SweepDisplay() as display:
        record = run_sweep(grid, StartFlags(overwrite, accept_changes), display, keep_all=keep_all)
    write_sweep_report(folder, record)
    console, best = display.console, next(each for each in record.trials if each.folder == record.best)
    verdict = f"\nThe best is {best.folder}, with {spelled_overrides(best)}: {record.measure} {best.score:.4f}."
    console.print(plain(verdict, "bold green"), soft_wrap=True)
    if record.measure.startswith("eval"):
        sampled = " The reward is that of sampled completions." * record.measure.endswith("reward")
        chosen = f"These rows chose the winner, so on others it may do less well.{sampled}"
        console.print(plain(chosen), soft_wrap=True)
    files = f"Its recipe is {near(folder / BEST_RECIPE)}, and all curves are in {near(folder / REPORT)}"
    console.print(plain(files), soft_wrap=True)
    data = "" if grid[0].recipe.data.eval else " --data FILE"
    commands = {f"ft eval {typed(folder)}{data}": "# the folder stands for its best trial"}
    commands[f"ft export {typed(folder)} --format merged"] = ""
    print_table(console, "\nNext", commands.items())
