"""A loaded model behind the generation engine, as `ft eval`, `chat`, `predict` and `serve` use it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from ft.engine.generation.choices import Branch, Choices, Chosen, score_all, search
from ft.engine.generation.engine import CachedEngine, Room
from ft.engine.generation.generate import GenerateEngine
from ft.engine.generation.requests import Handle, Sampling
from ft.engine.methods.episodes.episode import Episode
from ft.engine.methods.episodes.play import Opening, Player
from ft.engine.model.model import Model
from ft.engine.plan.reasons import sampler_problem
from ft.engine.plan.sampler import sampling_kernels
from ft.tools.trained import Trained

_MOST_LANES = {"cpu": 64, "mps": 64, "cuda": 256}
_CACHE_SHARE = 0.2  # of the memory that was free before the weights
_STATES_OF_A_ROW = 4  # its lane's, and those of its nodes


@dataclass(frozen=True)
class Generator:
    model: Model
    engine: CachedEngine | GenerateEngine
    room: Room

    def choose(
        self, questions: Sequence[tuple[np.ndarray, Choices]], adapter: int = 0, *, wants_confidence: bool = True
    ) -> list[Chosen]:
        """The likeliest of the choices after each prompt. Prompts with one list of choices are searched together."""
        if isinstance(self.engine, GenerateEngine):
            return [score_all(self.model, prompt, choices) for prompt, choices in questions]
        rows = max(1, self.room.lanes // _STATES_OF_A_ROW) if self.model.has_scans else self.room.lanes
        found: dict[int, Chosen] = {}
        for choices in {id(choices): choices for _, choices in questions}.values():
            prompts = {at: prompt for at, (prompt, own) in enumerate(questions) if own is choices}
            chosen = search(
                self.engine.cache,
                list(prompts.values()),
                Branch.of(choices),
                rows,
                adapter,
                wants_confidence=wants_confidence,
            )
            found |= zip(prompts, chosen, strict=True)
        return [found[at] for at in range(len(questions))]

    def complete(self, handles: Iterable[Handle]) -> Iterator[int]:
        """Samples them to their ends. After each step it yields how many have ended."""
        for handle in handles:
            self.engine.submit(handle)
        done = 0
        while self.engine.is_busy:
            done += sum(handle.is_finished for handle in self.engine.step())
            yield done

    def play(self, player: Player, openings: Sequence[Opening], sampling: Sampling) -> list[Episode]:
        return player.play(lambda *sizes: self.engine, openings, sampling)


def plan_room(trained: Trained, longest: int | None = None, *, lanes: int | None = None, engines: int = 1) -> Room:
    """Room for rows of `longest` tokens, or else for the longest that the model and the memory allow."""
    facts, width = trained.base.facts(), 4 if trained.dtype == "float32" else 2
    states, budget = facts.sampler_bytes(0, width), _CACHE_SHARE * trained.hardware.free_memory / engines
    token = max(1, facts.sampler_bytes(1, width) - states)
    fitting_lanes = int(budget / 2 / max(1, _STATES_OF_A_ROW * states))
    lanes = max(1, min(lanes or _MOST_LANES[trained.hardware.device], fitting_lanes))
    slots = int(max(budget - lanes * _STATES_OF_A_ROW * states, budget / 2) / token)
    longest = longest or min(trained.base.context, slots)
    return Room(lanes, max(longest, min(slots, lanes * longest)), longest)


@contextmanager
def generating(model: Model, room: Room) -> Iterator[Generator]:
    """The model must be on its fastest route. If the engine does not match that, transformers' `generate` serves."""
    if sampler_problem(model.route, room.longest) or not (kernels := sampling_kernels(model)[0]):
        yield Generator(model, GenerateEngine(model), room)
        return
    with model.using(replace(model.route, kernels=kernels)):
        yield Generator(model, _cached_engine(model, room), room)


def _cached_engine(model: Model, room: Room) -> CachedEngine:
    engine = CachedEngine(model, room)
    if model.device.type == "cuda" and not model.stream:
        engine.capture()  # if that fails, the same steps run eagerly
    return engine
