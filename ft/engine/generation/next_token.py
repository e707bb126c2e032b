"""Draws a token for each row on the device, and hands it to the row once the host asks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import to_device
from ft.engine.generation.requests import Handle
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.sample import sample, sample_nucleus, scaled


class Draw:
    """The tokens go to `tokens`, where the next step can read them. Only top-p waits for the device here."""

    def __init__(self, handles: Sequence[Handle], logits: Tensor, tokens: Tensor, kernels: Implementation) -> None:
        self.handles, self._kept, self._alternatives = handles, None, None
        values = np.empty((len(handles), 3), np.float32)
        for own, handle in zip(values, handles, strict=True):
            own[0] = 0 if handle.sampling.is_greedy else handle.sampling.temperature
            own[1:] = handle.random.random(2, dtype=np.float32)
            handle.drawn += 1
        settings = to_device(values, logits.device)
        top_p = [1.0 if each.sampling.is_greedy else each.sampling.top_p for each in handles]
        if min(top_p) < 1:
            results, keep = sample_nucleus(logits, settings, tokens, to_device(top_p, logits.device, torch.float32))
            if keep is not None and any(each.sampling.records_kept for each in handles):
                rows, ids = keep.nonzero().int().cpu().numpy().T
                self._kept = np.split(ids.copy(), np.searchsorted(rows, range(1, len(handles))))
        else:
            results = pick(sample, kernels)(logits, settings, tokens)
        if count := min(max(each.sampling.alternatives for each in handles), logits.shape[1]):
            self._alternatives = scaled(logits, settings[:, :1]).log_softmax(dim=1).topk(count, dim=1)
        self._results = results.to("cpu", non_blocking=results.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if results.is_cuda else None

    def deliver(self) -> list[Handle]:
        """Appends each token to its row, unless that has ended meanwhile. Returns the rows that got one."""
        if self._arrival:
            self._arrival.synchronize()
        likeliest = [each.tolist() for each in self._alternatives or ()]
        served = [(row, handle) for row, handle in enumerate(self.handles) if not handle.is_finished]
        results = self._results.numpy().tolist()
        for row, handle in served:
            completion, sampling, (token, log_prob, entropy) = handle.completion, handle.sampling, results[row]
            completion.tokens.append(int(token))
            completion.log_probs.append(log_prob)
            completion.entropies.append(entropy)
            if self._kept and sampling.records_kept and sampling.top_p < 1:
                completion.kept.append(self._kept[row])
            if sampling.alternatives:
                pairs = list(zip(likeliest[1][row], likeliest[0][row], strict=True))
                completion.alternatives.append(pairs[: sampling.alternatives])
            handle.on_token(handle)
        return [handle for _, handle in served]
