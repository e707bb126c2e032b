"""Columns by which other tools change what a row teaches, and which ft does not follow. Such a row is refused."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ft.engine.data.cells import Cells
from ft.engine.data.names import fold
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import parsed
from ft.engine.data.values import is_empty

_FILLED_FROM_OBJECTS = ("<bbox>", "<ref-object>")  # by ms-swift
_OF_THE_REJECTED_SIDE = ("rejected_images", "rejected_videos", "rejected_audios", "rejected_tools")
_TEMPLATE_ARGUMENTS = ("chat_template_kwargs", "chat_template_args")


def check_unfollowed(
    cells: Cells, unused: Sequence[str], template_args: Mapping[str, Any] | None, *, is_pair: bool
) -> None:
    for name in unused:
        kind = fold(name)
        value = cells.fields[name]
        if kind == "objects" and not is_empty(value):
            _check_placeholders(cells, name)
        elif kind in _OF_THE_REJECTED_SIDE and is_pair and not is_empty(value):
            if value != cells.value(kind.removeprefix("rejected_")):
                cause = f"`{name}` gives the rejected side a prompt of its own, and a pair must share its prompt"
                raise BadRow(cause, "remove the row, or give each side as a labelled row for `method: kto`")
        elif kind in _TEMPLATE_ARGUMENTS and template_args is not None and isinstance(own := parsed(value), dict):
            if other := {key: entry for key, entry in own.items() if entry not in (None, template_args.get(key))}:
                fix = f"for all rows, write:\nmodel:\n  template_args: {json.dumps(other, default=str)}"
                raise BadRow(f"`{name}` gives the chat template arguments for this row alone", fix)
        elif kind == "margin" and is_pair and value and not is_empty(value):
            cells.reading.remark(f"the column `{name}` is not followed, and the pair counts like any other")


def _check_placeholders(cells: Cells, name: str) -> None:
    text = str([cells.value(role) for role in cells.roles if role != "images"])
    for placeholder in _FILLED_FROM_OBJECTS:
        if placeholder in text:
            fix = f"write the names and boxes into the text, in the model's own format, and remove `{name}`"
            raise BadRow(f"`{placeholder}` is to be filled in from `{name}`, and would be trained as it is", fix)
