"""The levels of `engine.offload`, and which of them a run can have."""

from dataclasses import replace

from ft.engine.core.plan import Route
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.reasons import cannot, first_problem

_CHEAPEST_FIRST = ("none", "activations", "weights", "all")


def usable_levels(estimate: Estimator) -> list[str]:
    """The levels to choose from. One that the recipe names and that cannot work is refused."""
    asked = estimate.recipe.engine.offload
    if asked == "auto":
        return [level for level in _CHEAPEST_FIRST if not offload_problem(estimate, level)]
    if problem := offload_problem(estimate, asked):
        raise cannot("offload", asked, problem)
    return [asked]


def offload_problem(estimate: Estimator, level: str) -> str | None:
    if level == "none":
        return None
    recipe, model, device = estimate.recipe, estimate.model, estimate.hardware.device
    obstacles: dict[str, object] = {
        "has nowhere to go on MPS, which shares the host's memory": device == "mps",
        "needs Linux, and a cache folder on a disk": device == "cpu" and not estimate.hardware.free_disk,
        "finds no list of layers in this model": not model.layers,
        "cannot be replayed as graphs": recipe.engine.cuda_graphs is True,
    }
    if level != "weights":
        obstacles["needs every layer recomputed"] = recipe.engine.recompute not in ("auto", "all", len(model.layers))
    if level != "activations":
        obstacles["cannot move weights that are sharded in this way"] = not estimate.shares.can_offload_weights
        obstacles["would move the weights that vLLM reads"] = recipe.trl.use_vllm
        if recipe.lora:
            obstacles[str(model.streaming_problem)] = model.streaming_problem
        else:
            obstacles["can move only the state of `train.optimizer: adamw`"] = recipe.train.optimizer != "adamw"
    return first_problem(obstacles)


def at_level(route: Route, level: str, *, has_adapter: bool) -> Route:
    """Without an adapter no layer is frozen, so `weights` is the optimizer's state."""
    moves_weights = level in ("weights", "all")
    return replace(
        route,
        offloads_activations=level in ("activations", "all"),
        streams_weights=moves_weights and has_adapter,
        offloads_optimizer=moves_weights and not has_adapter,
    )


def level_of(route: Route) -> str:
    return _CHEAPEST_FIRST[route.offloads_activations + 2 * (route.streams_weights or route.offloads_optimizer)]


def describe_offload(route: Route, device: str) -> str:
    parts = {
        "each layer's input": route.offloads_activations,
        "its attention's output": route.keeps_attention,
        "the frozen weights": route.streams_weights,
        "the optimizer's state": route.offloads_optimizer,
    }
    moved = " and ".join(part for part, is_moved in parts.items() if is_moved)
    return f"the {'disk' if device == 'cpu' else 'host'} holds {moved}" if moved else "all fits on the device"
