"""Sends many requests at once, and stops once it is clear that no more will be answered."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from ft.engine.core.events import Notice, Report
from ft.engine.generation.endpoint import ChatReply, Endpoint, EndpointRefused, RequestFailed
from ft.engine.methods.rewards.event_loop import submit
from ft.engine.store.cache import digest
from ft.errors import RunError, UserError
from ft.tools.options import RemoteOptions

T = TypeVar("T")
_RETRIES = 4
_FAILURES_IN_A_ROW = 24
_WITHOUT = {
    "response_format": "it was only told the form of its answer, and not held to it",
    "max_tokens": "`--max-new-tokens` did not limit its answers",
    "temperature": "it sampled at its own temperature",
    "seed": "`--seed` had no effect",
}


@dataclass(frozen=True)
class ChatRequest:
    """The server may refuse the `optional` parameters. The least needed is first."""

    messages: list[dict[str, Any]]
    optional: Mapping[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None


class Outage(RunError):
    """The server has answered before, and no longer does."""


class RemoteModel:
    def __init__(self, name: Any, options: RemoteOptions, report: Report) -> None:
        assert options.url is not None
        try:
            self.endpoint = Endpoint(options.url, str(name), options.api_key_env)
        except ValueError as error:
            flags = str(error).replace("`url`", "`--url`").replace("`api_key_env`", "`--api-key-env`")
            raise UserError("", flags) from None
        self.name = str(name)
        self.report = report
        self.has_earlier_replies = False  # so the requests that are left may be just those that it fails on
        self._has_answered = False
        self._failures_in_a_row = 0
        self._concurrency = options.concurrency

    @property
    def identity(self) -> tuple[str, str]:
        return self.endpoint.url, self.name

    @property
    def tokens(self) -> dict[str, int]:
        """As the server has counted them."""
        return {name: self.endpoint.counts[name] for name in ("prompt_tokens", "completion_tokens")}

    def ask_all(
        self, requests: Iterable[tuple[T, ChatRequest]], receive: Callable[[T, ChatReply | RequestFailed], None]
    ) -> None:
        """`receive` gets each reply as it arrives, with the key that came with its request."""
        failure = None
        with closing(self._replies(iter(requests))) as replies:
            for key, reply in replies:
                receive(key, reply)
                if isinstance(reply, ChatReply):
                    self._has_answered = True
                    self._failures_in_a_row = 0
                    continue
                failure = reply
                self._failures_in_a_row += not (self._has_worked and failure.is_about_request)
                if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                    break
        for name in sorted(self.endpoint.refused_parameters & _WITHOUT.keys()):
            self.report(Notice(f"{self.name} refuses `{name}`, so {_WITHOUT[name]}."))
        if failure and not self._has_worked:
            raise RunError(f"{self.name} at {self.endpoint.url} answered no request ({failure}).")
        if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            raise Outage(f"{self.name} at {self.endpoint.url} has stopped answering ({failure}).")

    @property
    def _has_worked(self) -> bool:
        return self._has_answered or self.has_earlier_replies

    def _replies(self, requests: Iterator[tuple[T, ChatRequest]]) -> Generator[tuple[T, ChatReply | RequestFailed]]:
        running: dict[Future[Any], T] = {}
        try:
            while True:
                for key, request in islice(requests, self._concurrency - len(running)):
                    running[submit(self._ask(request))] = key
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        finally:
            for future in running:
                future.cancel()
            submit(self.endpoint.close()).result()

    async def _ask(self, request: ChatRequest) -> ChatReply | RequestFailed:
        tools = {"tools": request.tools} if request.tools else {}
        try:
            return await self.endpoint.chat(request.messages, retries=_RETRIES, optional=request.optional, **tools)
        except RequestFailed as failure:
            if failure.is_unreachable and not self._has_answered:
                cause = f"{self.endpoint.url} cannot be reached ({failure})"
                raise UserError("--url", cause, "check the address, and that the server runs") from None
            return failure
        except EndpointRefused as refusal:
            if self._has_answered:
                return RequestFailed(str(refusal))
            cause = f"{self.endpoint.url} refused the request for {self.name} ({refusal})"
            if refusal.is_about_key:
                raise UserError("--api-key-env", cause, "name the environment variable that holds the key") from None
            raise UserError("--url", cause, "check the model's name, and the address: most end in /v1") from None


def seed_for(*key: object) -> int:
    """One for each request, within the 31 bits that every server takes."""
    return int(digest(*key), 16) % (1 << 31)
