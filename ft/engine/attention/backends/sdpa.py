"""Attention over segments with PyTorch's SDPA: one call for each segment, or for a run of small ones."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right

from ft.engine.attention.blocks import Block, blocks_of, segments_in, visibility
from ft.engine.attention.picks import Pick
from ft.engine.attention.tables import Attend
from ft.engine.attention.tiled import TiledAttention
from ft.engine.core.batch import Segments, rows_at, to_device

_SINK_COLUMNS = 8  # the fused kernels take heads whose size is a multiple of this


def prepare(segments: Segments, pick: Pick, window: int | None, device: torch.device, dtype: torch.dtype) -> Attend:
    return (TiledAttention if device.type == "cpu" else SdpaAttention)(segments, window, device, dtype)


class SdpaAttention:
    def __init__(self, segments: Segments, window: int | None, device: torch.device, dtype: torch.dtype) -> None:
        blocks = blocks_of(segments, window)
        self.query_counts = [block.end - block.start for block in blocks]
        self.key_counts = [len(block.keys) for block in blocks]
        keys = np.concatenate([block.keys for block in blocks])
        self.key_index = None if len(keys) == sum(self.query_counts) else to_device(keys, device)
        self._new_masks = lambda extra: [_mask(block, segments, window, extra, device, dtype) for block in blocks]
        self._masks: dict[bool, list[Tensor | None]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        size, sink = value.shape[2], None
        if sinks is not None and not softcap:  # under a soft cap the scores are at hand, and the sinks join them there
            query = F.pad(query, (0, _SINK_COLUMNS), value=1.0)
            key, value = F.pad(key, (0, _SINK_COLUMNS)), F.pad(value, (0, _SINK_COLUMNS))
            sink, sinks = _sink_key(sinks, key, scale), None
        if self.key_index is not None:
            key = rows_at(key, self.key_index)
            value = rows_at(value, self.key_index)
        # Grouped heads can send SDPA to its slow fallback.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        # One split has one backward copy; slices would each fill a tensor of the whole row's size.
        parts = query.split(self.query_counts), key.split(self.key_counts), value.split(self.key_counts)
        if (has_sink_key := sink is not None) not in self._masks:
            self._masks[has_sink_key] = self._new_masks(int(has_sink_key))
        by_head, outputs = None if sinks is None else sinks[:, None, None], []
        for q, k, v, mask in zip(*parts, self._masks[has_sink_key], strict=True):
            if sink is not None:
                k, v = torch.cat([sink, k]), F.pad(v, (0, 0, 0, 0, 1, 0))
            output = attend(_heads_first(q), _heads_first(k), _heads_first(v), mask, scale, softcap, by_head)
            outputs.append(output.squeeze(0).transpose(0, 1))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if sink is None else output[..., :size]


def _sink_key(sinks: Tensor, key: Tensor, scale: float) -> Tensor:
    """A key whose score is the head's sink, for queries that end in ones. So SDPA's fused kernels still serve."""
    wanted = sinks.float() / scale
    rounded = wanted.detach().to(key.dtype)
    halves = torch.stack([rounded, (wanted - rounded).to(key.dtype)], dim=1)  # one 16-bit number would be too coarse
    return F.pad(halves, (key.shape[2] - 2, 0))[None]


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Tensors are [rows, heads, tokens, size]. `sinks` must broadcast to one score for each query."""
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap if softcap else q @ k.mT * scale
    if mask is None or isinstance(mask, CausalBias):
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1 + k.shape[2] - q.shape[2])
    if sinks is None:
        return (scores + mask).softmax(dim=-1, dtype=torch.float32).to(v.dtype) @ v
    scores = torch.cat([scores + mask, sinks.float().expand(*scores.shape[:-1], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., :-1].to(v.dtype) @ v


def _mask(
    block: Block, segments: Segments, window: int | None, extra: int, device: torch.device, dtype: torch.dtype
) -> Tensor | None:
    """An additive mask, made once for all layers. One segment needs none, and takes no memory for it.

    `extra` keys stand before the block's own, and every query sees them.
    """
    queries, keys = block.end - block.start, len(block.keys)
    if len(segments_in(block, segments)) == 1 and keys <= (window or keys):
        return None if queries == extra + keys else causal_lower_right(queries, extra + keys)
    seen = visibility(block, segments, window)
    visible = to_device(np.pad(seen, ((0, 0), (extra, 0)), constant_values=True) if extra else seen, device)
    return torch.full(visible.shape, -torch.inf, dtype=dtype, device=device).masked_fill_(visible, 0.0)
