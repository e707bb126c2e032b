"""The changes to a recipe that save memory, of which a refusal offers those that are enough."""

from collections.abc import Iterator
from dataclasses import replace

from ft.engine.core.mesh import MeshSizes
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.mesh_rules import mesh_problem


def leaner_recipes(estimate: Estimator) -> Iterator[tuple[str, Estimator]]:
    """Yields each change in words, with the estimate for the changed recipe."""
    recipe, device = estimate.recipe, estimate.hardware.device

    def changed(**blocks: dict[str, object]) -> Estimator:
        update = {name: getattr(recipe, name).model_copy(update=keys) for name, keys in blocks.items()}
        return replace(estimate, recipe=recipe.model_copy(update=update))

    keys = "recompute", "offload", "micro_batch_tokens", *["cuda_graphs"] * (recipe.engine.cuda_graphs is True)
    if fixed := {key: "auto" for key in keys if getattr(recipe.engine, key) != "auto"}:
        yield " and ".join(f"`engine.{key}: auto`" for key in fixed), changed(engine=dict(fixed))
    install = "" if "bitsandbytes" in estimate.hardware.installed else ", with bitsandbytes installed"
    if not recipe.lora:
        lora = type(recipe).model_fields["lora"].default
        model = replace(estimate.model, adapter_parameters=estimate.model.parameters // 50)
        with_lora = recipe.model_copy(update={"lora": lora})
        yield "LoRA, in place of `lora: false`", replace(estimate, recipe=with_lora, model=model)
        if recipe.train.optimizer == "adamw" and not estimate.is_sharded and device != "mps":
            yield f"`train.optimizer: adamw_8bit`{install}", changed(train={"optimizer": "adamw_8bit"})
    elif recipe.model.quantize != "4bit" and not (estimate.mesh.splits_layers or estimate.model.is_quantized):
        yield f"`model.quantize: 4bit`{install}", changed(model={"quantize": "4bit"})
    sharded = estimate.on(MeshSizes(fsdp=estimate.mesh.processes))
    if estimate.mesh != sharded.mesh and recipe.engine.parallel != "auto" and not mesh_problem(sharded):
        yield "`engine.parallel: fsdp`", sharded
    if estimate.dtype == "float32" and (device != "cuda" or estimate.hardware.fast_bf16):
        yield "`model.dtype: bfloat16`", replace(estimate, dtype="bfloat16")
