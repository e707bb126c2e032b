"""The base class of the training methods. The method `name` is the class `NameMethod` in `name.py`.

A loss is a function of a micro-batch's scores and of step-wide constants, so a step's loss is their sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.generation.requests import Completion, Request, Sampler
from ft.engine.methods.episodes.idle_prompts import IdlePrompts
from ft.engine.methods.episodes.play import Player
from ft.engine.methods.retain.retention import Retention
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.model.base import Base
from ft.engine.model.labels import Labels
from ft.engine.model.model import Model
from ft.engine.model.teacher import Teacher
from ft.recipes.methods import MethodSpec
from ft.recipes.schema import Recipe, method_of

T = TypeVar("T")


class StepAbandoned(Exception):
    """Raised in every rank when the user's code fails. The weights are still those of the last finished step."""

    def __init__(self, cause: BaseException | None = None) -> None:
        super().__init__(cause)
        self.cause = cause  # only in rank 0


@dataclass(frozen=True)
class MicroBatchLoss:
    """A micro-batch's share of the step's loss, and of each of its metrics."""

    loss: Tensor
    metrics: dict[str, Tensor]
    row_figures: Callable[[], Tensor] | None = None  # for each group: whether it is right, or else its summed loss


@dataclass(frozen=True)
class Objective:
    """A step that is ready to learn from: all sampling and step-wide constants are done.

    `scored` has the sequences that go through the model, which may be fewer than the step's own. `weight` is what the
    loss is a mean over, for joining the steps of an evaluation.
    """

    step: Step
    scored: Step
    micro_batch_loss: Callable[[Batch], MicroBatchLoss]
    weight: float
    metrics: dict[str, float]
    row_rewards: Sequence[float] = ()  # the mean of each row's completions


@dataclass(frozen=True)
class Likelihoods:
    """What `ft eval` measures of one model: summed log-probabilities and supervised tokens, as [row, side]."""

    sums: Tensor
    tokens: Tensor
    baselines: list[float]  # for each step, the mean log-probability of its `baseline_examples`

    def margins_over(self, base: "Likelihoods") -> Tensor:
        """For each row, how much more its wanted answer has risen in log-probability than its unwanted one."""
        ratios = self.sums - base.sums
        return ratios[:, 0] - ratios[:, 1]


@dataclass
class Method:
    """A training method. `rewards` and `sampler` are set if it generates."""

    first_loss: ClassVar[float | None] = None  # where the policy equals the reference; None: the cross-entropy
    model: Model
    recipe: Recipe
    base: Base
    rewards: Rewards | None = None
    sampler: Sampler | None = None
    save_sample: Callable[[dict[str, Any]], None] = lambda sample: None
    trainer_state: Callable[[], Any] = lambda: None
    teacher: Teacher | None = None
    player: Player | None = None  # of episodes with tools
    labels: Labels | None = None  # set if evaluations are to measure their accuracy
    retention: Retention | None = None
    save_episodes: Callable[[list[dict[str, Any]]], None] = lambda episodes: None
    row_numbers: Sequence[int] = ()  # of each training row among all that were read
    idle_prompts: IdlePrompts | None = None

    @property
    def spec(self) -> MethodSpec:
        return method_of(self.recipe)

    def objective(self, step: Step) -> Objective:
        raise NotImplementedError

    def requests(self, step: Step, count: int) -> list[Request]:
        """`count` completions of each prompt, whose random streams no `engine` key changes."""
        keys = ((self.recipe.train.seed, step.number, row.index, place) for place, row in enumerate(step.rows))
        return [Request(prompt.tokens, count, key) for prompt, key in zip(step.examples, keys, strict=True)]

    def own_share(self, prompts: Sequence[T]) -> Sequence[T]:
        """Those of a step's prompts that this rank samples for."""
        parallelism = self.model.parallelism
        return prompts[parallelism.data_parallel_rank :: parallelism.data_parallel_size]

    def sampled(self, requests: Sequence[Request]) -> list[Completion]:
        assert self.sampler is not None
        return self.sampler(requests) if requests else []

    def gathered(self, own: list[T], count: int) -> list[T]:
        """Joins what each rank made of its `own_share`, `count` for each prompt, in the step's order."""
        self.model.parallelism.finish_passes()
        by_rank = self.model.parallelism.gather(own)
        starts = range(0, len(by_rank[0]), count)
        return [each for start in starts for part in by_rank for each in part[start : start + count]]

    @staticmethod
    def baseline_examples(step: Step, max_length: int) -> list[Example]:
        """Further sequences that a step scores without a gradient."""
        return []

    @staticmethod
    def evaluate(recipe: Recipe, own: Likelihoods, base: Likelihoods) -> dict[str, float | None]:
        """The figures of `ft eval`. It has one model in memory at a time, so it cannot use `objective`."""
        return {"loss": float(-own.sums[:, 0].sum() / own.tokens[:, 0].sum())}

    @staticmethod
    def trl_arguments(recipe: Recipe) -> dict[str, Any]:
        """The method's settings for TRL's trainer of the same name, which `ft bench` compares with."""
        return {}


def method_class(name: str) -> type[Method]:
    return getattr(import_module(f"{__package__}.{name}"), f"{name.title().replace('_', '')}Method")


def local_batches(model: Model, step: Step) -> list[Batch]:
    """This rank's micro-batches of a step. Call `parallelism.finish_passes` after running them."""
    own = model.parallelism.local_indices(step.groups, model.route.share_prefixes)
    return list(micro_batches(replace(step, groups=tuple(step.groups[index] for index in own)), model.route))
