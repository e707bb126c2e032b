"""Which trials share their passes: those whose steps are so small that one alone would leave the device idle."""

from collections.abc import Mapping
from dataclasses import replace

from ft.engine.core.plan import Route
from ft.engine.plan.memory import MemoryPlanner
from ft.engine.store.cache import digest
from ft.engine.train.job import Job
from ft.engine.train.load import can_share_base
from ft.recipes.schema import method_of

_SMALL_STEP = 1 / 4  # of a micro-batch, which is where the device's products stop getting faster
_MOST_RANKS = 256  # every token pays for every adapter's columns


def side_by_side(jobs: Mapping[int, Job]) -> list[list[int]]:
    """Splits the trials into groups. Those on one base follow each other, so that it is loaded once."""
    groups: dict[str, list[list[int]]] = {}
    for trial, job in jobs.items():
        on_this_base = groups.setdefault(digest(job.weights_key), [])
        fitting = (group for group in on_this_base if _can_share([*(jobs[each] for each in group), job]))
        if group := next(fitting, None):
            group.append(trial)
        else:
            on_this_base.append([trial])
    return [group for each in groups.values() for group in each]


def takes_shared_passes(route: Route) -> bool:
    is_tight = route.recompute or route.mlp_tokens or route.streams_weights
    return route.joined and route.packing != "padded" and not (is_tight or route.apart_above)


def _can_share(jobs: list[Job]) -> bool:
    first, route = jobs[0], jobs[0].provisional_plan.route
    if not all(_is_small(job) and job.recipe.engine == first.recipe.engine for job in jobs):
        return False
    if any(job.base.new_token_ids != first.base.new_token_ids for job in jobs):
        return False
    ranks, tokens = sum(job.recipe.lora.r for job in jobs if job.recipe.lora), sum(map(_step_tokens, jobs))
    if ranks > _MOST_RANKS or tokens > route.micro_batch_tokens or not first.recipe.lora:
        return False
    estimate, adapters = first.planner.memory.estimate, sum(job.planner.model.adapter_parameters for job in jobs)
    together = replace(
        estimate,
        recipe=first.recipe.model_copy(update={"lora": first.recipe.lora.model_copy(update={"r": ranks})}),
        model=replace(estimate.model, adapter_parameters=adapters),
        data=replace(estimate.data, largest_step=tokens, longest_row=max(x.planner.data.longest_row for x in jobs)),
    )
    return MemoryPlanner(together).fits(replace(route, graphs=False))


def _is_small(job: Job) -> bool:
    recipe, method, route = job.recipe, method_of(job.recipe), job.provisional_plan.route
    has_own_passes = method.generates or method.has_teacher or not method.writes_text
    has_own_passes |= bool(recipe.train.router_loss or recipe.train.retain)
    if has_own_passes or job.base.media or recipe.engine.cuda_graphs is True or not can_share_base(job):
        return False
    is_alone = job.planner.mesh.processes == 1
    return is_alone and takes_shared_passes(route) and _step_tokens(job) <= _SMALL_STEP * route.micro_batch_tokens


def _step_tokens(job: Job) -> int:
    return job.planner.data.largest_step or job.provisional_plan.route.micro_batch_tokens
