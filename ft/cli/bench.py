import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ft.cli.display import Display
from ft.cli.options import Json, Overrides
from ft.cli.terminal import only_json_on_stdout, plain, print_json, print_table
from ft.errors import UserError, suggest
from ft.recipes.load import load_recipe
from ft.recipes.rules import spelled


def bench(
    recipe: Annotated[Path | None, typer.Argument(help="A YAML recipe. Without one, built-in workloads run.")] = None,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps in each round, after one that warms up.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="How often each side runs, in a new process.")] = 2,
    only: Annotated[list[str] | None, typer.Option("--workload", help="Run only this built-in workload.")] = None,
    as_json: Json = False,
) -> None:
    """Time ft beside tuned plain TRL, on the same rows."""
    if recipe and only:
        raise UserError("--workload", "it chooses among the built-in workloads", "leave out either it or the recipe")
    workloads = {recipe.stem: load_recipe(recipe, overrides or [])} if recipe else {}
    from ft.engine.store.cache import versions
    from ft.tools.bench.contest import run_contest
    from ft.tools.bench.workloads import built_in_workloads

    results = {}
    with tempfile.TemporaryDirectory(prefix="ft-bench-") as folder, only_json_on_stdout(as_json), Display() as display:
        if not workloads:
            built_in = built_in_workloads(Path(folder))
            if unknown := [name for name in only or [] if name not in built_in]:
                raise UserError("--workload", f"there is no workload `{unknown[0]}`", suggest(unknown[0], built_in))
            workloads = {name: built_in[name] for name in only or built_in}
        for name, workload in workloads.items():
            results[name] = run_contest(workload, steps, rounds, display)
            _print_result(display.console, name, results[name])
    if as_json:
        print_json({"versions": versions(), "workloads": results})


def _print_result(console: Console, name: str, result: dict[str, Any]) -> None:
    def column(side: dict[str, Any]) -> list[str]:
        fastest, slowest = side["step_seconds_range"]
        return [
            f"{side['step_seconds']:.3f} s ({fastest:.3f} to {slowest:.3f})",
            f"{side['tokens_per_second']:,.0f}",
            f"{side['peak_memory_bytes'] / 1e9:.2f} GB",
            f"{side['first_step_seconds']:.1f} s",
            f"{side['losses'][0]:z.4f}, {side['losses'][-1]:z.4f}",
        ]

    names = ["step time", "tokens/s", "peak memory", "start to end of step 1", "first and last loss"]
    rows = zip(names, column(result["ft"]), column(result["trl"]), strict=True)
    title = f"\n{name}: {result['device']}, {result['dtype']}, {result['rounds']} rounds of {result['steps']} steps"
    print_table(console, title, [("", plain("ft", "bold"), plain("TRL", "bold")), *rows])
    settings = ", ".join(f"{key} {spelled(value)}" for key, value in result["trl"]["settings"].items())
    lowest, highest = result["speedup_range"]
    console.print(plain(f"  TRL's best of {len(result['trl']['trials'])} settings: {settings}"))
    console.print(
        plain(f"  ft is {result['speedup']:.2f}x as fast (single steps: {lowest:.2f}x to {highest:.2f}x)", "bold")
    )
