"""A model behind OpenAI's API. The address gets the requests and the key that the user named, and nothing else."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ft.errors import brief, hide_secrets, quoted

_REQUEST_SECONDS = 300.0
_CONNECT_SECONDS = 10.0
# The client adds others from the environment, such as OpenAI's key and organisation.
_SENT_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type"}
_CLIENTS_OWN_HEADER = "x-stainless-raw-response"  # it reads this back from the request
_BAD_REQUEST = (400, 422)
_SHORTEST_KEY = 8


@dataclass(frozen=True)
class ChatReply:
    text: str  # without the reasoning that the server sends apart
    is_complete: bool
    attempts: int
    calls: list[dict[str, Any]] = field(default_factory=list)  # each with its `arguments` as text
    tokens: list[tuple[bytes, float]] = field(default_factory=list)  # with their log-probabilities, if it gave those
    confidence: float | None = None  # `ft serve` gives it for a label


class RequestFailed(Exception):
    """One request got no answer. The message says why, and has no secret."""

    def __init__(self, problem: str, *, is_unreachable: bool = False, is_about_request: bool = False) -> None:
        super().__init__(problem)
        self.is_unreachable = is_unreachable
        self.is_about_request = is_about_request  # such as one that is too long, and not the server's state


class EndpointRefused(Exception):
    """No request will get an answer, because the key or else the address or the model's name is wrong."""

    def __init__(self, problem: str, *, is_about_key: bool) -> None:
        super().__init__(problem)
        self.is_about_key = is_about_key


