"""Calls a recipe's rewards with TRL's signature. A fault is reported with the reward and the row."""

import inspect
import math
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from ft.engine.methods.rewards import event_loop
from ft.engine.methods.rewards.built_in import BUILT_IN, RowReward
from ft.engine.methods.rewards.load import SIGNATURE, accepted, built_in, from_file, name_of
from ft.engine.methods.rewards.patience import Patience, RewardUnavailable, TimedCall
from ft.engine.methods.rewards.pictures import picture_arguments
from ft.engine.methods.rewards.rollout import Rollout, Scorer
from ft.errors import UserError, brief, quoted
from ft.recipes.methods import Reward


class Rewards:
    """`scorers` has the built-in rewards that ask another model, by their place among the entries."""

    def __init__(
        self,
        entries: Sequence[Reward],
        patience: Patience | None = None,
        modules: dict[str, ModuleType] | None = None,
        scorers: Mapping[int, Scorer] = {},
        *,
        shows_media: bool = True,
    ) -> None:
        modules = {} if modules is None else modules
        self.shows_media = shows_media  # to the scorers
        self.are_all = True  # False where a stored run has others too, which cannot be loaded
        self.patience = patience or Patience()
        self.weights = np.array([entry.weight for entry in entries])
        self.row_rewards: dict[str, RowReward] = {}
        self.functions: dict[str, Callable[..., Any]] = {}
        self.scorers: dict[str, Scorer] = {}
        self.names: list[str] = []
        for place, entry in enumerate(entries):
            plain = entry.name.rpartition(":")[2] if isinstance(entry.name, str) else name_of(entry.name)
            name = plain if plain not in self.names else f"{plain}_{len(self.names) + 1}"
            self.names.append(name)
            if place in scorers:
                self.scorers[name] = scorers[place]
            elif isinstance(entry.name, str) and entry.name in BUILT_IN:
                self.row_rewards[name] = built_in(BUILT_IN[entry.name], entry.name, entry.args)
            else:
                function = entry.name if callable(entry.name) else from_file(entry.name, modules)
                self.functions[name] = partial(function, **entry.args)

    def check(self, rows: Sequence[Rollout]) -> None:
        """Finds a missing column or argument before the weights load. The user's own code is not called."""
        for name in self.row_rewards:
            self._attempt(name, rows, {}, partial(self._start, name, rows, {}))
        for scorer in self.scorers.values():
            scorer.check(self._for_scorers(rows))
        for name, function in self.functions.items():
            try:
                hooks = dict.fromkeys(("trainer_state", "log_metric", "log_extra"))
                inspect.signature(function).bind(**_arguments(function, rows, hooks))
            except (TypeError, ValueError) as error:
                cause = f"{error}; the columns are: {', '.join(rows[0].columns)}"
                raise UserError(f"reward `{name}`", cause, SIGNATURE) from None

    def __call__(self, rollouts: Sequence[Rollout], hooks: Mapping[str, Any]) -> np.ndarray:
        """Returns the score of each rollout by each reward, with NaN where a reward gives none."""
        results: dict[str, Any] = {}
        started: dict[str, float] = {}
        try:
            for name in self.names:  # async ones only start here, so they run side by side
                started[name] = time.monotonic()
                results[name] = self._attempt(name, rollouts, hooks, partial(self._start, name, rollouts, hooks))
            values = [
                self._attempt(name, rollouts, hooks, each.result, started[name]) if isinstance(each, Future) else each
                for name, each in results.items()
            ]
        finally:
            for each in results.values():
                if isinstance(each, Future):
                    each.cancel()
        scores = np.array([_numbers(each, name, rollouts) for name, each in zip(self.names, values, strict=True)]).T
        # Its other scores alone would count that one as 0, which may be more than it deserves.
        is_unscored = np.isnan(scores[:, [name in self.functions for name in self.names]]).any(axis=1)
        scores[is_unscored & [each.is_environment_lost for each in rollouts]] = np.nan
        return scores

    def total(self, scores: np.ndarray) -> np.ndarray:
        """The weighted sum for each rollout. It is NaN if no reward scored it, or if a scorer failed to, because
        leaving that one out of the sum would count it as 0."""
        missing = np.isnan(scores)
        has_failed = missing[:, [name in self.scorers for name in self.names]].any(axis=1)
        return np.where(missing.all(axis=1) | has_failed, np.nan, np.nansum(scores * self.weights, axis=1))

    def counts(self) -> Counter[str]:
        """What went wrong in the scorers' last calls."""
        return Counter({f"{name}/{kind}": x for name, own in self.scorers.items() for kind, x in own.counts.items()})

    def _for_scorers(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        return rollouts if self.shows_media else [replace(each, attached=[]) for each in rollouts]

    def _start(self, name: str, rollouts: Sequence[Rollout], hooks: Mapping[str, Any]) -> Any:
        """Returns the reward's result, or a `Future` of it."""
        if name in self.row_rewards:
            return list(map(self.row_rewards[name], rollouts))
        if name in self.scorers:
            result = self.scorers[name](self._for_scorers(rollouts))
        else:
            result = self.functions[name](**_arguments(self.functions[name], rollouts, hooks))
        if inspect.isawaitable(result):
            return event_loop.submit(result)
        return list(result) if inspect.isgenerator(result) else result

    def _attempt(
        self,
        name: str,
        rollouts: Sequence[Rollout],
        hooks: Mapping[str, Any],
        work: Callable[[], Any],
        started: float | None = None,
    ) -> Any:
        try:
            return TimedCall(f"the reward `{name}`", self.patience, started or time.monotonic()).run(work)
        except (RewardUnavailable, KeyboardInterrupt):
            raise
        except BaseException as error:  # `sys.exit` too
            if name in self.functions and any(each.is_environment_lost for each in rollouts):
                return self._without_lost(name, rollouts, hooks)
            where = next((each.where for each in rollouts if self._fails(name, each, hooks)), rollouts[0].where)
            place = _place(error, self.functions[name]) if name in self.functions else ""
            did = f"called `exit({error.code!r})`" if isinstance(error, SystemExit) else f"raised {brief(error)}"
            raise UserError(where, f"the reward `{name}` {did}{place}", "fix the reward, or the row") from None

    def _finish(self, name: str, rollouts: Sequence[Rollout], hooks: Mapping[str, Any]) -> Any:
        result = self._start(name, rollouts, hooks)
        return result.result() if isinstance(result, Future) else result

    def _without_lost(self, name: str, rollouts: Sequence[Rollout], hooks: Mapping[str, Any]) -> list[Any]:
        """A reward may need more of an environment than was saved of it. Such episodes get no score."""
        kept = [each for each in rollouts if not each.is_environment_lost]

        def spread(values: Iterable[Any]) -> list[Any]:
            remaining = iter(values)
            return [None if each.is_environment_lost else next(remaining, None) for each in rollouts]

        if not kept:
            return spread([])
        own = {**hooks, "log_extra": lambda column, values: hooks["log_extra"](column, spread(values))}
        return spread(_numbers(self._attempt(name, kept, own, partial(self._finish, name, kept, own)), name, kept))

    def _fails(self, name: str, rollout: Rollout, hooks: Mapping[str, Any]) -> bool:
        try:
            TimedCall(f"the reward `{name}`", self.patience).run(partial(self._finish, name, [rollout], hooks))
        except KeyboardInterrupt:
            raise
        except BaseException:
            return True
        return False


def _numbers(result: Any, name: str, rollouts: Sequence[Rollout]) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rollouts):
        returned = f"{len(values)} values" if isinstance(values, list | tuple) else quoted(values)
        cause = f"the reward `{name}` returned {returned} for {len(rollouts)} completions"
        raise UserError(rollouts[0].where, cause, SIGNATURE)
    return [_number(value, name, rollout) for value, rollout in zip(values, rollouts, strict=True)]


