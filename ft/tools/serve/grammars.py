"""What a request's answer is held to: its `response_format`, its `tool_choice`, or else the run's own schema."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ft.engine.core.task import Schema, Spelling
from ft.engine.data.calls import NAME, call_of
from ft.engine.data.formats import Chat
from ft.engine.data.functions import Tool, read_tools
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer
from ft.engine.data.response import QUESTION, Response
from ft.engine.data.schema.checked import MOST_CHARACTERS, BadSchema, check_schema
from ft.engine.data.schema.constraint import Constraint, markup
from ft.engine.data.schema.grammar import json_rule, literal
from ft.engine.data.schema.shape import in_order_of
from ft.errors import quoted
from ft.tools.serve.protocol import ApiError, ChatRequest, CompletionRequest, NamedChoice, SchemaFormat

Request = ChatRequest | CompletionRequest
_PROBE = {"ftkey": "ftvalue"}
_PROBE_AS_JSON = re.compile(r'\{\s*"ftkey"\s*:\s*"ftvalue"\s*\}')
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_JSON_CALL = f'{{"name": "{NAME}", "arguments": ', "}"
_DESCRIBED = 'Call a function by answering with JSON like {"name": ..., "arguments": {...}}. The functions are:'


@dataclass(frozen=True)
class Grammar:
    """`json_calls` are the tools that the model calls in plain JSON, because its template has no such syntax."""

    constraint: Constraint | None = None
    json_calls: frozenset[str] = frozenset()

    def read(self, response: Response) -> Response:
        """Only its end shows whether such an answer is a call."""
        if not self.json_calls:
            return response
        if not response.is_complete:
            return replace(response, content="")
        with suppress(ValueError, TypeError, KeyError):
            value = json.loads(response.content)
            if list(value) == ["name", "arguments"] and value["name"] in self.json_calls:
                return replace(response, content="", calls=[call_of(value["name"], value["arguments"])])
        return response


FREE = Grammar()


def offered_tools(request: Request) -> list[Tool] | None:
    if not isinstance(request, ChatRequest) or request.tool_choice == "none":
        return None
    return read_tools(request.tools, "tools")


def is_formatted(request: Request) -> bool:
    return _must_call(request) or _asked_schema(request) is not None


def with_tools_described(messages: list[Message], tools: list[Tool], system: str | None) -> list[Message]:
    """For a template that has no place for tools. `system` is the run's."""
    if messages[0]["role"] in ("system", "developer"):
        system = messages[0]["content"]
        messages = messages[1:]
    described = "\n".join([_DESCRIBED, *(json.dumps(each.get("function"), ensure_ascii=False) for each in tools)])
    return [{"role": "system", "content": f"{system}\n\n{described}" if system else described}, *messages]


def grammar_for(request: Request, renderer: Renderer) -> Grammar:
    """It may take a while, so it is made before the request reaches the engine's thread."""
    is_chat = isinstance(request, ChatRequest)
    schema = None if _must_call(request) else _asked_schema(request)
    functions = _callable(request) if is_formatted(request) else {}
    is_as_trained = not (isinstance(request, CompletionRequest) and (renderer.task.is_chat or request.echo))
    if is_as_trained and not (request.response_format or offered_tools(request)):
        schema = renderer.task.schema
    if schema is None and not functions:
        return FREE
    param = "tools" if functions else "response_format"
    if len(wanted := json.dumps([schema, functions], ensure_ascii=False)) > MOST_CHARACTERS:
        raise ApiError(400, f"{param}: the schemas are too large: they may have {MOST_CHARACTERS:,} characters.", param)
    try:
        return _compiled(renderer, wanted, verbatim=not is_chat)
    except BadSchema as problem:
        raise ApiError(400, f"{param}: {problem.cause}.", param) from None


def _must_call(request: Request) -> bool:
    return isinstance(request, ChatRequest) and request.tool_choice not in (None, "auto", "none")


def _asked_schema(request: Request) -> Schema | None:
    asked = request.response_format
    if isinstance(asked, SchemaFormat):
        return asked.json_schema.content
    return {"type": "object"} if asked and asked.type == "json_object" else None


def _callable(request: Request) -> dict[str, Schema]:
    """From the name of each tool that may be called to the schema of its arguments."""
    functions = {}
    for function in (each.get("function") for each in offered_tools(request) or ()):
        if not (isinstance(function, dict) and _TOOL_NAME.fullmatch(str(function.get("name", "")))):
            raise ApiError(400, "Each tool must be a function, with a name of letters, digits, `_` and `-`.", "tools")
        functions[str(function["name"])] = _arguments_schema(function.get("parameters"))
    if isinstance(request, ChatRequest) and isinstance(request.tool_choice, NamedChoice):
        if (name := request.tool_choice.function.name) not in functions:
            raise ApiError(400, f"tool_choice: {quoted(name)} is not among the `tools`.", "tool_choice")
        return {name: functions[name]}
    if _must_call(request) and not functions:
        raise ApiError(400, "tool_choice: a call needs `tools`.", "tool_choice")
    return functions


def _arguments_schema(parameters: Any) -> Schema:
    """A function takes no argument that it does not list, unless it says so."""
    if parameters is None:
        parameters = {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ApiError(400, "A tool's `parameters` must be the schema of an object.", "tools")
    return {"type": "object", **({"additionalProperties": False} if "properties" in parameters else {}), **parameters}


@lru_cache(maxsize=32)
def _compiled(renderer: Renderer, wanted: str, *, verbatim: bool) -> Grammar:
    schema, functions = json.loads(wanted)
    if schema is not None:
        schema = in_order_of(renderer.task.schema or {}, check_schema(schema))
    if not functions:
        return Grammar(Constraint.of_schema(renderer, schema, verbatim=verbatim))
    own_syntax = _around_arguments(renderer)
    before, after = own_syntax or _JSON_CALL
    lead = renderer.parse.frame.lead
    has_lead = not own_syntax or before.startswith(lead)
    before = before.removeprefix(lead)

    def spelled(text: str, name: str) -> str:
        return f" {literal(name)} ".join(markup(renderer, part) for part in text.split(NAME))

    rules = []
    options = []
    for number, (name, arguments) in enumerate(functions.items()):
        rules.append(f"arguments_{number}: {json_rule(check_schema(arguments), Spelling())}")
        options.append(f"{spelled(before, name)} arguments_{number} {spelled(after, name)}")
    if schema is not None:
        rules.append(f"content: {json_rule(schema, renderer.task.spelling)}")
        options.append(f"{'' if has_lead else markup(renderer, lead)} content")
    constraint = Constraint(renderer, "\n".join([f"answer: {' | '.join(options)}", *rules]), lead=has_lead)
    return Grammar(constraint, frozenset(() if own_syntax else functions))


@lru_cache(maxsize=32)
def _around_arguments(renderer: Renderer) -> tuple[str, str] | None:
    """What the model writes before and after a call's arguments, if its template writes those as JSON."""
    if not renderer.parse.call_syntax:
        return None
    with suppress(BadRow):
        turn = {"role": "assistant", "content": "", "tool_calls": [call_of(NAME, _PROBE)]}
        question = Chat([QUESTION], None, 1)
        written = renderer.parse(renderer.prompt(question), renderer.answer_tokens(question, turn), verbatim=True)
        if len(parts := _PROBE_AS_JSON.split(written.text)) == 2:
            return parts[0], parts[1]
    return None
