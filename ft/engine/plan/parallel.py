"""How many processes train, and how they divide the work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ft.backends.hardware import NO_NCCL, Hardware
from ft.engine.core.mesh import ONE_PROCESS, MeshSizes
from ft.engine.core.plan import Choice, Route
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.plan.reasons import ASKED, cannot, first_problem
from ft.engine.plan.shares import ELEMENTWISE_OPTIMIZERS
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
    if asked == "auto" and count > 1:
        mesh, reason = _cheapest(estimate, count)
    else:
        mesh = _asked_mesh(asked, count)
        reason = ASKED if count > 1 else "one process"
    if problem := _problem(mesh, estimate):
        raise cannot("parallel", mesh, problem)
    return ParallelPlan(mesh, {"processes": processes, "parallel": Choice(str(mesh), reason)})


def _asked_mesh(asked: str | dict[Axis, int], count: int) -> MeshSizes:
    if isinstance(asked, str):
        if count == 1:
            return ONE_PROCESS
        return MeshSizes(ddp=count, expert=count) if asked == "expert" else MeshSizes(**{asked: count})
    mesh = _mesh_of(asked)
    if "ddp" not in asked and count % mesh.processes == 0:
        mesh = replace(mesh, ddp=count // mesh.processes)
    if mesh.processes != count:
        cause = f"these sizes make {mesh.processes} processes, and the run has {count}"
        raise UserError("engine.parallel", cause, "make ddp x fsdp x tensor x context equal to `engine.processes`")
    if mesh.data % mesh.expert:
        cause = f"`expert` is {mesh.expert}, which does not divide ddp x fsdp, which is {mesh.data}"
        raise UserError("engine.parallel", cause, "change one of these sizes")
    return mesh


def _cheapest(estimate: Estimator, count: int) -> tuple[MeshSizes, str]:
    usable = [mesh for mesh in dict.fromkeys(_cheapest_first(estimate, count)) if not _problem(mesh, estimate)]
    route = Route("padding_free", share_prefixes=True, micro_batch_tokens=2, attention="varlen", kernels="torch")
    planners = {mesh: MemoryPlanner(replace(estimate, mesh=mesh)) for mesh in usable}
    fitting = next((mesh for mesh in usable if planners[mesh].fastest_that_fits(route, allowed=_stays)), None)
    fitting = fitting or next((mesh for mesh in usable if planners[mesh].fastest_that_fits(route)), None)
    # If none fits, the refusal that follows speaks of the one that comes nearest.
    chosen = fitting or min(usable, key=lambda mesh: planners[mesh].least(route).peak)
    reasons = [text for axis, text in _AXES.items() if getattr(chosen, axis) > 1]
    if cheaper := list(map(str, usable[: usable.index(chosen)])):
        others = " and the other cheaper sizes" * (len(cheaper) > _MOST_NAMED)
        reasons.append(f"{', '.join(cheaper[:_MOST_NAMED])}{others} would not fit")
    return chosen, "; ".join(reasons)


def _cheapest_first(estimate: Estimator, count: int) -> Iterator[MeshSizes]:
    """`tensor` stays within a machine. `context` comes last, and as small as it can be."""
    local = min(count, estimate.hardware.local_processes or count)
    for context in _divisors(count):
        rest = count // context
        yield (whole := MeshSizes(ddp=rest, context=context))
        sharded = MeshSizes(fsdp=rest, context=context)
        by_expert = [replace(mesh, expert=_most_experts(estimate, rest)) for mesh in (whole, sharded)]
        yield from [*by_expert, sharded] if _sends_less_than_it_gathers(estimate, sharded) else [sharded, *by_expert]
        tensor = math.gcd(rest, local)
        yield MeshSizes(fsdp=rest // tensor, tensor=tensor, context=context)


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _most_experts(estimate: Estimator, data: int) -> int:
    counts = [layer.experts.count for layer in estimate.model.layers if layer.experts]
    return math.gcd(data, *counts) if counts else 1


def _sends_less_than_it_gathers(estimate: Estimator, mesh: MeshSizes) -> bool:
    """Whether a pass's tokens, sent to their experts and back, are fewer values than the experts' weights."""
    route = Route("padding_free", share_prefixes=True, micro_batch_tokens=_TYPICAL_PASS)
    tokens = replace(estimate, mesh=mesh).pass_tokens(route) / mesh.context
    return any(
        2 * tokens * x.chosen * x.inputs < x.parameters for layer in estimate.model.layers if (x := layer.experts)
    )


def _stays(route: Route) -> bool:
    """Sharding the weights costs less than offloading them."""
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
    mesh = _mesh_of(sizes)
    return mesh.processes * (1 if "ddp" in sizes else mesh.expert // math.gcd(mesh.expert, mesh.fsdp))


def _mesh_of(sizes: dict[Axis, int]) -> MeshSizes:
    return MeshSizes(**{str(axis): size for axis, size in sizes.items()})


def _problem(mesh: MeshSizes, estimate: Estimator) -> str | None:
    recipe, model = estimate.recipe, estimate.model
    optimizer, is_quantized = recipe.train.optimizer, recipe.model.quantize or model.is_quantized or model.stored_bits
    counts = {layer.experts.count for layer in model.layers if layer.experts}
    mixers = sorted({layer.mixer for layer in model.layers if not layer.takes_flat_rows})
    obstacles: dict[str, object] = {}
    if mesh.shares_passes:
        obstacles["cannot be replayed as graphs"] = recipe.engine.cuda_graphs is True
    if mesh.is_sharded:
        obstacles |= {
            "cannot shard quantized weights": is_quantized,
            f"cannot shard the state of `{optimizer}`": not recipe.lora and optimizer not in ELEMENTWISE_OPTIMIZERS,
            "finds no list of layers in this model": not model.layers,
            "cannot shard weights that are offloaded": recipe.engine.offload in ("weights", "all"),
        }
    if mesh.tensor > 1:
        obstacles |= {
            "cannot split DoRA's norms": recipe.lora and recipe.lora.dora,
            "splits plain linear layers, and this model has other kinds": not all(
                layer.has_only_linears for layer in model.layers
            ),
        }
    if mesh.expert > 1:
        obstacles |= {
            "needs routed experts, and ft finds none in this model": not counts,
            f"cannot deal {max(counts, default=0)} experts out to {mesh.expert} processes": any(
                count % mesh.expert for count in counts
            ),
        }
    if mesh.context > 1:
        flat_problem = model.tower and model.tower.flat_problem
        obstacles |= {
            "needs flat rows, and `engine.packing` is `padded`": recipe.engine.packing == "padded",
            f"needs flat rows, which the model's {next(iter(mixers), '')} layers cannot take": mixers,
            f"needs a flat row, which {flat_problem}": flat_problem,
            "cannot follow rotary frequencies that change with a row's length": model.rope_switches_above
            and estimate.data.longest_row > model.rope_switches_above,
        }
    return first_problem(obstacles)
