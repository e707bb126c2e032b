"""Knows the outputs of `ft synth` and `ft predict` by their columns, when they come back as training rows."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ft.engine.data.names import fold
from ft.engine.data.values import as_label, is_empty

PASSAGE = "passage"
SYNTH_COLUMNS = ("prompt", "completion", "source", PASSAGE)
_PREDICTION = re.compile(r"((?:ft_)*prediction)(?:\..+)?")


def is_from_synth(names: Iterable[str]) -> bool:
    return set(SYNTH_COLUMNS) <= set(map(fold, names))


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
