"""Loads a checkpoint in FP8, MXFP4 or NVFP4. The matrices of its layers stay packed, unless they are to change."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import GenerationConfig

from ft.engine.model.base import Base, decoder_layers
from ft.engine.model.codes import Decode
from ft.engine.model.dequantize import PlainWeights
from ft.engine.model.hub import explaining_load_errors
from ft.engine.model.source import SourceModel
from ft.engine.model.stored_names import StoredNames
from ft.engine.model.targets import expert_weights, matching

# These steps of loading only stack, join or split whole rows, so they do the same for the rows' bytes.
_KEEP_ROWS = {"MergeModulelist", "Concatenate", "Chunk", "Force16BytesAlignment"}
Kept = tuple[Tensor, Decode]
Keep = Callable[[Tensor], Tensor]


def load_published(base: Base, device: str, options: dict[str, Any], keep: Keep | None = None) -> Any:
    """What `from_pretrained` gives for these options. `keep` moves packed values, if not to `device`."""
    weights = PlainWeights(SourceModel(base.settings), base.published, "cpu" if device == "mps" else device)
    if options["dtype"] == "auto":
        options["dtype"] = base.skeleton.config.dtype or torch.bfloat16
    tensors = weights.state_dict()
    keep = keep or (lambda values: values.to(device))
    kept = _take_packed(base, weights, tensors, options["dtype"], keep) if base.stays_packed else {}
    if kept:  # on a GPU, transformers would first reserve the memory of the unpacked model
        options["device_map"] = {"": "cpu"}
    module, found = load_tensors(base, tensors, options)
    for name, (values, decode) in kept.items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, attribute, nn.Parameter(values, requires_grad=False))
        parametrize.register_parametrization(owner, attribute, decode, unsafe=True)
    return module.to(device) if kept else module, found


def load_tensors(base: Base, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    """What `from_pretrained` gives, with these tensors in place of those in the model's files."""
    config = deepcopy(base.skeleton.config)
    generation = SourceModel(base.settings).json("generation_config.json")
    options["generation_config"] = (
        GenerationConfig(**generation) if generation else GenerationConfig.from_model_config(config)
    )
    with explaining_load_errors(base.settings):
        module, found = type(base.skeleton).from_pretrained(None, config=config, state_dict=tensors, **options)
    module.name_or_path = module.config.name_or_path = base.settings.name
    return module, found


def _take_packed(
    base: Base, weights: PlainWeights, tensors: dict[str, Any], dtype: torch.dtype, keep: Keep
) -> dict[str, Kept]:
    """Reads the weights that stay packed. In `tensors`, each is replaced by a zero that takes no memory."""
    stored = StoredNames(base.skeleton, weights.keys())
    shapes = _frozen_matrices(base)
    found = {name: _read(stored, weights, name, shape, dtype, keep) for name, shape in shapes.items()}
    # The weights that a tensor is split into stay packed together, and so do those of one module.
    partial = {name.rpartition(".")[0] for name, each in found.items() if not each}
    kept: dict[str, Kept] = {}
    for name, each in found.items():  # in the model's order, by which PEFT nests its adapters on experts
        group = stored.group_of.get(name, name)
        if each and all(x in shapes and x.rpartition(".")[0] not in partial for x in stored.names(group)):
            kept[name] = each
            for key in stored.groups[group]:
                tensors.pop(key, None)
    tensors |= {name: torch.zeros((), dtype=dtype).expand(shapes[name]) for name in kept}
    return kept


def _read(
    stored: StoredNames, weights: PlainWeights, name: str, shape: torch.Size, dtype: torch.dtype, keep: Keep
) -> Kept | None:
    """None unless all of its tensors have one encoding, and loading leaves their rows whole."""
    if not (group := stored.group_of.get(name)):
        return None
    keys, steps = stored.groups[group], stored.operations(group)
    encoding, *others = {weights.encoding(key) for key in keys}
    if not encoding or others:
        return None
    parts = weights.values, weights.scales, weights.factors
    if len(steps) == 1 and getattr(steps[0], "check_dims", False):  # transposed, unless it has the right shape
        values, scales, factors = (part(keys[0]) for part in parts)
        if Decode(encoding, scales, factors, dtype).shape_of(values) != shape:
            encoding = encoding._replace(is_transposed=not encoding.is_transposed)
    elif all(type(step).__name__ in _KEEP_ROWS for step in steps):
        values, scales, factors = (stored.assemble(name, part).contiguous() for part in parts)
    else:
        return None
    decode = Decode(encoding, scales, factors, dtype)
    is_whole = factors.shape[-1] == torch.float32.itemsize and decode.shape_of(values) == shape
    return (keep(values), decode) if is_whole else None


def _frozen_matrices(base: Base) -> dict[str, torch.Size]:
    """The shapes of the linear layers' and the experts' weights in the decoder's layers, unless they are trained."""
    skeleton = base.skeleton
    modules = dict(skeleton.named_modules())
    frozen = {weight for layer in decoder_layers(skeleton) for weight in layer.parameters()}
    frozen -= {weight for name in matching(modules, base.trained_whole) for weight in modules[name].parameters()}
    linears = {f"{name}.weight": layer.weight for name, layer in modules.items() if type(layer) is nn.Linear}
    return {name: weight.shape for name, weight in (linears | expert_weights(skeleton)).items() if weight in frozen}
