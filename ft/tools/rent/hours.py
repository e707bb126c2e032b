"""A range of hours for a run on a rented card, from each step's arithmetic and bytes and the card's published rates.

Every figure here is a pair: at best, and at worst.
"""

import numpy as np

from ft.engine.core.batch import Step
from ft.engine.data.pack import micro_batches
from ft.engine.data.schedule import make_step
from ft.engine.train.job import Job
from ft.recipes.schema import generation_settings, needs_reference
from ft.tools.arithmetic import forward_arithmetic, step_arithmetic, tower_arithmetic, trained_examples
from ft.tools.rent.cards import IN_A_MACHINE, Rental

Pair = np.ndarray
_SAMPLED_STEPS = 12
# Of a published rate. The fastest cards wait more for their memory, and so reach less of theirs.
_ARITHMETIC_SHARE = {"fastest": np.array([0.5, 0.2]), "other": np.array([0.7, 0.35])}
_FASTEST_FROM = 300  # TFLOP/s
_COPY_SHARE = np.array([0.8, 0.4])
_NETWORK_RATE = 25  # GB/s for each card, between machines
_COMPLETION_SHARES = (0.25, 1.0)  # of `max_new_tokens`
_LAUNCHES = {"pass": 41, "token": 14}  # in a layer
_LAUNCH_SECONDS = {True: np.array([2e-6, 5e-6]), False: np.array([15e-6, 50e-6])}  # by whether graphs replay them
_SPLIT_COST = np.array([1.1, 2.4])  # of `tensor` and `context`, whose exchanges no work hides
_UNEVEN_SHARES = np.array([1.0, 1.25])
_OVERLAP = np.array([1.0, 0.0])  # at best, copies hide behind the arithmetic
_START_SECONDS = np.array([30, 180])
_DISK_RATE = np.array([2e9, 0.3e9])
_EVALUATIONS = np.array([1.0, 1.1])
_RETAINING = np.array([1.2, 1.5])


