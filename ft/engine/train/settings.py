"""On resuming, a key that the recipe does not name has the value that the run started with."""

from collections.abc import Iterator
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.store.identity import WHERE_VLLM_RUNS
from ft.engine.store.run import StoredRun
from ft.recipes.block import Block
from ft.recipes.schema import Recipe

# These say where a run works and which code it may run, which is for each start to say.
_NEVER_KEPT = (
    *("engine", "output", "report_to", "model.trust_remote_code", "grpo.rewards", "grpo.tools", "grpo.environment"),
    *(f"trl.{name}" for name in WHERE_VLLM_RUNS),
)
_LENGTH = ("train.epochs", "train.max_steps", "train.patience")  # a finished run goes on if these ask for more
_RATE = "train.learning_rate"
_WINS_OVER = {"max_steps": "epochs", "batch_tokens": "batch_size"}


def with_started_values(recipe: Recipe, run: StoredRun, report: Report, only: tuple[str, ...] = ("",)) -> Recipe:
    """`only` has the beginnings of the keys to take."""
    skipped = _NEVER_KEPT + (_LENGTH if run.is_finished else ())
    kept = {key: value for key, value in _unnamed(recipe, run.recipe) if not key.startswith(skipped)}
    if recipe.train.learning_rate is None:  # also where the recipe says `null`
        kept[_RATE] = run.recipe.train.learning_rate
    kept = {key: value for key, value in kept.items() if key.startswith(only)}
    if keys := ", ".join(f"`{key}`" for key in kept if key != _RATE):  # `with_rate` speaks of that
        report(Notice(f"The run in {run.path} keeps its own {keys}, which the recipe does not name."))
    for key, value in kept.items():
        block, _, name = key.partition(".")
        value = getattr(recipe, block).model_copy(update={name: value}) if name else value
        recipe = recipe.model_copy(update={block: value})
    return recipe


def _unnamed(now: Block, started: Block, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key that `now` leaves at a default which the run did not start with, and the run's value."""
    for name, value in now:
        before = getattr(started, name)
        if isinstance(value, Block) and isinstance(before, Block):
            yield from _unnamed(value, before, f"{name}.")
        elif value != before and now.model_fields_set.isdisjoint({name, _WINS_OVER.get(name)}):
            yield prefix + name, before
