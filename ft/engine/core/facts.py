"""What planning needs to know of the model and the data."""

from dataclasses import dataclass

DECODED_AHEAD_BYTES = 128 << 20  # of attachments that wait for the tower
RECENT_FEATURE_BYTES = 32 << 20
STASH_BLOCK_BYTES = 32 << 20  # of the pinned memory that activations wait in


@dataclass(frozen=True)
class ExpertFacts:
    count: int
    chosen: int  # by each token
    inputs: int
    wide: int  # the first product's output, which is gate and up together
    inner: int

    @property
    def parameters(self) -> int:
        return self.count * self.inputs * (self.wide + self.inner)


@dataclass(frozen=True)
class RecurrenceFacts:
    """A convolution, and the scan after it if there are `heads`."""

    kept: int  # the values of one token that the backward pass needs
    window: int  # the values that the convolution reads for one token
    heads: int = 0
    key_size: int = 0
    value_size: int = 0
    has_delta_rule: bool = False

    @property
    def state(self) -> int:
        return self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class LayerFacts:
    intermediate: int  # the MLP width that one token goes through, over all of its experts
    head_size: int
    key_size: int  # one token's keys, over all heads
    query_size: int
    mixer: str = "attention"  # or `none`, or transformers' name for what else mixes tokens, such as `conv`
    sliding_window: bool = False
    softcap: bool = False
    sinks: bool = False  # each head has a learned score that takes weight and has no value
    value_head_size: int = 0  # if it is not `head_size`, as in latent attention
    norms_heads: bool = False
    has_only_linears: bool = True  # each of its matrices but those of routed experts belongs to a plain `nn.Linear`
    has_known_blocks: bool = True  # an attention or MLP whose products can be joined
    is_fused_whole: bool = True
    experts: ExpertFacts | None = None
    recurrence: RecurrenceFacts | None = None
    window: int = 0  # the keys that a query sees at most, under `sliding_window`

    @property
    def has_attention(self) -> bool:
        return self.mixer == "attention"

    @property
    def takes_flat_rows(self) -> bool:
        return self.mixer in ("attention", "none") or self.recurrence is not None

    @property
    def value_size(self) -> int:
        """One token's values, over all heads."""
        return self.key_size // self.head_size * (self.value_head_size or self.head_size)


@dataclass(frozen=True)
class TowerFacts:
    """The parts that read attachments, in a run that has some."""

    parameters: int
    trained: int  # of those, without an adapter
    layers: int
    hidden: int
    intermediate: int
    patch_values: int  # the inputs that make one of the tower's tokens
    keeps_activations: bool  # for the backward pass of its own layers
    flat_problem: str | None  # why its features cannot go into a flat row

    def pass_bytes(self, values: int, width: int) -> float:
        """What one input of so many values needs on its way through, with `width` bytes to a number."""
        layer = width * (8 * self.hidden + 3 * self.intermediate)
        each = layer * (1 + self.layers * self.keeps_activations) + width * self.hidden * self.layers / 2
        return values / self.patch_values * each + 8 * values


@dataclass(frozen=True)
class ModelFacts:
    parameters: int
    layers: tuple[LayerFacts, ...]
    hidden: int
    vocabulary: int
    embedding_parameters: int  # with the head's, unless the two are tied, and with the tower's
    adapter_parameters: int = 0
    frozen_parameters: int = 0  # of the text model, where it has no adapter
    stored_width: int = 2  # bytes per weight in the model's files
    rope_switches_above: int | None = None
    has_router: bool = False
    is_quantized: bool = False
    stored_bits: float | None = None  # of a weight that the checkpoint holds quantized, with its scales
    unquantized_share: float = 0.0  # of the weights in the layers: those that quantizing leaves as they are
    overflows_in_float16: bool = False
    tower: TowerFacts | None = None
    largest_layer: int = 0  # its weights; 0 if the layers are taken to be alike
    streaming_problem: str | None = None  # why its frozen weights cannot pass through the device a layer at a time

    @property
    def widest_layer(self) -> LayerFacts:
        usual = LayerFacts(4 * self.hidden, 64, self.hidden, self.hidden, is_fused_whole=False)  # if none was found
        return max(self.layers, key=lambda x: (x.has_attention, x.head_size, x.intermediate), default=usual)

    @property
    def layer_parameters(self) -> float:
        """The weights of the largest layer."""
        return self.largest_layer or (self.parameters - self.embedding_parameters) / max(1, len(self.layers))

    @property
    def largest_table(self) -> int:
        """About the most weights outside the layers that are read together."""
        table = min(self.vocabulary * self.hidden, self.embedding_parameters)
        return max(table, self.embedding_parameters - table)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def has_scans(self) -> bool:
        return any(layer.recurrence and layer.recurrence.heads for layer in self.layers)

    @property
    def dense_share(self) -> float:
        """The share of the layers' weights that are not routed experts."""
        experts = sum(layer.experts.parameters for layer in self.layers if layer.experts)
        return 1 - experts / max(1, self.parameters - self.embedding_parameters)

    @property
    def active_share(self) -> float:
        """The share of the layers' weights that one token goes through."""
        idle = sum(x.parameters * (1 - x.chosen / x.count) for layer in self.layers if (x := layer.experts))
        return 1 - idle / max(1, self.parameters - self.embedding_parameters)

    def sampler_bytes(self, length: int, width: int) -> int:
        """What the sampler keeps for one row: keys and values of `width` bytes, and recurrent states in float32."""
        cached = sum(layer.key_size + layer.value_size for layer in self.layers if layer.has_attention)
        return length * width * cached + 4 * sum(x.state + x.window for layer in self.layers if (x := layer.recurrence))

    @property
    def is_worth_compiling(self) -> bool:
        """Whether the C kernels save more than the seconds that they take to compile."""
        return self.parameters - self.embedding_parameters >= 2_000_000


@dataclass(frozen=True)
class FrozenFacts:
    """A teacher or a reward model, of which each process holds the whole."""

    model: ModelFacts
    quantize: str | None = None
    is_shared: bool = False  # it has the trained model's base, unless that is sharded


@dataclass(frozen=True)
class DataFacts:
    """The data's sizes, in tokens."""

    longest_row: int  # what must go through the model together, which for DPO is both sides
    largest_step: int | None = None  # what a step computes, judged by the first ones. None: more than any micro-batch
    is_whole_run: bool = False  # those first steps are all that the run has
    largest_attachment: int = 0  # the values that enter the tower
    largest_attachment_tokens: int = 1
    run_tokens: int | None = None  # about what all steps compute together
    shared_prefix: int = 0  # of the prefixes that rows of the first steps share, the one that saves the most
    largest_tree: int = 0  # that prefix with all that follows it in its step
