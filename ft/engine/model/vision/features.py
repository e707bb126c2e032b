"""From a picture to the features that take its tokens' places.

Each picture goes through the tower alone, so its features never depend on its neighbours or on the cache.
"""

from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ft.engine.core.batch import to_device
from ft.engine.core.facts import DECODED_AHEAD_BYTES
from ft.engine.data.media import Entry
from ft.engine.model.vision.cache import FeatureCache, Tensors
from ft.engine.model.vision.parts import VisionParts

_ORDER = "order"


class Features:
    def __init__(self, network: Any, parts: VisionParts, device: torch.device, *, trains: bool) -> None:
        """An adapter's weights ask for a gradient even in a model that is only asked, so `trains` says which it is."""
        self.network = network
        self.device = device
        self.cache = FeatureCache(device)
        self._projectors: list[nn.Module] = list(map(network.get_submodule, parts.projector))
        projector, everything = ({*parts.weights(network, each)} for each in ("projector", "all"))
        self.trains_projector = trains and any(weight.requires_grad for weight in projector)
        self.trains_tower = trains and any(weight.requires_grad for weight in everything - projector)
        self._decoder = ThreadPoolExecutor(1, "ft-pictures")
        self._decoded: dict[Entry, Future[Tensors]] = {}

    def __call__(self, entry: Entry) -> Tensor:
        """[depths, tokens, width]. The first goes in before the layers, and each further one after a layer."""
        if self.trains_tower:  # made again in the backward pass, so that one picture's activations exist at a time
            return checkpoint(self._whole, self._pixels(entry), use_reentrant=False)
        if _key(entry) in self.cache:
            kept = self.cache[_key(entry)]
        else:
            with torch.no_grad():
                pixels = self._pixels(entry)
                kept = self._before_projector(pixels) if self.trains_projector else {"": self._whole(pixels)}
            self.cache[_key(entry)] = kept
        return self._projected(kept) if self.trains_projector else kept[""]

    def decode_ahead(self, entries: Iterable[Entry], *, drop_others: bool = False) -> None:
        """Starts to decode those that the tower will need, as far as the limit allows."""
        needed = dict.fromkeys(entry for entry in entries if _key(entry) not in self.cache)
        for entry in self._decoded.keys() - needed if drop_others else ():
            self._decoded.pop(entry).cancel()
        room = DECODED_AHEAD_BYTES - sum(4 * entry.footprint.values for entry in self._decoded)
        for entry in (each for each in needed if each not in self._decoded):
            if (room := room - 4 * entry.footprint.values) < 0:
                return
            self._decoded[entry] = self._decoder.submit(entry.processor.tower_inputs, entry)

    def _pixels(self, entry: Entry) -> Tensors:
        pixels = ahead.result() if (ahead := self._decoded.pop(entry, None)) else entry.processor.tower_inputs(entry)
        return {name: to_device(x, self.device) for name, x in pixels.items()}

    def _whole(self, pixels: Tensors) -> Tensor:
        output = self.network.base_model.get_image_features(**pixels, return_dict=True)
        return torch.stack(list(map(_rows, [output.pooler_output, *output.get("deepstack_features", ())])))

    def _before_projector(self, pixels: Tensors) -> Tensors:
        """The projectors' arguments, and where the model puts each row of their outputs.

        To find that, the outputs are replaced by their rows' numbers, which the model then sorts as it would features.
        """
        kept: Tensors = {}
        counts = [0]

        def record(index: int, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            for name, value in (*enumerate(args), *kwargs.items()):
                kept[f"{len(counts):03}.{index}.{name}"] = value.clone(memory_format=torch.contiguous_format)
            counts.append(counts[-1] + output.shape[:-1].numel())
            return torch.arange(*counts[-2:], device=output.device).view(*output.shape[:-1], 1)

        with ExitStack() as hooks:
            for index, module in enumerate(self._projectors):
                hooks.callback(module.register_forward_hook(partial(record, index), with_kwargs=True).remove)
            order = self._whole(pixels)
        return kept | {_ORDER: order.squeeze(2)}

    def _projected(self, kept: Tensors) -> Tensor:
        calls: dict[tuple[str, str], Tensors] = {}
        for key in sorted(kept.keys() - {_ORDER}):
            call, index, name = key.split(".")
            calls.setdefault((call, index), {})[name] = kept[key]
        outputs = []
        for (_, index), inputs in calls.items():
            args = [inputs.pop(name) for name in list(inputs) if name.isdecimal()]
            outputs.append(self._projectors[int(index)](*args, **inputs))
        return _rows(outputs)[kept[_ORDER]]


def _key(entry: Entry) -> Hashable:
    return entry.digest, entry.processor.max_pixels


def _rows(features: Any) -> Tensor:
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(map(_rows, features)))
