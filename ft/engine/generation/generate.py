"""The engine's calls over transformers' own `generate`, for models that cannot take flat rows."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from transformers import GenerationConfig

from ft.engine.generation.next_token import Draw
from ft.engine.generation.requests import Engine, EngineFor, EngineSampler, Handle, Sampling, T
from ft.engine.model.model import Model


class GenerateEngine(Engine):
    """A step samples the next prompt's completions to their end. They have one length, so nothing is padded."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._waiting: deque[Handle] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, handle: Handle) -> Handle:
        self._waiting.append(handle)
        return handle

    def step(self) -> list[Handle]:
        group: list[Handle] = []
        while self._waiting and (not group or self._waiting[0].request is group[0].request):
            if not (handle := self._waiting.popleft()).is_cancelled:
                group.append(handle)
        if group:
            route = replace(self.model.route, kernels="off", recompute=0)
            attention = route.attention if route.packing == "padded" else "eager"
            with self.model.using(replace(route, packing="padded", attention=attention)):
                self._generate(group)
        return group

    def _generate(self, group: list[Handle]) -> None:
        """Goes without the model's own generation config, whose penalties must not apply."""
        network, device = self.model.network, self.model.device
        tokens = torch.zeros(len(group), dtype=torch.long, device=device)

        def force_our_choice(input_ids: Tensor, logits: Tensor) -> Tensor:
            Draw(group, logits, tokens, "torch").deliver()
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        def are_finished(*unused: object, **also_unused: object) -> Tensor:
            return torch.tensor([all(each.is_finished for each in group)] * len(group), device=device)

        ids = torch.tensor(group[0].request.prompt, dtype=torch.long, device=device).repeat(len(group), 1)
        hooks = {"logits_processor": [force_our_choice], "stopping_criteria": [are_finished]}
        limit = max(each.sampling.max_new_tokens for each in group)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": limit, "pad_token_id": 0, **hooks}
        options["input_ids"] = ids
        options |= self.model.tower.own_inputs([group[0].request.prompt] * len(group), ids)
        own_config, network.generation_config = network.generation_config, GenerationConfig()
        try:
            with self.model.autocast():  # not `synced_gpus`: under FSDP it would expect every rank to be in this call
                network.generate(do_sample=False, use_cache=True, synced_gpus=False, **options)
        finally:
            network.generation_config = own_config


class GenerateSampler(EngineSampler):
    def __init__(self, model: Model, sampling: Sampling) -> None:
        self.model, self.sampling = model, sampling

    def run(self, work: Callable[[EngineFor], T]) -> T:
        return work(lambda *sizes: GenerateEngine(self.model))
