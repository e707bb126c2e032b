"""Reads rows that are tokens already."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ft.engine.core.example import IGNORED, Example
from ft.engine.data.cells import Cells
from ft.engine.data.names import fold
from ft.engine.data.read.record import BadRow
from ft.engine.data.values import as_structure, is_empty

_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "loss_masks")


def read_tokenized(cells: Cells, others: Sequence[str], vocabulary: int) -> list[Example]:
    """`others` are the columns without a role, among which may be masks and positions."""
    tokens = _numbers(cells.needed("input_ids"), "input_ids")
    labels = _numbers(cells.value("labels"), "labels") if cells.has("labels") else tokens
    if not len(tokens) or tokens.min() < 0 or tokens.max() >= vocabulary:
        cause = f"`input_ids` must hold ids from 0 to {vocabulary - 1}"
        raise BadRow(cause, "tokenize the rows with this model's tokenizer")
    if len(labels) != len(tokens) or ((labels != tokens) & (labels != IGNORED)).any():
        raise BadRow("`labels` is not aligned with `input_ids`", "each label is its own token or -100, not shifted")
    supervised, is_real, is_start = labels != IGNORED, np.ones(len(tokens), bool), np.zeros(len(tokens), bool)
    if cells.has("seq_lengths"):
        lengths = _numbers(cells.value("seq_lengths"), "seq_lengths")
        if not len(lengths) or lengths.min() < 1 or lengths.sum() != len(tokens):
            raise BadRow(f"`seq_lengths` does not add up to the {len(tokens)} tokens", "give each document's length")
        is_start[np.cumsum(lengths)[:-1]] = True
    for name in others:
        kind, value = fold(name), cells.fields[name]
        if is_empty(value) or not (kind == "position_ids" or kind.endswith(("_mask", "_masks"))):
            continue
        if len(values := _numbers(value, name)) != len(tokens):
            raise BadRow(f"`{name}` has {len(values)} entries for {len(tokens)} tokens", "give one for each token")
        if kind == "position_ids":
            is_start |= values == 0
        elif kind == "attention_mask":
            is_real = _without_padding(values)
            is_start[1:] |= values[1:] != values[:-1]  # packed documents may be numbered in it
        elif kind in _LOSS_MASKS and np.isin(values, (0, 1)).all():
            supervised &= values == 1
        elif not values.all():
            raise BadRow(f"`{name}` would be ignored", "remove it, and mark unsupervised tokens -100 in `labels`")
    tokens, supervised, is_start = tokens[is_real], supervised[is_real], is_start[is_real]
    is_start[0] = True
    starts = np.flatnonzero(is_start)[1:]
    return list(map(Example, np.split(tokens, starts), np.split(supervised & ~is_start, starts)))


def _numbers(value: Any, name: str) -> np.ndarray:
    values = as_structure(value, name)
    kinds = (int, bool) if "mask" in name.lower() else (int,)
    if not (isinstance(values, list) and all(type(value) in kinds and abs(value) < 2**31 for value in values)):
        raise BadRow(f"`{name}` is not a list of whole numbers", "write it like [1, 2, 3]")
    return np.array(values, dtype=np.int32)


def _without_padding(mask: np.ndarray) -> np.ndarray:
    real = np.flatnonzero(mask)
    if not len(real) or real[-1] - real[0] + 1 != len(real):
        fix = "pad only at the ends, and mark unsupervised tokens -100 in `labels`"
        raise BadRow("`attention_mask` hides every token, or some in the middle of the row", fix)
    return mask != 0
