"""`ft bench`: ft and its tuned peers, turn about, on the same rows."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from ft.backends.attention import backend_problem
from ft.backends.hardware import Hardware
from ft.cache import scratch_cache
from ft.engine.core.events import Notice, Report, Working
from ft.engine.device.memory import free_memory
from ft.engine.methods.method import method_class
from ft.engine.model.adapter import lora_arguments, targets_of
from ft.engine.model.base import Base
from ft.engine.model.freezing import frozen_weights
from ft.engine.model.hub import hub_options
from ft.engine.store.folder import RunFolder
from ft.engine.store.spec import ModelSpec
from ft.engine.train.arguments import RECOMPUTE_ARGUMENT, learning_arguments
from ft.engine.train.job import prepare
from ft.errors import RunError, UserError
from ft.recipes.load import dump_recipe
from ft.recipes.methods import ANSWERS, RATED
from ft.recipes.patterns import is_pattern
from ft.recipes.schema import Lora, Recipe, generation_settings, method_of
from ft.tools.arithmetic import step_arithmetic, tower_arithmetic
from ft.tools.bench.ceiling import product_rate
from ft.tools.bench.child import run_child
from ft.tools.bench.rows import even_steps, peer_rows
from ft.tools.bench.tuning import Settings, Tuner

_OURS = "ft.tools.bench.ours"
_PEER = "ft.tools.bench.peer"
PEER_NAMES = {"trl": "TRL", "unsloth": "Unsloth", "liger_kernel": "Liger Kernel"}
_MICRO_BATCHES_TRIED = 5
_NO_PAUSES = {"eval_every": None, "patience": None, "ship": "last", "save_every": "1000h"}


@dataclass(frozen=True)
class TimedRun:
    """One process's run. Its first step warms up, and counts only towards `first_step_seconds`."""

    first_step_seconds: float
    step_seconds: list[float]
    losses: list[float]
    peak_memory: int


@dataclass(frozen=True)
class Options:
    steps: int = 2
    rounds: int = 2
    profile: bool = False
    peer_micro_batch: int | None = None  # known from an earlier contest, so that tuning need not be repeated


@contextmanager
def benchmark_for(recipe: Recipe, options: Options, report: Report) -> Iterator["_Benchmark"]:
    with tempfile.TemporaryDirectory(prefix="ft-bench-") as name, scratch_cache(Path(name, "cache")):
        yield _Benchmark(recipe, options.steps + 1, Path(name), report)


def run_benchmark(recipe: Recipe, options: Options, report: Report) -> dict[str, Any]:
    with benchmark_for(recipe, options, report) as benchmark:
        planner = benchmark.job.planner
        tuned, failures = _tune_peers(benchmark, options.peer_micro_batch)
        sides: dict[str, Callable[[], TimedRun]] = {"ft": benchmark.time_ft}
        sides |= {peer: partial(benchmark.time_peer, own["settings"], peer) for peer, own in tuned.items()}
        runs, dropped_out, rates = _take_turns(sides, options.rounds, benchmark.product_rate, report)
        run = RunFolder(benchmark.folder / "run")
        plan = (run.record() or {})["plan"]
        lines = run.metrics()[1:]
        profile = {"profile": benchmark.profile()} if options.profile else {}
    teacher = benchmark.job.teacher.base.facts() if benchmark.job.teacher else None
    arithmetic = mean(
        step_arithmetic(recipe, planner.model, step, line.get("completion_tokens", 0), teacher)
        for step, line in zip(benchmark.steps[1:], lines, strict=True)
    )
    arithmetic += tower_arithmetic(recipe, benchmark.job.base, benchmark.steps)
    ceiling = {"flops_per_second": median(rates), "step_flops": arithmetic, "step_seconds": arithmetic / median(rates)}
    tokens = mean(line["tokens"] for line in lines)
    figures = {side: _figures(own, tokens, ceiling["step_seconds"]) for side, own in runs.items()}
    ours = figures.pop("ft")
    peers = {peer: own | tuned[peer] | _speedup(runs["ft"], runs[peer]) for peer, own in figures.items()}
    fastest = min(peers, key=lambda peer: peers[peer]["step_seconds"])
    trl = peers.pop("trl")
    ours["settings"] = {key: each["choice"] for key, each in plan.items()}
    ours["estimated_memory_bytes"] = benchmark.job.provisional_plan.memory.peak
    return {
        "device": planner.hardware.name,
        "dtype": planner.needs.dtype,
        "steps": options.steps,
        "rounds": options.rounds,
        "speedup": trl["speedup"],
        "speedup_range": trl["speedup_range"],
        "fastest_peer": fastest,
        "ceiling": ceiling,
        "ft": ours | profile,
        "trl": trl,
        "other_peers": peers | {peer: {"error": failure} for peer, failure in (failures | dropped_out).items()},
    }


