"""What a run does when the estimate was wrong: it takes a smaller plan, which gives the same result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ft.engine.core.events import Notice, Report
from ft.engine.core.plan import Plan
from ft.engine.device.memory import free_memory
from ft.engine.device.resident import peak_resident_bytes
from ft.engine.model.model import Model
from ft.engine.model.replay import ReplayedPass
from ft.engine.plan.graphs import without_training_graphs
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.plan.offload import level_of
from ft.recipes.units import gigabytes


def set_allocator_limit(memory: MemoryPlanner) -> None:
    """Makes a GPU's allocator fail at the memory limit, so that a step which passes it is redone."""
    if memory.device == "cuda":
        is_asked = memory.engine.memory_limit != "auto"
        share = memory.limit / memory.estimate.hardware.total_memory if is_asked else 1.0
        torch.cuda.set_per_process_memory_fraction(share)


@dataclass
class OutOfMemoryFallback:
    model: Model
    memory: MemoryPlanner
    plan: Plan
    report: Report
    save_plan: Callable[[Plan], None]

    def __post_init__(self) -> None:
        self._known_peak = peak_resident_bytes()
        if isinstance(self.model.replay, ReplayedPass):
            self.model.replay.on_failure = self._continue_without_graphs

    def __call__(self, failed_tokens: int, longest_row: int, cause: str = "ran out of memory, and is redone") -> bool:
        """Moves the model to a smaller route. False if there is none."""
        model = self.model
        if model.parallelism.shares_passes:  # the other processes are in the middle of the same pass
            return False
        if (route := self.memory.smaller(model.route, failed_tokens, longest_row)) is None:
            return False
        before, choices = model.route, dict(self.plan.choices)
        model.resize(route)
        free_memory(model.device)
        values = {"micro_batch_tokens": route.micro_batch_tokens, "recompute": route.recompute}
        changed: dict[str, str | int] = {key: value for key, value in values.items() if value != getattr(before, key)}
        if level_of(route) != level_of(before):
            changed["offload"] = level_of(route)
        if before.graphs and "sampler" not in choices:
            changed["cuda_graphs"] = False
        for key, value in changed.items():
            choices[key] = replace(choices[key], choice=value, reason="the planned one needed too much memory")
        self.plan = replace(self.plan, choices=choices, route=route)
        self.save_plan(self.plan)
        sizes = f"micro-batches of {route.micro_batch_tokens:,} tokens and {route.recompute} recomputed layers"
        sizes += ", in tiles" * route.tiled + ", whose inputs are offloaded" * route.offloads_activations
        self.report(Notice(f"A step {cause}. From now on the run uses {sizes}; its result is the same."))
        return True

    def _continue_without_graphs(self, problem: str) -> None:
        self.plan = without_training_graphs(self.plan, self.memory.engine, problem)
        self.model.resize(self.plan.route)
        self.save_plan(self.plan)
        self.report(Notice(f"A pass could not be captured as a graph ({problem}). The run continues without graphs."))

    def check_resident_memory(self, largest_pass: int, longest_row: int) -> None:
        """Shrinks the plan if a step on a CPU passed the limit. No allocator fails there, so it is checked after."""
        if self.memory.device == "cpu" and (peak := peak_resident_bytes()) > max(self._known_peak, self.memory.limit):
            self._known_peak = peak
            self(largest_pass, longest_row, f"took {gigabytes(peak)}, which is over the limit")
