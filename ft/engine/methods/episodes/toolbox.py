"""A recipe's tools and environments, as TRL takes them: their schemas, and an environment for each episode."""

import asyncio
import inspect
import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from transformers.utils import get_json_schema

from ft.engine.data.formats import Offered, environment_of
from ft.engine.methods.episodes.environment import Environment
from ft.engine.methods.episodes.processes.pool import Pool
from ft.engine.methods.episodes.processes.tool_code import TOOL_FORM, ToolCode
from ft.engine.methods.rewards.load import name_of
from ft.engine.methods.rewards.patience import Patience
from ft.errors import UserError, brief
from ft.recipes.methods import Grpo, Reward

_OWN_METHODS = ("reset", "get_reward")


@dataclass
class Session:
    """One episode's tools. `observation` is what its environment adds to the prompt."""

    functions: Sequence[str]
    methods: Sequence[str]  # of the environment
    key: tuple[int, ...]
    environment: Environment | None = None
    observation: str = ""
    _seeds: int = 0

    def next_seed(self) -> int:
        self._seeds += 1
        return hash((*self.key, self._seeds)) % 2**32


class Toolbox:
    def __init__(self, settings: Grpo, modules: dict[str, ModuleType]) -> None:
        self.functions, self.factories = ToolCode.load(settings.tools, settings.environment, modules)
        self.offered: Offered = {} if self.factories else {None: _schemas(self.functions)}
        self.pool = Pool(settings, modules.values())
        self._idle: dict[str | None, list[Environment]] = defaultdict(list)
        self._lent: list[Environment] = []
        self._methods: dict[str | None, list[str]] = {}
        rewarding: dict[type, None] = {}
        for name in self.factories:
            first = self._new_environment(name, 0)
            self._idle[name].append(first)
            methods = _methods_of(first)
            self._methods[name] = list(methods)
            self.offered[name] = _schemas([*self.functions, *methods.values()])
            if hasattr(first.remote, "get_reward"):
                rewarding[first.kind] = None
        self.rewards = [Reward(name=_OwnReward(kind)) for kind in rewarding]

    @property
    def patience(self) -> Patience:
        return self.pool.patience

    @patience.setter
    def patience(self, patience: Patience) -> None:
        self.pool.patience = patience

    @property
    def has_environments(self) -> bool:
        return bool(self.factories)

    def schemas(self, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self.offered[environment_of(columns, self.offered)]

    def reserve(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Starts the processes that these rows' environments lack, side by side."""
        if not self.factories:
            return
        needed = Counter(environment_of(row["columns"], self.offered) for row in rows)
        missing = sum(max(0, count - len(self._idle[name])) for name, count in needed.items())
        if missing and missing > (room := self.pool.room()):
            cause = f"{missing:,} more environments need a process each, and the free memory holds {max(room, 0):,}"
            fix = "lower `train.batch_size` or `grpo.generations`, or have the environment load less"
            raise UserError("grpo.environment", cause, fix)
        self.pool.reserve(missing)

    def open(self, where: str, row: Mapping[str, Any], key: tuple[int, ...] | None = None) -> Session:
        """Resets an environment with the row's columns. It is the episode's own until `close_all`. `key` decides what
        the user's code draws from Python's, NumPy's and PyTorch's global generators."""
        name = environment_of(row["columns"], self.offered)
        functions = list(map(name_of, self.functions))
        session = Session(functions, self._methods.get(name, ()), key or (secrets.randbits(63),))
        if self.factories:
            seed = session.next_seed()
            session.environment = self._idle_environment(name) or self._new_environment(name, seed)
            self._lent.append(session.environment)
            columns = {key: value for key, value in row["columns"].items() if name is None or key != "environment"}
            session.observation = session.environment.reset(where, {"prompt": row["prompt"], **columns}, seed)
        return session

    def close_all(self) -> None:
        """Takes the environments back. One that a call has left in doubt is ended."""
        for environment in reversed(self._lent):
            if environment.is_reusable:
                self._idle[environment.name].append(environment)
            else:
                environment.worker.kill()
        self._lent.clear()

    def end_processes(self) -> None:
        """New ones start if the tools are used again."""
        self.pool.close()
        self._lent.clear()
        self._idle.clear()

    def _idle_environment(self, name: str | None) -> Environment | None:
        while self._idle[name]:
            if not (environment := self._idle[name].pop()).is_lost:
                return environment
        return None

    def _new_environment(self, name: str | None, seed: int) -> Environment:
        return Environment(self.pool, name, name_of(self.factories[name]), seed)


class _OwnReward:
    """An environment's `get_reward` as a reward function, which scores the episodes of that class."""

    def __init__(self, kind: type) -> None:
        self.kind: Any = kind
        self.__name__ = kind.__name__

    def __call__(self, environments: Sequence[Any]) -> Any:
        scores = [each.get_reward() if each.__class__ is self.kind else None for each in environments]
        return _all_awaited(scores) if any(map(inspect.isawaitable, scores)) else scores


async def _all_awaited(values: Iterable[Any]) -> list[Any]:
    return await asyncio.gather(*(x if inspect.isawaitable(x) else asyncio.sleep(0, x) for x in values))


def _methods_of(environment: Environment) -> dict[str, Callable[..., Any]]:
    """Its tools, bound so that they can be described."""
    kind = environment.kind
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    public = [name for name in names if name[0] != "_" and name not in _OWN_METHODS]
    return {name: inspect.getattr_static(kind, name).__get__(environment.remote, kind) for name in public}


def _schemas(tools: Sequence[Callable[..., Any]]) -> list[dict[str, Any]]:
    for name, count in Counter(map(name_of, tools)).items():
        if count > 1:
            raise UserError("grpo.tools", f"two tools are called `{name}`", "rename one of them")
    return list(map(_schema, tools))


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has errors of its own for a docstring and for a type hint
        cause = re.sub(r"^\w+: ", "", brief(error))
        raise UserError("grpo.tools", f"the tool `{name_of(tool)}` cannot be described: {cause}", TOOL_FORM) from None
