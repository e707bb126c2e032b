"""`ft bench`: ft and tuned plain TRL, turn about, on the same rows."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from ft.engine.events import Report, Working
from ft.engine.job import prepare
from ft.engine.model.adapter import lora_arguments
from ft.engine.model.base import hub_options
from ft.engine.store.cache import scratch_cache
from ft.engine.store.folder import RunFolder
from ft.engine.trainers.arguments import RECOMPUTE_ARGUMENT, learning_arguments
from ft.errors import RunError
from ft.recipes.load import dump_recipe
from ft.recipes.schema import Recipe
from ft.tools.bench.child import run_child
from ft.tools.bench.rows import even_steps, peer_rows

_OURS, _PEER = "ft.tools.bench.ours", "ft.tools.bench.peer"
_MICRO_BATCHES_TRIED = 5


@dataclass(frozen=True)
class Lap:
    """One process's run. Its first step warms up, and counts only towards `first_step_seconds`."""

    first_step_seconds: float
    step_seconds: list[float]
    losses: list[float]
    peak_memory: int


def run_contest(recipe: Recipe, steps: int, rounds: int, report: Report) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="ft-bench-") as name, scratch_cache(Path(name, "cache")):
        contest = _Contest(recipe, steps + 1, Path(name), report)
        settings, trials = contest.tune_peer()
        laps: dict[str, list[Lap]] = {"ft": [], "trl": []}
        for number in range(1, rounds + 1):
            for side in ("ft", "trl") if number % 2 else ("trl", "ft"):
                report(Working(f"Round {number} of {rounds}: {side}"))
                laps[side].append(contest.our_lap() if side == "ft" else contest.peer_lap(settings))
        run = RunFolder(contest.folder / "run")
        plan, tokens = (run.record() or {})["plan"], mean(line["tokens"] for line in run.metrics()[1:])
    ours, theirs = (_figures(laps[side], tokens) for side in ("ft", "trl"))
    times = ([seconds for lap in laps[side] for seconds in lap.step_seconds] for side in ("trl", "ft"))
    ratios = [slow / fast for slow, fast in zip(*times, strict=True)]
    return {
        "device": contest.job.planner.hardware.name,
        "dtype": contest.job.planner.needs.dtype,
        "steps": steps,
        "rounds": rounds,
        "speedup": theirs["step_seconds"] / ours["step_seconds"],
        "speedup_range": [min(ratios), max(ratios)],
        "ft": {**ours, "settings": {key: each["choice"] for key, each in plan.items()}},
        "trl": {**theirs, "settings": settings, "trials": trials},
    }


