import torch
from torch import Tensor

from ft.kernels.c.library import as_rows, call, typed


def sample(logits: Tensor, settings: Tensor, tokens: Tensor, allowed: Tensor | None = None) -> Tensor:
    results = settings.new_empty(len(tokens), 3)
    words = None if allowed is None else allowed.view(torch.int32).flatten()
    matrices = typed(logits[: len(tokens)]), as_rows(settings, results.shape), results
    call("sample", *matrices, tokens, words, *logits.shape)
    return results
