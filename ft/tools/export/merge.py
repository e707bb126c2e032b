"""The tuned model's weights, one after another, under the names that its base's checkpoint has for them."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ft.engine.model.base import Base
from ft.engine.model.new_tokens import token_tables, with_token_rows
from ft.tools.export.adapter import WeightAdapter
from ft.tools.export.layout import Layout, cannot_place
from ft.tools.export.quantized import Rounding
from ft.tools.export.shards import cast

_STALE_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")
_TOKEN_TABLES = ("embed_tokens.weight", "head.weight")


class Merge:
    """Takes the model's weights from `values`, and the keys and all other tensors from `original`.

    The two differ after every weight was trained, because a run saves only what transformers loaded.
    `is_tied` says whether the head and the embeddings are one weight. An adapter on either can part them.
    Each weight is first rounded to `dtype`, as loading it is. One that the adapter then changes comes in float32.
    """

    def __init__(self, base: Base, values: Layout, original: Layout, rounding: Rounding, dtype: torch.dtype) -> None:
        self.base = base
        self.values = values
        self.original = original
        self.rounding = rounding
        self.dtype = dtype
        self.adapter = WeightAdapter(base, base.spec.saved_adapter) if base.spec.saved_adapter else None
        skeleton = base.skeleton
        paths = {module: path for path, module in skeleton.named_modules()}
        embedding = skeleton.get_input_embeddings()
        head = base.head.layer(skeleton)
        self.embedding = paths[embedding]
        self.head = paths[head]
        self.is_tied = self.was_tied = embedding.weight is head.weight
        self._token_tables = token_tables(skeleton)
        self._unmerged = set(self.adapter.names if self.adapter else ())

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        original, values = self.original, self.values
        unwanted = _STALE_BUFFERS + self.base.head.unused_weights
        tied = (f"{self.embedding}.weight", f"{self.head}.weight") if self.was_tied else ()
        if any(name in values.groups for name in tied):
            yield from self._tied_pair(tied)
        for group, keys in original.groups.items():
            if group not in original.group_of:
                yield from ((key, self._unloaded(key)) for key in keys if not key.endswith(unwanted))
            elif group in values.group_of and group not in tied:
                yield from self._group(original, group)
        for group in values.groups:
            if group in values.group_of and group not in original.group_of and group not in tied:
                yield from self._group(values, group)
        for name in sorted(self._unmerged.intersection(self.base.head.new_weights)):  # the base is a language model
            yield name, self._tuned(name, torch.zeros(self.base.skeleton.get_parameter(name).shape))
        if self._unmerged:
            raise cannot_place(min(self._unmerged))

    @cached_property
    def kept_in_float32(self) -> set[str]:
        """The keys that a 16-bit checkpoint holds in float32, such as that of a router's bias."""
        source = self.original.tensors.source
        wide = {key for key in source.files if source.header(key)[0] == "F32"}
        return set() if wide & set(self.original.groups.get(f"{self.embedding}.weight", wide)) else wide

    def _group(self, layout: Layout, group: str) -> Iterator[tuple[str, Tensor]]:
        key = layout.groups[group][0]
        weights = {
            name: self._tuned(name, self._as_loaded(key, self.rounding(name, self.values.read(name))))
            for name in layout.names(group)
        }
        yield from layout.as_stored(group, weights).items()

    def _as_loaded(self, key: str, tensor: Tensor) -> Tensor:
        is_wide = self.dtype == torch.float32 or key in self.kept_in_float32
        return tensor if is_wide else cast(tensor, self.dtype, key)

    def _unloaded(self, key: str) -> Tensor:
        """A tensor that training never saw. A multi-token-prediction layer's own embeddings get rows for new tokens."""
        tensor = self._as_loaded(key, self.original.tensors.read(key))
        source = self.original.tensors.source
        stored = self.original.groups.get(f"{self.embedding}.weight")
        if key.endswith(_TOKEN_TABLES) and stored and list(tensor.shape) == source.header(stored[0])[1]:
            return torch.cat([tensor, tensor.mean(dim=0).expand(self.base.vocabulary - len(tensor), -1)])
        return tensor

    def _tuned(self, name: str, weight: Tensor) -> Tensor:
        if name.rpartition(".")[0] in self._token_tables:
            weight = with_token_rows(weight, self.base.new_token_ids, self.base.text_config.vocab_size)
        self._unmerged.discard(name)
        return self.adapter(name, weight) if self.adapter else weight

    def _tied_pair(self, names: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        stored = self._as_loaded(names[0], self.values.read(next(name for name in names if name in self.values.groups)))
        embedding, head = (self._tuned(name, stored) for name in names)
        self.is_tied = embedding is head or torch.equal(embedding.float(), head.float())
        for name, weight in list(zip(names, (embedding, head), strict=True))[: 1 if self.is_tied else 2]:
            keys = self.original.groups.get(name) or revert_weight_conversion(self.base.skeleton, {name: weight})
            yield next(iter(keys)), weight
