"""Runs the calls of many episodes side by side, in worker processes. Whatever goes wrong becomes the call's reply."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ft.engine.methods.episodes.environment import Environment
from ft.engine.methods.episodes.processes.messages import Result
from ft.engine.methods.episodes.processes.pool import Pool
from ft.engine.methods.episodes.processes.worker import Worker
from ft.engine.methods.episodes.toolbox import Session

FAILURES = ("malformed", "unknown", "raised", "timed_out")
# Quick calls are waited for, so that with such tools every run of a step has the same batches, and so the same bits.
_QUICK_SECONDS = 0.05
_SECONDS_FOR_A_WORKER = 5.0  # that are waited on top of that
_TICK_SECONDS = 0.25
_LOST = "An earlier call ended the environment, so its tools no longer work."


class Reply(NamedTuple):
    name: str
    text: str
    failure: str | None = None

    @classmethod
    def error(cls, name: str, failure: str, text: str) -> "Reply":
        return cls(name, str({"error": text}), failure)  # as TRL spells it


@dataclass
class _Call:
    """`since` is when it began to wait for a worker, and then when it began to run."""

    name: str
    arguments: dict[str, Any]
    environment: Environment | None  # if it is one of its methods
    since: float = field(default_factory=time.monotonic)
    worker: Worker | None = None
    result: Future[Result] | None = None

    def start(self, worker: Worker, request: str, *more: Any) -> None:
        self.worker = worker
        self.since = time.monotonic()
        self.result = worker.ask(request, self.name, self.arguments, *more)


@dataclass
class _Turn:
    """The calls of one turn, which run in their order."""

    session: Session
    waiting: deque[dict[str, Any]]
    replies: list[Reply] = field(default_factory=list)
    call: _Call | None = None


class Caller:
    """A method runs in its environment's worker, and a function in any spare one."""

    def __init__(self, pool: Pool, seconds: float) -> None:
        self.pool = pool
        self.seconds = seconds
        self._turns: dict[int, _Turn] = {}
        self._slow: set[str] = set()

    def exchange(
        self, new: Mapping[int, tuple[Session, list[dict[str, Any]]]], *, is_idle: bool
    ) -> dict[int, list[Reply]]:
        """Starts the new turns' calls, and returns the replies of each turn that is complete. If the model `is_idle`
        and none is, it waits a little for one."""
        self._turns |= {number: _Turn(session, deque(calls)) for number, (session, calls) in new.items()}
        self._advance()
        while quick := [x for number in new if (x := self._turns[number].call) and self._is_quick(x)]:
            self._wait(min(each.since + _quick_seconds(each) for each in quick))
        if is_idle and len(self._calls) == len(self._turns) > 0:
            self._wait(time.monotonic() + _TICK_SECONDS)
        return {
            number: self._turns.pop(number).replies for number in sorted(self._turns) if not self._turns[number].call
        }

    def abandon_all(self) -> None:
        for call in self._calls:
            if call.worker:
                call.worker.kill()
        self._turns.clear()

    @property
    def _calls(self) -> list[_Call]:
        return [turn.call for turn in self._turns.values() if turn.call]

    def _is_quick(self, call: _Call) -> bool:
        is_late = time.monotonic() >= call.since + _quick_seconds(call)
        if is_late and call.result and not call.result.done():
            self._slow.add(call.name)
        return call.name not in self._slow and (not is_late or call.result is not None)

    def _wait(self, until: float) -> None:
        """Waits at most until a call or a worker is done, or something is due, and then advances."""
        calls = self._calls
        now = time.monotonic()
        due = [each.since + (self.seconds if each.result else self.pool.start_seconds) for each in calls]
        seconds = min(each - now for each in [until, *(x for x in due if x > now)])
        results = [each.result for each in calls if each.result]
        starting = self.pool.starting if len(results) < len(calls) else []
        wait(results + starting, min(seconds, _TICK_SECONDS), FIRST_COMPLETED)
        self._advance()

    def _advance(self) -> None:
        for turn in self._turns.values():
            if turn.call and (reply := self._reply(turn.call)):
                turn.replies.append(reply)
                turn.call = None
            while turn.waiting and not turn.call:
                self._begin(turn, turn.waiting.popleft()["function"])
        self._assign_workers()

    def _begin(self, turn: _Turn, function: dict[str, Any]) -> None:
        name = function["name"]
        session = turn.session
        environment = session.environment
        if name in session.functions:
            turn.call = _Call(name, function["arguments"], None)
        elif name not in session.methods or environment is None:
            names = ", ".join([*session.functions, *session.methods])
            turn.replies.append(Reply.error(name, "unknown", f"There is no tool {name}. The tools are: {names}."))
        elif environment.is_lost:
            turn.replies.append(Reply.error(name, "raised", _LOST))
        else:
            turn.call = _Call(name, function["arguments"], environment)
            turn.call.start(environment.worker, "call_method")

    def _assign_workers(self) -> None:
        """A call gets a new worker once it has waited for as long as one takes to start, and if memory allows."""
        queued = deque((x.call, x.session) for x in self._turns.values() if x.call and not x.call.worker)
        while queued and (worker := self.pool.take()):
            call, session = queued.popleft()
            call.start(worker, "call_function", session.next_seed())
        overdue = sum(time.monotonic() >= call.since + self.pool.start_seconds for call, _ in queued)
        if overdue > len(self.pool.starting):
            self.pool.reserve(min(overdue, self.pool.room() // 2))
        if queued and not any(each.worker and not each.environment for each in self._calls):
            self.pool.reserve(1)

    def _reply(self, call: _Call) -> Reply | None:
        if not (call.worker and call.result):
            return None
        if not call.result.done():
            if time.monotonic() < call.since + self.seconds:
                return None
            call.worker.kill()
            return Reply.error(call.name, "timed_out", f"The tool gave no answer in {self.seconds:g} seconds.")
        result = call.result.result()
        if call.environment:
            call.environment.record(result)
        elif result.has_stray_threads:
            call.worker.kill()
        else:
            self.pool.give_back(call.worker)
        return (
            Reply.error(call.name, "raised", result.failure.text) if result.failure else Reply(call.name, result.value)
        )


def _quick_seconds(call: _Call) -> float:
    return _QUICK_SECONDS if call.result else _SECONDS_FOR_A_WORKER
