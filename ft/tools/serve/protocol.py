"""The requests of OpenAI's API that ft takes, its limits, and its errors."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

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

Stop = Annotated[str, Field(min_length=1, max_length=200)]
Positive = Annotated[int, Field(ge=1)]
T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # or a long list would get an error for each entry


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: ValidationError) -> "ApiError":
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        param = str(problem["loc"][0]) if problem["loc"] else None
        cause = "ft serve does not know this argument" if problem["type"] == "extra_forbidden" else problem["msg"]
        return cls(400, f"{param or 'The body'}: {cause}.", param)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Common(_Strict):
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
    user: str | None = None
    labels: bool | None = None  # ft's own: answer from the run's closed set


class TextFormat(_Strict):
    type: Literal["text"]


class ChatRequest(Common):
    messages: Annotated[List[dict[str, Any]], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Positive | None = None
    tools: Annotated[List[dict[str, Any]], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    response_format: TextFormat | None = None
    parallel_tool_calls: bool | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None


class CompletionRequest(Common):
    prompt: str | List[str] | List[int] | List[List[int]]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: None = None


def parse_request(kind: type[ChatRequest | CompletionRequest], body: bytes) -> ChatRequest | CompletionRequest:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise ApiError.of(error) from None