def other_peers(recipe: Recipe, hardware: Hardware) -> list[str]:
    """Those that are installed, and can train this recipe on this device."""
    fits = {
        "liger_kernel": hardware.device == "cuda",
        "unsloth": hardware.device in ("cuda", "cpu") and _has_plain_adapter(recipe),
    }
    return [name for name, can in fits.items() if can and (_own_path(name) or find_spec(name))]


def _has_plain_adapter(recipe: Recipe) -> bool:
    """A new one that can be described by the names of its layers alone."""
    lora = recipe.lora
    if not lora or lora.start_from or lora.exclude or lora.layers:
        return False
    return isinstance(lora.targets, str) or not any(map(is_pattern, lora.targets))


def _tune_peers(benchmark: "_Benchmark", micro_batch: int | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Each peer's settings and trials, and why a peer other than TRL could not run."""
    tuned = {"trl": benchmark.tune_peer("trl", micro_batch)}
    failures = {}
    for peer in other_peers(benchmark.recipe, benchmark.job.planner.hardware):
        try:
            tuned[peer] = benchmark.tune_peer(peer, micro_batch)
        except RunError as error:
            failures[peer] = str(error)
    return tuned, failures


def _own_path(peer: str) -> str | None:
    """Folders that go first on this peer's path alone. Unsloth needs another TRL than ft does."""
    return os.environ.get(f"FT_{peer.upper()}_PATH")


def _take_turns(
    sides: dict[str, Callable[[], TimedRun]], rounds: int, rate: Callable[[], float], report: Report
) -> tuple[dict[str, list[TimedRun]], dict[str, str], list[float]]:
    """Each side's laps, why a further peer dropped out, and the device's rate before each lap."""
    runs: dict[str, list[TimedRun]] = {side: [] for side in sides}
    failures, rates = {}, []
    for number in range(1, rounds + 1):
        for side in list(runs)[:: 1 if number % 2 else -1]:
            report(Working(f"Round {number} of {rounds}: {side}"))
            rates.append(rate())
            try:
                runs[side].append(sides[side]())
            except RunError as error:
                if side in ("ft", "trl"):
                    raise
                failures[side] = str(error)
                del runs[side]
    return runs, failures, rates


class _Benchmark:
    def __init__(self, recipe: Recipe, steps: int, folder: Path, report: Report) -> None:
        self.folder, self.report = folder, report
        train = recipe.train.model_copy(update={"max_steps": steps, **_NO_PAUSES})
        if train.optimizer == "polora":
            report(Notice("TRL has no PoLoRA, so every side takes AdamW. `ft bench --quality` compares the two."))
            train = train.model_copy(update={"optimizer": "adamw"})
        data = recipe.data.model_copy(update={"eval": None})
        recipe = recipe.model_copy(update={"engine": recipe.engine.model_copy(update={"processes": 1})})  # as TRL has
        changes = {"train": train, "data": data, "report_to": [], "output": str(folder / "run")}
        self.job = prepare(recipe.model_copy(update=changes), report)
        self.recipe, self.steps = even_steps(self.job, folder, report)
        (folder / "recipe.yaml").write_text(dump_recipe(self.recipe, keep_secrets=True), encoding="utf-8")
        (folder / "rows.json").write_text(json.dumps(peer_rows(self.job, self.steps, folder)))
        self.job.base.save_preprocessing(folder / "tokenizer")
        self.generations = settings.generations if (settings := generation_settings(recipe)) else 1
        # What TRL counts as the samples of a step.
        self.samples = len(self.steps[0].groups) * self.generations

    def time_ft(self, *overrides: str, **variables: str) -> TimedRun:
        return self._time("ft", _OURS, self._our_task(overrides=overrides), **variables)

    def product_rate(self) -> float:
        device, kernels = self.job.planner.hardware.device, self.job.provisional_plan.route.kernels
        rate = product_rate(device, self.job.planner.needs.dtype, kernels)
        free_memory(torch.device(device))
        return rate

    def profile(self) -> dict[str, float]:
        self.report(Working("Profiling ft"))
        messages, failure = run_child(_OURS, self._our_task(profile=True), self.folder)
        if failure:
            raise RunError(f"ft did not finish its steps under the profiler ({failure}).")
        return next(message["profile"] for message in messages if "profile" in message)

    def time_peer(self, settings: Settings, peer: str | None = None) -> TimedRun:
        """Settings in capitals are variables of the peer's environment. Without a `peer`, it is plain TRL."""
        peer = peer or "trl"
        variables = {name: value for name, value in settings.items() if name.isupper()}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_own_path(peer), os.environ.get("PYTHONPATH")]))
        variables["UNSLOTH_DISABLE_STATISTICS"] = "1"
        variables["UNSLOTH_COMPILE_LOCATION"] = str(self.folder / "compiled")
        return self._time(PEER_NAMES[peer], _PEER, self._peer_task(settings, peer), **variables)

    def tune_peer(self, peer: str, micro_batch: int | None = None) -> dict[str, Any]:
        """The peer's fastest `settings`, and the `trials` that found them. It recomputes only if nothing else fits."""
        if micro_batch and self.samples % micro_batch:
            raise UserError("--trl-micro-batch", f"a step has {self.samples} sequences", "give a divisor of that")
        given = [{"micro_batch": micro_batch, "padding_free": False, "recompute": False}]
        switches = self._switches(peer)
        if micro_batch and not switches:
            return {"settings": given[0], "trials": []}

        def time(settings: Settings) -> float:
            self.report(Working(f"Tuning {PEER_NAMES[peer]}: trial {len(tuner.trials) + 1}"))
            return mean(self.time_peer(settings, peer).step_seconds)

        tuner = Tuner(time)
        for candidates in [given] if micro_batch else [list(self._candidates(each)) for each in (False, True)]:
            if settings := tuner.tune(candidates, switches):
                return {"settings": settings, "trials": tuner.trials}
        raise RunError(f"{PEER_NAMES[peer]} cannot train this recipe here: {tuner.failure}")

    def _switches(self, peer: str) -> list[str]:
        """The variables that change this peer's speed, less those that the user has set."""
        planner = self.job.planner
        if (peer, planner.hardware.device) != ("unsloth", "cpu"):
            return []
        names = ["UNSLOTH_CPU_COMPILE", *["UNSLOTH_CPU_FROZEN_BF16"] * (planner.needs.dtype == "float32")]
        return [name for name in names if name not in os.environ]

    def _candidates(self, recompute: bool) -> Iterator[Settings]:
        method = method_of(self.recipe)
        smallest = 2 if method.rows is RATED else 1  # TRL's KL estimate needs two rows
        sizes = [size for size in range(smallest, self.samples + 1) if self.samples % size == 0]
        spread = {round(index * (len(sizes) - 1) / (_MICRO_BATCHES_TRIED - 1)) for index in range(_MICRO_BATCHES_TRIED)}
        can_pack = self.job.provisional_plan.route.packing != "padded" and method.rows is ANSWERS
        can_pack &= not (self.job.base.media or method.has_teacher)  # TRL cannot
        for size in (sizes[index] for index in sorted(spread)):  # small first: a large one may get the process killed
            for padding_free in (False, True) if size > 1 and can_pack else (False,):
                yield {"micro_batch": size, "padding_free": padding_free, "recompute": recompute}

    def _our_task(self, **more: Any) -> dict[str, Any]:
        return {"recipe": str(self.folder / "recipe.yaml"), "device": self.job.planner.hardware.device, **more}

    def _time(self, side: str, module: str, task: dict[str, Any], **variables: str) -> TimedRun:
        empty_cache = Path(tempfile.mkdtemp(dir=self.folder))
        messages, failure = run_child(module, task, empty_cache, **variables)
        ends = [message for message in messages if "loss" in message]
        if failure or len(ends) != len(self.steps):
            raise RunError(f"{side} did not finish its steps ({failure or 'out of memory'}).")
        seconds = [later["at"] - earlier["at"] for earlier, later in pairwise(ends)]
        return TimedRun(ends[0]["at"], seconds, [end["loss"] for end in ends], ends[-1]["memory"])

    def _peer_task(self, settings: Settings, peer: str = "trl") -> dict[str, Any]:
        job, planner, recipe = self.job, self.job.planner, self.recipe
        arguments = {"output_dir": str(self.folder / "peer"), "max_grad_norm": recipe.train.max_grad_norm or 0.0}
        return {
            "model": recipe.model.name,
            "hub_options": hub_options(recipe.model),
            "tokenizer": str(self.folder / "tokenizer"),
            "vision": _vision_task(recipe, job.base) if job.base.media else None,
            "teacher": job.teacher and _teacher_task(job.teacher.base.spec),
            "quantize": None if job.base.is_quantized else recipe.model.quantize,
            "longest_row": job.planner.data.longest_row,
            "vocabulary": job.base.vocabulary,
            "device": job.planner.hardware.device,
            "dtype": job.planner.needs.dtype,
            "flash_attention": not backend_problem("flash", planner.hardware, planner.needs, planner.probe),
            "lora": _lora_task(recipe.lora, job.base) if recipe.lora and not recipe.lora.start_from else None,
            "frozen": _frozen_names(job.base),
            "adapted": _layer_names(job.targets),
            "start_from": recipe.lora and recipe.lora.start_from,
            "rows": str(self.folder / "rows.json"),
            "rows_per_step": self.samples,
            "method": recipe.method,
            "recipe": str(self.folder / "recipe.yaml"),
            "stop_tokens": job.base.task.stop_tokens,
            "arguments": learning_arguments(recipe, len(self.steps))
            | method_class(recipe.method).trl_arguments(recipe)
            | arguments,
            "recompute_argument": RECOMPUTE_ARGUMENT,
            "settings": settings,
            "with": peer,
        }


