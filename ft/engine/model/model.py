"""A loaded model, and the route that its forward passes take."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from ft.engine.attention import hook
from ft.engine.core.batch import Batch
from ft.engine.core.plan import PLAIN_ROUTE, Route
from ft.engine.core.sharding import full_tensor, local
from ft.engine.device.resident import release_old_place
from ft.engine.device.stash import Stash, stash_for
from ft.engine.model.base import decoder_layers
from ft.engine.model.codes import Decode
from ft.engine.model.experts import ExpertAdapters, experts_in
from ft.engine.model.families.lookup import linears_of
from ft.engine.model.flat import FlatWeights
from ft.engine.model.heads.head import Head
from ft.engine.model.heads.lookup import head_on
from ft.engine.model.joined import Blocks, JoinedBlocks
from ft.engine.model.joined_sharded import ShardedBlocks
from ft.engine.model.layers import Fused, mixer_forward, replaced_forward
from ft.engine.model.linear import is_lora_linear
from ft.engine.model.mixers import mixer_of
from ft.engine.model.modality import NO_TOWER, Tower
from ft.engine.model.parallelism import Parallelism
from ft.engine.model.recompute import recomputed_forward
from ft.engine.model.reference_scores import ReferenceScores
from ft.engine.model.row_adapters import RowAdapters
from ft.engine.model.streaming import WeightStream
from ft.kernels.dispatch import Implementation


def stop_tokens(network: Any) -> list[int]:
    stops = network.generation_config.eos_token_id
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


@dataclass(eq=False)
class Model:
    """A loaded model. `module` stays in evaluation mode, which turns off all dropout of the base model."""

    module: Any
    device: torch.device
    dtype: torch.dtype
    trained_tokens: list[str] = field(default_factory=list)
    has_own_embeddings: bool = False  # the adapter that the run starts from replaced those of the base
    route: Route = PLAIN_ROUTE
    parallelism: Parallelism = field(default_factory=Parallelism)
    flat: FlatWeights | None = None  # unless the trained weights are sharded
    replay: Callable[[Batch, torch.Tensor], torch.Tensor | None] | None = None  # the layers as CUDA graphs
    row_adapters: RowAdapters | None = None
    tower: Tower = NO_TOWER
    base_copy: Any = None  # other modules over the same frozen weights, for a teacher on this base
    scores: Callable[[Batch], torch.Tensor] | None = None  # stands in for `score`: see `shared_pass.py`
    joined: JoinedBlocks | None = None  # made for the first route that wants it, and kept
    stream: WeightStream | None = None  # if the frozen weights are not all on the device

    def __post_init__(self) -> None:
        self.module.eval()
        self._reference: list[torch.Tensor] = []
        self._flat_reference = torch.empty(0)
        self._idle_in_reference: list[Any] = []
        self._idle_weights: set[torch.Tensor] = set()
        self.is_reference = False
        self.reference_scores: ReferenceScores | None = None
        self.updates = 0  # optimizer steps since it was loaded
        self._expert_adapters: ExpertAdapters | None = None  # likewise

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.module, PeftModel)

    @property
    def network(self) -> Any:
        """The transformers model, with any adapter's layers inside it."""
        return self.module.get_base_model() if self.has_adapter else self.module

    @cached_property
    def head(self) -> Head:
        return head_on(self.network)

    @cached_property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    @cached_property
    def has_mixers(self) -> bool:
        """Whether it has convolutional or recurrent layers that ft can run over flat rows."""
        return any(map(mixer_of, self.network.modules()))

    @cached_property
    def has_scans(self) -> bool:
        return any(mixer.describe(x).heads for x in self.network.modules() if (mixer := mixer_of(x)))

    @cached_property
    def is_dense(self) -> bool:
        """Whether a pass does the same operations on the same weights, whatever its tokens are."""
        is_quantized = getattr(self.network, "is_quantized", False) or self._decoders
        return not (
            is_quantized or self.stream or self.parallelism.is_sharded or any(map(experts_in, self.network.modules()))
        )

    @cached_property
    def _decoders(self) -> list[Decode]:
        return [module for module in self.network.modules() if isinstance(module, Decode)]

    @property
    def joined_adapters(self) -> list[torch.Tensor]:
        """The adapters' matrices that ride in joined products, and so get a gradient in every pass."""
        return self.joined.adapters if self.joined else []

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(stop_tokens(self.network))

    def count_update(self, *unused: Any) -> None:
        """The optimizer's hook."""
        self.updates += 1

    def keep_reference(self, scores: ReferenceScores | None = None) -> None:
        """Snapshots the trainable weights as the reference. `scores` are those that a sweep's trials share."""
        self.reference_scores = scores
        if self.flat:
            self._flat_reference = self.flat.values.clone()
            self._reference = list(map(self.flat.views(self._flat_reference).__getitem__, self.trainable.values()))
        else:
            self._reference = [local(weight).clone() for weight in self.trainable.values()]
        adapted = (x for x in self.module.modules() if is_lora_linear(x) or experts_in(x) not in (None, x))
        layers = (layer for layer in adapted if not layer.lora_variant)
        self._idle_in_reference = [x for x in layers if not any(full_tensor(b).any() for b in x.lora_B.parameters())]
        self._idle_weights = {weight for layer in self._idle_in_reference for weight in layer.parameters()}

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Inside the block, the model is as `keep_reference` found it, with no gradient and no dropout."""
        scales = [layer.scaling for layer in self._idle_in_reference]
        adds_nothing = bool(self._idle_weights) and self._idle_weights.issuperset(self.joined_adapters)
        try:
            self.is_reference = True
            for layer in self._idle_in_reference:  # a new adapter adds exactly nothing, so its products are skipped
                layer.scaling = dict.fromkeys(layer.scaling, 0.0)
            with (
                self.parallelism.swapped_weights(list(self.trainable.values()), self._reference),
                self.joined.reading(None if adds_nothing else self._flat_reference) if self.joined else nullcontext(),
                self._expert_adapters.reading(self._flat_reference) if self._expert_adapters else nullcontext(),
                torch.no_grad(),
                self.adapter_dropout(active=False),
            ):
                yield
        finally:
            self.is_reference = False
            for layer, scale in zip(self._idle_in_reference, scales, strict=True):
                layer.scaling = scale

    def refresh(self) -> None:
        """Updates the products' copies of the trained weights. Call it after changing those."""
        if self.joined:
            self.joined.refresh(self.joined.flat.values)
        if self._expert_adapters:
            self._expert_adapters.refresh(self._expert_adapters.flat.values)

    def clear_gradients(self) -> None:
        if self.flat:
            self.flat.clear()
        else:
            self.module.zero_grad(set_to_none=True)

    def autocast(self) -> torch.autocast:
        is_narrow = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_narrow else None, enabled=is_narrow)

    @contextmanager
    def using(self, route: Route) -> Iterator[None]:
        """Run on `route` inside the block, backward passes included. Afterwards the model is as it was.

        Sizes, and how many layers are recomputed, may be changed inside the block with `resize`.
        """
        network, layers = self.network, decoder_layers(self.network)
        with ExitStack() as undo:
            undo.callback(setattr, self, "route", self.route)
            undo.callback(self._set_attention, network.config.get_text_config()._attn_implementation)
            self.route = route
            if self.stream:
                undo.callback(setattr, self.stream, "prefetches", self.stream.prefetches)
                self.stream.prefetches = route.streams_weights or route.gathers_ahead
            changing = self._route_of_layers, self._stash_in_use
            self._set_attention(route.attention if route.packing == "padded" else hook.register())
            forward_for: Callable[[nn.Module], Any] = mixer_forward
            if route.kernels != "off":
                joined = self._join(route.kernels) if route.joined else None
                if self.flat and not self._expert_adapters:
                    self._expert_adapters = ExpertAdapters(network, self.flat, self.dtype)
                self.refresh()
                fused = Fused(route.kernels, *changing, self.has_dropout, joined, self._expert_adapters)
                forward_for = partial(fused.forward_for, last_layer=layers[-1] if layers else None)
                for decode in self._decoders:
                    undo.callback(setattr, decode, "implementation", decode.implementation)
                    decode.implementation = route.kernels
            for module in network.modules():
                if forward := forward_for(module):
                    undo.enter_context(replaced_forward(module, forward))
            for index, layer in enumerate(layers):
                undo.enter_context(self.parallelism.repeatable(layer))
                forward = recomputed_forward(layer, index, *changing, self.has_dropout)
                undo.enter_context(replaced_forward(layer, forward))
            yield

    def resize(self, route: Route) -> None:
        """Takes a route with other sizes or picks, inside `using`. Any graphs were for the old one, and are dropped."""
        self.route = route
        self.replay = None

    def settle_on(self, route: Route) -> None:
        """Runs on `route` from now on."""
        self._settled = ExitStack()
        self._settled.enter_context(self.using(route))

    def _join(self, implementation: Implementation) -> Blocks:
        layers = {block: found for block in self.network.modules() if (found := linears_of(block))}
        if not self.flat and (sharded := ShardedBlocks(layers, self.dtype, implementation)).blocks:
            return sharded
        if self.flat and not self.joined:
            with self.adapter_dropout():  # so that an adapter which has any is left as it is
                self.joined = JoinedBlocks(layers, self.flat, self.dtype, implementation, is_streamed=bool(self.stream))
            # Experts are most of their model, and stay in its files.
            if self.device.type == "cpu" and not (self.stream or any(map(experts_in, self.network.modules()))):
                self._release_mapped_files({layer for out, back in layers.values() for layer in (*out, back)})
        if not (self.joined and self.joined.blocks):
            raise NotImplementedError("it has no plain attention or MLP layers of a known family")
        self.joined.implementation = implementation
        return self.joined

    def _release_mapped_files(self, joined: set[nn.Module]) -> None:
        """Copies the frozen weights that were not joined, so that the mapped model files can be released."""
        moved = {weight for layer in joined for weight in layer.parameters() if weight.ndim > 1}
        for weight in self.module.parameters():
            if weight not in moved and not weight.requires_grad and weight.is_floating_point():
                weight.data = weight.data.clone()
                release_old_place(weight.nbytes)

    def _route_of_layers(self) -> Route:
        """Processes that exchange tokens for their experts would cut rows into different numbers of chunks."""
        return replace(self.route, mlp_tokens=None) if self.parallelism.sizes.expert > 1 else self.route

    def _stash_in_use(self) -> Stash | None:
        return self._stash if self.route.offloads_activations else None

    @cached_property
    def _stash(self) -> Stash:
        return stash_for(self.device)

    @contextmanager
    def adapter_dropout(self, *, active: bool = True) -> Iterator[None]:
        was_active = any(dropout.training for dropout in self._adapter_dropouts)
        for dropout in self._adapter_dropouts:
            dropout.train(active)
        try:
            yield
        finally:
            for dropout in self._adapter_dropouts:
                dropout.train(was_active)

    @property
    def has_dropout(self) -> bool:
        return bool(self._adapter_dropouts)

    @cached_property
    def _adapter_dropouts(self) -> list[nn.Module]:
        modules = self.module.named_modules()
        return [module for name, module in modules if "lora_dropout" in name and isinstance(module, nn.Dropout)]

    def _set_attention(self, name: str) -> None:
        network = self.network
        is_multimodal = network.config.get_text_config() is not network.config
        (network.get_decoder() if is_multimodal else network).set_attn_implementation(name)
