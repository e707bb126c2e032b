import math
from collections.abc import Sequence
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from ft.engine.methods.grpo import GrpoMethod
from ft.engine.rollout.requests import Completion, Request
from ft.engine.trainers.stepping import OneDevice, SteppingTrainer


class _Config(OneDevice, GRPOConfig):
    pass


class GrpoTrainer(SteppingTrainer, GRPOTrainer):
    seams = (*SteppingTrainer.seams, "_generate_single_turn")

    def own_options(self, arguments: dict[str, Any]) -> dict[str, Any]:
        method = self.stepper.method
        assert isinstance(method, GrpoMethod)
        method.trainer_state = lambda: self.state
        if self.recipe.trl.use_vllm:
            method.sampler = self._sample_with_vllm
        # With a beta, TRL would make a reference of its own. The batch size tells vLLM how much to expect.
        own = {"beta": 0.0, "per_device_train_batch_size": self.recipe.train.batch_size * self.recipe.grpo.generations}
        return {"args": _Config(**arguments | own), "reward_funcs": [method.rewards]}

    def _sample_with_vllm(self, requests: Sequence[Request]) -> list[Completion]:
        """TRL sends vLLM the current weights first."""
        prompts = [request.prompt.tolist() for request in requests for _ in range(request.count)]
        tokens, log_probs, *_ = self._generate_single_turn(prompts, None, {}, requests[0].count)
        return [
            Completion(list(own), [math.nan if value is None else value for value in values])
            for own, values in zip(tokens, log_probs, strict=True)
        ]