def _lora_task(lora: Lora, base: Base) -> dict[str, Any]:
    targets = targets_of(lora, base)
    return lora_arguments(lora) | ({} if targets.is_plain else {"target_modules": targets.names})


def _frozen_names(base: Base) -> list[str]:
    frozen = frozen_weights(base.skeleton, base.spec.unfrozen, base.own_paths)
    return [name for name, weight in base.skeleton.named_parameters() if weight in frozen]


def _vision_task(recipe: Recipe, base: Base) -> dict[str, Any]:
    targets = targets_of(recipe.lora, base) if recipe.lora else None
    own = {"saved": list(targets.saved), "tower": list(targets.tower)} if targets else {}
    return {"trained": recipe.train.vision, "unquantized": base.unquantized_layers, **own}


def _teacher_task(spec: ModelSpec) -> dict[str, Any]:
    model = spec.weights
    adapter = spec.adapter and spec.adapter.start_from
    return {"model": model.name, "hub_options": hub_options(model), "quantize": model.quantize, "adapter": adapter}


def _layer_names(targets: dict[str, dict[str, int]]) -> list[str]:
    """The adapted layers as Unsloth names them. It has no `all-linear`, and finds experts by an MLP's names."""
    kinds = (kind.replace("experts.gate_up_proj", "gate_proj up_proj") for each in targets.values() for kind in each)
    return sorted({name.rpartition(".")[2] for kind in kinds for name in kind.split()})


def _speedup(ours: list[TimedRun], theirs: list[TimedRun]) -> dict[str, Any]:
    """How many times as fast ft is, and the range of that over single steps."""
    steps = ([seconds for run in runs for seconds in run.step_seconds] for runs in (theirs, ours))
    ratios = [slow / fast for slow, fast in zip(*steps, strict=True)]
    return {"speedup": _step_seconds(theirs) / _step_seconds(ours), "speedup_range": [min(ratios), max(ratios)]}


def _step_seconds(runs: list[TimedRun]) -> float:
    return median(mean(run.step_seconds) for run in runs)


def _figures(runs: list[TimedRun], tokens_per_step: float, ceiling_seconds: float) -> dict[str, Any]:
    by_round = [mean(run.step_seconds) for run in runs]
    return {
        "step_seconds": _step_seconds(runs),
        "step_seconds_range": [min(by_round), max(by_round)],
        "tokens_per_second": tokens_per_step / _step_seconds(runs),
        "share_of_ceiling": ceiling_seconds / _step_seconds(runs),
        "peak_memory_bytes": max(run.peak_memory for run in runs),
        "first_step_seconds": median(run.first_step_seconds for run in runs),
        "losses": runs[0].losses,
    }
