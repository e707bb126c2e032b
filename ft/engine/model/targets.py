"""Finds the layers and the fused expert weights that `lora.targets` names, and spells them out for PEFT."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from ft.engine.model.heads.lookup import output_layer
from ft.engine.model.towers import renamed, text_modules
from ft.recipes.patterns import ALL_LINEAR, is_named, is_pattern, with_owners

_LINEAR = (nn.Linear, Conv1D)
_ADAPTABLE = (*_LINEAR, nn.Embedding, nn.Conv1d)
# What the parts of a fused weight are called in an expert of its own.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
# These mixers read some layers' weights without calling them, so PEFT refuses an adapter there or it would do nothing.
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_READ_BY_MAMBA = ("out_proj", "conv1d", "dt_proj")


def expert_weights(model: Any) -> dict[str, nn.Parameter]:
    """The weights that hold one matrix for each expert, by name."""
    owners = ((path, module) for path, module in model.named_modules() if "Expert" in type(module).__name__)
    weights = (each for path, module in owners for each in module.named_parameters(path, recurse=False))
    return {name: weight for name, weight in weights if weight.ndim == 3}


def embedding_names(model: Any) -> list[str]:
    """The names of the input embedding and of the head."""
    names = {module: name for name, module in model.named_modules()}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return [names[module] for module in ends if module in names]


def matching(names: Iterable[str], endings: Iterable[str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(dotted)]


def counted(names: Iterable[str]) -> dict[str, int]:
    """How many layers there are of each kind. Those of experts are told apart from the others of their name."""
    ends = (name.split(".")[-2:] for name in names)
    return dict(Counter(".".join(end) if "expert" in end[0] else end[-1] for end in ends))


@dataclass(frozen=True)
class Targets:
    """What `wanted` names in a model that has no adapter yet. `saved` are the modules that are trained whole."""

    model: Any
    wanted: str | Sequence[str]
    saved: Sequence[str] = ()
    is_dora: bool = False  # PEFT has none for fused experts, so `all-linear` leaves them out
    tower: Sequence[str] = ()  # the layers of a tower that are adapted as well
    excluded: Sequence[str] = ()
    has_experts: bool = True  # `lora.experts`
    within: tuple[str, ...] = ("",)  # what a name in the text model has to start with
    own_paths: dict[str, str] = field(default_factory=dict)  # as `Base.own_paths`

    @property
    def asked(self) -> Sequence[str]:
        return [self.wanted] if isinstance(self.wanted, str) else self.wanted

    @property
    def is_plain(self) -> bool:
        """Whether `wanted` alone says what is adapted, in words that PEFT has too."""
        is_narrowed = self.excluded or not self.has_experts or self.within != ("",)
        is_listed = all(target != ALL_LINEAR and not is_pattern(target) for target in self.asked)
        return not is_narrowed and (self.wanted == ALL_LINEAR or is_listed)

    @cached_property
    def by_target(self) -> dict[str, list[str]]:
        """The names of the layers and expert weights that each target matches."""
        tower = {"the tower": list(self.tower)} if self.tower else {}
        return {target: list(filter(self._is_allowed, self.matched(target))) for target in self.asked} | tower

    def matched(self, target: str) -> list[str]:
        """What the target names, before any other key leaves some out. A router only if it can mean nothing else."""
        if target == ALL_LINEAR:
            return self._all_linear()
        found = [name for name in (*self.adaptable, *self._experts) if is_named(self._names_of(name), target)]
        return [name for name in found if name not in self.routers] or found

    def inside(self, module: str) -> list[str]:
        """What an entry of `excluded` names."""
        return [name for name in (*self.adaptable, *self._experts) if self._lies_in(name, module)]

    def in_towers(self, pattern: str) -> list[str]:
        """The linear layers beside the text model that a pattern names, and that are not adapted."""
        layers = (name for name, module in self.model.named_modules() if isinstance(module, nn.Linear))
        others = (name for name in layers if name not in self.adaptable and name not in self.tower)
        return [name for name in others if is_named([name], pattern)]

    @cached_property
    def names(self) -> list[str]:
        found = dict.fromkeys(name for names in self.by_target.values() for name in names)
        return [name for name in found if not any(f".{whole}." in f".{name}." for whole in self.saved)]

    @property
    def layers(self) -> list[str]:
        return [name for name in self.names if name not in self._experts]

    @property
    def experts(self) -> list[str]:
        return [name for name in self.names if name in self._experts]

    @cached_property
    def adaptable(self) -> dict[str, Any]:
        """The text model's layers of a kind that PEFT adapts."""
        text = text_modules(self.model)
        return {name: x for name, x in self.model.named_modules() if isinstance(x, _ADAPTABLE) and x in text}

    @cached_property
    def routers(self) -> set[str]:
        """The layers that choose among experts or weigh them, as a shared expert's gate with its one output does."""
        paths = [
            f"{path}.{name}."
            for path, block in self.model.named_modules()
            for name, child in block.named_children()
            if name == "router"
            or (hasattr(block, "experts") and (name == "gate" or getattr(child, "out_features", None) == 1))
        ]
        return {name for name in self.adaptable if f"{name}.".startswith(tuple(paths))}

    @cached_property
    def read_by_mamba(self) -> list[str]:
        return matching(self.adaptable, _READ_BY_MAMBA) if self.model.config.model_type in _MAMBA_TYPES else []

    @cached_property
    def irregular(self) -> list[str]:
        """Subclasses of `Linear` that compute something else, so that an adapter would not be a change of weights."""
        layers = {name: x for name, x in self.adaptable.items() if isinstance(x, nn.Linear)}
        is_plain = {kind: _is_plain_product(x) for kind, x in {type(x): x for x in layers.values()}.items()}
        return [name for name, layer in layers.items() if not is_plain[type(layer)]]

    def size(self, rank: int) -> int:
        """How many weights LoRA's two matrices have, over all targets."""
        shapes = [(1, *self.model.get_submodule(name).weight.flatten(1).shape) for name in self.layers]
        shapes += [self._experts[name].shape for name in self.experts]
        return rank * sum(count * (rows + columns) for count, rows, columns in shapes)

    def peft_arguments(self) -> dict[str, Any]:
        """`target_modules` and `target_parameters`, in words that PEFT takes for exactly these weights.

        On some families it widens `all-linear` to the router, and a bare `gate_proj` to the experts at twice the rank.
        """
        is_multimodal = self.model.config.get_text_config() is not self.model.config
        is_unusual = self._experts or self.routers or self.read_by_mamba or self.irregular or is_multimodal
        if self.is_plain and not is_unusual:
            return {"target_modules": self.wanted}
        modules = [name for name, _ in self.model.named_modules()]
        parts = [each for name in self._experts for each in _spellings(name)]
        weights = [name for name, _ in self.model.named_parameters()]
        return {
            "target_modules": _shortest_endings(self.layers, [*modules, *parts]),
            "target_parameters": _shortest_endings(self.experts, [*weights, *modules, *_PARTS]) or None,
        }

    @cached_property
    def _experts(self) -> dict[str, nn.Parameter]:
        text, weights = text_modules(self.model), expert_weights(self.model)
        return {name: x for name, x in weights.items() if self.model.get_submodule(name.rpartition(".")[0]) in text}

    def _all_linear(self) -> list[str]:
        left_out = {*self.routers, *self.read_by_mamba, *self.irregular}
        head = output_layer(self.model)
        layers = (name for name, module in self.adaptable.items() if isinstance(module, _LINEAR) and module is not head)
        experts = () if self.is_dora else self._experts
        return [*(name for name in layers if name not in left_out), *experts]

    def _is_allowed(self, name: str) -> bool:
        is_excluded = any(self._lies_in(name, module) for module in self.excluded)
        return name.startswith(self.within) and not is_excluded and (self.has_experts or name not in self._experts)

    def _lies_in(self, name: str, module: str) -> bool:
        return is_named((owner for each in self._names_of(name) for owner in with_owners(each)), module)

    def _names_of(self, name: str) -> list[str]:
        own = _spellings(name) if name in self._experts else [name]
        return own + [renamed(each, self.own_paths) for each in own if self.own_paths]


def _is_plain_product(layer: nn.Linear) -> bool:
    """Tries a forward pass that is the class's own on random weights. A quantized layer stands for a plain one."""
    if type(layer).forward is nn.Linear.forward or type(layer.weight) is not nn.Parameter:
        return True
    if not layer.weight.is_floating_point() or layer.weight.itemsize == 1:
        return True
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = {name: random(weight.shape) for name, weight in layer.named_parameters()}
    x = random((1, 3, layer.in_features))
    try:
        found = functional_call(layer, weights, x)
        return torch.allclose(found, nn.functional.linear(x, weights["weight"], weights.get("bias")), rtol=1e-3)
    except (RuntimeError, TypeError):  # it takes or gives another shape, or several values
        return False


def _spellings(expert_weight: str) -> list[str]:
    owner, _, name = expert_weight.rpartition(".")
    return [f"{owner}.{each}" for each in (name, *_PARTS.get(name, ()))]


def _shortest_endings(names: list[str], among: list[str]) -> list[str]:
    """Endings that match these names and no other."""
    taken = {ending for other in set(among) - set(names) for ending in _endings(other)}
    return sorted({next((ending for ending in _endings(name) if ending not in taken), name) for name in names})


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]
