"""What the engine reports as it works. It never prints; the command line draws these."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ft.engine.core.plan import Plan

GRPO_FIGURES = ("reward", "idle_group_share", "cut_off_share", "entropy")  # that show whether it learns, and why not


@dataclass(frozen=True)
class Working:
    """A stage has begun that may take a while."""

    text: str


@dataclass(frozen=True)
class Counted:
    """How far a stage has come."""

    text: str
    done: int
    total: int


@dataclass(frozen=True)
class Notice:
    """Something that the user should know, such as rows that were left out."""

    text: str


@dataclass(frozen=True)
class Planned:
    """The first step is next. `job` says what is learned, by topic, and `plan` how."""

    job: dict[str, str]
    plan: "Plan"
    steps: int
    done: int = 0  # by an earlier start of this run


@dataclass(frozen=True)
class _Line:
    """One line of metrics.jsonl."""

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        more = fields.pop("more")
        return fields | more


@dataclass(frozen=True)
class Stepped(_Line):
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    computed_tokens: int
    supervised_tokens: int
    seconds: float
    more: dict[str, float] = field(default_factory=dict)  # the method's own


@dataclass(frozen=True)
class Evaluated(_Line):
    step: int
    eval_loss: float
    more: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Summary:
    """How a run ended. The figures are those of the weights in `model/`, or the latest ones if it has not finished."""

    output: Path
    status: str
    steps: int
    loss: float | None
    eval_loss: float | None
    eval_accuracy: float | None = None
    eval_reward: float | None = None  # of sampled completions
    model_step: int | None = None
    has_helped: bool | None = None  # whether they beat the weights before the first step; None without `data.eval`
    reward: float | None = None
    idle_group_share: float | None = None
    cut_off_share: float | None = None
    entropy: float | None = None

    @property
    def model(self) -> Path:
        return self.output / "model"


Event = Working | Counted | Notice | Planned | Stepped | Evaluated
Report = Callable[[Event], None]
