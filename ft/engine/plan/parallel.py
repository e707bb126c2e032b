"""How many processes train, and how they divide the work."""

from dataclasses import dataclass, replace

from ft.backends.hardware import NO_NCCL
from ft.engine.core.mesh import ONE_PROCESS, MeshSizes
from ft.engine.core.plan import Choice, Route
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.plan.reasons import ASKED, cannot, first_problem
from ft.errors import UserError
from ft.recipes.schema import Axis

_MODES_CHEAPEST_FIRST = {
    "ddp": "each process holds the whole model, and takes some of the rows",
    "fsdp": "each process holds a shard of the weights and the optimizer, and takes some of the rows",
    "tensor": "each process holds a part of every layer, and computes every row",
}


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
    mesh = MeshSizes(**{str(axis): size for axis, size in asked.items()})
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
    meshes = (_asked_mesh(name, count) for name in _MODES_CHEAPEST_FIRST)
    usable = [mesh for mesh in meshes if not _problem(mesh, estimate)]
    route = Route("padding_free", share_prefixes=True, micro_batch_tokens=2, attention="varlen", kernels="torch")
    planners = {mesh: MemoryPlanner(replace(estimate, mesh=mesh)) for mesh in usable}
    fitting = next((mesh for mesh in usable if planners[mesh].fastest_that_fits(route)), None)
    # If none fits, the refusal that follows speaks of the one that comes nearest.
    chosen = fitting or min(usable, key=lambda mesh: planners[mesh].least(route).peak)
    rejected_for = [f"{mesh} would not fit" for mesh in usable[: usable.index(chosen)]]
    return chosen, "; ".join([_MODES_CHEAPEST_FIRST[str(chosen)], *rejected_for])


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


def _problem(mesh: MeshSizes, estimate: Estimator) -> str | None:
    recipe, model, is_split = estimate.recipe, estimate.model, mesh.tensor > 1
    obstacles = {
        "is not available": str(mesh) not in _MODES_CHEAPEST_FIRST,
        "cannot shard quantized weights": recipe.model.quantize or model.is_quantized,
        f"cannot shard the state of `{recipe.train.optimizer}`": recipe.train.optimizer not in ("adamw", "sgd"),
        "finds no list of layers in this model": not model.layers,
        "cannot be replayed as graphs": recipe.engine.cuda_graphs is True,
        "cannot split DoRA's norms": is_split and recipe.lora and recipe.lora.dora,
        "splits plain linear layers, and this model has other kinds": is_split
        and not all(layer.has_only_linears for layer in model.layers),
    }
    return first_problem(obstacles) if mesh.shares_passes else None
