"""Reads tool calls in a chat template's own syntax, which is learned from how the template writes made-up calls.

A call is a JSON object with the name inside, a name followed by such an object, or a name followed by keys and values.
The markup between those is matched as the template writes it, but for white space.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ft.engine.data.control import restored
from ft.engine.data.functions import Tool
from ft.engine.data.literals import literal_or_text, read_literal, skip_space
from ft.engine.data.read.record import BadRow, check_nesting
from ft.engine.data.template import TAG, common_length

Call = dict[str, Any]
Schemas = Mapping[str, Mapping[str, Any]]  # by a tool's name, the schema of each of its arguments
Write = Callable[[list[Call]], str]  # a turn of these calls, from where they begin. Raises `BadRow`

# In lower case, which a normalising tokenizer keeps.
NAME = "ftname"
_KEYS = ("ftkeya", "ftkeyb")
_TEXT = "ftvalue"
_NUMBER = 73519
_AWKWARD = "a\"b'c\\d"
_PLAIN_NAME = r"""[^\s<>(){}\[\]"':,=]+"""
_PIECE = re.compile(rf"{TAG.pattern}|(\w*\d{{1,9}}\b)|\w+|\S")
_PYTHON_TAG = "<|python_tag|>"  # Llama's models write it before a call, though their template does not


def call_of(name: str, arguments: dict[str, Any]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def call_syntax(write: Write) -> "CallSyntax | None":
    """The first kind of syntax that reads the template's calls back."""
    wanted = [call_of(NAME, {_KEYS[0]: _TEXT, _KEYS[1]: [_NUMBER]})]
    for kind in (_WholeObject, _NameAndObject, _KeysAndValues):
        with suppress(BadRow, ValueError):
            syntax = kind(write)
            if syntax.split(write(wanted), [{"name": NAME}], is_complete=True) == ("", wanted, 0):
                return syntax
    return None


@dataclass(frozen=True)
class _Joints:
    """The markup that may follow an argument, or the name of a call that has none."""

    next_call: str | None  # None if the template writes one call at most, or repeats the name in between
    end: str


class CallSyntax:
    """`head` stands before the first call. `marker` is the tag that it begins with, or else all of it."""

    def __init__(self, head: str) -> None:
        self.head = head.strip()
        tag = TAG.match(self.head)
        self.marker = tag[0] if tag else self.head
        self._is_marked = bool(re.search(r"\w", self.marker))  # otherwise only a tool's name tells a call from text

    def openers(self, tools: list[Tool]) -> list[str]:
        """The texts at which calls may begin."""
        return [self.marker] if self._is_marked else [self.head + name for name in _schemas(tools)]

    def split(self, text: str, tools: list[Tool], *, is_complete: bool) -> tuple[str, list[Call], int]:
        """The text beside the calls, the calls, and how many more were begun. Those stay in the text.

        An incomplete turn has no calls, and its text ends where the first begins.
        """
        schemas = _schemas(tools)
        opener = re.compile("|".join(map(loosely, self.openers(tools))) or "(?!)")
        content = ""
        calls: list[Call] = []
        malformed = at = 0
        while found := opener.search(text, at):
            content += text[at : found.start()]
            try:
                own, at = self._calls(text, found.start(), schemas)
            except (ValueError, BadRow):
                own = []
                at = self._end_of_other_text(text, found, schemas) or found.start()
            if not is_complete and (own or at == found.start()):
                return content.rstrip(), [], 0
            if own:
                content = content.rstrip()
                calls += own
                at = skip_space(text, at) if not content or opener.match(text, skip_space(text, at)) else at
            else:
                malformed += at == found.start()
                at = max(at, found.end())
                content += text[found.start() : at]
        content += text[at:]
        return content.rstrip() if calls else content, calls, malformed

    def _calls(self, text: str, at: int, schemas: Schemas) -> tuple[list[Call], int]:
        at = _expect(self.head, text, at)
        calls = []
        while True:
            name, arguments, joints, at = self._call(text, at, schemas)
            check_nesting(arguments)
            # Encoding refuses NaN and half characters, which no tool or client could be given.
            spelled = json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode().decode()
            calls.append(call_of(*json.loads(restored(spelled))))
            following = _match(joints.next_call, text, at)
            if following is None or not self._begins_call(text, following, schemas):
                return calls, self._end(joints, text, at)
            at = following

    def _call(self, text: str, at: int, schemas: Schemas) -> tuple[str, dict[str, Any], _Joints, int]:
        raise NotImplementedError

    def _begins_call(self, text: str, at: int, schemas: Schemas) -> bool:
        with suppress(ValueError):
            return bool(self._call(text, at, schemas))
        return False

    def _end(self, joints: _Joints, text: str, at: int) -> int:
        """An object shows its own end, so a turn may stop without the markup after it."""
        return len(text) if skip_space(text, at) == len(text) else _expect(joints.end, text, at)

    def _end_of_other_text(self, text: str, opener: re.Match[str], schemas: Schemas) -> int | None:
        """None if what failed to be read here was meant as a call."""
        return None


class _WholeObject(CallSyntax):
    """As in Qwen 3: {"name": "f", "arguments": {...}}."""

    def __init__(self, write: Write) -> None:
        text = write([call_of(NAME, {_KEYS[0]: _TEXT})])
        start = text.index("{", 0, text.rindex(NAME))
        value, end = read_literal(text, start)
        function = value.get("function", value)
        names = [key for key, entry in function.items() if entry == NAME]
        holders = [key for key, entry in function.items() if _KEYS[0] in str(entry)]
        if not (names and holders):
            raise ValueError("the object is not the call")
        super().__init__(text[:start])
        self._name_keys = [names[0], "name"]
        self._argument_keys = [holders[0], "arguments", "parameters"]
        self._before_name = "".join(text[start : text.rindex(NAME)].split())
        self._joints = _Joints(None, text[end:])
        with suppress(BadRow, ValueError):
            twice = write([call_of(NAME, {_KEYS[0]: _TEXT})] * 2)
            self._joints = _Joints(twice[end : twice.index("{", end)], text[end:])

    def openers(self, tools: list[Tool]) -> list[str]:
        return [self.marker] if self._is_marked else [_PYTHON_TAG, self.head + "{"]

    def _calls(self, text: str, at: int, schemas: Schemas) -> tuple[list[Call], int]:
        return super()._calls(text, at + len(_PYTHON_TAG) * text.startswith(_PYTHON_TAG, at), schemas)

    def _call(self, text: str, at: int, schemas: Schemas) -> tuple[str, dict[str, Any], _Joints, int]:
        function, at = _object(text, at)
        function = function["function"] if isinstance(function.get("function"), dict) else function
        name = next((function[key] for key in self._name_keys if key in function), None)
        given = [function[key] or {} for key in self._argument_keys if key in function]
        arguments = given[0] if given else {}
        arguments = _object(arguments, 0)[0] if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("the object is not a call")
        if not (self._is_marked or name in schemas or (given and len(function) == 2)):
            raise ValueError("other JSON may have a name too")
        return name, arguments, self._joints, at

    def _end_of_other_text(self, text: str, opener: re.Match[str], schemas: Schemas) -> int | None:
        if self._is_marked or opener[0] == _PYTHON_TAG:
            return None
        with suppress(ValueError):
            return read_literal(text, opener.start())[1]
        begun = "".join(text[opener.end() - 1 :].split())
        starts = [self._before_name + name for name in schemas]
        return None if any(each.startswith(begun[: len(each)]) for each in starts) else opener.end()


class _NameAndObject(CallSyntax):
    """As in Mistral: f[ARGS]{...}. What stands between the two is skipped, because it may hold an id."""

    def __init__(self, write: Write) -> None:
        self._joints = _joints(write, {_KEYS[0]: _TEXT}, lambda text: read_literal(text, _brace(text))[1])
        text = write([call_of(NAME, {_KEYS[0]: _TEXT})])
        if not text[_brace(text) + 1 :].lstrip().startswith(("'", '"')):
            raise ValueError("the keys are not quoted")
        super().__init__(text.partition(NAME)[0])

    def _call(self, text: str, at: int, schemas: Schemas) -> tuple[str, dict[str, Any], _Joints, int]:
        name, at = _name(text, at, schemas)
        start = text.index("{", at)
        if self.marker and self.marker in text[at:start]:
            raise ValueError("the call has no arguments")
        arguments, at = _object(text, start)
        return name, arguments, self._joints, at

    def _begins_call(self, text: str, at: int, schemas: Schemas) -> bool:
        return skip_space(text, at) < len(text) and super()._begins_call(text, at, schemas)


@dataclass(frozen=True)
class _Pair:
    """The markup of an argument whose value is of some type."""

    before_value: str
    next_key: str
    joints: _Joints

    @classmethod
    def of(cls, write: Write, value: object) -> "_Pair":
        arguments = dict.fromkeys(_KEYS, value)
        spelled = str(value)
        text = write([call_of(NAME, arguments)]).partition(_KEYS[0])[2]
        before_value, _, rest = text.partition(spelled)

        def end_of_call(text: str) -> int:
            return text.index(spelled, text.index(_KEYS[1])) + len(spelled)

        return cls(before_value, rest[: rest.index(_KEYS[1])], _joints(write, arguments, end_of_call))


class _KeysAndValues(CallSyntax):
    """As in Qwen 3.5, GLM, Gemma 4 and Python. Most of them write a string as it is, so only what follows ends it."""

    def __init__(self, write: Write) -> None:
        text = write([call_of(NAME, {_KEYS[0]: _AWKWARD})])
        head, _, rest = text.partition(NAME)
        super().__init__(head)
        self._first_key = rest[: rest.index(_KEYS[0])]
        self._escapes = _AWKWARD not in text
        self._without_arguments = _joints(write, {}, lambda text: text.index(NAME) + len(NAME))
        self._string = _Pair.of(write, _TEXT)
        self._other = _Pair.of(write, _NUMBER)
        before_string = self._string.before_value
        self._shows_types = before_string != self._other.before_value
        quote = before_string[common_length(before_string, self._other.before_value) :].strip()
        self._quote = quote if TAG.fullmatch(quote) else ""

    def _call(self, text: str, at: int, schemas: Schemas) -> tuple[str, dict[str, Any], _Joints, int]:
        name, at = _name(text, at, schemas)
        schema = schemas.get(name, {})
        is_delimited = self._other.before_value.strip().startswith(("<", ">", '"'))
        keys = "|".join([*map(re.escape, schema), r"[^\n<>]+?" if is_delimited else r"[\w.$@-]+"])
        key = rf"\s*({keys})(?={loosely(self._string.before_value)}|{loosely(self._other.before_value)})"
        arguments: dict[str, Any] = {}
        joints = self._without_arguments
        before_key = self._first_key
        while found := re.compile(loosely(before_key) + key).match(text, skip_space(text, at)):
            value, pair, at = self._value(text, found.end(), key, schema.get(found[1]))
            arguments[found[1]] = value
            joints = pair.joints
            before_key = pair.next_key
        if _match(joints.end, text, at) is None and _match(joints.next_call, text, at) is None:
            raise ValueError("the call does not end")
        return name, arguments, joints, at

    def _value(self, text: str, at: int, key: str, schema: Any) -> tuple[Any, _Pair, int]:
        string = self._string
        start = None if self._escapes else _match(string.before_value, text, at)
        if start is None:
            value, end = read_literal(text, _expect(self._other.before_value, text, at), self._quote)
            return value, self._other, end
        # The template's own white space around a value is not part of it, and all other is.
        opening = string.before_value[len(string.before_value.rstrip()) :]
        closing = string.next_key[: skip_space(string.next_key, 0)]
        start += len(opening) * text.startswith(opening, start)
        ends = [_exactly(string.next_key) + key, _exactly(string.joints.end) if string.joints.end.strip() else r"\Z"]
        if string.joints.next_call is not None:
            after_name = f"{loosely(self._first_key)}|{loosely(self._without_arguments.end)}"
            ends.append(rf"{_exactly(string.joints.next_call)}\s*[^\n<>()]+?(?:{after_name})")
        if not (found := re.compile("|".join(ends)).search(text, start)):
            raise ValueError("a value does not end")
        written = text[start : found.start()].removesuffix(closing)
        return written if self._shows_types else _typed(written, schema), string, found.start()

    def _end(self, joints: _Joints, text: str, at: int) -> int:
        return _expect(joints.end, text, at)


@lru_cache(1024)
def loosely(markup: str) -> str:
    """A pattern for the markup, with any white space between its pieces and any id in place of one."""
    pieces = (r"[\w-]+" if piece[1] else re.escape(piece[0]) for piece in _PIECE.finditer(markup))
    return r"\s*".join(pieces)


def _exactly(markup: str) -> str:
    """Like `loosely`, but markup that is only white space has to be there."""
    return loosely(markup) or re.escape(markup)


def _match(markup: str | None, text: str, at: int) -> int | None:
    if markup is not None and not markup.strip():
        return at
    found = None if markup is None else re.compile(loosely(markup)).match(text, skip_space(text, at))
    return found.end() if found else None


def _expect(markup: str, text: str, at: int) -> int:
    if (end := _match(markup, text, at)) is None:
        raise ValueError(f"{markup!r} is missing")
    return end


def _joints(write: Write, arguments: dict[str, Any], end_of_call: Callable[[str], int]) -> _Joints:
    call = call_of(NAME, arguments)
    once = write([call])
    end = once[end_of_call(once) :]
    with suppress(BadRow, ValueError):
        twice = write([call, call])
        between, *others = twice[end_of_call(twice) :].split(NAME)
        if len(others) == 1:
            return _Joints(between, end)
    return _Joints(None, end)


def _brace(text: str) -> int:
    return text.index("{", text.index(NAME))


def _object(text: str, at: int) -> tuple[dict[str, Any], int]:
    value, end = read_literal(text, at)
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    return value, end


def _name(text: str, at: int, schemas: Schemas) -> tuple[str, int]:
    offered = [rf"{re.escape(name)}(?!{_PLAIN_NAME})" for name in sorted(schemas, key=len, reverse=True)]
    if not (found := re.compile("|".join([*offered, _PLAIN_NAME])).match(text, skip_space(text, at))):
        raise ValueError("the call has no name")
    return found[0], found.end()


def _schemas(tools: list[Tool]) -> Schemas:
    functions = [_entry(tool, "function") or tool for tool in tools]
    return {str(each["name"]): _entry(_entry(each, "parameters"), "properties") for each in functions if "name" in each}


def _entry(fields: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return fields[key] if isinstance(fields.get(key), dict) else {}


def _typed(text: str, schema: Any) -> Any:
    """For a template that writes "1" like 1. Where the schema allows a string, only null is read as anything else."""
    value = literal_or_text(text) if text == text.strip() else text
    types = set(_types(schema))
    if "string" in types:
        return None if value is None and "null" in types else text
    return literal_or_text(text.strip()) if types and value is text else value


def _types(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    stated = schema.get("type")
    for kind in stated if isinstance(stated, list) else [stated] * bool(stated):
        yield "string" if str(kind).lower().startswith("str") else str(kind)
    if schema.get("nullable"):
        yield "null"
    if isinstance(schema.get("enum"), list) and all(isinstance(each, str) for each in schema["enum"]):
        yield "string"
    for key in ("anyOf", "oneOf"):
        for option in schema[key] if isinstance(schema.get(key), list) else ():
            yield from _types(option)
