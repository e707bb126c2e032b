"""Reads a checkpoint's tensors one at a time: as ordinary numbers, or as the bytes of FP8, MXFP4 or NVFP4.

transformers can dequantize only some of those, only while it loads a whole model, and not again to 4 bits.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ft.engine.model.codes import Decode, Encoding
from ft.engine.model.source import SourceModel
from ft.errors import UserError

_VALUE_TYPES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "U8": "e2m1"}
_SCALE_TYPES = {"U8": "e8m0", "F8_E8M0": "e8m0", "F8_E4M3": "e4m3"}
_WEIGHT_SCALES = ("weight_scale", "scale", "qscale_weight")
_FACTOR = "weight_scale_2"
_DIVISOR = "weight_global_scale"
# Activations are not quantized in training.
_OF_ACTIVATIONS = ("activation_scale", ".input_scale", ".input_global_scale", ".qscale_act", ".k_scale", ".v_scale")
_LARGEST_BLOCK = 128


class _Keys(NamedTuple):
    values: str
    scales: str
    factor: str | None  # NVFP4's scale for the whole tensor


@dataclass(frozen=True)
class PlainWeights:
    """`stored` is the checkpoint's `quantization_config`, or None to read its tensors as they are."""

    source: SourceModel
    stored: dict[str, Any] | None
    device: str = "cpu"

    def keys(self) -> list[str]:
        """The keys that the checkpoint would have if it were not quantized."""
        if not self.stored:
            return list(self.source.files)
        plain = {keys.values: key for key, keys in self._coded.items()}
        scales = {key for keys in self._coded.values() for key in keys[1:]}
        kept = (key for key in self.source.files if key not in scales and not key.endswith(_OF_ACTIVATIONS))
        return [plain.get(key, key) for key in kept]

    def read(self, key: str) -> Tensor:
        if not (encoding := self.encoding(key)):
            return self.source.read(key)
        values = self.values(key).to(self.device)
        # bfloat16 holds MXFP4's values exactly.
        dtype = torch.bfloat16 if (encoding.values, encoding.scales) == ("e2m1", "e8m0") else torch.float32
        decode = Decode(encoding, self.scales(key), self.factors(key), dtype).to(self.device)
        return decode(values).contiguous()

    def state_dict(self) -> dict[str, Any]:
        """For `from_pretrained`, which then reads each tensor only when it comes to it."""
        return {key: _Unread(self, key) for key in self.keys()}

    def encoding(self, key: str) -> Encoding | None:
        """None if the tensor is stored as ordinary numbers."""
        if not (keys := self._coded.get(key)):
            return None
        columns = self._shape(key)[-1]
        block = math.gcd(columns, self._spans(key)[1], _LARGEST_BLOCK)
        values = _VALUE_TYPES[self.source.header(keys.values)[0]]
        scales = _SCALE_TYPES.get(self.source.header(keys.scales)[0], "float32")
        return Encoding(values, scales, block, is_transposed=keys.values.endswith("_blocks"))

    def values(self, key: str) -> Tensor:
        """The bytes of each row, mapped from the file."""
        return self.source.mapped(self._coded[key].values).view(torch.uint8).view(*self._shape(key)[:-1], -1)

    def scales(self, key: str) -> Tensor:
        """The bytes of each row's scales, one for each block of its encoding."""
        encoding, shape = self.encoding(key), self._shape(key)
        assert encoding
        scales = self.source.mapped(self._coded[key].scales)
        scales = scales.float() if encoding.scales == "float32" else scales.view(torch.uint8)
        scales = scales.view(self._scales_shape(key))
        rows, columns = self._spans(key)
        scales = _repeated(scales, -1, columns // encoding.block, shape[-1] // encoding.block)
        scales = _repeated(scales, -2, rows, shape[-2])
        return scales.expand(*shape[:-1], -1).flatten().view(torch.uint8).view(*shape[:-1], -1)

    def factors(self, key: str) -> Tensor:
        """The bytes of each row's factor."""
        name, shape = self._coded[key].factor, self._shape(key)
        factor = self.source.read(name).float() if name else torch.ones(())
        factor = factor.reciprocal() if name and name.endswith(_DIVISOR) else factor
        return (torch.ones(*shape[:-1], 1) * factor.view(-1, *[1] * (len(shape) - 1))).view(torch.uint8)

    def _shape(self, key: str) -> list[int]:
        """In values, as they lie in the file."""
        values = self._coded[key].values
        kind, shape = self.source.header(values)
        if values.endswith("_blocks"):
            shape = [*shape[:-2], shape[-2] * shape[-1]]
        return [*shape[:-1], shape[-1] * (2 if kind == "U8" else 1)]

    def _scales_shape(self, key: str) -> list[int]:
        shape = self.source.header(self._coded[key].scales)[1]
        return shape + [1] * (len(self._shape(key)) - len(shape))

    def _spans(self, key: str) -> list[int]:
        """The rows and the columns that share a stored scale. The last blocks may be partial."""
        spans = []
        blocks = self._block_size or (None, None)
        for length, count, block in zip(self._shape(key)[-2:], self._scales_shape(key)[-2:], blocks, strict=True):
            spans.append(block if block and -(-length // block) == count else -(-length // count))
        return spans

    @cached_property
    def _coded(self) -> dict[str, _Keys]:
        """By the key that each quantized tensor would have as ordinary numbers."""
        found, files = {}, self.source.files
        for key in files if self.stored else ():
            if self.source.header(key)[0] not in _VALUE_TYPES or "scale" in key.rpartition(".")[2]:
                continue
            plain = key.removesuffix("_blocks").removesuffix("_packed")
            layer = plain.removesuffix("weight")
            names = [f"{plain}_scale_inv", f"{plain}_scale", f"{plain}_scales", *(layer + x for x in _WEIGHT_SCALES)]
            scales = next((name for name in names if name in files), None)
            factor = next((layer + name for name in (_FACTOR, _DIVISOR) if layer + name in files), None)
            if not scales or (not factor and self.source.header(scales)[0] == "F8_E4M3"):
                cause = f"its quantized {key} has no scales under a name that ft knows"
                raise UserError(self.source.settings.name, cause, "name the model that it was made from")
            found[plain] = _Keys(key, scales, factor)
        return found

    @property
    def _block_size(self) -> list[int] | None:
        stored = self.stored or {}
        groups = (group.get("weights") or {} for group in (stored.get("config_groups") or {}).values())
        return stored.get("weight_block_size") or next(filter(None, (x.get("block_structure") for x in groups)), None)


@dataclass(frozen=True)
class _Unread:
    """Stands for a tensor in the way that safetensors' slices do: indexing reads it."""

    weights: PlainWeights
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.weights.read(self.key)[index]


def _repeated(scales: Tensor, axis: int, repeats: int, count: int) -> Tensor:
    return scales if repeats == 1 else scales.repeat_interleave(repeats, dim=axis).narrow(axis, 0, count)
