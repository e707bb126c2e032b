"""A request to `/v1/responses`, as the chat request that it stands for. Nothing is stored between requests."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ft.errors import quoted
from ft.tools.serve.protocol import (
    MOST_MESSAGES,
    MOST_TOOLS,
    ApiError,
    ChatRequest,
    Hinted,
    List,
    Positive,
    TemplateValue,
)

Json = dict[str, Any]
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_AS_IN_A_CHAT = {"model", "temperature", "top_p", "stream", "chat_template_kwargs", "labels"}
_RENAMED = {"messages": "input", "response_format": "text", "reasoning_effort": "reasoning"}


class Text(BaseModel):
    format: Json | None = None


class Reasoning(BaseModel):
    effort: str | None = None


class ResponsesRequest(Hinted):
    model: str
    input: str | Annotated[List[Json], Field(max_length=MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    tools: Annotated[List[Json], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: str | Json | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: List[Literal["reasoning.encrypted_content"]] | None = None
    truncation: Literal["auto", "disabled"] | None = None  # a prompt that is too long is refused under both
    top_logprobs: Literal[0] | None = None
    chat_template_kwargs: dict[str, TemplateValue] | None = None
    labels: bool | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    def as_chat(self) -> ChatRequest:
        if name := next((name for name in _STATEFUL if getattr(self, name)), None):
            raise ApiError(400, f"{name}: ft serve stores nothing. Send the whole conversation as `input`.", name)
        choice = self.tool_choice
        if isinstance(choice, dict):
            choice = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
        own = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": self.tools and list(map(_tool, self.tools)),
            "tool_choice": choice,
            "response_format": _response_format(self.text and self.text.format),
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        try:
            return ChatRequest.model_validate(self.model_dump(include=_AS_IN_A_CHAT) | own)
        except ValidationError as error:
            raise ApiError.of(error, _RENAMED) from None

    def _messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for number, item in enumerate(items, start=1):
            try:
                _add(messages, _message(item))
            except (KeyError, TypeError, AttributeError):
                raise ApiError(400, f"input: item {number} lacks a field, or has a wrong one.", "input") from None
        return messages


def _message(item: Json) -> Json:
    match item.get("type") or "message":
        case "message":
            role = "system" if item["role"] == "developer" else item["role"]
            return {"role": role, "content": _content(item["content"])}
        case "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "content": "", "reasoning_content": "\n".join(x["text"] for x in parts)}
        case other:
            raise ApiError(400, f"input: ft serve takes no item of the type {quoted(other)}.", "input")


def _add(messages: list[Json], message: Json) -> None:
    """Reasoning, text and calls are items of their own, and together one turn. So are two system prompts."""
    last = messages[-1] if messages else {}
    if last.get("role") == message["role"] == "system":
        last["content"] += "\n\n" + message["content"]
    elif last.get("role") == message["role"] == "assistant" and "reasoning_content" not in message:
        last["content"] += message["content"]
        if "tool_calls" in message:
            last.setdefault("tool_calls", []).extend(message["tool_calls"])
    else:
        messages.append(message)


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = list(map(_part, content))
    return "".join(each["text"] for each in parts) if all("text" in each for each in parts) else parts


def _part(part: Json) -> Json:
    match part["type"]:
        case "input_text" | "output_text" | "text":
            return {"type": "text", "text": part["text"]}
        case "input_image":
            return {"type": "image_url", "image_url": {"url": part["image_url"]}}
        case other:
            raise ApiError(400, f"input: ft serve takes no part of the type {quoted(other)}.", "input")


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise ApiError(400, f"tools: ft serve runs no tool of its own, such as {quoted(tool.get('type'))}.", "tools")
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": "function", "function": function}


def _response_format(given: Any) -> Json | None:
    if not given or given.get("type") != "json_schema":
        return given or None
    return {"type": "json_schema", "json_schema": {key: value for key, value in given.items() if key != "type"}}
