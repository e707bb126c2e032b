"""A row's values by role, as text or as turns."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ft.engine.data.columns import Columns, ObjectColumn
from ft.engine.data.functions import Tool, read_tools
from ft.engine.data.messages import Message, read_messages
from ft.engine.data.parts import text_of
from ft.engine.data.pictures.picture import Picture
from ft.engine.data.pictures.sources import pictures_in, with_pictures
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import conversation_in, fields_of, is_message, parsed, parts_in
from ft.engine.data.reading import KEEP_AS_TEXT, Reading
from ft.engine.data.values import is_empty

Turns = str | list[Message]
_ENVELOPE_KEYS = ("messages", "conversations", "contents", "tools", "system", "system_instruction")


class Cells:
    def __init__(self, fields: Mapping[str, Any], columns: Columns, reading: Reading) -> None:
        self.fields, self.roles, self.reading = fields, columns.roles, reading
        self._envelope: dict[str, Any] = {}  # what stands beside the messages, as in OpenAI's `input`

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    def name(self, role: str) -> str:
        return self.roles[role].written if role in self.roles else role

    def value(self, role: str) -> Any:
        if role not in self.roles:
            return self._envelope.get(role)
        return self.roles[role].value(self.fields, partial(text_of, reading=self.reading))

    def has(self, role: str) -> bool:
        return not is_empty(self.value(role))

    def needed(self, role: str) -> Any:
        if is_empty(value := self.value(role)):
            raise BadRow(f"`{self.name(role)}` is empty", "fill it in, or remove the row")
        return value

    def text(self, role: str) -> str:
        return text_of(self.needed(role), self.name(role), self.reading)

    def system(self) -> str | None:
        if not self.has("system"):
            return None
        value = parsed(self.value("system"))
        messages = [] if self.reading.json_as_text else conversation_in(value) or []
        if len(messages) != 1:
            return self.text("system") or None
        return read_messages(messages, self.name("system"), self.reading)[0]["content"] or None

    @cached_property
    def attachments(self) -> list[Picture]:
        if "images" not in self:
            return []
        if not (pictures := pictures_in(self.value("images"), self.reading.folder)):
            self.reading.remark(f"`{self.name('images')}` is empty, so the row is trained without a picture from it")
        return pictures

    def attached(self, messages: list[Message]) -> list[Message]:
        """The messages with the row's attachments in their places."""
        return with_pictures(messages, self.attachments)

    def refuse_attachments(self) -> None:
        if self.attachments:
            raise BadRow("plain text has no place for a picture", "name the text as `completion` in `data.columns`")

    def storable_fields(self) -> Mapping[str, Any]:
        """The fields without attachments' bytes. Their files' names stay."""
        if all(isinstance(each.content, Path) for each in self.attachments):
            return self.fields
        return {**self.fields, **dict.fromkeys(self.roles["images"].names.values())}

    def tools(self) -> list[Tool] | None:
        value = self.value("tools")
        return read_tools(self._envelope.get("tools") if is_empty(value) else value, self.name("tools"))

    def messages(self, role: str) -> list[Message]:
        value = parsed(self.needed(role))
        if isinstance(value, dict) and not is_message(value) and (fields := fields_of(value)).keys() & _ENVELOPE_KEYS:
            self._envelope |= {"system": fields.get("system_instruction")} | fields
            self.reading.unknown_keys(fields, _ENVELOPE_KEYS, f"`{self.name(role)}`")
        return read_messages(value, self.name(role), self.reading)

    def turns(self, role: str) -> Turns:
        """Reads a cell as a string or as messages, which a table holds as text."""
        written, name = self.needed(role), self.name(role)
        if isinstance(self.roles.get(role), ObjectColumn):  # its keys may well be `role` and `content`
            return written
        if self.reading.json_as_text and not isinstance(written, list):
            return self.text(role)
        if conversation_in(value := parsed(written)):
            return self.messages(role)
        if self.reading.json_as_text or not (parts := parts_in(value)):
            return self.text(role)
        speaker = "user" if role == "prompt" else "assistant"
        turns = read_messages([{"role": speaker, "parts": parts}], name, self.reading)
        return turns[0]["content"] if len(turns) == 1 and len(turns[0]) == 2 else turns

    def refuse_table(self, roles: tuple[str, ...]) -> None:
        """A whole table may have been saved as one row, with a column's values in each cell."""
        values = [self.value(role) for role in roles]
        if self.reading.json_as_text or not all(isinstance(value, list | dict) and value for value in values):
            return
        is_list = all(isinstance(x, list) and len(x) == len(values[0]) and isinstance(x[0], str) for x in values)
        is_indexed = all(isinstance(x, dict) and all(str(key).isdecimal() for key in x) for x in values)
        if is_indexed or (is_list and not any(conversation_in(x) or parts_in(x) for x in values)):
            names = " and ".join(f"`{self.name(role)}`" for role in roles)
            cause = f"the row looks like a whole table, with {len(values[0])} values in {names}"
            raise BadRow(cause, f"save one row to a line, as `to_json(orient='records', lines=True)`; {KEEP_AS_TEXT}")