def _arguments(function: Any, rollouts: Sequence[Rollout], hooks: Mapping[str, Any]) -> dict[str, Any]:
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.columns)
    lists = {name: [each.columns.get(name) for each in rollouts] for name in names}
    lists |= {"prompts": [each.prompt for each in rollouts], "completions": [each.completion for each in rollouts]}
    lists["completion_ids"] = [each.tokens for each in rollouts]
    offered = {name: [deepcopy(value) for value in values] for name, values in lists.items()} | dict(hooks)
    offered |= picture_arguments(inspect.signature(function).parameters, rollouts, lists)
    if any(each.environment is not None for each in rollouts):
        offered["environments"] = [each.environment for each in rollouts]
    return {name: value for name, value in accepted(function, offered).items() if name not in function.keywords}


def _number(value: Any, name: str, rollout: Rollout) -> float:
    if value is None:
        return math.nan
    try:
        if not isinstance(value, str | bytes) and not math.isinf(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    cause = f"the reward `{name}` returned {quoted(value)}, which is not a finite number"
    raise UserError(rollout.where, cause, SIGNATURE)


def _place(error: BaseException, function: Any) -> str:
    """The last line of the reward's own file that the error passed through."""
    own_file = getattr(getattr(function.func, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own_file]
    return f" at {own_file}:{frames[-1].lineno}" if frames else ""
