"""The one way from a row's value to text that is trained, and what there is to say about a row."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ft.engine.data.read.record import BadRow, Shown
from ft.engine.data.read.structure import holds_chat
from ft.engine.data.values import as_text, is_empty

KEEP_AS_TEXT = "if the model is to see it as JSON text, set `data.json_as_text: true`"


@dataclass(slots=True)
class Reading:
    """One row's reading. Each remark ends the sentence "In N rows ...", and is counted for a note."""

    json_as_text: bool = False
    folder: Path | None = None  # that attachments' paths are relative to; without one, no file is read
    remarks: list[str] = field(default_factory=list)

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def text(self, value: Any, name: str) -> str:
        """Any value as text. Messages and parts are refused, because they should have been read as such before."""
        if not self.json_as_text:
            if holds_chat(value):
                cause = f"`{name}` holds messages or their parts, in a place or a spelling that cannot be read as such"
                raise BadRow(cause, f"give them as a column of their own, as a whole JSON list; {KEEP_AS_TEXT}")
            if isinstance(value, dict | list):
                self.remark(f"`{name}` is a list or an object, and is trained as its JSON text")
        if isinstance(value, Shown) and value.remark:
            self.remark(f"`{name}` {value.remark}")
        return as_text(value, name)

    def unknown_keys(self, fields: Mapping[str, Any], known: Collection[str], owner: str) -> None:
        for key, value in fields.items():
            if key not in known and not is_empty(value):
                self.remark(f"{owner} has the key `{key[:40]}`, which is not used")
