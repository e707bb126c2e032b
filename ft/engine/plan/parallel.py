"""How many processes train, and how they divide the work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ft.backends.hardware import NO_NCCL, Hardware
from ft.engine.core.mesh import ONE_PROCESS, MeshSizes
from ft.engine.core.plan import Choice, Route
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.plan.mesh_rules import mesh_problem
from ft.engine.plan.reasons import ASKED, cannot, first_problem
from ft.errors import UserError
from ft.recipes.schema import Axis

_AXES = {
    "ddp": "each process takes some of the rows",
    "fsdp": "each process holds a shard of the weights, and takes some of the rows",
    "tensor": "each process holds a part of every layer",
    "context": "each process computes a slice of every row",
    "expert": "each process holds some of the experts",
}
_TYPICAL_PASS = 16384  # tokens
_MOST_NAMED = 3  # of the meshes that would not fit


@dataclass(frozen=True)
class ParallelPlan:
    mesh: MeshSizes
    choices: dict[str, Choice]


def choose_parallelism(estimate: Estimator, launched: int | None) -> ParallelPlan:
    """Takes the cheapest mesh that fits. `estimate` is for one process; `launched` is a launcher's count."""
    asked = estimate.recipe.engine.parallel
    processes = _processes(estimate, launched)
    count = int(processes.choice)
    is_open = asked == "auto" and count > 1
    rounds = list(_cheapest_first(estimate, count)) if is_open else [_asked_meshes(asked, count)]
    problems = {mesh: mesh_problem(estimate.on(mesh)) for meshes in rounds for mesh in meshes}
    if all(problems.values()):
        raise cannot("parallel", rounds[0][0], str(problems[rounds[0][0]]))
    mesh, cheaper = _first_that_fits(estimate, [[mesh for mesh in meshes if not problems[mesh]] for meshes in rounds])
    reasons = [text for axis, text in _AXES.items() if getattr(mesh, axis) > 1] if is_open else [ASKED]
    if cheaper:
        others = " and other cheaper sizes" * (len(cheaper) > _MOST_NAMED)
        reasons.append(f"{', '.join(map(str, cheaper[:_MOST_NAMED]))}{others} would not fit")
    reason = "; ".join(reasons) if count > 1 else "one process"
    return ParallelPlan(mesh, {"processes": processes, "parallel": Choice(str(mesh), reason)})


def _asked_meshes(asked: str | dict[Axis, int], count: int) -> list[MeshSizes]:
    """The processes that the sizes leave over go to `ddp`, or else to `fsdp`, unless that has a size too."""
    if isinstance(asked, str) and count == 1:
        return [ONE_PROCESS]
    sizes: dict[Any, int] = {asked: count} if isinstance(asked, str) else asked
    mesh = MeshSizes(**sizes)
    rest, remainder = divmod(count, mesh.processes)
    if remainder or (rest > 1 and "ddp" in sizes):
        cause = f"these sizes make {mesh.processes} processes, and the run has {count}"
        raise UserError("engine.parallel", cause, "make ddp x fsdp x tensor x context equal to `engine.processes`")
    if mesh.data * rest % mesh.expert:
        cause = f"`expert` is {mesh.expert}, which does not divide ddp x fsdp, which is {mesh.data * rest}"
        raise UserError("engine.parallel", cause, "change one of these sizes")
    whole = replace(mesh, ddp=mesh.ddp * rest)
    return [whole] if rest == 1 or "fsdp" in sizes else [whole, replace(mesh, fsdp=rest)]


def _first_that_fits(estimate: Estimator, rounds: list[list[MeshSizes]]) -> tuple[MeshSizes, list[MeshSizes]]:
    """Also returns those that were tried before it. Within a round, any mesh costs less than offloading does."""
    planners = {mesh: MemoryPlanner(estimate.on(mesh)) for meshes in rounds for mesh in meshes}
    if len(planners) == 1:
        return next(iter(planners)), []
    route = Route("padding_free", share_prefixes=True, micro_batch_tokens=2, attention="varlen", kernels="torch")
    tried: dict[MeshSizes, None] = {}
    for meshes in rounds:
        # Each process then moves only a shard, and its host holds only that.
        most_shards_first = sorted(meshes, key=lambda mesh: -mesh.shards)
        for allowed, candidates in ((_offloads_nothing, meshes), (_keeps_weights, meshes), (bool, most_shards_first)):
            for mesh in candidates:
                if planners[mesh].fastest_that_fits(route, allowed=allowed):
                    return mesh, list(takewhile(mesh.__ne__, tried))
                tried[mesh] = None
    # The refusal that follows speaks of the one that comes nearest.
    return min(planners, key=lambda mesh: planners[mesh].least(route).peak), []