class _Contest:
    def __init__(self, recipe: Recipe, steps: int, folder: Path, report: Report) -> None:
        self.folder, self.report = folder, report
        train = recipe.train.model_copy(update={"max_steps": steps, "eval_every": None})
        data = recipe.data.model_copy(update={"eval": None})
        self.job = prepare(
            recipe.model_copy(update={"train": train, "data": data, "output": str(folder / "run")}), report
        )
        self.recipe, self.steps = even_steps(self.job, folder, report)
        (folder / "recipe.yaml").write_text(dump_recipe(self.recipe), encoding="utf-8")
        (folder / "rows.json").write_text(json.dumps(peer_rows(self.job, self.steps)))
        # What TRL counts as the samples of a step.
        self.samples = len(self.steps[0].groups) * (recipe.grpo.generations if recipe.method == "grpo" else 1)

    def our_lap(self) -> Lap:
        task = {"recipe": str(self.folder / "recipe.yaml"), "device": self.job.planner.hardware.device}
        return self._lap("ft", _OURS, task)

    def peer_lap(self, settings: dict[str, Any]) -> Lap:
        return self._lap("TRL", _PEER, self._peer_task(len(self.steps), [settings]))

    def tune_peer(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The fastest of TRL's settings on the first step. It recomputes only if nothing else fits."""
        failure = None
        for recompute in (False, True):
            candidates = list(self._candidates(recompute))
            self.report(Working(f"Tuning TRL: up to {len(candidates)} settings"))
            # A process's first step is slow, so a short one goes before the trials.
            fewest = self.recipe.grpo.generations if self.recipe.method == "grpo" else candidates[0]["micro_batch"]
            warm_up = {**candidates[0], "rows_per_step": fewest}
            messages, failure = run_child(_PEER, self._peer_task(1, [warm_up, *candidates]), self.folder)
            timed = [(began, ended) for began, ended in pairwise(messages) if "began" in began and "loss" in ended]
            if trials := [{**began["began"], "seconds": ended["at"] - began["at"]} for began, ended in timed[1:]]:
                best = min(trials, key=lambda trial: trial["seconds"])
                return {name: value for name, value in best.items() if name != "seconds"}, trials
        raise RunError(f"Plain TRL cannot train this recipe here ({failure or 'out of memory'}).")

    def _candidates(self, recompute: bool) -> Iterator[dict[str, Any]]:
        smallest = 2 if self.recipe.method == "kto" else 1  # TRL's KL estimate needs two rows
        sizes = [size for size in range(smallest, self.samples + 1) if self.samples % size == 0]
        spread = {round(index * (len(sizes) - 1) / (_MICRO_BATCHES_TRIED - 1)) for index in range(_MICRO_BATCHES_TRIED)}
        can_pack = self.job.provisional_plan.route.packing != "padded" and self.recipe.method == "sft"
        for size in (sizes[index] for index in sorted(spread)):  # small first: a large one may get the process killed
            for padding_free in (False, True) if size > 1 and can_pack else (False,):
                yield {"micro_batch": size, "padding_free": padding_free, "recompute": recompute}

    def _lap(self, side: str, module: str, task: dict[str, Any]) -> Lap:
        messages, failure = run_child(module, task, Path(tempfile.mkdtemp(dir=self.folder)))  # so no cache helps
        ends = [message for message in messages if "loss" in message]
        if failure or len(ends) != len(self.steps):
            raise RunError(f"{side} did not finish its steps ({failure or 'out of memory'}).")
        seconds = [later["at"] - earlier["at"] for earlier, later in pairwise(ends)]
        return Lap(ends[0]["at"], seconds, [end["loss"] for end in ends], ends[-1]["memory"])

    def _peer_task(self, steps: int, settings: list[dict[str, Any]]) -> dict[str, Any]:
        job, recipe = self.job, self.recipe
        arguments = {"output_dir": str(self.folder / "peer"), "max_grad_norm": recipe.train.max_grad_norm or 0.0}
        return {
            "model": recipe.model.name,
            "hub_options": hub_options(recipe.model),
            "quantize": None if job.base.is_quantized else recipe.model.quantize,
            "vocabulary": job.base.vocabulary,
            "device": job.planner.hardware.device,
            "dtype": job.planner.needs.dtype,
            "flash_attention": job.provisional_plan.route.attention == "flash",
            "lora": lora_arguments(recipe.lora) if recipe.lora and not recipe.lora.start_from else None,
            "start_from": recipe.lora and recipe.lora.start_from,
            "rows": str(self.folder / "rows.json"),
            "rows_per_step": self.samples,
            "method": recipe.method,
            "recipe": str(self.folder / "recipe.yaml"),
            "stop_tokens": [token for token in (job.base.tokenizer.eos_token_id, job.end_of_turn) if token is not None],
            "arguments": learning_arguments(recipe, steps) | arguments,
            "recompute_argument": RECOMPUTE_ARGUMENT,
            "settings": settings,
        }


def _figures(laps: list[Lap], tokens_per_step: float) -> dict[str, Any]:
    by_round = [mean(lap.step_seconds) for lap in laps]
    return {
        "step_seconds": median(by_round),
        "step_seconds_range": [min(by_round), max(by_round)],
        "tokens_per_second": tokens_per_step / median(by_round),
        "peak_memory_bytes": max(lap.peak_memory for lap in laps),
        "first_step_seconds": median(lap.first_step_seconds for lap in laps),
        "losses": laps[0].losses,
    }
