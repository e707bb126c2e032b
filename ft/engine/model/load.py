"""Loads the weights, and leaves the right ones trainable in float32."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ft.engine.device.disk import to_disk
from ft.engine.model.adapter import adapts_embeddings, add_adapter, brings_embeddings, never_learned
from ft.engine.model.base import Base, decoder_layers
from ft.engine.model.codes import decoder_of
from ft.engine.model.flat import FlatWeights
from ft.engine.model.freezing import frozen_weights
from ft.engine.model.heads.lookup import output_layer
from ft.engine.model.hub import explaining_load_errors, hub_options
from ft.engine.model.libraries import bound_product_caches, keep_bitsandbytes_off_the_hub, keep_cudnn_for_picks
from ft.engine.model.linear import linear_forward
from ft.engine.model.load_published import load_published, load_tensors
from ft.engine.model.load_to_disk import matrices_to_disk, unread_tensors
from ft.engine.model.model import Model, stop_tokens
from ft.engine.model.new_tokens import add_token_rows, token_tables
from ft.engine.model.quantize import quantization_config
from ft.engine.model.source import SourceModel
from ft.engine.model.streaming import stream_weights, upload_unstreamed
from ft.engine.model.targets import expert_weights
from ft.engine.model.towers import freeze_towers
from ft.engine.store.adapter import starts_plainly
from ft.errors import UserError
from ft.recipes.schema import Lora


def load_model(
    base: Base,
    device: str,
    dtype_name: str,
    *,
    trains: bool = True,
    weights: Any = None,
    seed: int = 0,
    streams: bool = False,
) -> Model:
    """`weights` is what `load_weights` gives, if the caller has that already. `seed` is for a new adapter.

    With `streams`, the frozen weights pass through the device a layer at a time.
    """
    dtype = getattr(torch, dtype_name)
    # Full training keeps float32 master weights, and autocast does the arithmetic in `dtype`.
    stored_dtype = torch.float32 if trains and not base.spec.adapter else dtype
    module = load_weights(base, device, stored_dtype, streams=streams) if weights is None else weights
    if not trains or streams:
        module.requires_grad_(False)
    if streams:  # the adapter's own weights follow once they are made
        upload_unstreamed(module, decoder_layers(module), device)
    model = adapted(module, base, torch.device(device), dtype, trains=trains, seed=seed)
    if streams:
        model = replace(model, stream=stream_weights(model.module, decoder_layers(model.network), model.device))
    return replace(model, flat=FlatWeights(model.trainable.values(), model.device))


def adapted(
    module: Any, base: Base, device: torch.device, dtype: torch.dtype, *, trains: bool = True, seed: int = 0
) -> Model:
    """Turns loaded weights into the model that the spec describes."""
    lora = base.spec.adapter
    add_token_rows(module, base.new_token_ids)
    _add_stop_tokens(module, base.task.end_of_turn, *base.task.stop_tokens)
    tokens = _tokens_to_train(lora, base, module) if lora else []
    if trains:
        set_seed(seed)
    if lora:
        module = add_adapter(module, lora, base, tokens)
    elif base.spec.layout.freezes_towers:
        freeze_towers(module, base.modality.trained_weights(module))
    for weight in frozen_weights(module, base.spec.unfrozen, base.own_paths):
        weight.requires_grad_(False)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # else bitsandbytes repacks the weight and breaks gradients
            layer.support_avx512bf16_for_cpu = False
        # bitsandbytes' 8-bit product also rounds its input, by a rule that looks at the whole batch. PyTorch's product
        # would keep an unpacked weight for the backward pass.
        if hasattr(layer._parameters.get("weight"), "SCB") or decoder_of(layer):
            layer.forward = partial(linear_forward, layer, layer.forward, "torch")
    has_own_embeddings = bool(lora and brings_embeddings(lora, base))
    tower = base.modality.tower(module.get_base_model() if lora else module, device, trains=trains)
    return Model(module, device, dtype, base.tokenizer.convert_ids_to_tokens(tokens), has_own_embeddings, tower=tower)


def load_weights(base: Base, device: str, dtype: torch.dtype | str, *, streams: bool = False) -> Any:
    """With `streams` they stay off the device: on a GPU's host, or on a CPU's disk."""
    keep_bitsandbytes_off_the_hub()
    bound_product_caches()  # here and no earlier, so that the benchmark's peers do not inherit it
    keep_cudnn_for_picks()
    settings = base.settings
    place = "cpu" if streams else device
    options = {"dtype": dtype, "device_map": {"": place}, "output_loading_info": True}
    if settings.quantize and not base.is_quantized:
        has_experts = base.quantizes_experts and bool(expert_weights(base.skeleton))
        options["quantization_config"] = config = quantization_config(
            settings.quantize, dtype, with_experts=has_experts, made_on=None if place == device else device
        )
        config.llm_int8_skip_modules = base.unquantized_layers
    if streams and device == "cpu":
        module, found = _load_to_disk(base, options)
    else:
        module, found = load_published(base, place, options) if base.published else _load(base, options)
    missing = sorted(found["missing_keys"])
    base.head.prepare(module, base.config, missing)
    module.saved_settings = base.head.saved_settings(base.config, base.tokenizer).text
    if missing := [name for name in missing if name not in base.head.new_weights]:
        cause = f"{settings.name} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        raise UserError("model.name", cause, "choose a checkpoint that was saved as a causal language model")
    for layer in module.modules():
        if hasattr(layer, "compute_dtype"):  # an already quantized checkpoint names its own
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
    return module


def sharing_weights(module: Any, *, with_embeddings: bool) -> Any:
    """A copy whose modules are its own, and whose matrices are not."""
    own = set() if with_embeddings else {x.weight for x in (*token_tables(module).values(), output_layer(module))}
    shared = (each for each in chain(module.parameters(), module.buffers()) if each not in own and each.ndim > 1)
    return deepcopy(module, {id(each): each for each in shared})


def leaves_base_alone(lora: Lora, base: Base) -> bool:
    """Whether putting this adapter on a model changes none of the model's own weights."""
    if not lora.start_from:
        return True
    return starts_plainly(Path(lora.start_from)) and not brings_embeddings(lora, base)


def _load(base: Base, options: dict[str, Any]) -> Any:
    options |= hub_options(base.settings) | base.head.load_options
    if options.get("local_files_only"):  # transformers' search for an adapter has options of its own
        options["adapter_kwargs"] = {"local_files_only": True}
    with explaining_load_errors(base.settings):
        return base.auto_class.from_pretrained(base.settings.name, **options)


def _load_to_disk(base: Base, options: dict[str, Any]) -> Any:
    with matrices_to_disk():
        if base.published:
            return load_published(base, "cpu", options, keep=to_disk)
        tensors = unread_tensors(SourceModel(base.settings))
        return load_tensors(base, tensors, options) if tensors else _load(base, options)


def _add_stop_tokens(module: Any, *tokens: int | None) -> None:
    stops = stop_tokens(module)
    if missing := [token for token in dict.fromkeys(tokens) if token is not None and token not in stops]:
        module.generation_config.eos_token_id = stops + missing


def _tokens_to_train(lora: Lora, base: Base, module: Any) -> list[int]:
    if lora.start_from or adapts_embeddings(lora, base):
        return []
    if lora.train_tokens != "auto":
        named = base.tokenizer.convert_tokens_to_ids(lora.train_tokens)
    else:
        end_of_turn = base.task.end_of_turn
        is_unknown = end_of_turn is not None and base.head.writes_text and never_learned(module, end_of_turn)
        named = [end_of_turn] * is_unknown
    return sorted({*named, *base.added_token_ids})