def _cheapest_first(estimate: Estimator, count: int) -> Iterator[list[MeshSizes]]:
    """Yields rounds of meshes. `tensor` costs more than offloading and stays within a machine; `context` costs most."""
    local = min(count, estimate.hardware.local_processes or count)
    for context in _divisors(count):
        rest, tensor = count // context, math.gcd(count // context, local)
        whole, sharded = MeshSizes(ddp=rest, context=context), MeshSizes(fsdp=rest, context=context)
        by_expert = [replace(mesh, expert=_most_experts(estimate, rest)) for mesh in (whole, sharded)]
        prefers_expert = _sends_less_than_it_gathers(estimate, sharded) and not estimate.shares.is_packed
        middle = [*by_expert, sharded] if prefers_expert else [sharded, *by_expert]
        yield list(dict.fromkeys([whole, *middle]))
        if tensor > 1:
            yield [MeshSizes(fsdp=rest // tensor, tensor=tensor, context=context)]


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _most_experts(estimate: Estimator, data: int) -> int:
    counts = [layer.experts.count for layer in estimate.model.layers if layer.experts]
    return math.gcd(data, *counts) if counts else 1


def _sends_less_than_it_gathers(estimate: Estimator, mesh: MeshSizes) -> bool:
    """Whether a pass's tokens, sent to their experts and back, are fewer values than the experts' weights."""
    route = Route("padding_free", share_prefixes=True, micro_batch_tokens=_TYPICAL_PASS)
    tokens = estimate.on(mesh).pass_tokens(route) / mesh.context
    return any(
        2 * tokens * x.chosen * x.inputs < x.parameters for layer in estimate.model.layers if (x := layer.experts)
    )


def _offloads_nothing(route: Route) -> bool:
    return _keeps_weights(route) and not route.offloads_activations


def _keeps_weights(route: Route) -> bool:
    return not (route.streams_weights or route.offloads_optimizer)


def _processes(estimate: Estimator, launched: int | None) -> Choice:
    recipe, hardware, asked = estimate.recipe, estimate.hardware, estimate.recipe.engine.processes
    # Another process could get a function only by running the script that made it.
    has_functions = any(map(callable, recipe.grpo.code))
    obstacles = {
        "vLLM mode supports only one process": recipe.trl.use_vllm,
        "MPS supports only one process": hardware.device == "mps",
        NO_NCCL: hardware.device == "cuda" and not hardware.has_nccl,
        "other processes can get a reward or a tool only as `file.py:function`": has_functions and not launched,
    }
    obstacle = first_problem(obstacles)
    if asked == "auto" and not launched:
        asked = _processes_for_sizes(recipe.engine.parallel, hardware) or asked
    if launched and asked not in ("auto", launched):
        raise UserError("engine.processes", f"this is {asked}, but the launcher started {launched}", "use `auto`")
    if obstacle and (launched or asked not in ("auto", 1)):
        raise UserError("engine.processes", obstacle, "use 1, and no launcher")
    if launched:
        return Choice(launched, "one for each GPU, or as many as a launcher started" if asked == "auto" else ASKED)
    if asked == "auto":
        several = hardware.count > 1
        usual = Choice(hardware.count, "one for each GPU" if several else "one device")
        return Choice(1, obstacle) if several and obstacle else usual
    if hardware.device == "cuda" and asked > hardware.count:
        fix = "use `auto`; for several machines, start ft with torchrun or srun"
        raise UserError("engine.processes", f"this machine has {hardware.count} GPUs, not {asked}", fix)
    return Choice(asked, ASKED)


def _processes_for_sizes(sizes: str | dict[Axis, int], hardware: Hardware) -> int | None:
    """Sizes name a count, unless `ddp` is left to take the other GPUs."""
    if isinstance(sizes, str) or (hardware.device == "cuda" and "ddp" not in sizes):
        return None
    mesh = MeshSizes(**{str(axis): size for axis, size in sizes.items()})
    return mesh.processes * (1 if "ddp" in sizes else mesh.expert // math.gcd(mesh.expert, mesh.fsdp))