class Endpoint:
    """For one event loop. `counts` sums `prompt_tokens`, `completion_tokens`, `failures` and `rate_limits`."""

    def __init__(self, url: str, model: str, api_key_env: str | None = None) -> None:
        """Raises `ValueError` for a wrong `url` or `api_key_env`."""
        if not _is_address(url):
            raise ValueError("`url` must be like http://localhost:8000/v1")
        self._key = os.environ.get(str(api_key_env), "").strip() if api_key_env else None
        if self._key == "":  # the name is not repeated, in case it is the key itself
            raise ValueError("`api_key_env` must name an environment variable that is set")
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise ValueError("the variable that `api_key_env` names has characters that no key has")
        parts = urlsplit(url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self.url = f"{parts.scheme}://{parts.netloc}{path}"  # without the query, which may hold a key
        self.model = model
        self.counts: Counter[str] = Counter()
        self._query = dict(parse_qsl(parts.query))
        self._is_taken: dict[str, bool] = {}  # what is known of optional parameters
        import_module("openai.resources.chat")  # it takes a second, which no request's time limit should count

    async def chat(
        self, messages: Sequence[Any], *, retries: int, optional: Mapping[str, Any] = {}, **parameters: Any
    ) -> ChatReply:
        """`optional` has parameters that the server may refuse, the least needed first. They are then left out."""
        import openai

        offered = {name: value for name, value in optional.items() if self._is_taken.get(name, True)}
        refused: dict[str, bool] = {}  # whether the error named it
        while True:
            try:
                reply = await self._request(messages, retries, {**parameters, **offered})
                break
            except openai.APIStatusError as error:
                if not (suspect := self._suspect(error, list(offered))):
                    raise self._error_for(error) from None
                self.counts["failures"] -= 1
                refused[suspect] = suspect in error.response.text
                del offered[suspect]
            except openai.APIError as error:
                cause = error.__cause__ or error
                is_unreachable = type(cause).__name__ in ("ConnectError", "ConnectTimeout")
                raise RequestFailed(self._hidden(brief(cause)), is_unreachable=is_unreachable) from None
        proven = [name for name, is_named in refused.items() if is_named or name == list(refused)[-1]]
        # A parameter that was taken before stays in use: `max_tokens` may be refused only after a long prompt.
        self._is_taken = dict.fromkeys(proven, False) | self._is_taken | dict.fromkeys(offered, True)
        if len(proven) < len(refused):  # the others were left out on a guess, and the answer should have them
            others = {name: value for name, value in optional.items() if name not in proven}
            return await self.chat(messages, retries=retries, optional=others, **parameters)
        return reply

    @property
    def refused_parameters(self) -> set[str]:
        return {name for name, is_taken in self._is_taken.items() if not is_taken}

    async def close(self) -> None:
        if client := vars(self).pop("_client", None):
            await client.close()

    @cached_property
    def _client(self) -> Any:
        import openai

        hooks: Any = {"request": [self._on_request], "response": [self._on_response]}
        return openai.AsyncOpenAI(
            base_url=self.url,
            api_key="set by the hook",
            default_query=self._query,
            timeout=openai.Timeout(_REQUEST_SECONDS, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    async def _on_request(self, request: Any) -> None:
        for name in set(request.headers) - {*_SENT_HEADERS, _CLIENTS_OWN_HEADER}:
            del request.headers[name]
        request.headers["User-Agent"] = self._client.user_agent
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        self.counts["failures"] += 1  # until a response says otherwise

    async def _on_response(self, response: Any) -> None:
        is_limited = response.status_code == 429
        self.counts["rate_limits"] += is_limited
        self.counts["failures"] -= is_limited or response.is_success

    async def _request(self, messages: Sequence[Any], retries: int, parameters: Mapping[str, Any]) -> ChatReply:
        """The client tries again after a failure, but not after a response that is not a chat completion."""
        attempts = 0
        while True:
            completions = self._client.with_options(max_retries=retries - attempts).chat.completions
            response = await completions.with_raw_response.create(model=self.model, messages=messages, **parameters)
            attempts += 1 + response.retries_taken
            try:
                return self._read(json.loads(response.text), attempts)
            except (ValueError, LookupError, TypeError, AttributeError):
                self.counts["failures"] += 1
                if attempts > retries:
                    raise RequestFailed(f"not a chat completion: {quoted(self._hidden(response.text), 200)}") from None

    def _read(self, completion: Any, attempts: int) -> ChatReply:
        choice = completion["choices"][0]
        content = choice["message"].get("content") or ""
        if not isinstance(content, str):
            parts = [{"text": part} if isinstance(part, str) else part for part in content]
            content = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
        for name in ("prompt_tokens", "completion_tokens"):
            self.counts[name] += (completion.get("usage") or {}).get(name) or 0
        is_complete = choice.get("finish_reason") not in ("length", "content_filter")
        calls = [{"function": each["function"]} for each in choice["message"].get("tool_calls") or ()]
        confidence = choice["confidence"] if isinstance(choice.get("confidence"), float) else None
        return ChatReply(content, is_complete, attempts, calls, _tokens(choice), confidence)

    def _suspect(self, error: Any, offered: list[str]) -> str | None:
        """The optional parameter to try without: the one that the error names, or one that has never been taken."""
        untried = [name for name in offered if not self._is_taken.get(name)]
        if error.status_code in _BAD_REQUEST or error.status_code >= 500:
            named = [name for name in offered if name in error.response.text]
            return next(iter(named + untried if error.status_code in _BAD_REQUEST else named), None)
        return None

    def _error_for(self, error: Any) -> Exception:
        status = error.status_code
        said = error.response.headers.get("Location", "") if status < 400 else error.response.text
        problem = f"HTTP {status}: {quoted(self._hidden(said), 200)}"
        if status < 400 or status in (401, 403, 404, 405):
            return EndpointRefused(problem, is_about_key=status in (401, 403))
        return RequestFailed(problem, is_about_request=status in (*_BAD_REQUEST, 413))

    def _hidden(self, text: str) -> str:
        for secret in filter(None, [self._key, *(x for x in self._query.values() if len(x) >= _SHORTEST_KEY)]):
            text = text.replace(secret, "...")
        return hide_secrets(text)


def _tokens(choice: Any) -> list[tuple[bytes, float]]:
    """Servers differ in these, and an answer does without them."""
    try:
        entries = choice["logprobs"]["content"]
        return [(bytes(x.get("bytes") or x["token"].encode(errors="replace")), float(x["logprob"])) for x in entries]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def _is_address(url: str) -> bool:
    try:
        return bool(re.fullmatch(r"https?://[^/?\s@]+([/?]\S*)?", url)) and urlsplit(url).port != 0
    except ValueError:  # a port that is no number
        return False
