"""How much memory one process needs at its peak, by counting what each part of a step keeps."""

from collections import Counter
from dataclasses import dataclass, replace

from ft.backends.attention import BACKENDS, KEPT_KEYS, TILE_QUERIES
from ft.backends.hardware import Hardware
from ft.backends.kernels import KERNELS, SCAN_CHUNK
from ft.engine.core.facts import (
    DECODED_AHEAD_BYTES,
    RECENT_FEATURE_BYTES,
    STASH_BLOCK_BYTES,
    DataFacts,
    FrozenFacts,
    LayerFacts,
    ModelFacts,
)
from ft.engine.core.mesh import ONE_PROCESS, MeshSizes, key_repeats
from ft.engine.core.plan import Memory, Route
from ft.engine.data.sizes import packed_size
from ft.engine.plan.shares import Shares
from ft.recipes.schema import Lora, Recipe, method_of, needs_reference

_QUANTIZED_BYTES = {"4bit": 0.52, "8bit": 1.01}  # with their scales
POLORA_GROUP_VALUES = 1 << 24  # of the adapter, which PoLoRA works on at once
OPTIMIZER_BYTES = {"adamw": 8, "polora": 8, "adamw_8bit": 2.1, "adafactor": 0.1, "sgd": 0}
_LATER_IMPORTS = 150e6  # TRL's trainer, and the buffers of the matrix libraries
_LOADER_HOLES = 120e6  # what loading leaves on a CPU. Elsewhere the allowance for holes among activations covers it
_GPU_WORKSPACE = 400e6
_GRAPHS = 400e6  # some dozens of them, and cuBLAS's workspace for the stream that they are captured on
# What an allocator holds for each byte of activations. glibc is asked to give its holes back when memory is tight.
# Sizes that change from pass to pass leave holes on a GPU too, but graphs reuse the memory of the largest,
# and tiles have one size.
_SLACK = {"cpu": 1.3, "tight cpu": 1.05, "cuda": 1.12, "graphs": 1.03, "tiles": 1.05, "mps": 1.2}
_STREAMED_HEAD_BYTES = 30e6
_STATES_AT_THE_HEAD = 6  # hidden states of every token around the last norm and the head, with their gradients
_PADDED_RANK = 16  # on a GPU, a lower one has as many spare columns
_LARGEST_MATRIX = 2 / 3  # of a layer: gate and up
_VISIT_BYTES = 12 / 64**2  # for each pair of tokens: Triton's attention lists the blocks that meet
_BUSIEST_EXPERTS = 1.5  # times a fair share of the tokens go to one process
_CHUNKS_FOR_A_FULL_ONE = 4  # a scan's chunks end with their segments; this allows for segments of 16 tokens


def frozen_width(model: ModelFacts, quantize: str | None, width: int) -> float:
    """The mean bytes of a frozen weight in the layers, where an unquantized one has `width`."""
    packed = model.stored_bits / 8 if model.stored_bits else _QUANTIZED_BYTES.get(quantize or "", width)
    return packed + model.unquantized_share * (width - packed)


