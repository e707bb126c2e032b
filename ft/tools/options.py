"""The options of the commands that load a model. Each has a flag's name, and is checked before any library loads."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ft.errors import UserError, quoted, suggest
from ft.recipes.block import Count
from ft.recipes.load import load_recipe
from ft.recipes.schema import Source

Side = Literal["base", "tuned"]
MOST_SAMPLES = 1024
USUAL_REQUESTS = 8  # at once, to a model behind an address
MOST_REQUESTS = 512
_Step = Annotated[int, Field(ge=0)]


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _split(value: Any) -> Any:
    return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value


def _choices(value: Any) -> Any:
    is_list = isinstance(value, str) and value not in ("auto", "off")
    return [each.strip() for each in value.split(",")] if is_list else value


def _schema(value: Any) -> Any:
    """Reads and checks any that is given. A pydantic class stands for its schema."""
    if value is False or value in ("auto", "off"):
        return value or "off"
    from ft.engine.data.schema.checked import BadSchema, check_schema, load_schema

    if isinstance(value, str | Path):
        return load_schema(value, "--schema")
    try:
        return check_schema(value.model_json_schema() if hasattr(value, "model_json_schema") else value)
    except BadSchema as error:
        raise error.at("--schema") from None


def given_source(data: Any, flag: str = "--data") -> Source:
    """What `--data` names."""
    try:
        sources = load_recipe({"model": "any/model", "data": {"train": data}}).data.train
    except UserError as error:
        raise UserError(flag, error.problems[0].cause, error.problems[0].fix) from None
    if len(sources) > 1:
        raise UserError(flag, "this names several sources", "give one file, folder or pattern")
    return sources[0]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Raises `UserError` for a value that is not valid."""
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise UserError(name, "there is no such option", suggest(name, cls.model_fields)) from None
            fix = problem["msg"].replace("Input should be", "give")
            raise UserError(f"--{name.replace('_', '-')}", f"{quoted(values[name])} is not valid here", fix) from None


class SchemaOptions(Options):
    schema: Annotated[Literal["auto", "off"] | dict[str, Any], BeforeValidator(_schema)] = "auto"  # type: ignore[assignment]

    def given_schema(self) -> dict[str, Any] | None:
        return self.schema if isinstance(self.schema, dict) else None


class RemoteOptions(Options):
    url: str | None = None
    api_key_env: str | None = None
    concurrency: Annotated[int, Field(ge=1, le=MOST_REQUESTS)] = USUAL_REQUESTS

    @model_validator(mode="after")
    def _check_remote(self) -> Self:
        if self.url is None and (self.api_key_env or self.concurrency != USUAL_REQUESTS):
            flag = "--api-key-env" if self.api_key_env else "--concurrency"
            raise UserError(flag, "this applies only to a model behind an address", "add `--url URL`")
        for name in ("base", "tasks"):
            if self.url is not None and getattr(self, name, None):
                raise UserError(f"--{name}", "this does not apply to a model behind an address", "remove it")
        return self


class AnswerOptions(SchemaOptions):
    base: bool = False
    system: str | None = None  # in place of the run's; an empty one is none
    max_new_tokens: Count = 512
    temperature: Annotated[float, Field(ge=0, le=10)] = 0.0

    @property
    def side(self) -> Side:
        return "base" if self.base else "tuned"


class PredictOptions(AnswerOptions, RemoteOptions):
    choices: Annotated[Literal["auto", "off"] | list[str], BeforeValidator(_choices)] = "auto"
    seed: _Step = 0
    sheet: str | None = None
    encoding: str | None = None

    def model_post_init(self, context: Any) -> None:
        if not isinstance(self.choices, list):
            return
        if self.given_schema() is not None:
            raise UserError("--schema", "an answer is either one of `--choices`, or JSON", "remove one")
        if len({each.strip() for each in self.choices} - {""}) < max(2, len(self.choices)):
            fix = "write it like `yes,no`; or `auto`, `off`"
            raise UserError("--choices", "it needs two or more different answers", fix)
        if self.temperature:
            cause = "the likeliest of the choices is taken, so nothing is sampled"
            raise UserError("--temperature", cause, "remove one")


class EvalOptions(SchemaOptions, RemoteOptions):
    data: Annotated[Source | None, BeforeValidator(lambda data: data if data is None else given_source(data))] = None
    limit: Count | None = None
    max_new_tokens: Count | None = None
    skip_bad_rows: bool = False
    checkpoint: _Step | None = None
    system: str | None = None
    metric: Annotated[list[Any], BeforeValidator(_listed)] = []  # each `file.py:function`, or a function
    tasks: Annotated[list[str], BeforeValidator(_split)] = []
    export: Path | None = None
    llama_cpp: Path | None = None
    against: str | Path | None = None
    samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] | None = None
    temperature: Annotated[float, Field(ge=0, le=10)] | None = None
    seed: _Step = 0

    def model_post_init(self, context: Any) -> None:
        if (self.temperature or self.seed) and not self.samples:
            flag = "--temperature" if self.temperature else "--seed"
            raise UserError(flag, "answers are greedy unless they are sampled", "add `--samples K`")
        if self.samples and self.export:
            raise UserError("--samples", "an export is only asked for greedy answers", "remove it, or `--export`")
        if self.against == "":
            raise UserError("--against", "it is empty", "name a run, a model's folder or a Hub model")
        if self.url is not None and not self.against:
            raise UserError("--url", "this is the address of the model to compare with", "add `--against NAME`")
        if self.llama_cpp and not self.export:
            raise UserError("--llama-cpp", "this applies only to an export", "add `--export PATH`")


class SynthOptions(RemoteOptions):
    rows: Count | None = None
    max_new_tokens: Count = 512
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    seed: _Step = 0


class ExportOptions(Options):
    format: Literal["merged", "gguf"] = "merged"
    out: Path | None = None
    quantize: str | None = None
    checkpoint: _Step | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    base: str | Path | None = None
    llama_cpp: Path | None = None
    check: bool = True
    push: str | None = None
    public: bool = False
    overwrite: bool = False

    def model_post_init(self, context: Any) -> None:
        for flag, value in {"--quantize": self.quantize, "--llama-cpp": self.llama_cpp}.items():
            if value and self.format != "gguf":
                raise UserError(flag, "this applies only to GGUF", "add `--format gguf`")
        if self.public and not self.push:
            raise UserError("--public", "this applies only to an upload", "add `--push REPO`")
