"""Sampling in vLLM, through TRL's client for it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ft.engine.generation.requests import Completion, Request, Sampling
from ft.engine.model.model import Model
from ft.engine.model.rounding import round_stochastically
from ft.errors import UserError
from ft.recipes.schema import Recipe

_PROCESSED = "processed_logprobs"


def untransferable_tokens() -> UserError:
    fix = "set `lora.train_tokens: []`, or start from a merged export; or remove `trl.use_vllm`"
    return UserError("trl.use_vllm", "TRL cannot send an adapter's trained tokens to vLLM", fix)


def as_in_checkpoint(network: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Undoes what loading renamed or joined, because vLLM reads weights by the names of the model's files."""
    for name, weight in weights:
        for key, tensor in revert_weight_conversion(network, {name: weight}).items():
            yield key, tensor.contiguous()


def with_whole_updates(network: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Merges each adapted 16-bit weight again: TRL rounds the sum to the nearest, which undoes a small update."""
    adapted = {
        f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for path, layer in network.named_modules()
        if isinstance(layer, LoraLayer)
    }
    for name, weight in weights:
        if name in adapted and weight.dtype != torch.float32:
            weight = round_stochastically(_merged_in_float32(adapted[name]), weight.dtype, name)
        yield name, weight


@torch.no_grad()
def _merged_in_float32(layer: Any) -> Tensor:
    own = layer.get_param() if isinstance(layer, ParamWrapper) else dequantize_module_weight(layer.get_base_layer())
    (adapter,) = layer.active_adapters
    if variant := layer.lora_variant.get(adapter):  # DoRA
        return variant.merge_safe(layer, adapter, own.float())
    return own.float() + layer.get_delta_weight(adapter)


@dataclass
class VllmSampler:
    """A sampler that draws vLLM's own random numbers. The requests of one call must have equal counts."""

    model: Model
    tokenizer: Any
    recipe: Recipe
    sampling: Sampling
    _synced_version: int = -1

    def __post_init__(self) -> None:
        if self.model.trained_tokens:  # `auto` decides on them only once the weights are there
            raise untransferable_tokens()

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        if self._synced_version != self.model.updates:
            self._client.sync_weights()
            self._synced_version = self.model.updates
        prompts = [request.prompt.tolist() for request in requests for _ in range(request.count)]
        _, tokens, log_probs, *_ = self._client.generate(prompts, images=None, num_generations=requests[0].count)
        return [
            Completion(list(own), [math.nan if best is None else best for best, *_ in values])
            for own, values in zip(tokens, log_probs, strict=True)
        ]

    @cached_property
    def _client(self) -> Any:
        """Starts vLLM on first use, because it sets launcher variables that a starting Trainer must not see."""
        from accelerate import Accelerator
        from trl.generation.vllm_generation import VLLMGeneration

        network = self.model.network

        class Client(VLLMGeneration):
            def _iter_named_params(self) -> Iterator[tuple[str, Tensor]]:
                return as_in_checkpoint(network, with_whole_updates(network, super()._iter_named_params()))

        recipe = self.recipe
        trl = recipe.trl
        options = {key.removeprefix("vllm_"): x for key, x in trl if key.startswith("vllm_") and "sampling" not in key}
        client = Client(
            model=self.model.module,
            accelerator=Accelerator(),
            processing_class=self.tokenizer,
            max_num_seqs=recipe.train.batch_size * recipe.grpo.generations,
            trust_remote_code=recipe.model.trust_remote_code,
            temperature=self.sampling.temperature,
            max_completion_length=self.sampling.max_new_tokens,
            generation_kwargs={"stop_token_ids": sorted(self.sampling.stop_tokens)},
            **options,
        )
        is_corrected_server = trl.vllm_importance_sampling_correction and trl.vllm_mode == "server"
        if is_corrected_server and self.sampling.temperature != 1 and _logprobs_mode(client) != _PROCESSED:
            cause = "the vLLM server's log-probabilities ignore the temperature, which would bias the loss"
            raise UserError("trl.vllm_mode", cause, f"start the server with `--logprobs-mode {_PROCESSED}`")
        return client


def _logprobs_mode(client: Any) -> str:
    return str(client.vllm_client.get_server_info()["model_config"]["logprobs_mode"])
