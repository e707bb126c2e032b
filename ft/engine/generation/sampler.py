"""The engine as GRPO's sampler, between steps that change the weights and need the memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.generation.engine import CachedEngine, Room
from ft.engine.generation.requests import EngineFor, EngineSampler, Sampling, T
from ft.engine.model.model import Model


class CachedSampler(EngineSampler):
    """`slots` is how many completions are sampled at once. `kernels` may differ from those of training."""

    def __init__(self, model: Model, sampling: Sampling, slots: int, kernels: str | None = None) -> None:
        self.model, self.sampling, self.slots, self.kernels = model, sampling, slots, kernels or model.route.kernels
        self.captured: CachedEngine | None = None
        self._lanes = 1

    def capture(self, longest_prompt: int, longest: int = 0) -> str | None:
        """Captures decoding as CUDA graphs, or returns why it cannot. Their cache stays for the whole run. `longest`
        is the most that a row can grow to, if it is extended."""
        usual = longest_prompt + self.sampling.max_new_tokens
        with self._own_kernels():
            problem = (engine := self._new_engine(self.slots, usual, max(usual, longest))).capture()
        self.captured = None if problem else engine
        return problem

    def run(self, work: Callable[[EngineFor], T]) -> T:
        with self._own_kernels():
            while True:
                try:
                    return work(self._engine)
                except Exception as error:
                    if self._lanes == 1 or self.model.parallelism.shares_passes or not is_out_of_memory(error):
                        raise
                # Each completion has its own random stream, so fewer at a time draw the same ones.
                self.slots, self.captured = self._lanes // 2, None
                free_memory(self.model.device)

    def _engine(self, rows: int, usual: int, longest: int) -> CachedEngine:
        self._lanes = min(self.slots, rows)
        if not self.captured or longest > self.captured.room.longest:
            return self._new_engine(self._lanes, usual, longest)
        self.captured.forget()
        return self.captured

    def _new_engine(self, lanes: int, usual: int, longest: int) -> CachedEngine:
        return CachedEngine(self.model, Room(lanes, max(longest, lanes * usual), longest))

    def _own_kernels(self) -> AbstractContextManager[None]:
        route = self.model.route
        return (
            nullcontext() if self.kernels == route.kernels else self.model.using(replace(route, kernels=self.kernels))
        )
