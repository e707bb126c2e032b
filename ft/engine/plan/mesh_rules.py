"""What each axis of the mesh needs of the model and the recipe."""

from ft.engine.plan.estimate import Estimator
from ft.engine.plan.reasons import first_problem
from ft.engine.plan.shares import ELEMENTWISE_OPTIMIZERS


def mesh_problem(estimate: Estimator) -> str | None:
    """Why the estimate's mesh cannot run its job."""
    recipe, model, mesh, shares = estimate.recipe, estimate.model, estimate.mesh, estimate.shares
    optimizer = recipe.train.optimizer
    counts = {layer.experts.count for layer in model.layers if layer.experts}
    mixers = sorted({layer.mixer for layer in model.layers if not layer.takes_flat_rows})
    obstacles: dict[str, object] = {}
    if mesh.shares_passes:
        obstacles["cannot be replayed as graphs"] = recipe.engine.cuda_graphs is True
    if mesh.is_sharded:
        obstacles |= {
            "cannot split quantized weights, which only `fsdp` shards": shares.is_packed and mesh.splits_layers,
            f"moves quantized weights as bytes, and so {model.streaming_problem}": shares.is_packed
            and model.streaming_problem,
            f"cannot shard the state of `{optimizer}`": not recipe.lora and optimizer not in ELEMENTWISE_OPTIMIZERS,
            "finds no list of layers in this model": not model.layers,
            "cannot offload the weights that it splits": recipe.engine.offload in ("weights", "all")
            and not shares.can_offload_weights,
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
