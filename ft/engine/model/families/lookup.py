"""Finds a module's family: the one class in the file here that is named like its folder in `transformers.models`."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import nn

from ft.engine.model.families.family import Family
from ft.engine.model.mixers import mixer_of
from ft.kernels.rms_norm import Norm


def family_of(instance: Any) -> Family:
    """The family of a module or a config."""
    return _identify(instance.__class__)[0]


def part_of(module: Any) -> str | None:
    """`norm`, `attention`, `mlp`, `mixer` or `layer`, if ft has a fused forward for the module."""
    family, part = _identify(module.__class__)
    if part is None:
        return "mixer" if mixer_of(module) else None
    return part if family.fuses(module) and (part != "mlp" or family.activation(module)) else None


class LayerParts(NamedTuple):
    first_norm: Any
    mixer: Any  # attention, or what takes its place
    second_norm: Any
    mlp: Any  # or a mixture of experts
    residual_scale: float


def whole_layer(layer: Any) -> LayerParts | None:
    """The parts of a decoder layer that runs as one fused forward, which keeps fewer activations."""
    if part_of(layer) != "layer":
        return None
    family = family_of(layer)
    parts = LayerParts._make([*_present(layer, family.layer_parts), family.residual_scale(layer)])
    return parts if all(map(part_of, parts[:3])) else None


def linears_of(block: Any) -> tuple[tuple[nn.Module, ...], nn.Module] | None:
    """The linear layers that read a known block's input, and the one that makes its output."""
    part, family, mixer = part_of(block), family_of(block), mixer_of(block)
    names = {"attention": family.attention_linears, "mlp": family.mlp_linears, "mixer": mixer and mixer.linears}
    if not (found := _present(block, names.get(part or "") or ())):
        return None
    return tuple(found[:-1]), found[-1]


def norm_of(module: nn.Module) -> Norm:
    return family_of(module).read_norm(module)


def _present(module: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    return [found for name in names if (found := module._modules.get(name)) is not None]


@cache
def _identify(kind: Any) -> tuple[Family, str | None]:
    kind = next(each for each in kind.__mro__ if not each.__name__.startswith("FSDP"))  # FSDP makes a subclass
    folder = kind.__module__.split(".")[2] if kind.__module__.startswith("transformers.models.") else None
    if not (folder and find_spec(name := f"{__package__}.{folder}")):
        return Family(), None
    (family,) = (own() for own in vars(import_module(name)).values() if getattr(own, "__module__", None) == name)
    parts = ("norm", "attention", "mlp", "layer")
    return family, next((part for part in parts if getattr(family, part) == kind.__name__), None)
