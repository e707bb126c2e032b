"""Puts pictures into a pass: as features in a flat row, or as the model's own inputs in a rectangle."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ft.engine.attention.both_ways import Block, BothWays, StoredKeys
from ft.engine.attention.segments import Attention
from ft.engine.core.batch import to_device
from ft.engine.data.media import Entry
from ft.engine.data.pictures.processor import TYPE_INPUTS
from ft.engine.data.pictures.table import PictureTable
from ft.engine.model.families.lookup import family_of
from ft.engine.model.modality import RowEnd, Tower
from ft.engine.model.row_slice import WHOLE_ROW, RowSlice
from ft.engine.model.vision.cache import FeatureCache
from ft.engine.model.vision.features import Features
from ft.engine.model.vision.parts import VisionParts


@dataclass(frozen=True)
class _Placed:
    """The pictures of a flat row, in its order. A picture that rows share is listed once."""

    entries: list[Entry]
    blocks: list[Block]
    positions: np.ndarray | None  # [3, tokens], for a model that has such


class Vision(Tower):
    def __init__(self, network: Any, media: PictureTable, device: torch.device, *, trains: bool) -> None:
        self.network = network
        self.media: PictureTable = media
        self.parts = VisionParts.of(network)
        self.family = family_of(network.config)
        self.features = Features(network, self.parts, device, trains=trains)
        self.shifts_positions = self.family.has_grid_positions

    def own_inputs(self, rows: Sequence[np.ndarray], ids: Tensor) -> dict[str, Tensor]:
        if not (entries := self.media.entries_in(rows)):
            return {}
        inputs = entries[0].processor([entry.decoded() for entry in entries])
        pixels = {name: to_device(x, ids.device) for name, x in inputs.items() if name != "attention_mask"}
        types = {name: (ids < 0).long() for name in TYPE_INPUTS if name in inputs}
        # The model counts the tokens that get a feature, so one that it has sampled itself must not look like them.
        text = ids.where(ids != self.media.processor.token_id, 0)
        return pixels | types | {"input_ids": self._model_ids(text)}

    def flat_inputs(
        self,
        ids: Tensor,
        rows: Iterable[RowEnd],
        attention: Attention,
        stored: StoredKeys | None = None,
        row_slice: RowSlice = WHOLE_ROW,
    ) -> AbstractContextManager[dict[str, Any]]:
        if not (placed := self._lay_out(ids.numel(), rows)):
            return nullcontext({})
        applies = partial(self.family.sees_both_ways, self.network.config.get_text_config())
        return self._injecting(placed, ids, BothWays(attention, placed.blocks, applies, stored), row_slice)

    def position_shift(self, prompt: np.ndarray) -> int:
        return int(_grid_positions(len(prompt) + 1, self.media.found_in(prompt))[0, -1]) - len(prompt)

    def always_used(self) -> AbstractContextManager[Any]:
        """The embeddings are made to depend on every trained weight here, by a factor of zero."""

        def tie(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return embedded + 0 * sum(weight.sum() for weight in self._trained_weights)

        return self.network.get_input_embeddings().register_forward_hook(tie)

    def drop_idle_gradients(self, rows: Iterable[np.ndarray]) -> None:
        if not self.media.entries_in(rows):
            for weight in self._trained_weights:
                weight.grad = None

    def prefetch(self, rows: Iterable[np.ndarray]) -> None:
        self.features.decode_ahead(self.media.entries_in(rows), drop_others=True)

    def new_cache(self, processes: int) -> FeatureCache:
        cache = FeatureCache(self.features.device)
        cache.keep_on_disk(processes)
        return cache

    def use_cache(self, cache: FeatureCache) -> None:
        self.features.cache = cache

    @property
    def _trained_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.parts.weights(self.network, "all") if weight.requires_grad]

    def _lay_out(self, size: int, rows: Iterable[RowEnd]) -> _Placed | None:
        """None if no row has a picture, in this pass or before it."""
        by_start: dict[int, tuple[Entry, Block]] = {}
        positions = np.zeros((3, size), np.int64) if self.shifts_positions else None
        has_pictures = False
        for row in rows:
            pictures = self.media.found_in(row.tokens)
            before = len(row.tokens) - len(row.places)
            has_pictures |= bool(pictures)
            for entry, own in pictures:
                if own[0] >= before:
                    block = Block(row.places[own - before], row.keys[: own[-1] + 1])
                    by_start[block.places[0]] = entry, block
            if positions is not None:
                positions[:, row.places] = _grid_positions(len(row.tokens), pictures)[:, before:]
        ordered = [by_start[start] for start in sorted(by_start)]
        return _Placed([x for x, _ in ordered], [x for _, x in ordered], positions) if has_pictures else None

    @contextmanager
    def _injecting(
        self, placed: _Placed, ids: Tensor, attention: Attention, row_slice: RowSlice
    ) -> Iterator[dict[str, Any]]:
        ids = row_slice.cut(ids)
        inputs = {"input_ids": self._model_ids(ids), "ft_attention": attention}
        if placed.positions is not None:
            inputs["position_ids"] = row_slice.cut(to_device(placed.positions[:, None], ids.device))
        parts = [row_slice.among(block.places) for block in placed.blocks]
        own = [each for each in zip(placed.entries, placed.blocks, parts, strict=True) if each[2].stop > each[2].start]
        if not own:
            yield inputs
            return
        entries = dict.fromkeys(entry for entry, _, _ in own)
        self.features.decode_ahead(entries)
        features = {entry: self.features(entry) for entry in entries}
        first, *deeper = torch.cat([features[entry][:, part] for entry, _, part in own], dim=1)
        in_row = np.concatenate([block.places[part] for _, block, part in own])
        places = to_device(in_row - row_slice.start, ids.device)

        def inject(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embedded = kwargs["inputs_embeds"]
            kwargs["inputs_embeds"] = embedded.index_copy(1, places, first[None].to(embedded.dtype))
            if deeper:
                kwargs |= {"visual_pos_masks": ids < 0, "deepstack_visual_embeds": deeper}
            if len(deeper) >= self.network.config.get_text_config().num_hidden_layers:
                kwargs.pop("ft_wanted", None)  # features are added after the last layer too
            return args, kwargs

        with self.network.get_decoder().register_forward_pre_hook(inject, with_kwargs=True):
            yield inputs

    def _model_ids(self, ids: Tensor) -> Tensor:
        return ids.where(ids >= 0, self.media.processor.token_id)


def _grid_positions(length: int, pictures: list[tuple[Entry, np.ndarray]]) -> np.ndarray:
    """A picture's tokens have its start as their time, and their row and column from there. Text goes on after the
    greatest of those."""
    positions = np.tile(np.arange(length), (3, 1))
    for entry, places in pictures:
        grid = np.divmod(np.arange(len(places)), entry.footprint.columns)
        positions[:, places] = positions[0, places[0]] + np.stack([0 * grid[0], *grid])
        positions[:, places[-1] + 1 :] -= len(places) - 1 - np.max(grid)
    return positions
