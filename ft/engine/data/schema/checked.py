"""Reads a JSON Schema, refuses one that cannot be enforced, and holds answers against it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from ft.engine.core.task import Schema
from ft.errors import UserError, quoted

MOST_CHARACTERS = 200_000
MOST_LEVELS = 64  # of the schema's own JSON, where a nested object takes two
_SIMPLIFY = "leave that part out, or write it another way"
_LONGEST_MESSAGE = 300


class BadSchema(ValueError):
    def __init__(self, cause: str, fix: str = _SIMPLIFY) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix

    @classmethod
    def of_library(cls, message: str) -> "BadSchema":
        """llguidance names the keyword, and may go on with the whole grammar."""
        first = " ".join(message.partition("<state>")[0].split())
        return cls(f"the schema cannot be enforced: {first[:_LONGEST_MESSAGE]}")

    def at(self, where: str) -> UserError:
        return UserError(where, self.cause, self.fix)


def load_schema(path: str | Path, where: str) -> Schema:
    """`where` is the key or flag that names the file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(16 * MOST_CHARACTERS)  # indentation does not count towards the limit
            if file.read(1):
                raise _too_large()
        return check_schema(json.loads(content))
    except OSError as error:
        raise UserError(where, f"cannot read {path}: {error.strerror}", "name a JSON Schema file, or `off`") from None
    except RecursionError:
        raise _too_deep().at(where) from None
    except BadSchema as error:
        raise error.at(where) from None
    except ValueError as error:
        raise UserError(where, f"{path} is not JSON ({error})", "fix the file") from None


def check_schema(schema: Any) -> Schema:
    """Raises `BadSchema`. Nothing is fetched."""
    from jsonschema import SchemaError

    if not isinstance(schema, dict):
        raise BadSchema("a schema is a JSON object", 'write one such as {"type": "object", "properties": {...}}')
    references = [each["$ref"] for each in objects_in(schema) if isinstance(each.get("$ref"), str)]
    if outside := [each for each in references if not each.startswith("#")]:
        raise BadSchema(f"`$ref` names {quoted(outside[0])}, and ft fetches nothing", "put that schema under `$defs`")
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode().decode()
    except (TypeError, ValueError) as error:
        raise BadSchema(f"the schema is not JSON ({error})") from None
    if len(text) > MOST_CHARACTERS:
        raise _too_large()
    try:
        _validator_class(schema).check_schema(schema)
    except SchemaError as error:
        place = error.json_path
        raise BadSchema(f"it is not a JSON Schema: at {place}, {error.message[:_LONGEST_MESSAGE]}", "fix it") from None
    grammar = LLMatcher.grammar_from_json_schema(schema | {"x-guidance": {}})
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise BadSchema.of_library(messages[0])
    return schema


def objects_in(value: Any, level: int = 0) -> Iterator[dict[str, Any]]:
    if level > MOST_LEVELS:
        raise _too_deep()
    if isinstance(value, dict):
        yield value
    for entry in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(entry, level + 1)


def parse_answer(text: str) -> Any:
    """Raises `ValueError` for all that is not strictly JSON."""
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class Checker:
    def __init__(self, schema: Schema) -> None:
        from referencing import Registry

        kind = _validator_class(schema)
        self._validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)

    def problem(self, text: str) -> str | None:
        """Ends the sentence "The answer ...". None if it is valid."""
        try:
            value = parse_answer(text)
        except ValueError:
            return f"{quoted(text)} is not JSON"
        try:
            error = next(self._validator.iter_errors(value), None)
        except RecursionError:
            return "is nested too deeply, or the schema refers only to itself"
        return error and f"does not fit the schema: at {error.json_path}, {error.message[:_LONGEST_MESSAGE]}"


def _validator_class(schema: Schema) -> Any:
    from jsonschema import Draft202012Validator, validators

    is_named = isinstance(schema.get("$schema"), str)
    return validators.validator_for(schema, Draft202012Validator) if is_named else Draft202012Validator


def _too_large() -> BadSchema:
    return BadSchema(f"the schema is too large: it may have {MOST_CHARACTERS:,} characters", "shorten it")


def _too_deep() -> BadSchema:
    return BadSchema(f"the schema is too deep: its JSON may have {MOST_LEVELS} levels", "flatten it, or use `$defs`")
