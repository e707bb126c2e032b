"""Races recipes to the held-out loss that AdamW reaches at its best learning rate.

A run in mid-schedule is not as good as one that was planned to end there, so each lap is a whole run of its length.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ft.engine.core.events import Report
from ft.engine.store.cache import digest
from ft.engine.train.job import Job
from ft.engine.train.run import without_repeats
from ft.errors import RunError, UserError
from ft.recipes.schema import Recipe, learning_rate, method_of
from ft.tools.bench.laps import Lap, Track

BASELINE = "AdamW at its best rate"
_MOST_RATES = 10
_STRIDE = math.sqrt(2)  # between the lengths of two laps
_MOST_LONGER_LAPS = 2


def race(recipes: Mapping[str, Recipe], seeds: int, folder: Path, report: Report) -> dict[str, Any]:
    """The baseline is the first recipe with AdamW, at the rate that gives it the lowest loss at its own length."""
    for name, recipe in recipes.items():
        _refuse_without_loss(name, recipe)
    track = Track(folder, seeds, report)
    say = without_repeats(report)
    jobs = {name: track.job(recipe, say) for name, recipe in recipes.items()}
    _refuse_other_losses(jobs)
    first = next(iter(jobs.values()))
    length = len(first.schedule)

    def lap_at(rate: float) -> Lap:
        return track.lap(BASELINE, _with_adamw(first.recipe, rate), length)

    swept = sweep_rates(lap_at, learning_rate(first.recipe))
    best = min(swept, key=lambda lap: lap.loss)
    if math.isinf(best.loss):
        raise RunError("AdamW diverged at every rate, so there is no loss to race to.")
    baseline = _with_adamw(first.recipe, best.learning_rate)
    laps = search_lengths(lambda steps: track.lap(BASELINE, baseline, steps), best, best.loss)
    entries = [_entry(BASELINE, laps, swept, best.loss)]
    for name, job in jobs.items():
        entries.append(_entry(name, _laps_of(track, name, job, best.loss), [], best.loss))
    for entry in entries:
        entry["speedup"] = entry["seconds"] and entries[0]["seconds"] / entry["seconds"]
    return {
        "device": first.planner.hardware.name,
        "dtype": first.planner.needs.dtype,
        "seeds": seeds,
        "target_loss": best.loss,
        "rates": [_as_json(lap) for lap in swept],
        "recipes": entries,
    }


def sweep_rates(lap_at: Callable[[float], Lap], start: float) -> list[Lap]:
    """Halves and doubles the rate until the best one has a worse one on each side. The lowest rate comes first."""
    laps = [lap_at(start)]
    while len(laps) < _MOST_RATES:
        best = min(laps, key=lambda lap: lap.loss)
        if best is laps[0]:
            laps.insert(0, lap_at(best.learning_rate / 2))
        elif best is laps[-1]:
            laps.append(lap_at(best.learning_rate * 2))
        else:
            return laps
    best = min(laps, key=lambda lap: lap.loss)
    if best is not laps[0] and best is not laps[-1]:
        return laps
    losses = ", ".join(f"{lap.learning_rate:g}: {lap.loss:.4f}" for lap in laps)
    fix = f"Start from there with `train.learning_rate={best.learning_rate:g}`, or race over more `--steps`"
    raise RunError(f"AdamW's loss is lowest at the end of the rates that were tried ({losses}). {fix}.")


def search_lengths(lap_of: Callable[[int], Lap], first: Lap, target: float) -> list[Lap]:
    """Shortens the run until it misses the target, or lengthens it until it gets there. The shortest comes first."""
    laps = [first]
    while laps[0].loss <= target and laps[0].steps > 1:
        laps.insert(0, lap_of(int(laps[0].steps / _STRIDE)))
    while target < laps[-1].loss < math.inf and len(laps) <= _MOST_LONGER_LAPS:
        laps.append(lap_of(math.ceil(laps[-1].steps * _STRIDE)))
    return laps


def steps_to(target: float, laps: list[Lap]) -> float | None:
    """Between the first lap that gets there and the one before it, the loss is taken as linear in log(steps)."""
    place = next((place for place, lap in enumerate(laps) if lap.loss <= target), None)
    if place is None:
        return None
    reached = laps[place]
    if place == 0:
        return reached.steps
    missed = laps[place - 1]
    share = (target - reached.loss) / (missed.loss - reached.loss)
    return reached.steps * (missed.steps / reached.steps) ** share


def _laps_of(track: Track, name: str, job: Job, target: float) -> list[Lap]:
    first = track.lap(name, job.recipe, len(job.schedule))
    return search_lengths(lambda steps: track.lap(name, job.recipe, steps), first, target)


def _entry(name: str, laps: list[Lap], also_timed: list[Lap], target: float) -> dict[str, Any]:
    """A step takes the time of the fastest lap, since others pay for warming up or for the machine's other work."""
    entry: dict[str, Any] = {"name": name, "learning_rate": laps[0].learning_rate}
    entry |= dict.fromkeys(("steps", "seconds", "processor_seconds"))
    if steps := steps_to(target, laps):
        whole = [lap for lap in laps + also_timed if math.isfinite(lap.loss)]
        entry["steps"] = steps
        entry["seconds"] = steps * min(lap.step_seconds for lap in whole)
        entry["processor_seconds"] = steps * min(lap.step_processor_seconds for lap in whole)
    return entry | {"laps": [_as_json(lap) for lap in laps]}


def _as_json(lap: Lap) -> dict[str, Any]:
    """A run that diverged has no loss."""

    def finite(loss: float) -> float | None:
        return loss if math.isfinite(loss) else None

    return asdict(lap) | {"loss": finite(lap.loss), "losses": list(map(finite, lap.losses))}


def _with_adamw(recipe: Recipe, rate: float) -> Recipe:
    """The schedule's floor keeps its share of the rate."""
    floor = rate * (recipe.train.min_learning_rate / learning_rate(recipe))
    changes = {"optimizer": "adamw", "learning_rate": rate, "min_learning_rate": floor}
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=changes)})


def _refuse_without_loss(name: str, recipe: Recipe) -> None:
    if method_of(recipe).generates:
        raise UserError(name, "a loss on sampled answers is no fixed goal to race to", "compare with `ft sweep`")
    if not recipe.data.eval:
        raise UserError(name, "a race is judged on held-out rows", "add `data.eval=0.1`, or a file")
    if recipe.train.learning_rate == 0:
        raise UserError(name, "at a learning rate of 0 nothing is learned", "remove `train.learning_rate`")


def _refuse_other_losses(jobs: Mapping[str, Job]) -> None:
    measured = {name: _what_is_measured(job) for name, job in jobs.items()}
    first = next(iter(jobs))
    for name in jobs:
        if measured[name] != measured[first]:
            cause = f"its held-out loss is not that of {first}, so the two cannot be compared"
            raise UserError(name, cause, "give both one method, tokenizer, `data.eval` and `train.seed`")


def _what_is_measured(job: Job) -> object:
    recipe = job.recipe
    rows = job.corpus.eval or ()
    examples = (example for sides in rows for side in sides for example in side)
    tokens = digest([example.tokens[example.supervised].tolist() for example in examples])
    of_loss = recipe.trl.model_dump(exclude={"adam_beta1", "adam_beta2", "adam_epsilon"})
    return recipe.method, getattr(recipe, recipe.method, None), of_loss, recipe.train.seed, tokens
