"""How much of a model one process of a mesh holds."""

from dataclasses import dataclass

from ft.backends.hardware import Hardware
from ft.engine.core.facts import ModelFacts
from ft.engine.core.mesh import MeshSizes
from ft.recipes.schema import Recipe
from ft.recipes.units import size_in_bytes

ELEMENTWISE_OPTIMIZERS = ("adamw", "sgd")  # these can update a shard by itself
_TRAINED_BYTES = 16  # a weight, its gradient and AdamW's state
_LARGE_ADAPTER = 0.2  # of a device's memory


@dataclass(frozen=True)
class Shares:
    recipe: Recipe
    hardware: Hardware
    model: ModelFacts
    mesh: MeshSizes

    @property
    def shards_trained(self) -> bool:
        """Whether the trained weights are split. An adapter stays whole, unless it is large and `fsdp` can shard it."""
        recipe = self.recipe
        if not recipe.lora:
            return self.mesh.is_sharded
        memory = size_in_bytes(recipe.engine.memory_limit) or self.hardware.total_memory
        is_large = _TRAINED_BYTES * self.model.adapter_parameters > _LARGE_ADAPTER * memory
        needs_bytes = self.is_packed or recipe.engine.offload in ("weights", "all")
        return is_large and self.mesh.fsdp > 1 and recipe.train.optimizer in ELEMENTWISE_OPTIMIZERS and not needs_bytes

    @property
    def is_packed(self) -> bool:
        return bool(self.recipe.model.quantize or self.model.stored_bits or self.model.is_quantized)

    @property
    def gathers_frozen(self) -> bool:
        """Whether `fsdp` shards only the layers' frozen weights, as bytes. Else it shards all, through FSDP2."""
        return self.mesh.fsdp > 1 and self.mesh.tensor == 1 and not self.shards_trained

    @property
    def can_offload_weights(self) -> bool:
        """Without an adapter, that is the optimizer's state."""
        return not (self.recipe.lora and self.mesh.is_sharded) or (self.gathers_frozen and self.mesh.expert == 1)

    @property
    def weights(self) -> float:
        """Into how many parts the model's weights are cut, on average. With `gathers_frozen`, those of its layers."""
        mesh, total = self.mesh, self.model.parameters
        total -= self.model.embedding_parameters * self.gathers_frozen
        experts = sum(layer.experts.parameters for layer in self.model.layers if layer.experts)
        expert_parts = mesh.shards if mesh.expert == 1 else mesh.processes if mesh.fsdp > 1 else mesh.expert
        return total / ((total - experts) / (mesh.shards * mesh.tensor) + experts / expert_parts)

    @property
    def trained(self) -> float:
        """The same for the trained weights."""
        if not self.shards_trained:
            return 1
        return self.mesh.shards if self.recipe.lora else self.weights

    @property
    def gathered_layer(self) -> float:
        """The weights that are at hand while a layer runs."""
        model = self.model
        return model.layer_parameters * (
            model.dense_share / self.mesh.tensor + (1 - model.dense_share) / self.mesh.expert
        )
