"""The stages of `gpu_check.py` that time something, and so must have the card to themselves."""

import json
import shutil
from functools import partial
from statistics import mean, median

from ft.engine.store.folder import RunFolder, StartFlags
from ft.engine.sweep.run import run_sweep
from ft.engine.train.job import prepare
from ft.errors import RunError
from ft.recipes.grid import Combination
from ft.recipes.load import load_recipe
from ft.tools.bench.benchmark import Options, benchmark_for, other_peers
from ft.tools.bench.generation import time_generation
from ft.tools.bench.kernels import time_kernels
from scripts.gpu_inputs import FOLDER, HAS_GPU, ROWS, chat_row, long_row, recipe_for, release, short_row, silently

GOALS = {"0.6B": "1.5x Unsloth", "1.7B": "1.3x Unsloth", "8B": "1.15x Unsloth", "chat": "20 ms"}  # on an H100
GOALS |= dict.fromkeys(("hybrid", "experts"), "1.3x Unsloth")
WARM_UP_STEPS = 2
LONG_RUN = {"max_steps": 100_000}


def kernels():
    recipe = recipe_for("1.7B")
    table = time_kernels(prepare(recipe, silently))
    shutil.rmtree(recipe.model.name)
    return all(each["relative_error"] < 0.03 for each in table["operations"].values()), json.dumps(table, indent=1)


def generate():
    """Sampled tokens a second, beside transformers' `generate`."""
    recipe = recipe_for("0.6B")
    batches = time_generation(recipe, 2 if HAS_GPU else 1, silently)["batches"]
    shutil.rmtree(recipe.model.name)
    lines = [
        f"{each['rows']} rows, {side}: {1000 * each['rows'] / rate:.2f} ms a token"
        for each in batches
        for side, rate in each["tokens_per_second"].items()
    ]
    return not HAS_GPU or batches[-1]["speedup"] > 1, "\n".join([*lines, "the goal on an H100 is 2.5 ms for 64 rows"])


def sweep():
    """A step of eight adapters side by side, beside eight steps of one."""
    steps, rates = 40 if HAS_GPU else WARM_UP_STEPS + 1, [1e-5 * number for number in range(1, 9)]
    recipe = recipe_for("0.6B", short_row, steps)
    seconds, losses, sharing = {}, {}, {}
    for count in (1, 8):
        trains = ({"learning_rate": rate} for rate in rates[:count])
        values = recipe.model_dump(exclude_unset=True) | {"output": FOLDER / f"sweep-{count}"}
        grid = [Combination(train, load_recipe(values | {"train": train})) for train in trains]
        run_sweep(grid, StartFlags(), silently, keep_all=True)
        first = RunFolder(FOLDER / f"sweep-{count}" / "trial-1")
        seconds[count] = median(line["seconds"] for line in first.metrics()[WARM_UP_STEPS:])
        losses[count], sharing = first.metrics()[-1]["loss"], first.record()["plan"].get("sweep", {})
        release()
    shutil.rmtree(recipe.model.name)
    lines = [
        f"{count} at once: {1000 * seconds[count]:.1f} ms a step, last loss {losses[count]:.4f}" for count in seconds
    ]
    lines.append(
        f"{sharing.get('choice', 1)} trials shared a pass: {8 * seconds[1] / seconds[8]:.1f}x as fast as in turn"
    )
    return sharing.get("choice") == 8 and abs(losses[8] / losses[1] - 1) < 0.02, "\n".join(lines)


def benchmark(name, only=None):
    """A real run of ft, and of Unsloth and Liger Kernel where they are installed, or else of plain TRL."""
    shape, row, steps = ("0.6B", chat_row, 60) if name == "chat" else (name, long_row, 8)
    steps = steps if HAS_GPU else WARM_UP_STEPS + 1
    recipe = recipe_for(shape, row, steps + 1)
    # Planning a long run times attention, and the short run below takes those timings from the cache.
    prepare(recipe_for(shape, row, steps + 1, train=LONG_RUN), silently)
    with benchmark_for(recipe, Options(steps), silently) as held:
        runs, lines = {"ft": held.time_ft()}, []
        record, tokens = RunFolder(held.folder / "run").record(), mean(step.tokens for step in held.steps)
        peers = [peer for peer in other_peers(recipe, held.job.planner.hardware) if only in (None, peer)]
        if "unsloth" not in peers:
            lines.append("Unsloth is not installed, so the goal cannot be judged")
        for peer in peers or [None]:
            try:
                runs[peer or "trl"], settings = time_peer(held, peer, is_ragged=name == "chat")
                lines.append(f"{peer or 'trl'} ran with {settings}")
            except RunError as error:
                lines.append(str(error))
    shutil.rmtree(recipe.model.name)
    seconds = {side: step_seconds(run) for side, run in runs.items()}
    figures = [
        f"{side}: {1000 * seconds[side]:.1f} ms a step, {tokens / seconds[side]:,.0f} tokens/s, "
        f"{run.peak_memory / 1e9:.1f} GB, first loss {run.losses[0]:.4f}"
        + f"; ft is {seconds[side] / seconds['ft']:.2f}x as fast"
        * (side != "ft")
        for side, run in runs.items()
    ]
    lines += [
        f"the goal on an H100 is {GOALS[name]}",
        f"ft's estimate was {record['memory']['peak_bytes'] / 1e9:.1f} GB",
    ]
    lines += [f"{key}: {each['choice']} ({each['reason']})" for key, each in record["plan"].items()]
    lines.append(f"picks: {json.dumps(record['route']['picks'])}")
    agree = all(abs(run.losses[0] / runs["ft"].losses[0] - 1) < 0.01 for run in runs.values())
    return agree and len(runs) > 1, "\n".join(figures + lines)


def time_peer(held, peer, is_ragged):
    """The most rows at once that fit without recomputation. Ragged rows are tried padded and end to end."""
    for size in (ROWS, ROWS // 2, ROWS // 4):
        tried, failure = [], None
        for padding_free in (False, True) if is_ragged and HAS_GPU else (False,):
            settings = {"micro_batch": size, "padding_free": padding_free, "recompute": False}
            try:
                tried.append((held.time_peer(settings, peer), settings))
            except RunError as error:
                failure = error
        if tried:
            return min(tried, key=lambda each: step_seconds(each[0]))
        if "out of memory" not in str(failure):
            break
    raise failure


def step_seconds(run):
    return median(run.step_seconds[WARM_UP_STEPS:])


STAGES = {each.__name__: each for each in (kernels, generate, sweep)}
STAGES |= {name: partial(benchmark, name) for name in GOALS}
STAGES["race"] = partial(benchmark, "0.6B", only="unsloth")
