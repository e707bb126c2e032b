import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ft.cli.display import Display
from ft.cli.options import Json, Overrides, Trust
from ft.cli.race import run_races
from ft.cli.terminal import only_json_on_stdout, plain, print_json, print_table
from ft.errors import UserError, suggest
from ft.recipes.load import load_recipe
from ft.recipes.rules import spelled
from ft.tools.trusting import admit_recipe

_GENERATE = "generate"  # the one workload that also takes a recipe, for its model


def bench(
    recipe: Annotated[Path | None, typer.Argument(help="A YAML recipe. Without one, built-in workloads run.")] = None,
    overrides: Overrides = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Timed steps in each round, after one that warms up.", show_default="2")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="How often each side runs, in a new process.", show_default="2")
    ] = None,
    only: Annotated[list[str] | None, typer.Option("--workload", help="Run only this built-in workload.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also give ft's time by kind of operation.")] = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Time each fused operation, and not whole steps.")] = False,
    trl_micro_batch: Annotated[
        int | None, typer.Option(min=1, metavar="ROWS", help="The peers' micro-batch, so that it is not tuned.")
    ] = None,
    scaling: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Time N processes of ft beside one, and not beside TRL.")
    ] = None,
    quality: Annotated[
        bool, typer.Option("--quality", help="Race one or more recipes to the held-out loss of tuned AdamW.")
    ] = False,
    seeds: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --quality: take the mean loss of N seeds.")
    ] = None,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Time ft beside tuned TRL, and Unsloth where it is installed, on the same rows. Or race recipes to a loss."""
    if sum(map(bool, (kernels, scaling, quality, profile or trl_micro_batch))) > 1:
        cause = "--kernels, --scaling, --quality and the contest with TRL are different measurements"
        raise UserError("ft bench", cause, "ask for one at a time")
    if quality:
        if rounds:
            raise UserError("--rounds", "a race chooses its own laps", "for more runs of each, give `--seeds N`")
        arguments = [str(recipe)] * bool(recipe) + (overrides or []) + [f"train.max_steps={steps}"] * bool(steps)
        run_races(arguments, only or [], seeds or 1, as_json=as_json, trust=trust)
        return
    if seeds:
        raise UserError("--seeds", "this would have no effect without `--quality`", "remove it")
    if recipe and only not in (None, [], [_GENERATE]):
        raise UserError("--workload", "it chooses among the built-in workloads", "leave out either it or the recipe")
    workloads = {recipe.stem: load_recipe(recipe, overrides or [])} if recipe else {}
    for workload in workloads.values():
        admit_recipe(workload, recipe, trust=trust)
    from ft.engine.store.cache import versions
    from ft.engine.train.job import prepare
    from ft.tools.bench.benchmark import Options, run_benchmark
    from ft.tools.bench.generation import time_generation
    from ft.tools.bench.kernels import time_kernels
    from ft.tools.bench.scaling import run_scaling
    from ft.tools.bench.workloads import built_in_workloads

    results: dict[str, Any] = {"versions": versions(), "workloads": {}}
    with tempfile.TemporaryDirectory(prefix="ft-bench-") as folder, only_json_on_stdout(as_json), Display() as display:
        if not workloads:
            built_in = built_in_workloads(Path(folder))
            built_in[_GENERATE] = built_in["chat"]
            if unknown := [name for name in only or [] if name not in built_in]:
                raise UserError("--workload", f"there is no workload `{unknown[0]}`", suggest(unknown[0], built_in))
            workloads = {name: built_in[name] for name in only or built_in}
        if kernels or not (recipe or only or scaling):
            results["kernels"] = time_kernels(prepare(next(iter(workloads.values())), display))
            _print_kernels(display.console, results["kernels"])
        options = Options(steps or 2, rounds or 2, profile, trl_micro_batch)
        for name, workload in [] if kernels else workloads.items():
            if only == [_GENERATE] or (name == _GENERATE and not recipe):
                results["generation"] = time_generation(workload, options.rounds, display)
                _print_generation(display.console, results["generation"])
                continue
            if scaling:
                results.setdefault("scaling", {})[name] = run_scaling(workload, scaling, options, display)
                _print_scaling(display.console, name, results["scaling"][name])
                continue
            results["workloads"][name] = run_benchmark(workload, options, display)
            _print_result(display.console, name, results["workloads"][name])
    if as_json:
        print_json(results)


def _print_result(console: Console, name: str, result: dict[str, Any]) -> None:
    def column(side: dict[str, Any]) -> list[str]:
        fastest, slowest = side["step_seconds_range"]
        return [
            f"{side['step_seconds']:.3f} s ({fastest:.3f} to {slowest:.3f})",
            f"{side['tokens_per_second']:,.0f}",
            f"{side['share_of_ceiling']:.0%}",
            f"{side['peak_memory_bytes'] / 1e9:.2f} GB",
            f"{side['first_step_seconds']:.1f} s",
            f"{side['losses'][0]:z.4f}, {side['losses'][-1]:z.4f}",
        ]

    from ft.tools.bench.benchmark import PEER_NAMES

    ceiling = result["ceiling"]
    others = result["other_peers"]
    working = {"trl": result["trl"]} | {peer: own for peer, own in others.items() if "error" not in own}
    fastest_first = sorted(working, key=lambda peer: working[peer]["step_seconds"])
    peers = {PEER_NAMES[peer]: working[peer] for peer in fastest_first}
    sides = {"ft": result["ft"], **peers}
    names = ["step time", "tokens/s", "share of the ceiling", "peak memory", "start to end of step 1"]
    names.append("first and last loss")
    rows = zip(names, *map(column, sides.values()), strict=True)
    title = f"\n{name}: {result['device']}, {result['dtype']}, {result['rounds']} rounds of {result['steps']} steps"
    print_table(console, title, [("", *(plain(side, "bold") for side in sides)), *rows])
    lines = [
        f"the ceiling: a step needs {ceiling['step_flops'] / 1e12:.3g} TFLOP, and matrix products run at "
        f"{ceiling['flops_per_second'] / 1e9:,.0f} GFLOP/s, so {ceiling['step_seconds']:.3f} s",
        *(_settings_line(peer, own) for peer, own in peers.items()),
        *(own["error"] for own in others.values() if "error" in own),
    ]
    console.print(plain("\n".join(f"  {line}" for line in lines)))
    for peer, own in peers.items():
        lowest, highest = own["speedup_range"]
        verdict = f"  ft is {own['speedup']:.2f}x as fast as {peer} (single steps: {lowest:.2f}x to {highest:.2f}x)"
        console.print(plain(verdict, "bold"))
    if profile := result["ft"].get("profile"):
        total = sum(profile.values())
        shares = [(kind, f"{seconds:.3f} s", f"{seconds / total:.0%}") for kind, seconds in profile.items()]
        print_table(console, "\na step of ft, under the profiler", shares)


def _settings_line(peer: str, own: dict[str, Any]) -> str:
    settings = ", ".join(f"{key} {spelled(value)}" for key, value in own["settings"].items())
    how = f"best in {len(own['trials'])} trials" if own["trials"] else "settings, as given"
    return f"{peer}'s {how}: {settings}"


def _print_generation(console: Console, result: dict[str, Any]) -> None:
    sides = list(result["batches"][0]["tokens_per_second"])
    rows = [
        (each["rows"], *(f"{rate:,.0f}" for rate in each["tokens_per_second"].values()), f"{each['speedup']:.2f}x")
        for each in result["batches"]
    ]
    title = f"\nSampled tokens a second: {result['device']}, {result['dtype']}"
    print_table(console, title, [[plain(text, "bold") for text in ("rows", *sides, "speed")], *rows])
    for error in result["errors"].values():
        console.print(plain(f"  {error}"))


def _print_scaling(console: Console, name: str, result: dict[str, Any]) -> None:
    sides = {"1 process": result["one"], f"{result['processes']} processes": result["several"]}
    rows = [
        (side, f"{own['step_seconds']:.3f} s a step", f"last loss {own['losses'][-1]:z.4f}")
        for side, own in sides.items()
    ]
    print_table(console, f"\n{name}: {result['device']}", rows)
    console.print(plain(f"  {result['processes']} processes are {result['speedup']:.2f}x as fast as one", "bold"))


def _print_kernels(console: Console, result: dict[str, Any]) -> None:
    rows = []
    for name, each in result["operations"].items():
        own, plain_time = 1000 * each["seconds"], 1000 * each["reference_seconds"]
        times = f"{own:.2f} ms", f"{plain_time:.2f} ms", f"{plain_time / own:.2f}x"
        rows.append((name, *times, f"{each['relative_error']:.0e}"))
    title = f"\nForward and backward on {result['tokens']:,} tokens: {result['device']}, {result['dtype']}"
    header = [plain(text, "bold") for text in ("", "ft", "plain PyTorch", "speed", "difference")]
    print_table(console, title, [header, *rows])
