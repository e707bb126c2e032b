"""Gives new tokens their rows in a model's embeddings and head. A run and its export must make the same ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def token_tables(network: Any) -> dict[str, Any]:
    """The layers that have a row for each token, by name. Gemma 3n and 4 have a second embedding, for the layers."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    return {name: x for name, x in network.named_modules() if x in ends or name.endswith("embed_tokens_per_layer")}


def vocabulary_sizes(config: Any, vocabulary: int) -> dict[str, int]:
    """The settings of a text config whose tables have grown to this many rows."""
    names = [name for name in ("vocab_size", "vocab_size_per_layer_input") if getattr(config, name, None)]
    return {name: vocabulary if vocabulary > config.vocab_size else getattr(config, name) for name in names}


@torch.no_grad()
def add_token_rows(network: Any, new_ids: Sequence[int]) -> None:
    if not new_ids:
        return
    config = network.config.get_text_config()
    stored_size = config.vocab_size
    before = {name: len(layer.weight) for name, layer in token_tables(network).items()}
    if new_ids[-1] >= stored_size:
        network.resize_token_embeddings(new_ids[-1] + 1, mean_resizing=False)
    for name, layer in token_tables(network).items():
        _fill(layer.weight, before[name], new_ids)


def with_token_rows(weight: Tensor, new_ids: Sequence[int], stored_size: int) -> Tensor:
    """What `add_token_rows` makes of one table's weight or bias, in float32."""
    if not new_ids:
        return weight
    missing = max(0, new_ids[-1] + 1 - len(weight)) if new_ids[-1] >= stored_size else 0
    grown = torch.cat([weight, weight.new_zeros(missing, *weight.shape[1:])]).float()
    if weight.ndim == 2:
        _fill(grown, len(weight), new_ids)
    return grown


def _fill(weight: Tensor | nn.Parameter, stored_rows: int, new_ids: Sequence[int]) -> None:
    """New rows are the mean of the known ones, which leaves predictions nearly as they were."""
    if stored_rows < new_ids[0]:  # Gemma 3n reads its first row for every token past this table's end
        weight[stored_rows:] = weight[0]
        return
    inside = [token for token in new_ids if token < len(weight)]
    weight[inside] = weight[: new_ids[0]].mean(dim=0, dtype=torch.float32).to(weight.dtype)
