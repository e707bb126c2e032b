"""A request's own arguments for the chat template."""

import json
import re
from dataclasses import replace
from functools import lru_cache

from ft.engine.data.render import Renderer
from ft.errors import UserError
from ft.tools.serve.models import Served
from ft.tools.serve.protocol import ApiError, ChatRequest, CompletionRequest

# These mean something to transformers, or are the request's own.
_RESERVED = re.compile(
    r"messages|conversation|tools|documents|chat_template|add_generation_prompt|continue_final_message|tokenize|"
    r"padding|truncation|max_length|return_\w+|tokenizer_kwargs|self|\w+_tokens?"
)


def renderer_for(request: ChatRequest | CompletionRequest, served: Served) -> Renderer:
    """An argument that the template never names has no effect, so one client can serve several models."""
    renderer = served.trained.renderer
    if not isinstance(request, ChatRequest):
        return renderer
    given = dict(request.chat_template_kwargs or {})
    if reserved := list(filter(_RESERVED.fullmatch, given)):
        raise ApiError(400, f"A request cannot set the template's `{reserved[0]}`.", "chat_template_kwargs")
    if request.reasoning_effort:
        given.setdefault("reasoning_effort", request.reasoning_effort)
    source = renderer.template.source if renderer.template else ""
    own = renderer.task.template_args
    arguments = own | {name: value for name, value in given.items() if name.isidentifier() and name in source}
    try:
        return renderer if arguments == own else _with_arguments(renderer, json.dumps(arguments, sort_keys=True))
    except UserError as error:
        raise ApiError(400, f"With these arguments, {error.problems[0].cause}.", "chat_template_kwargs") from None


@lru_cache(maxsize=16)
def _with_arguments(renderer: Renderer, arguments: str) -> Renderer:
    """How the run's rows reasoned says nothing of the model under other arguments."""
    spelling = replace(renderer.task.spelling, reasons=None)
    return renderer.with_task(template_args=json.loads(arguments), spelling=spelling)
