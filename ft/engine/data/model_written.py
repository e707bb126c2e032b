"""Knows the outputs of `ft synth`, `predict` and `audit` by their columns, when they come back as training rows."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import dropwhile
from typing import Any

from ft.engine.data.names import fold
from ft.engine.data.values import as_label, is_empty

PASSAGE = "passage"
SYNTH_COLUMNS = ("prompt", "completion", "source", PASSAGE)
_PREDICTION = re.compile(r"((?:ft_)*prediction)(?:\..+)?")
_BESIDE_A_PREDICTION = re.compile(r"(?:ft_)*(?:(?:prediction|confidence)(?:\..+)?|cut_off|error)")
_AUDIT_COLUMNS = ("suspicion", "suggested")
LIKE_A_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")


def is_from_synth(names: Iterable[str]) -> bool:
    return set(SYNTH_COLUMNS) <= set(map(fold, names))


def is_whole_prediction(name: str) -> bool:
    return "." not in name and bool(_PREDICTION.fullmatch(name))


def added_columns(names: Collection[str]) -> list[str]:
    """Those that `ft predict` or `ft audit` put after the user's own."""
    added = list(_AUDIT_COLUMNS) if all(name in names for name in _AUDIT_COLUMNS) else []
    if "confidence" in names:
        later = dropwhile(lambda name: not is_whole_prediction(name), names)
        added += filter(_BESIDE_A_PREDICTION.fullmatch, later)
    return added


def as_written(fields: dict[str, Any]) -> dict[str, Any]:
    """A row of a CSV file, without the quote that ft puts before a model's text that looks like a formula."""
    quoted = [name for name, x in fields.items() if isinstance(x, str) and x[:1] == "'" and LIKE_A_FORMULA.match(x, 1)]
    if not quoted:
        return fields
    own = SYNTH_COLUMNS if is_from_synth(fields) else added_columns(fields)
    return fields | {name: fields[name][1:] for name in quoted if name in own}


def is_model_written(fields: Mapping[str, Any], unused: Collection[str]) -> bool:
    return (PASSAGE in fields and is_from_synth(fields)) or bool(_used_prediction(fields, unused))


def _used_prediction(fields: Mapping[str, Any], unused: Collection[str]) -> str | None:
    """The column of a model's whole answer, if it or one of its fields has a role in the row."""
    if "confidence" not in fields:
        return None
    used = (_PREDICTION.fullmatch(name) for name in fields if name not in unused)
    return next((found[1] for found in used if found and found[1] in fields), None)


def is_unanswered(fields: Mapping[str, Any], unused: Collection[str]) -> bool:
    """Whether the row would teach a prediction that failed or was cut off, whose empty fields pass for null."""
    if not (name := _used_prediction(fields, unused)):
        return False
    cut_off = fields.get(name.replace("prediction", "cut_off"), fields.get("cut_off"))
    return is_empty(fields[name]) or (isinstance(cut_off, str | int) and bool(as_label(cut_off)))
