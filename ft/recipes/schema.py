"""The recipe: every key, with its type, default and meaning."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ft.backends.attention import SELECTABLE
from ft.backends.kernels import KERNELS
from ft.recipes.block import Auto, Block, Count, Name, NotNegative, Positive, Share
from ft.recipes.methods import METHODS, Distill, Grpo, MethodBlocks, MethodSpec

if TYPE_CHECKING:
    Method = str
    Attention = str
    Kernels = str
else:
    Method, Attention, Kernels = Literal[*METHODS], Literal["auto", *SELECTABLE], Literal["auto", *KERNELS]
Tracker = Literal["tensorboard", "wandb", "mlflow", "trackio", "swanlab", "comet_ml", "clearml", "dvclive"]
Role = Literal[
    "messages", "tools", "system", "history", "prompt", "completion", "text", "chosen", "rejected", "label", "images"
]  # fmt: skip
TrainOn = Literal["assistant", "last_turn", "with_history", "all"]
Axis = Literal["ddp", "fsdp", "tensor", "context", "expert"]

POLORA_STEP = 150  # the spectral norm by which PoLoRA changes a layer, in learning rates
# The key that a bare string stands for, by block.
BARE_STRING = {"model": "name", "data": "train"}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[list[Name], BeforeValidator(_listed)]
Roles = dict[Role, Name | Annotated[list[Name], Field(min_length=1)]]
Indices = Annotated[list[int], Field(min_length=1), BeforeValidator(lambda x: [x] if isinstance(x, int) else x)]


class Model(Block):
    """The model to start from. A bare string stands for `name`."""

    name: Name
    """A Hub name, a model folder, or an ft run folder. A LoRA run means its base plus `lora.start_from`."""
    revision: Name | None = None
    """A branch, tag or commit on the Hub."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type that the layers compute in; `auto` is the fastest safe one here. Trained weights are always float32."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Store the frozen weights in fewer bits (QLoRA). Needs LoRA and the `quantize` extra."""
    chat_template: Name | None = None
    """A `.jinja` file, or the built-in `chatml`. `null` is the model's own."""
    template_args: dict[str, Any] = {}
    """Handed to the chat template, such as `{enable_thinking: false}`."""
    max_image_pixels: Count | None = None
    """The most pixels that a [picture](pictures.md) is scaled to. `null` is the processor's own setting."""
    add_tokens: Names = []
    """New tokens. Their embeddings are trained and saved."""
    add_special_tokens: Names = []
    """The same, marked as special, so that decoding can leave them out."""
    special_tokens: dict[Literal["bos_token", "eos_token", "pad_token", "unk_token"], Name] = {}
    """Gives one of the tokenizer's roles to another token, such as `{eos_token: <|im_end|>}`. A new one is added."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


class Source(Block):
    """One entry of a list under `data.train` or `data.eval`. A bare string stands for `path`."""

    path: Name
    """A file, glob, folder or Hub data set."""
    columns: Roles | None = None
    """As `data.columns`, for this source alone."""
    system: str | None = None
    """As `data.system`, for this source alone."""
    chat: Auto | bool | None = None
    """As `data.chat`, for this source alone."""
    train_on: TrainOn | None = None
    """As `data.train_on`, for this source alone."""
    max_rows: Count | None = None
    """As `data.max_rows`, for this source alone."""
    weight: Positive = 1.0
    """How often an epoch holds each row: 2 is twice, and 0.25 is another quarter of the rows in each epoch."""
    split: Name | None = None
    """The split of a Hub data set or a folder, or a [slice](data.md#parts-of-a-source) of any source: `train[:90%]`."""
    sample: Count | Share | None = None
    """Take so many rows, or this share of them, at random: the same ones in every epoch and run."""
    subset: Name | None = None
    """The subset (configuration) of a Hub data set."""
    files: Annotated[Names, Field(min_length=1)] | None = None
    """Only these files of a Hub data set or a folder, by name or glob. They are all of its `split`."""
    revision: Name | None = None
    """A Hub data set's branch, tag or commit."""
    stream: bool = False
    """Download only a Hub data set's first rows: `max_rows` of them, or else as many as `train.max_steps` needs."""
    sheet: Name | None = None
    """The sheet of a workbook. `null` is the only one with known columns."""
    encoding: Name | None = None
    """The encoding of a text file, such as `cp1251`. `null` detects UTF-8, UTF-16, UTF-32 and Windows-1252."""


def _sources(value: Any) -> Any:
    if isinstance(value, str | dict | Source):
        value = [value]
    if isinstance(value, list):
        return [{"path": entry} if isinstance(entry, str) else entry for entry in value]
    return value


Sources = Annotated[list[Source], Field(min_length=1), BeforeValidator(_sources)]


class Data(Block):
    """The rows to learn from. A bare string stands for `train`."""

    train: Sources
    """A file, glob, folder or Hub data set, or a list of sources."""
    eval: Sources | Share | None = None
    """As `train`, or the share of `train` to [hold out](data.md#held-out-rows)."""
    group_by: Name | None = None
    """A column. Rows that agree in it are held out together, as those with equal prompts always are."""
    marked_rows: Literal["leave_out", "train"] = "leave_out"
    """What happens to rows that their file, folder or column [marks](data.md#rows-that-are-not-trained) as test,
    validation or not to be trained."""
    row_weights: Literal["error", "ignore"] = "error"
    """What happens if rows differ in a [`weight` or `margin`](data.md#marks), which ft does not follow."""
    documents: Literal["auto", "text_files"] = "auto"
    """Which [files](data.md#files) are documents. `text_files`: each .txt and .md file, even one that holds rows or
    lies beside files of rows, and no other file of a folder."""
    code_page: Name | None = None
    """The encoding of all text files that are not Unicode. `null` is Windows-1252, unless they look like another."""
    columns: Roles | None = None
    """From role to a column's name, or to `"text with {column}s"`. `null` detects them. A list of columns as
    `completion` makes the answer [one JSON object](extraction.md)."""
    system: str | None = None
    """The system prompt for rows that have none."""
    chat: Auto | bool = "auto"
    """Whether prompt and completion strings become chat turns. `auto`: if there is a chat template."""
    train_on: TrainOn = "assistant"
    """Which tokens are supervised: every assistant turn, the last one, those of a prompt's history too, or all."""
    control_tokens: Literal["auto", "note", "text", "error"] = "auto"
    """Whether a special token's spelling is that token or text. `auto`: in a message, one that ends or opens turns is
    text. `note`: each is the token. `text`: none is. `error`: a training row with one is refused."""
    choices: Literal["auto", "off"] | Annotated[list[Name], Field(min_length=2)] = "auto"
    """The [closed set](using.md#a-closed-set-of-answers) of answers. `auto`: those of the rows, if they are labels."""
    schema: Literal["auto", "off"] | Name = "auto"  # type: ignore[assignment]
    """A JSON Schema file that [every answer follows](extraction.md#the-schema). `auto`: one is inferred if every answer
    is a JSON object."""
    max_rows: Count | None = None
    """Read only the first so many rows of each source."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens per row. `null` is the model's context."""
    overflow: Literal["error", "drop", "truncate", "balance"] = "error"
    """What [happens](data.md#bad-and-long-rows) to a longer row. Plain text is split instead, and none is lost."""
    bad_rows: Literal["error", "skip"] = "error"
    """What happens to a row that cannot be read or has nothing to learn."""
    json_as_text: bool = False
    """Learn a prompt or answer that looks like messages or parts as its JSON text, for a model that writes such."""

    @property
    def names_schema(self) -> bool:
        return self.schema not in ("auto", "off")

    @field_validator("choices", "schema", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return "off" if value is False else value


class Lora(Block):
    """The adapter. `lora: false` trains every weight instead."""

    r: Count = 16
    """The rank."""
    alpha: Count | Positive = 32
    """The update is scaled by `alpha / r`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input. Its masks depend on how a step is split, so `engine` keys then change them."""
    targets: Literal["all-linear"] | Annotated[Names, Field(min_length=1)] = "all-linear"
    """[What to adapt](models.md#what-is-trained), by the end of a name or by a regular expression. `all-linear` has
    experts, but no head, router or vision tower."""
    exclude: Names = []
    """Modules to leave out, with all that is in them. They are named as `targets` are."""
    experts: bool = True
    """`false` leaves the routed experts' fused weights frozen, whatever `targets` says."""
    layers: Indices | None = None
    """Adapt only these decoder layers. The first is 0, and the last -1."""
    dora: bool = False
    """Also learn a magnitude for each output (DoRA)."""
    rslora: bool = False
    """Scale by `alpha / sqrt(r)` (rank-stabilised LoRA)."""
    modules_to_save: Names = []
    """Modules that are trained whole, beside the adapter."""
    train_tokens: Auto | Names = "auto"
    """Tokens whose embeddings are trained. `auto`: an end-of-turn token that the base never learned."""
    start_from: Name | None = None
    """A PEFT adapter folder or ft run folder to go on from. Every key above but `dropout` is then the adapter's own,
    and one that contradicts it is refused."""


class Train(Block):
    """What is learned."""

    epochs: Count | Positive = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Optimizer steps. Wins over `epochs`."""
    batch_size: Count = 8
    """Rows per optimizer step: pairs for DPO and reward models, prompts for GRPO."""
    batch_tokens: Count | None = None
    """Fill each step with whole rows up to this many tokens. Wins over `batch_size`."""
    learning_rate: NotNegative | None = None
    """The peak rate. `null` is [the rate that `ft init` writes](start.md#the-learning-rate) for the model and the
    method, or for a resumed run the one that it started with."""
    min_learning_rate: NotNegative = 0.0
    """The rate at which a linear or cosine schedule ends."""
    scheduler: Literal["constant", "linear", "cosine"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0, lt=1)] = 0.03
    """A whole number of steps, or a share of the steps (rounded up), over which the rate rises from 0."""
    weight_decay: NotNegative = 0.0
    """Decoupled weight decay, on all but biases and norms."""
    max_grad_norm: NotNegative | None = 1.0
    """The gradient is clipped to this norm. 0 or `null` turns clipping off."""
    only_layers: Indices | None = None
    """With `lora: false`: train only these decoder layers. The first is 0, and the last -1."""
    only_modules: Names = []
    """With `lora: false`: train [only these](models.md#what-is-trained) modules or weights."""
    vision: Literal["frozen", "projector", "all"] = "frozen"
    """What is trained of the parts that read [pictures](pictures.md#what-is-trained)."""
    router_loss: NotNegative = 0.0
    """The weight of a mixture of experts' [load-balancing loss](models.md#experts), taken over the whole step."""
    retain: NotNegative = 0.0
    """The weight of a loss that [keeps the model near its base](methods.md#forgetting-less) on general text. Try 1."""
    optimizer: Literal["adamw", "polora", "adamw_8bit", "adafactor", "sgd"] = "adamw"
    """`adamw` is PyTorch's, with its default betas and eps. [`polora`](speed.md#polora) is made for LoRA, and takes the
    same rates. `adamw_8bit` needs the `quantize` extra."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the adapter, the order of rows, the held-out share, dropout and sampling."""
    shuffle: bool = True
    """`false` takes rows in file order."""
    eval_every: Auto | Count | None = "auto"
    """Steps between evaluations. `auto`: about ten, on at most a tenth of the run's tokens. With `data.eval`, there is
    always one before the first step and after the last."""
    save_every: Count | Name = "10m"
    """Steps between checkpoints, or a duration such as `30s`, `10m` or `2h`. The last step always has one."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay. With `data.eval`, the best one stays too."""
    ship: Literal["auto", "last", "best"] = "auto"
    """[Which weights](runs.md#the-weights-that-ship) become `model/`. `auto`: the last, unless earlier ones are clearly
    better. `best` has the lowest eval loss, or for GRPO the highest eval reward."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row that are no better than the best."""


class Engine(Block):
    """Only how fast. No key here changes the rows of a step, the loss or the gradient, beyond rounding and the random
    masks of `lora.dropout`."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where to train."""
    packing: Literal["auto", "packed", "padding_free", "padded"] = "auto"
    """Rows end to end in a few fixed sizes, end to end in any size, or in a rectangle with a mask."""
    share_prefixes: Auto | bool = "auto"
    """Compute the tokens that a step's rows begin with only once."""
    attention: Attention = "auto"
    """ft's own kernel in Triton or C, FlashAttention, PyTorch's varlen attention, xformers, or plain PyTorch."""
    kernels: Kernels = "auto"
    """Fused layers in Triton or C, their PyTorch twins, or the model's own layers."""
    cuda_graphs: Auto | bool = "auto"
    """Replay the training pass, and the steps of GRPO's sampler, as CUDA graphs."""
    recompute: Literal["auto", "none", "all"] | Annotated[int, Field(ge=0)] = "auto"
    """How many layers recompute their activations in the backward pass, to save memory."""
    offload: Literal["auto", "none", "activations", "weights", "all"] = "auto"
    """What waits on the host, or from a CPU on disk: each layer's input, the frozen weights (with `lora: false`, the
    optimizer's state), or both. `auto`: the first that fits."""
    micro_batch_tokens: Auto | Count = "auto"
    """Tokens per forward pass. A target: a longer row runs alone."""
    memory_limit: Name | Count = "auto"
    """Each process's peak, such as `6GB`: resident memory on a CPU, reserved on a GPU. `auto` is what is free."""
    processes: Auto | Count = "auto"
    """How many processes train. `auto`: one for each GPU, or those of the launcher that started ft."""
    parallel: Literal["auto", Axis] | dict[Axis, Count] = "auto"
    """What the processes divide: rows, rows and weights, each layer, each row, or the experts. Sizes such as
    `{fsdp: 4, context: 2}` combine these, and other processes take other rows. `auto`: the cheapest that fits."""

    @field_validator("kernels", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return "off" if value is False else value  # YAML 1.1 tools read a bare `off` as false


class Trl(Block):
    """Keys of TRL's configs. Their other keys are either owned by ft or would have no effect on ft's step."""

    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """AdamW's first beta."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's second beta."""
    adam_epsilon: Positive = 1e-8
    """AdamW's eps."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """DPO's `robust`, `udpo` and `exo_pair` losses: the share of pairs taken to be the wrong way round."""
    discopop_tau: Positive = 0.05
    """DPO's `discopop` loss: its temperature."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """GRPO: a mean over the step's tokens, a mean of each completion's mean, or a sum over a constant."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """GRPO: whose standard deviation divides the advantages."""
    mask_truncated_completions: bool = False
    """GRPO: completions that were cut off leave the loss and its divisor."""
    use_vllm: bool = False
    """GRPO: sample through TRL's vLLM mode, which the keys below set up."""
    vllm_mode: Literal["colocate", "server"] = "colocate"
    """On the training GPU, or on a server started with `trl vllm-serve`."""
    vllm_server_base_url: Name | None = None
    """The server's address. It wins over host and port."""
    vllm_server_host: Name = "127.0.0.1"
    """The server's host."""
    vllm_server_port: Count = 8000
    """The server's port."""
    vllm_server_timeout: Positive = 240.0
    """Seconds to wait for the server."""
    vllm_group_port: Count = 51216
    """The port over which weights are sent to the server."""
    vllm_model_impl: Literal["vllm", "transformers"] = "vllm"
    """Whose implementation of the model vLLM uses."""
    vllm_gpu_memory_utilization: Share = 0.3
    """The share of the training GPU that vLLM takes."""
    vllm_max_model_length: Count | None = None
    """vLLM's context."""
    vllm_enable_sleep_mode: bool = False
    """Free vLLM's memory during the training pass."""
    vllm_importance_sampling_correction: bool = True
    """Weigh the loss by the ratio of the policy's probabilities to vLLM's."""
    vllm_importance_sampling_mode: Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"] = (
        "sequence_mask"
    )
    """What that ratio is taken over, and whether one out of bounds is dropped or clipped."""
    vllm_importance_sampling_clip_min: Positive | None = None
    """The ratio's lower bound."""
    vllm_importance_sampling_clip_max: Positive | None = 3.0
    """The ratio's upper bound."""


class Recipe(MethodBlocks):
    """A fine-tuning job."""

    model: Model
    method: Method = "sft"
    """The training method."""
    data: Data
    lora: Lora | Literal[False] = Lora()
    train: Train = Train()
    engine: Engine = Engine()
    report_to: Annotated[list[Tracker], BeforeValidator(_listed)] = []
    """Trackers that get every line of the metrics, through the Trainer's own callbacks."""
    trl: Trl = Trl()
    output: Name | None = None
    """The run folder. `null` is `runs/<recipe name>` in the working folder."""

    @property
    def other_models(self) -> list[str]:
        """Its teacher and its reward models."""
        names = [self.distill.teacher, *(each.args.get("run") for each in self.grpo.rewards if each.name == "model")]
        return [name for name in names if isinstance(name, str)]

    @field_validator(*BARE_STRING, mode="before")
    @classmethod
    def _expand_bare_string(cls, value: Any, info: Any) -> Any:
        return {BARE_STRING[info.field_name]: value} if isinstance(value, str | list) else value

    @field_validator("lora", "train", "engine", "trl", *MethodBlocks.model_fields, mode="before")
    @classmethod
    def _empty_block_is_default(cls, value: Any, info: Any) -> Any:
        return {} if value is None or (value is True and info.field_name == "lora") else value


def method_of(recipe: Recipe) -> MethodSpec:
    method = METHODS[recipe.method]
    return method.on_policy if recipe.distill.on_policy else method


def learning_rate(recipe: Recipe) -> float:
    """The peak learning rate of a prepared job's recipe or a stored run's, which always have one."""
    assert recipe.train.learning_rate is not None
    return recipe.train.learning_rate


def needs_reference(recipe: Recipe) -> bool:
    return bool(recipe.train.retain) or method_of(recipe).needs_reference(getattr(recipe, recipe.method, None))


def generation_settings(recipe: Recipe) -> Grpo | Distill | None:
    """The block that says how completions are sampled, if the method samples any."""
    return getattr(recipe, recipe.method) if method_of(recipe).generates else None