def hours(job: Job, rental: Rental) -> list[float]:
    schedule = job.schedule
    indices = schedule.epoch(0)[: len(schedule)]
    sampled = indices[:: -(-len(indices) // _SAMPLED_STEPS)]
    steps = [make_step(schedule.rows, 0, each.tolist()) for each in sampled]
    clock = _Clock(job, rental)
    seconds = sum(map(clock.step, steps)) / len(steps)
    if len(steps) > 1:
        seconds += clock.computing(tower_arithmetic(job.recipe, job.base, steps))
    tokens = [np.mean([schedule.rows.tokens[each].sum() for each in own]) for own in (indices, sampled)]
    seconds *= len(schedule) * tokens[0] / tokens[1] * (_EVALUATIONS if job.corpus.eval else 1)
    seconds *= _RETAINING if job.recipe.train.retain else 1
    seconds += _START_SECONDS + clock.model.parameters * clock.model.stored_width / _DISK_RATE
    return [float(f"{each / 3600:.2g}") for each in seconds]


class _Clock:
    def __init__(self, job: Job, rental: Rental) -> None:
        self.recipe = job.recipe
        self.card = rental.card
        self.model = job.planner.model
        self.mesh = job.planner.mesh
        self.route = job.provisional_plan.route
        self.estimate = job.planner.memory.estimate
        self.teacher = job.teacher.base.facts() if job.teacher else None
        self.sampling = generation_settings(job.recipe)
        self.width = 4 if self.estimate.dtype == "float32" else 2
        self.in_layers = self.model.parameters - self.model.embedding_parameters
        self.layer_bytes = self.in_layers * self.estimate.stored_width
        across = _NETWORK_RATE if rental.count > IN_A_MACHINE else self.card.link_rate or self.card.host_rate / 2
        self.link_rate = across * 1e9 * _COPY_SHARE

    def step(self, step: Step) -> Pair:
        most = self.sampling.max_new_tokens if self.sampling else 0
        best, worst = (self._step(step, share * most) for share in _COMPLETION_SHARES)
        return np.array([best[0], worst[1]])

    def computing(self, operations: float) -> Pair:
        card = self.card
        rate = card.wide_rate if self.width == 4 else card.narrow_rate
        share = _ARITHMETIC_SHARE["fastest" if rate >= _FASTEST_FROM else "other"]
        return operations / self.mesh.processes / (rate * 1e12 * share)

    def _step(self, step: Step, completion_tokens: float) -> Pair:
        mesh, route, layers = self.mesh, self.route, max(1, len(self.model.layers))
        examples = trained_examples(self.recipe, step, completion_tokens)
        operations = step_arithmetic(self.recipe, self.model, step, completion_tokens, self.teacher)
        operations += sum(forward_arithmetic(self.model, examples)) * route.recompute / layers
        whole = Step(0, step.rows, tuple((each,) for each in examples)) if self.sampling else step
        passes = -(-len(list(micro_batches(whole, route))) // mesh.data)
        reads = passes * (2 + route.recompute / layers + needs_reference(self.recipe))
        work = self.computing(operations) * (_SPLIT_COST if mesh.tensor * mesh.context > 1 else 1)
        work *= mesh.data / min(mesh.data, len(step.rows)) * (_UNEVEN_SHARES if mesh.data > 1 else 1)
        launching = passes * layers * _LAUNCHES["pass"] * _LAUNCH_SECONDS[route.graphs]
        work = np.maximum(work + self._reading(reads * self._moved_in_a_product()), launching)
        copies = self._copies(reads, sum(map(len, examples)) / mesh.processes)
        return work + copies - _OVERLAP * np.minimum(work, copies) + self._sampling(len(examples), completion_tokens)

    def _moved_in_a_product(self) -> float:
        """A packed weight is also written unpacked, and read again."""
        is_packed = self.estimate.stored_width < self.width
        return (self.layer_bytes + 2 * is_packed * self.in_layers * self.width) / self.mesh.tensor / self.mesh.expert

    def _reading(self, count: float) -> Pair:
        return count / (self.card.memory_rate * 1e9 * _COPY_SHARE)

    def _fetching_weights(self) -> Pair:
        """From the host or from other cards, for one pass."""
        from_host = self.route.streams_weights * self.layer_bytes / self.mesh.fsdp
        gathered = self.layer_bytes * (1 - 1 / self.mesh.fsdp)
        return from_host / (self.card.host_rate * 1e9 * _COPY_SHARE) + gathered / self.link_rate

    def _copies(self, reads: float, tokens: float) -> Pair:
        route, trained = self.route, self.estimate.trained
        each_way = route.offloads_activations * tokens * route.recompute * self.model.hidden * self.width
        each_way += route.offloads_optimizer * 8 * trained / self.mesh.fsdp
        gradients = 2 * 4 * trained * (1 - 1 / self.mesh.data)
        to_host = 2 * each_way / (self.card.host_rate * 1e9 * _COPY_SHARE)
        return reads * self._fetching_weights() + to_host + gradients / self.link_rate

    def _sampling(self, completions: int, tokens: float) -> Pair:
        """Each token reads the weights that its rows use, and their keys and values."""
        if not self.sampling:
            return np.zeros(2)
        own = -(-completions // self.mesh.data)
        at_once = min(own, self.route.sampler_slots or own)
        read = self.layer_bytes * min(1, at_once * self.model.active_share) + at_once * self.estimate.slot_bytes / 2
        read += self.model.vocabulary * self.model.hidden * self.width
        is_replayed = not (self.mesh.shares_passes or self.route.streams_weights)
        launching = len(self.model.layers) * _LAUNCHES["token"] * _LAUNCH_SECONDS[is_replayed]
        return -(-own // at_once) * tokens * (self._reading(read) + launching + self._fetching_weights())
