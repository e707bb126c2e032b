"""Runs a plain transformers model on its weights as they are, with float32 arithmetic.

In 16 bits the arithmetic alone would move the outputs about as far as a short run does.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ft.engine.core.example import Example
from ft.engine.model.base import decoder_layers
from ft.engine.model.heads.lookup import head_on
from ft.engine.model.modality import Tower

_BATCH_TOKENS = 512


def compute_in_float32(network: Any) -> None:
    """Widens each decoder layer only while it runs, so that the model takes little more memory than before."""
    layers = decoder_layers(network)
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    for weight in _narrow_weights(network):
        if weight not in in_layers:
            weight.data = weight.data.float()
    for layer in layers:
        _widen_while_running(layer)


@torch.no_grad()
def logits_of(network: Any, tower: Tower, row: np.ndarray) -> Tensor:
    """As [places, width]. A head with one output has no spread at a place, so all its places count as one."""
    ids = torch.tensor(row[None], dtype=torch.long, device=network.device)
    inputs = {"input_ids": ids} | tower.own_inputs([row], ids)
    outputs = head_on(network).plain_outputs(network, inputs)[0].float().cpu()
    return outputs.T if outputs.shape[1] == 1 else outputs


@torch.no_grad()
def values_of(network: Any, tower: Tower, examples: list[Example]) -> np.ndarray:
    """The head's value for each supervised token, which for a language model is its log-probability."""
    head = head_on(network)
    values = []
    for batch in _batches(examples):
        rows = [each.tokens for each in batch]
        ids = _padded(rows, network.device).long()
        is_token = _padded([np.ones_like(row) for row in rows], network.device).long()
        is_supervised = _padded([each.supervised for each in batch], network.device)
        inputs = {"input_ids": ids, "attention_mask": is_token} | tower.own_inputs(rows, ids)
        values.append(head.plain_values(head.plain_outputs(network, inputs), ids, is_supervised).cpu())
    return torch.cat(values).double().numpy()


def _narrow_weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.dtype in (torch.float16, torch.bfloat16)]


def _widen_while_running(layer: nn.Module) -> None:
    stored = {weight: weight.data for weight in _narrow_weights(layer)}

    def widen(*unused: Any) -> None:
        for weight, values in stored.items():
            weight.data = values.float()

    def restore(*unused: Any) -> None:
        for weight, values in stored.items():
            weight.data = values

    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(restore)


def _batches(examples: list[Example]) -> Iterator[list[Example]]:
    size = max(1, _BATCH_TOKENS // max(map(len, examples)))
    return (examples[start : start + size] for start in range(0, len(examples), size))


def _padded(rows: list[np.ndarray], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
