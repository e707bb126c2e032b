"""Draws a token for each row on the device, and hands it to the row once the host asks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import to_device
from ft.engine.generation.requests import Handle
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.sample import HUGE, sample, sample_nucleus, scaled


class Draw:
    """The tokens go to `tokens`, where the next step can read them. Only top-p waits for the device here.

    A row under a constraint must have got all its earlier tokens.
    """

    def __init__(self, handles: Sequence[Handle], logits: Tensor, tokens: Tensor, kernels: Implementation) -> None:
        self.handles = handles
        self._alternatives = None
        self._kept = [x.cursor.allowed() if x.cursor and not x.is_finished else None for x in handles]
        values = np.empty((len(handles), 3), np.float32)
        for own, handle in zip(values, handles, strict=True):
            own[0] = 0 if handle.sampling.is_greedy else handle.sampling.temperature
            own[1:] = handle.random.random(2, dtype=np.float32)
            handle.drawn += 1
        settings = to_device(values, logits.device)
        allowed = _allowed(self._kept, logits)
        top_p = [1.0 if each.sampling.is_greedy else each.sampling.top_p for each in handles]
        if min(top_p) < 1:
            shares = to_device(top_p, logits.device, torch.float32)
            results, keep = sample_nucleus(logits, settings, tokens, shares, allowed)
            if keep is not None and any(each.sampling.records_kept for each in handles):
                rows, ids = keep.nonzero().int().cpu().numpy().T
                for row, own in enumerate(np.split(ids.copy(), np.searchsorted(rows, range(1, len(handles))))):
                    self._kept[row] = own if top_p[row] < 1 else self._kept[row]
        else:
            results = pick(sample, kernels)(logits, settings, tokens, allowed)
        if count := min(max(each.sampling.alternatives for each in handles), logits.shape[1]):
            self._alternatives = scaled(logits, settings[:, :1], allowed).log_softmax(dim=1).topk(count, dim=1)
        self._results = results.to("cpu", non_blocking=results.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if results.is_cuda else None

    def deliver(self) -> list[Handle]:
        """Appends each token to its row, unless that has ended meanwhile. Returns the rows that got one.

        If a constraint then forces all the rest, the row gets that too, and the model never reads it.
        """
        if self._arrival:
            self._arrival.synchronize()
        likeliest = [each.tolist() for each in self._alternatives or ()]
        served = [(row, handle) for row, handle in enumerate(self.handles) if not handle.is_finished]
        results = self._results.numpy().tolist()
        for row, handle in served:
            token, log_prob, entropy = results[row]
            pairs = zip(likeliest[1][row], likeliest[0][row], strict=True) if likeliest else ()
            possible = [pair for pair in pairs if pair[1] > -1.5 * HUGE]
            handle.add(int(token), log_prob, entropy, self._kept[row], possible)
            if handle.cursor and handle.cursor.is_decided:
                handle.add_forced(handle.forced_tokens)
        return [handle for _, handle in served]


def _allowed(masks: Sequence[np.ndarray | None], logits: Tensor) -> Tensor | None:
    """The masks as `sample` takes them. A row without one may have any token."""
    if all(mask is None for mask in masks):
        return None
    bits = np.zeros((len(masks), 4 * -(-logits.shape[1] // 32)), np.uint8)
    for row, mask in zip(bits, masks, strict=True):
        if mask is None:
            row[:] = 0xFF
        else:
            row[: len(mask)] = mask[: len(row)]
    return to_device(bits, logits.device)
