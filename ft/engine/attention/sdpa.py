"""Attention over segments with PyTorch's SDPA: one call for each segment, or for a run of small ones."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ft.engine.batch import Segments

# What one more call costs, in query-key pairs: a fixed part, and gathering its keys as if it had this many queries.
_CALL_PAIRS = 4096
_GATHER_QUERIES = 48
_WINDOW_QUERIES = 512  # a segment longer than its window is cut up, so that masks stay small


@dataclass
class _Block:
    """The queries from `start` to `end` of the flat row, and every key that one of them can see."""

    start: int
    end: int
    keys: np.ndarray

    @property
    def cost(self) -> int:
        return (self.end - self.start + _GATHER_QUERIES) * len(self.keys) + _CALL_PAIRS


class SdpaAttention:
    def __init__(self, segments: Segments, window: int | None, device: torch.device, dtype: torch.dtype) -> None:
        blocks = _merged(_blocks(segments, window))
        self.query_counts = [block.end - block.start for block in blocks]
        self.key_counts = [len(block.keys) for block in blocks]
        keys = np.concatenate([block.keys for block in blocks])
        self.key_index = None if len(keys) == sum(self.query_counts) else torch.from_numpy(keys).to(device)
        self.masks = [_mask(block, segments, window, device, dtype) for block in blocks]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None) -> Tensor:
        if self.key_index is not None:
            key, value = key.index_select(0, self.key_index), value.index_select(0, self.key_index)
        if softcap or query.device.type != "cpu":  # elsewhere, grouped heads can send SDPA to its slow fallback
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        # One split has one backward copy; slices would each fill a tensor of the whole row's size.
        parts = query.split(self.query_counts), key.split(self.key_counts), value.split(self.key_counts)
        outputs = [
            attend(_heads_first(q), _heads_first(k), _heads_first(v), mask, scale, softcap).squeeze(0).transpose(0, 1)
            for q, k, v, mask in zip(*parts, self.masks, strict=True)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    if not softcap:
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap
    if mask is None:
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    return (scores + mask).softmax(dim=-1, dtype=torch.float32).to(v.dtype) @ v


def _blocks(segments: Segments, window: int | None) -> list[_Block]:
    blocks = []
    for start, length, keys in zip(segments.starts, segments.lengths, segments.keys, strict=True):
        if not window or len(keys) <= window:
            blocks.append(_Block(start, start + length, keys))
            continue
        inherited = len(keys) - length
        for first in range(0, length, _WINDOW_QUERIES):
            last = min(first + _WINDOW_QUERIES, length)
            seen = keys[max(0, inherited + first - window + 1) : inherited + last]
            blocks.append(_Block(start + first, start + last, seen))
    return blocks


def _merged(blocks: list[_Block]) -> list[_Block]:
    """Joins neighbours where one masked call is cheaper than two, as for short rows under a long prefix."""
    merged = blocks[:1]
    for block in blocks[1:]:
        joined = _Block(merged[-1].start, block.end, np.union1d(merged[-1].keys, block.keys))
        if joined.cost < merged[-1].cost + block.cost:
            merged[-1] = joined
        else:
            merged.append(block)
    return merged


def _mask(
    block: _Block, segments: Segments, window: int | None, device: torch.device, dtype: torch.dtype
) -> Tensor | None:
    """An additive mask, made once for all layers. None where plain causal attention is the same."""
    first, last = np.searchsorted(segments.starts, [block.start, block.end - 1], side="right") - 1
    if first == last and len(block.keys) == block.end - block.start <= (window or len(block.keys)):
        return None
    related = np.stack([np.isin(block.keys, keys) for keys in segments.keys[first : last + 1]])
    segment_of_query = np.searchsorted(segments.starts, np.arange(block.start, block.end), side="right") - 1 - first
    query_positions, key_positions, related_keys, rows = (
        torch.from_numpy(array).to(device)
        for array in (
            segments.positions[block.start : block.end, None],
            segments.positions[block.keys],
            related,
            segment_of_query,
        )
    )
    visible = related_keys[rows] & (key_positions <= query_positions)
    if window:
        visible &= key_positions > query_positions - window
    return torch.full(visible.shape, -torch.inf, dtype=dtype, device=device).masked_fill_(visible, 0.0)
