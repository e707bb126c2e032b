"""An instance of the user's environment, in a worker of its own."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ft.engine.methods.episodes.processes.messages import Reference, Result
from ft.engine.methods.episodes.processes.pool import Pool
from ft.engine.methods.episodes.processes.remote import Remote
from ft.engine.methods.episodes.processes.tool_code import ENVIRONMENT_FORM
from ft.engine.methods.episodes.processes.worker import ENDED
from ft.engine.methods.rewards.patience import TimedCall
from ft.errors import UserError


class Environment:
    """It is lost when its process ends, as on a timeout. Rewards then read the attributes that it last reported."""

    def __init__(self, pool: Pool, name: str | None, factory_name: str, seed: int) -> None:
        self.name = name
        self.worker = pool.wait_for_one()
        self._pool = pool
        self._attributes: Mapping[str, bytes] = {}
        self._has_stray_threads = False
        self._is_restored = False
        self._pickled_class = self._run("grpo.environment", f"`{factory_name}()`", "create", name, seed)
        self.kind: type = pool.pickling.loads(self._pickled_class)
        if not callable(getattr(self.remote, "reset", None)):
            raise UserError("grpo.environment", f"`{self.kind.__name__}` has no `reset`", ENVIRONMENT_FORM)

    @property
    def remote(self) -> Any:
        """What rewards get as the environment."""
        return Remote(partial(self._apply, 0), self.kind)

    @property
    def is_lost(self) -> bool:
        return self._is_restored or not self.worker.is_alive

    @property
    def is_reusable(self) -> bool:
        return not (self.is_lost or self._has_stray_threads or self.worker.is_busy)

    def reset(self, where: str, columns: Mapping[str, Any], seed: int) -> str:
        """Returns what it adds to the prompt."""
        what = f"`{self.kind.__name__}.reset`"
        observation, returned = self._run(where, what, "reset", columns, seed)
        if observation is None:
            raise UserError(where, f"{what} returned {returned}", "return text for the prompt, or None")
        return observation

    def record(self, result: Result) -> None:
        """Keeps what its worker has reported with a result."""
        self._has_stray_threads = result.has_stray_threads
        if result.attributes is not None:
            self._attributes = result.attributes

    def restore_if_lost(self) -> None:
        """Gives rewards something to read. Its tools stay lost."""
        if not self.worker.is_alive:
            self._is_restored = True
            self.worker = self._pool.wait_for_one()
            self.worker.ask("restore", self._pickled_class, self._attributes)

    def _run(self, where: str, what: str, request: str, *arguments: Any) -> Any:
        result = TimedCall(what, self._pool.patience).run(lambda: self.worker.ask(request, *arguments).result())
        if result.failure:
            did = "ended its process" if result.failure is ENDED else f"raised {result.failure.brief}"
            raise UserError(where, f"{what} {did}", "fix the environment, or the row")
        self.record(result)
        return result.value

    def _apply(self, number: int, operation: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        pickled = self._pool.pickling.dumps((operation, arguments, keywords))
        return self._received(self.worker.ask("apply", number, pickled).result())

    async def _finish(self, number: int) -> Any:
        result: Future[Result] = self.worker.ask("finish", number)
        return self._received(await asyncio.wrap_future(result))

    def _received(self, result: Result) -> Any:
        if failure := result.failure:
            error = RuntimeError("the environment's process has ended" if failure is ENDED else failure.brief)
            with suppress(Exception):
                error = self._pool.pickling.loads(failure.pickled) if failure.pickled else error
            raise error
        self.record(result)
        if not isinstance(reference := result.value, Reference):
            return self._pool.pickling.loads(result.value)
        if reference.is_awaitable:
            return self._finish(reference.number)
        return Remote(partial(self._apply, reference.number))
