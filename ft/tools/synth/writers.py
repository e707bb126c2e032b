"""The model that writes the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from ft.engine.generation.endpoint import ChatReply, RequestFailed
from ft.tools.options import SynthOptions
from ft.tools.remote.client import ChatRequest, RemoteModel, seed_for
from ft.tools.remote.forms import response_format
from ft.tools.remote.messages import answer_in
from ft.tools.synth.pairs import SCHEMA

Receive = Callable[[str, str], None]


class Writer(Protocol):
    @property
    def identity(self) -> object: ...

    def write(self, prompts: Mapping[str, str], receive: Receive, *, is_resumed: bool) -> None:
        """`receive` gets each prompt's key and its reply, unless the request fails. The key seeds the sampling."""


@dataclass(frozen=True)
class RemoteWriter:
    model: RemoteModel
    options: SynthOptions

    @property
    def identity(self) -> object:
        return self.model.identity

    def write(self, prompts: Mapping[str, str], receive: Receive, *, is_resumed: bool) -> None:
        self.model.has_earlier_replies = is_resumed

        def on_reply(key: str, reply: ChatReply | RequestFailed) -> None:
            if isinstance(reply, ChatReply):
                receive(key, answer_in(reply) if reply.is_complete else "")

        self.model.ask_all(((key, self._request(key, prompt)) for key, prompt in prompts.items()), on_reply)

    def _request(self, key: str, prompt: str) -> ChatRequest:
        optional = {
            "seed": seed_for(key),
            "temperature": self.options.temperature,
            "max_tokens": self.options.max_new_tokens,
            "response_format": response_format(SCHEMA),
        }
        return ChatRequest([{"role": "user", "content": prompt}], optional)
