"""The requests of OpenAI's API that ft takes, its limits, and its errors."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, ValidationError

MOST_BODY_BYTES = 2 << 20
MOST_BODY_BYTES_WITH_MEDIA = 20 << 20  # if some model takes attachments
MOST_ATTACHMENTS = 16
MOST_PIXELS = 25_000_000  # of one picture
MOST_PIXELS_IN_ALL = 100_000_000
MOST_MESSAGES = 2048  # with their parts and calls
MOST_TOOLS = 128
MOST_CHARS_OF_A_TOKEN = 32  # on average. A longer text is refused without being tokenized
MOST_ROWS = 256  # that run or wait, over all requests
MOST_CHOICES = 16  # of one request
USUAL_NEW_TOKENS = 1024
_MOST_TEMPLATE_ARGUMENTS = 16

Stop = Annotated[str, Field(min_length=1, max_length=200)]
Positive = Annotated[int, Field(ge=1)]
TemplateValue = StrictBool | StrictInt | StrictFloat | Annotated[str, Field(max_length=1000)] | None
T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)
List = Annotated[list[T], Field(fail_fast=True)]  # or a long list would get an error for each entry


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: ValidationError, renamed: Mapping[str, str] = {}) -> "ApiError":
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        param = str(problem["loc"][0]) if problem["loc"] else None
        param = param and renamed.get(param, param)
        unknown = f"`{problem['loc'][-1]}` in it" if problem["loc"][1:] else "this argument"
        cause = f"ft serve does not know {unknown}" if problem["type"] == "extra_forbidden" else problem["msg"]
        return cls(400, f"{param or 'The body'}: {cause}.", param)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class PlainFormat(_Strict):
    type: Literal["text", "json_object"]


class NamedSchema(_Strict):
    """A schema is always enforced, whatever `strict` says."""

    content: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class SchemaFormat(_Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class FunctionName(BaseModel):
    name: str


class NamedChoice(_Strict):
    type: Literal["function"]
    function: FunctionName


class Hinted(_Strict):
    """What OpenAI takes for its own accounts, caches and queues, and what only advises a model. None has an effect."""

    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    parallel_tool_calls: bool | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None


class Common(Hinted):
    """What would change an answer and is not supported may only have its neutral value."""

    model: str
    max_tokens: Positive | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[List[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    labels: bool | None = None  # ft's own: answer from the run's closed set


class ChatRequest(Common):
    messages: Annotated[List[dict[str, Any]], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Positive | None = None
    tools: Annotated[List[dict[str, Any]], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    chat_template_kwargs: Annotated[dict[str, TemplateValue], Field(max_length=_MOST_TEMPLATE_ARGUMENTS)] | None = None
    reasoning_effort: Annotated[str, Field(max_length=20)] | None = None
    verbosity: str | None = None
    prediction: dict[str, Any] | None = None
    modalities: List[Literal["text"]] | None = None


class CompletionRequest(Common):
    prompt: str | List[str] | List[int] | List[List[int]]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: None = None


def parse_request(kind: type[R], body: bytes) -> R:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise ApiError.of(error) from None
