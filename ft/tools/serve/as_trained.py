"""`--url` states the answer's form in the system prompt. A run that has learned the form is asked without that."""

from contextlib import suppress

from ft.engine.core.task import Schema, Task
from ft.tools.remote.forms import OneOf, schema_instruction
from ft.tools.serve.protocol import ChatRequest, CompletionRequest, SchemaFormat

Request = ChatRequest | CompletionRequest
_FOR_A_LABEL = {"labels": True, "response_format": None, "logprobs": None}


def as_trained(request: Request, task: Task) -> tuple[Request, list[str]]:
    """The request to serve, and the labels to choose from. Any other client's request stays as it is."""
    if isinstance(request, ChatRequest) and isinstance(request.response_format, SchemaFormat):
        schema = request.response_format.json_schema.content or {}
        if task.schema is not None and (bare := _without(schema_instruction(schema), request)):
            return bare, task.choices
        named = _labels_in(schema)
        own = [each for each in task.choices if each.strip() in named]
        if own and len(own) == len(named) and (bare := _without(OneOf(named).instruction, request)):
            return bare.model_copy(update=_FOR_A_LABEL), own
    return request, task.choices


def _labels_in(schema: Schema) -> list[str]:
    with suppress(LookupError, TypeError):
        return list(map(str, schema["properties"]["answer"]["enum"]))
    return []


def _without(instruction: str, request: ChatRequest) -> ChatRequest | None:
    """None if the system prompt does not end with it."""
    first, *rest = request.messages
    content = first.get("content")
    if not (rest and first.get("role") in ("system", "developer") and isinstance(content, str)):
        return None
    if content == instruction:
        return request.model_copy(update={"messages": rest})
    own = content.removesuffix(f"\n\n{instruction}")
    return None if own == content else request.model_copy(update={"messages": [first | {"content": own}, *rest]})
