"""The training methods: the table of what each needs, and their blocks in a recipe.

Each entry has a file of the same name in `engine/methods/`. Other code asks this table and compares no names.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from ft.recipes.block import Block, Count, Name, NotNegative, Positive
from ft.recipes.units import duration_in_seconds


@dataclass(frozen=True)
class RowKind:
    """What a method learns from. Reading, checking and showing data depend on this, and not on the method."""

    description: str
    shapes: tuple[tuple[str, ...], ...]  # the sets of roles that make a row; the first that the columns fill is taken
    sides: tuple[str, ...] = ()  # what its answers are called, if they are judged


ANSWERS = RowKind("Answers to imitate", (("messages",), ("prompt", "completion"), ("text",)))
PAIRS = RowKind(
    "Preference pairs",
    (("prompt", "chosen", "rejected"), ("messages", "chosen", "rejected"), ("chosen", "rejected")),
    ("chosen", "rejected"),
)
RATED = RowKind(
    "Answers marked good or bad", (("prompt", "completion", "label"), ("messages", "label")), ("good", "bad")
)
PROMPTS = RowKind("Prompts to sample answers to", (("prompt",), ("messages",)))
TOKENS = "tokens"  # the head of a language model


@dataclass(frozen=True)
class MethodSpec:
    name: str
    rows: RowKind
    rate_share: float = 0.1  # its usual learning rate, as a share of SFT's
    needs_reference: Callable[[Any], bool] = lambda block: False  # given the method's own block
    # Whether it runs the model over a whole step before the loss. The result then depends on the step's size.
    runs_model_to_prepare: bool = False
    has_teacher: bool = False
    head: str = TOKENS  # of its model: the name of a file in engine/model/heads
    # A held-out figure, the higher the better, that keeps its meaning when the keys of the loss change.
    score: str | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def writes_text(self) -> bool:
        """Otherwise its model reads each row whole, and gives its result at the last token."""
        return self.head == TOKENS

    @property
    def generates(self) -> bool:
        return self.rows is PROMPTS

    @property
    def needs_rewards(self) -> bool:
        return self.generates and not self.has_teacher

    @property
    def on_policy(self) -> "MethodSpec":
        """The same method on answers that the model writes itself."""
        return replace(self, rows=PROMPTS, runs_model_to_prepare=True)


METHODS = {
    method.name: method
    for method in (
        MethodSpec("sft", ANSWERS, rate_share=1),
        MethodSpec("dpo", PAIRS, needs_reference=lambda block: True, score="accuracy"),
        MethodSpec("kto", RATED, needs_reference=lambda block: True, runs_model_to_prepare=True, score="accuracy"),
        MethodSpec(
            "grpo", PROMPTS, needs_reference=lambda block: block.beta > 0, runs_model_to_prepare=True, score="reward"
        ),
        MethodSpec("distill", ANSWERS, rate_share=1, has_teacher=True),
        MethodSpec("reward", PAIRS, rate_share=1, head="score"),
    )
}
SCORING_METHOD = METHODS["reward"]


def usual_method(rows: RowKind) -> MethodSpec:
    return next(method for method in METHODS.values() if method.rows is rows)


class Dpo(Block):
    """For `method: dpo`."""

    beta: Positive = 0.1
    """How strongly the model is held to the reference."""
    loss: Literal[
        "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust",
        "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop", "udpo", "sft",
    ] = "sigmoid"  # fmt: skip
    """TRL's loss of that name. `sft` is the mean over the step's chosen tokens."""


class Kto(Block):
    """For `method: kto`."""

    beta: Positive = 0.1
    """How strongly the model is held to the reference."""
    desirable_weight: NotNegative = 1.0
    """The weight of rows labelled true."""
    undesirable_weight: NotNegative = 1.0
    """The weight of rows labelled false."""


BUILT_IN_REWARDS = ("exact_match", "final_number", "regex", "valid_json", "length", "model", "judge")
_TOOL_SECONDS = 300.0


class Reward(Block):
    """One entry of `grpo.rewards`. A bare string stands for `name`."""

    name: Name | SkipJsonSchema[Callable[..., Any]]
    """A built-in reward, or `file.py:function`. In Python, also any callable."""
    weight: float = 1.0
    """What its scores are multiplied by before they are summed."""
    args: dict[str, Any] = {}
    """Handed to it as keyword arguments."""


def _rewards(value: Any) -> Any:
    return [{"name": entry} if isinstance(entry, str) or callable(entry) else entry for entry in _listed(value)]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Code = Name | SkipJsonSchema[Callable[..., Any]]


class Grpo(Block):
    """For `method: grpo`."""

    rewards: Annotated[list[Reward], BeforeValidator(_rewards)] = []
    """What scores a completion."""
    generations: Annotated[int, Field(ge=2)] = 8
    """Completions per prompt."""
    max_new_tokens: Count = 256
    """A completion is cut off at this length. With tools it counts the model's own tokens, over all its turns."""
    temperature: Positive = 1.0
    """Used for sampling and for scoring. The model's own generation settings are not."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that make up this share. Scoring renormalises over the same tokens."""
    beta: NotNegative = 0.0
    """The weight of the KL divergence from the reference. At 0 the reference is never run."""
    skip_idle: bool = False
    """[Sample less often](methods.md#skipping-idle-prompts) the prompts whose completions all got one reward."""
    show_media: bool = True
    """Whether a judge or a reward model is shown a prompt's [pictures](pictures.md#rewards), and not only its text."""
    tools: Annotated[list[_Code], BeforeValidator(_listed)] = []
    """Functions that the model may [call](methods.md#tools-and-environments), each as `file.py:function`."""
    environment: _Code | None = None
    """A class with `reset` whose other methods are tools, as `file.py:Class`. Each episode has its own instance."""
    max_turns: Count = 8
    """With tools: the most assistant turns in an episode."""
    max_reply_tokens: Count = 2048
    """With tools: a longer reply is cut, and says so."""
    timeout: Positive | Name | None = None
    """The longest that one call may take, such as `30s` or `5m`; a number is seconds. A tool's timeout goes back to the
    model, and a reward's saves and ends the run. `null` gives a tool five minutes, and a reward a warning then."""

    @property
    def timeout_seconds(self) -> float | None:
        return duration_in_seconds(self.timeout) if isinstance(self.timeout, str) else self.timeout

    @property
    def tool_seconds(self) -> float:
        return self.timeout_seconds or _TOOL_SECONDS

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def code(self) -> list[Any]:
        """Every reward, tool and environment, as the recipe names it."""
        return [*(reward.name for reward in self.rewards), *self.tools, *filter(None, [self.environment])]


class Distill(Block):
    """For `method: distill`."""

    teacher: Name | None = None
    """Required: a Hub name, a model folder or an ft run folder, with the same tokenizer as the model."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Store the teacher's weights in fewer bits. Needs the `quantize` extra."""
    beta: Annotated[float, Field(ge=0, le=1)] = 0.0
    """0 is KL(teacher, student), and 1 the reverse. Between them is the generalised Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """Divides both models' logits, in the loss and for sampling. The loss is not scaled by its square."""
    on_policy: bool = False
    """The student writes the answers, so rows need only a prompt."""
    max_new_tokens: Count = 256
    """With `on_policy`: an answer is cut off at this length."""

    generations: ClassVar[int] = 1
    top_p: ClassVar[float] = 1.0


class MethodBlocks(Block):
    dpo: Dpo = Dpo()
    kto: Kto = Kto()
    grpo: Grpo = Grpo()
    distill: Distill = Distill()
