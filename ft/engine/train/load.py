"""Loads the model in the form that the plan's `parallel` needs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ft.engine.model.base import decoder_layers
from ft.engine.model.load import adapted, leaves_base_alone, load_model, load_weights, sharing_weights
from ft.engine.model.model import Model
from ft.engine.model.streaming import upload_unstreamed
from ft.engine.train.job import Job

_Sources = dict[tuple[nn.Module, str], Tensor]


def load_for_training(job: Job) -> Model:
    device = own_device(job)
    if job.planner.mesh.is_sharded:
        load = _load_packed if job.planner.memory.estimate.shares.is_packed else _load_empty
        model, sources = job.process_group.on_each(lambda: load(job, device))
    else:
        model, sources = job.process_group.on_each(lambda: _load_whole(job, device)), {}
    if job.process_group.size > 1:
        _distribute(job, model, sources)
    return model


def own_device(job: Job) -> str:
    device = job.planner.hardware.device
    return f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device


def can_share_base(job: Job) -> bool:
    """Whether a trial can stand on weights that other trials use too."""
    lora = job.recipe.lora
    return bool(job.common.keeps and lora and not job.planner.streams_weights and leaves_base_alone(lora, job.base))


def _load_whole(job: Job, device: str) -> Model:
    dtype, weights, copy = job.planner.needs.dtype, None, None
    share = partial(sharing_weights, with_embeddings=not job.base.new_token_ids)

    def load() -> Any:
        job.common.forget("teacher")  # it may stand on the weights that these replace
        return load_weights(job.base, device, getattr(torch, dtype))

    if can_share_base(job):
        # What is kept is a copy too, whose small weights do not hold on to the mapped files.
        weights = share(job.common.latest("weights", job.weights_key, lambda: share(load())))
    else:
        job.common.forget("weights")
    if job.teacher_shares_base:
        copy = share(weights := load() if weights is None else weights)
    streams = bool(job.planner.streams_weights)
    model = load_model(job.base, device, dtype, weights=weights, seed=job.recipe.train.seed, streams=streams)
    return replace(model, base_copy=copy)


def _load_empty(job: Job, device: str) -> tuple[Model, _Sources]:
    """Loads without any rank reading all weights: layers are sharded while empty, and each rank copies its part from
    the mapped files. The adapter is made as in one process, so it starts from the same values."""
    recipe, dtype = job.recipe, getattr(torch, job.planner.needs.dtype)
    module = load_weights(job.base, "cpu", "auto")
    saved_whole = recipe.lora.modules_to_save if recipe.lora else []
    sources = _replace_with_empty(module, dtype if recipe.lora else torch.float32, saved_whole)
    model = adapted(module, job.base, torch.device(device), dtype, seed=recipe.train.seed)
    if recipe.lora and not recipe.lora.start_from:
        _measure_magnitudes(model, sources)
    return model, sources


def _load_packed(job: Job, device: str) -> tuple[Model, _Sources]:
    """Loads quantized weights as for streaming, so that the layers wait on a GPU's host until they are sharded."""
    dtype = getattr(torch, job.planner.needs.dtype)
    module = load_weights(job.base, device, dtype, streams=device != "cpu" or bool(job.planner.streams_weights))
    upload_unstreamed(module.requires_grad_(False), decoder_layers(module), device)
    return adapted(module, job.base, torch.device(device), dtype, seed=job.recipe.train.seed), {}


def _distribute(job: Job, model: Model, sources: _Sources) -> None:
    from ft.engine.parallel.distribute import Layout, distribute

    shares = job.planner.memory.estimate.shares
    layout = Layout(shares.shards_trained, shares.gathers_frozen, bool(job.planner.streams_weights))
    distribute(model, job.planner.mesh, layout, job.process_group, sources)


def _replace_with_empty(module: Any, dtype: torch.dtype, saved_whole: list[str]) -> _Sources:
    """Replaces the layers' matrices with untouched memory, which costs none. Returns their mapped values."""
    in_layers = {each for layer in decoder_layers(module) for each in layer.modules()}
    sources, seen = {}, set()
    for path, owner in module.named_modules():
        is_copied = any(f".{name}." in f".{path}." for name in saved_whole)
        for name, weight in owner.named_parameters(recurse=False):
            if weight not in seen and owner in in_layers and weight.ndim > 1 and not is_copied:
                sources[owner, name], weight.data = weight.data, torch.empty(weight.shape, dtype=dtype)
            elif weight not in seen and weight.is_floating_point():
                weight.data = weight.data.to(dtype, copy=True)
            seen.add(weight)
    module.config.dtype = dtype
    return sources


def _measure_magnitudes(model: Model, sources: _Sources) -> None:
    """Sets a new DoRA adapter's magnitudes from the base's rows, which were empty when PEFT measured them."""
    for layer in model.module.modules():
        for magnitude in getattr(layer, "lora_magnitude_vector", {}).values():
            if (values := sources.get((layer.base_layer, "weight"))) is not None:
                axis = 0 if layer.fan_in_fan_out else 1
                magnitude.weight.data = values.to(model.dtype).norm(dim=axis).float()
