"""Brings each service's list of tools, and its calls, into the form that chat templates read."""

from typing import Any

from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import fields_of, parsed
from ft.engine.data.reading import Reading
from ft.engine.data.values import as_structure, as_text, is_empty

Tool = dict[str, Any]
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("call_id", "tool_use_id", "id")


def read_tools(value: Any, name: str) -> list[Tool] | None:
    tools = None if is_empty(value) else as_structure(parsed(value), name)
    if isinstance(tools, dict) and (fields := fields_of(tools)).keys() & {"tools", "function_calling_config"}:
        tools = fields.get("tools")
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in map(parsed, tools)):
        raise BadRow(f"`{name}` is not a list of tools", 'write each like {"type": "function", "function": {...}}')
    return [each for tool in tools for each in _functions(parsed(tool))]


def _functions(tool: Tool) -> list[Tool]:
    fields = fields_of(tool)
    if isinstance(declared := fields.get("function_declarations"), list):
        functions = [_with_json_types(each) for each in declared]
    elif "tool_spec" in fields:
        functions = [fields["tool_spec"]]
    elif "function" in tool or "name" not in tool:
        return [tool]
    else:
        functions = [{key: entry for key, entry in tool.items() if key != "type"}]
    if not all(isinstance(each, dict) for each in functions):
        raise BadRow("a tool is not an object", 'write it like {"name": "...", "parameters": {...}}')
    return [{"type": "function", "function": _with_parameters(each)} for each in functions]


def _with_parameters(function: Tool) -> Tool:
    def schema(entry: Any) -> Any:
        return entry["json"] if isinstance(entry, dict) and list(entry) == ["json"] else entry

    return dict(("parameters", schema(x)) if key in _SCHEMA_KEYS else (key, x) for key, x in function.items())


def _with_json_types(value: Any) -> Any:
    """Gemini writes a schema's types in capitals."""
    if isinstance(value, dict):
        return {k: x.lower() if k == "type" and x in _GEMINI_TYPES else _with_json_types(x) for k, x in value.items()}
    return [_with_json_types(entry) for entry in value] if isinstance(value, list) else value


def read_calls(value: Any, reading: Reading) -> list[dict[str, Any]]:
    calls = as_structure(parsed(value), "tool_calls") or []
    return [_call(parsed(call), reading) for call in (calls if isinstance(calls, list) else [calls])]


def call_id(fields: dict[str, Any]) -> str | None:
    return next((as_text(fields[key], key) for key in ("tool_call_id", *_ID_KEYS) if key in fields), None)


def _call(written: Any, reading: Reading) -> dict[str, Any]:
    call = fields_of(written)
    function = fields_of(parsed(call["function"])) if "function" in call else call
    if not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name", 'write it like {"function": {"name": "...", "arguments": {...}}}')
    key = next((key for key in _ARGUMENT_KEYS if key in function), "arguments")
    arguments = {} if is_empty(function.get(key)) else as_structure(parsed(function[key]), key)
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments are not an object", 'write them like {"name": "value"}')
    reading.unknown_keys(call | function, ("type", "function", "name", "index", key, *_ID_KEYS), "a tool call")
    identity = {} if call_id(call) is None else {"id": call_id(call)}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