@dataclass(frozen=True)
class Estimator:
    recipe: Recipe
    hardware: Hardware
    model: ModelFacts
    data: DataFacts
    dtype: str
    mesh: MeshSizes = ONE_PROCESS
    frozen: tuple[FrozenFacts, ...] = ()

    def __call__(self, route: Route) -> Memory:
        on_cpu = self.hardware.device == "cpu"
        allocator = "tight cpu" if on_cpu and route.mlp_tokens else "graphs" if route.graphs else self.hardware.device
        slack = _SLACK["tiles" if route.tiled else allocator]
        training, sampling = slack * self._activations(route), route.sampler_slots * self.slot_bytes
        # Only graphs keep the sampler's cache while the model trains.
        activations = training + sampling if self.hardware.device == "cuda" else max(training, sampling)
        weights = self._weights(route) + sum(self._frozen_weights(each, route) for each in self.frozen)
        optimizer = self._optimizer(route)
        other = self.hardware.resident + _LATER_IMPORTS if on_cpu else _GPU_WORKSPACE + route.graphs * _GRAPHS
        if on_cpu and route.tiled and not route.streams_weights:
            other += _LOADER_HOLES
        if self.model.tower:
            other += RECENT_FEATURE_BYTES + on_cpu * min(
                DECODED_AHEAD_BYTES, 4 * self.data.largest_attachment * self.recipe.train.batch_size
            )
        # The files stay mapped while they are converted or joined.
        is_copied = route.joined or self.stored_width != self.model.stored_width
        if on_cpu and self.is_sharded and self.shares.is_packed and not route.streams_weights:  # it is loaded whole
            loading = self.model.parameters * (self.stored_width + self.model.stored_width * is_copied)
            other += max(0, loading - weights - optimizer - activations)
        elif on_cpu and route.streams_weights and (self.shares.is_packed or not self.is_sharded):
            # Only one tensor is mapped at a time.
            mapped = self.model.largest_table * self.model.stored_width * (self._width != self.model.stored_width)
            other += max(0, mapped - optimizer - activations)
        elif on_cpu and is_copied and not self.model.stored_bits:
            other += max(0, self.model.parameters * self.model.stored_width / self._shards - optimizer - activations)
        return Memory(int(weights), int(optimizer), int(activations), int(other), int(self._offloaded(route)))

    def pass_tokens(self, route: Route) -> int:
        """The most tokens in one micro-batch."""
        step, budget = self.data.largest_step, max(route.micro_batch_tokens, route.tree_tokens)
        if step is None or route.packing == "padded":
            return max(budget, self.data.longest_row)
        share = step if self.mesh.data == 1 else 1.25 * step / self.mesh.data
        tokens = max(int(min(budget, share)), self.data.longest_row)
        return packed_size(tokens, route.micro_batch_tokens) if route.packing == "packed" else tokens

    def on(self, mesh: MeshSizes) -> "Estimator":
        """The estimate for a process of this mesh. A checkpoint is unpacked if its layers are to be split."""
        is_unpacked = mesh.splits_layers and self.model.stored_bits and not self.model.is_quantized
        model = replace(self.model, stored_bits=None, unquantized_share=0.0) if is_unpacked else self.model
        return replace(self, mesh=mesh, model=model)

    @property
    def slot_bytes(self) -> int:
        """The keys and values of one completion that is being sampled."""
        return self.model.sampler_bytes(self.data.longest_row, self._width)

    @property
    def is_sharded(self) -> bool:
        return self.mesh.is_sharded

    @property
    def _width(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def _residual(self) -> int:
        """The bytes of one token's hidden state."""
        return self.model.hidden * (self._width if self.recipe.lora else 4)

    @property
    def stored_width(self) -> float:
        return self._frozen_width(self.model, self.recipe.model.quantize) if self.recipe.lora else 4

    def _frozen_width(self, model: ModelFacts, quantize: str | None) -> float:
        return frozen_width(model, quantize, self._width)

    def _frozen_weights(self, frozen: FrozenFacts, route: Route) -> float:
        if frozen.is_shared and not (self.is_sharded or route.streams_weights):
            return 8 * self.model.adapter_parameters  # its own adapter, taken to be as large
        embeddings, width = frozen.model.embedding_parameters, self._frozen_width(frozen.model, frozen.quantize)
        if route.streams_weights and not frozen.model.streaming_problem:
            return self._streamed_weights(frozen.model, width)
        return (frozen.model.parameters - embeddings) * width + embeddings * self._width

    def _streamed_weights(self, model: ModelFacts, stored_width: float) -> float:
        """A GPU holds the embeddings and two layers. On a CPU, one layer and one table are resident at a time."""
        if self.hardware.device == "cpu":
            return model.layer_parameters * stored_width + model.largest_table * self._width
        return 2 * model.layer_parameters * stored_width + model.embedding_parameters * self._width

    @property
    def shares(self) -> Shares:
        return Shares(self.recipe, self.hardware, self.model, self.mesh)

    @property
    def _shards(self) -> float:
        return self.shares.weights

    @property
    def trained(self) -> int:
        frozen = tower.parameters - tower.trained if (tower := self.model.tower) else 0
        frozen += self.model.frozen_parameters
        return self.model.adapter_parameters if self.recipe.lora else self.model.parameters - frozen

    def _weights(self, route: Route) -> float:
        model = self.model
        in_layers = model.parameters - model.embedding_parameters
        own: float = 4 * (model.adapter_parameters + needs_reference(self.recipe) * self.trained)
        if route.joined:  # the adapter's copy with its spare columns, or the layers' copy in 16 bits
            is_mirrored = self._width < 4 and not self.is_sharded
            copies = 3 * model.adapter_parameters if self.recipe.lora else in_layers * is_mirrored
            if self.recipe.lora and self.hardware.device == "cuda":
                copies *= max(1, _PADDED_RANK // self.recipe.lora.r)
            own += self._width * copies * model.dense_share
        if route.kernels != "off" and not self.shares.shards_trained:  # the copy of the experts' adapters
            own += self._width * model.adapter_parameters * (1 - model.dense_share)
        return self._base_weights(route) + own / self.shares.trained + self._product_matrices(route)

    def _base_weights(self, route: Route) -> float:
        model, layer = self.model, self.shares.gathered_layer
        embedding_width = self._width if self.recipe.lora else 4
        layers = (model.parameters - model.embedding_parameters) * self.stored_width
        embeddings = model.embedding_parameters * embedding_width
        if self.shares.gathers_frozen:
            return embeddings + 2 * layer * self.stored_width + (0 if route.streams_weights else layers / self._shards)
        if route.streams_weights:
            return self._streamed_weights(model, self.stored_width)
        # FSDP2 holds the embeddings and two layers whole, with their gradients or the buffers that gather them.
        gathered = (embeddings / self.mesh.tensor + 2 * layer * embedding_width) * (1.5 if self.recipe.lora else 2)
        return (layers + embeddings) / self._shards + (gathered if self.mesh.fsdp > 1 else 0)

    def _product_matrices(self, route: Route) -> float:
        """The matrix that is unpacked or joined anew for each product, with what unpacking needs."""
        model, layer = self.model, self.shares.gathered_layer
        is_packed = self.recipe.model.quantize or model.stored_bits
        if is_packed and route.kernels != "triton":
            return 2 * layer * self._width
        is_joined_anew = route.joined and (route.streams_weights or self.mesh.fsdp > 1 or self.shares.shards_trained)
        share = 1 if is_packed else model.dense_share * is_joined_anew
        return share * _LARGEST_MATRIX * layer * self._width

    def _optimizer(self, route: Route) -> float:
        """The bytes of the gradients and of the optimizer's state."""
        if self.recipe.train.optimizer == "polora" and self.recipe.lora:
            return 4 * self.trained + self._polora_bytes(self.recipe.lora)
        state = 0 if route.offloads_optimizer else OPTIMIZER_BYTES[self.recipe.train.optimizer]
        return (4 + state) * self.trained / self.shares.trained

    def _offloaded(self, route: Route) -> float:
        """The bytes on a GPU's host, or on a CPU's disk."""
        offloaded = route.offloads_optimizer * OPTIMIZER_BYTES[self.recipe.train.optimizer] * self.trained
        offloaded /= self.shares.trained
        if route.offloads_activations:
            block = 1 if self.hardware.device == "cpu" else STASH_BLOCK_BYTES
            sizes = (size for layer in self.model.layers for size in self._stashed(layer, route))
            offloaded += sum(-(-size // block) * block for size in sizes)
        # A packed model waits there whole until it is sharded.
        is_shard = self.shares.gathers_frozen and not self.shares.is_packed
        if route.streams_weights and is_shard:
            offloaded += (self.model.parameters - self.model.embedding_parameters) * self.stored_width / self._shards
        for each in self.frozen if is_shard else (FrozenFacts(self.model, self.recipe.model.quantize), *self.frozen):
            if route.streams_weights and not each.model.streaming_problem:
                embeddings = each.model.embedding_parameters
                offloaded += (each.model.parameters - embeddings) * self._frozen_width(each.model, each.quantize)
                offloaded += embeddings * self._width * (self.hardware.device == "cpu")
        if self.hardware.device != "cpu" and self.is_sharded and self.shares.is_packed:
            return max(offloaded, self.model.parameters * self.stored_width)  # each process first loads it whole
        return offloaded

    def _own_tokens(self, route: Route) -> int:
        """This process's slice of a pass."""
        return -(-self.pass_tokens(route) // self.mesh.context)

    def _stashed(self, layer: LayerFacts, route: Route) -> list[int]:
        """The bytes of each tensor that a layer offloads."""
        by_token = [self._residual]
        if route.keeps_attention and layer.has_attention and layer.is_fused_whole:
            by_token += [self._width * layer.query_size, 4 * layer.query_size // layer.head_size]
        return [self._own_tokens(route) * size for size in by_token]

    def _polora_bytes(self, lora: Lora) -> float:
        """The momentum and the curvature, and up to three working copies of one group of pairs."""
        copies = 3 * min(self.trained, POLORA_GROUP_VALUES)
        state = 2 if lora.modules_to_save else 1 + 1 / lora.r  # AdamW steps those modules
        return 4 * (self.trained * state + copies)

    def _activations(self, route: Route) -> float:
        model, tokens = self.model, self._own_tokens(route)
        split = 1 if model.has_experts else self.mesh.tensor
        residual, head = self._residual, self._head_bytes(route, tokens) / split
        kept: float = tokens * residual * (route.recompute - route.tiled)
        if route.offloads_activations:  # a GPU fetches the next layer's ahead
            kept = tokens * residual * (not route.tiled)
            kept += sum(self._stashed(model.widest_layer, route)) * (self.hardware.device != "cpu")
        widest = model.widest_layer
        layers, at_the_head = {widest, *model.layers}, _STATES_AT_THE_HEAD * tokens * residual
        if route.tiled:
            in_layers = max(self._tiled_bytes(layer, route, tokens, split) for layer in layers)
            passing = max(in_layers - head, at_the_head)
        else:
            kept_layers = Counter(model.layers[route.recompute :] or [widest])
            in_layers = sum(count * self._layer_bytes(x, route, tokens, split) for x, count in kept_layers.items())
            backward = max(self._backward_bytes(layer, route, tokens) for layer in layers) / split
            if route.recompute == len(model.layers) and route.streams_weights:  # no layer is kept while the head runs
                passing = max(in_layers + backward + tokens * residual - head, at_the_head)
            else:  # the backward pass of one layer, and the hidden states around the head
                kept += in_layers
                passing = backward + at_the_head + tokens * 2 * self._width * widest.query_size
        passing += (route.attention == "triton") * _VISIT_BYTES * self.pass_tokens(route) ** 2
        if route.graphs:
            # Their memory is theirs alone: the head, and passes that need no gradient, cannot borrow from it.
            has_other_passes = method_of(self.recipe).runs_model_to_prepare or self.recipe.data.eval
            passing += 5 * tokens * residual + (passing if has_other_passes else 0)
        # A teacher's pass comes first, and leaves its last states. A reward model's is over before the step's.
        row = self.pass_tokens(route)  # which they do not split
        others = [row * self._width * (8 * x.model.hidden + 3 * x.model.widest_layer.intermediate) for x in self.frozen]
        left = sum(row * self._width * each.model.hidden for each in self.frozen)
        own, tower = kept + passing + left + head, self._tower_bytes(route, tokens)
        return max([own + tower if route.packing == "padded" else max(own, tower), *others])

    def _tiled_bytes(self, layer: LayerFacts, route: Route, tokens: int, split: int) -> float:
        """The peak of one layer's backward pass, with its input and the gradients of its input and output."""
        width, tile = self._width, min(tokens, route.mlp_tokens or tokens)
        dense = replace(layer, recurrence=None)
        in_a_tile = self._layer_bytes(dense, route, tile, split) + self._backward_bytes(dense, route, tile) / split
        if not layer.is_fused_whole:  # only its MLP is tiled
            rest = replace(layer, intermediate=0, experts=None) if layer.has_known_blocks else layer
            whole_row = (
                self._layer_bytes(rest, route, tokens, split) + self._backward_bytes(rest, route, tokens) / split
            )
            return whole_row + in_a_tile + tokens * (6 * self._residual + 2 * width * layer.query_size)
        if recurrence := layer.recurrence:
            scan = replace(layer, intermediate=0, experts=None)
            kept: float = tokens * width * recurrence.kept
            backward = self._backward_bytes(scan, route, tokens)
        else:
            projected = layer.query_size + layer.key_size + layer.value_size
            normed = layer.norms_heads * (layer.query_size + layer.key_size)
            # With attention's output and its gradient. The projections' gradient is made by head, and then joined.
            kept = tokens * width * (projected + normed + 2 * layer.query_size)
            kept += self._attention_bytes(layer, route, tokens)
            kept += self._exchanged_bytes(layer, tokens)
            backward = 2.0 * tokens * width * projected
        # No product's matrix exists during attention's backward pass.
        return (
            3 * tokens * self._residual
            + kept / split
            + max(in_a_tile, backward / split - self._product_matrices(route))
        )

    def _tower_bytes(self, route: Route, tokens: int) -> float:
        """In a flat row, attachments go through the tower one at a time, and while the layers keep nothing."""
        if not (tower := self.model.tower):
            return 0
        at_once = max(1, tokens // self.data.largest_attachment_tokens) if route.packing == "padded" else 1
        return at_once * tower.pass_bytes(self.data.largest_attachment, self._width)

    def _backward_bytes(self, layer: LayerFacts, route: Route, tokens: int) -> float:
        """What one layer's MLP, experts or scan needs for a moment, beyond what it kept."""
        at_once, width, lora = min(tokens, route.mlp_tokens or tokens), self._width, self.recipe.lora
        if self.mesh.expert > 1:
            at_once = int(_BUSIEST_EXPERTS * tokens)
        needed: float = 3 * width * layer.intermediate * at_once
        if experts := layer.experts:
            needed += 2 * width * experts.chosen * experts.inputs * at_once
            # The gradient of the experts or their adapter is made whole before it is added. In 16 bits they are cast.
            trained = self.trained / sum(bool(each.experts) for each in self.model.layers)
            needed += 6 * trained if lora else (4 + 2 * (width < 4)) * experts.parameters / self.mesh.expert
        if recurrence := layer.recurrence:
            vectors = 3 * recurrence.key_size + 5 * recurrence.value_size + 8 * SCAN_CHUNK
            states = 2 * recurrence.state / SCAN_CHUNK  # with their gradients
            by_head = recurrence.heads * (2 * recurrence.key_size + 3 * recurrence.value_size)
            scans = {
                "torch": 4 * (recurrence.heads * vectors + states),
                "triton": width * (by_head + _CHUNKS_FOR_A_FULL_ONE * states),
            }
            needed = max(needed, tokens * (scans.get(route.scan, 0) + width * recurrence.kept / 2))
        return needed

    def _layer_bytes(self, layer: LayerFacts, route: Route, tokens: int, split: int) -> float:
        """What one layer keeps for the backward pass."""
        model, lora, width = self.model, self.recipe.lora, self._width
        hidden, inner = model.hidden, layer.intermediate
        queries, keys = (layer.query_size, layer.key_size) if layer.has_attention else (0, 0)
        whole = 2 * hidden * (width if lora else 4)
        parted = width * (2 * queries + 2 * keys + 2 * inner + layer.norms_heads * (queries + keys))
        if route.kernels == "off" or not layer.is_fused_whole:
            whole, parted = whole + 4 * 6 * hidden, parted + width * (queries + 2 * inner)
        if recurrence := layer.recurrence:  # the model's own scan keeps its intermediate results
            parted += width * recurrence.kept * (3 if route.packing == "padded" and recurrence.heads else 1)
        if experts := layer.experts:
            whole += width * hidden + 4 * 2 * experts.count
            parted += width * 2 * experts.chosen * experts.inputs * (route.kernels == "off")
        if lora and not (lora.dropout or lora.dora or split > 1):
            whole += width * 7 * lora.r
        elif lora:  # PEFT's own layers keep their inputs in float32, and DoRA its outputs too
            copies = 1 + bool(lora.dropout)
            whole += 4 * 5 * hidden * copies
            parted += 4 * ((queries + inner) * copies + lora.dora * 2 * (queries + 2 * keys + 2 * hidden + 2 * inner))
        elif not (route.joined and layer.is_fused_whole):
            whole, parted = whole + width * hidden * (2 if width == 4 else 5), parted + width * inner
        copied_weights = 0.0
        if not lora and width < 4 and not route.joined:
            copied_weights = width * (model.parameters - model.embedding_parameters) / max(1, len(model.layers))
        elif lora and experts and route.kernels == "off":  # PEFT adds the adapter to a copy of all experts
            copied_weights = width * experts.parameters
        attention = self._attention_bytes(layer, route, tokens) if layer.has_attention else 0
        attention += self._exchanged_bytes(layer, tokens)
        return tokens * whole + (tokens * parted + attention + copied_weights) / split

    def _exchanged_bytes(self, layer: LayerFacts, tokens: int) -> float:
        """What a layer keeps beyond that, because tokens go to other processes."""
        by_token, context = 0.0, self.mesh.context
        if context > 1 and layer.has_attention:  # its output by head and by token, and repeated or empty heads
            heads, keys = layer.query_size // layer.head_size, layer.key_size // layer.head_size
            repeats = key_repeats(heads, keys, context)
            growth = -(-keys * repeats // context) * context / (keys * repeats)
            by_token += (2 * growth - 1) * layer.query_size + (growth * repeats - 1) * 2 * layer.key_size
        if self.mesh.expert > 1 and (experts := layer.experts):  # a row for each choice
            by_token += experts.chosen * (_BUSIEST_EXPERTS * (experts.inputs + experts.wide) - experts.wide)
        return tokens * self._width * by_token

    def _attention_bytes(self, layer: LayerFacts, route: Route, tokens: int) -> float:
        heads, longest = layer.query_size / layer.head_size, self.data.longest_row
        keeps_scores = layer.softcap and route.attention == "sdpa" and self.hardware.device != "cpu"
        if route.attention == "eager" or keeps_scores:
            return 3 * 4 * heads * tokens * longest
        backends = {route.attention, *(pick["backend"] for pick in route.picks.values())}
        if route.packing == "padded" or not any(BACKENDS[name].repeats_keys for name in backends):
            return 0
        if self.hardware.device != "cpu":  # keys and values, repeated for each head
            return 2 * self._width * layer.query_size * tokens
        early = min(longest, KEPT_KEYS)
        return 4 * heads * tokens * (early / longest) * (early + TILE_QUERIES) / 2

    def _head_bytes(self, route: Route, tokens: int) -> float:
        model, lora, kernels = self.model, self.recipe.lora, KERNELS[route.kernels]
        method = method_of(self.recipe)
        if not method.writes_text:
            return 0
        if not route.chunked_head:
            return 3 * 4 * tokens * model.vocabulary
        has_teacher = method.has_teacher or self.recipe.train.retain
        is_streamed = kernels.streams_head and self.recipe.grpo.top_p == 1 and not has_teacher
        if lora and self.hardware.device == "cpu" and is_streamed:
            return _STREAMED_HEAD_BYTES
        per_logit = kernels.logit_bytes[self._width < 4]
        if has_teacher:  # its logits too; on a GPU the twin has several more of that size
            per_logit += self._width + 20 * (route.kernels != "triton" and self.hardware.device != "cpu")
        gradient = 0 if lora else 4 * model.vocabulary * model.hidden  # made whole before it is added
        return per_logit * min(tokens, route.head_tokens) * model.vocabulary + gradient
