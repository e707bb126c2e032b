"""Compares a route with plain PyTorch, on the user's own device and weights, forward and backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch

from ft.engine.core.plan import PLAIN_ROUTE, Route
from ft.engine.core.sharding import copy_into, full_tensor, local
from ft.engine.core.tolerances import tolerance
from ft.engine.data.pack import micro_batches
from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.model.base import decoder_layers
from ft.engine.model.comparison_inputs import LONG, SHORT, Sizes, rows_of, shrunk_windows, sizes_for, with_each_pick
from ft.engine.model.model import Model
from ft.engine.model.score import score
from ft.engine.plan.outcome import Outcome, Pass, difference
from ft.engine.plan.plain import PlainOutcomes, plain_outcomes
from ft.engine.plan.verdicts import checked_once, fingerprint
from ft.errors import RunError, UserError, brief

_SEEDS = 0, 1, 2
_WHOLE_STEP = 2048  # tokens; the rows must meet in one batch for a leak to show


class Comparison:
    """Called with a route, returns how that differs from plain PyTorch, or None.

    A pass is cached for this model and device. `context` names what else it depends on; with None, nothing is cached.
    """

    def __init__(self, model: Model, context: object, *, backward: bool = True) -> None:
        self.model = model
        self.backward = backward
        self._key = None if context is None else (context, backward, fingerprint(model))
        self._plain: dict[tuple[Sizes, int], PlainOutcomes] = {}

    def __call__(self, route: Route) -> str | None:
        route = replace(
            route,
            micro_batch_tokens=1 if route.micro_batch_tokens == 1 else _WHOLE_STEP,
            apart_above=None,
            head_tokens=PLAIN_ROUTE.head_tokens,
            mlp_tokens=route.mlp_tokens and 16,
            graphs=False,
            sampler_slots=0,
            tree_tokens=0,
            offloads_optimizer=False,
        )
        if self._key is None:
            return self.model.parallelism.process_group.first_problem(self._problem(route))
        return checked_once(self.model, (self._key, route), partial(self._problem, route))

    def _problem(self, route: Route) -> str | None:
        with _nonzero_weights(self.model), torch.set_grad_enabled(self.backward):
            problem = self._difference(route, SHORT)
            if problem or LONG not in sizes_for(self.model):
                return problem
            return self._difference_on_long_rows(route)

    def _difference_on_long_rows(self, route: Route) -> str | None:
        """A card that is too full for these rows has shown no fault."""
        try:
            return self._difference(replace(route, mlp_tokens=route.mlp_tokens and 512), LONG)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        free_memory(self.model.device)
        return None

    def _difference(self, route: Route, sizes: Sizes) -> str | None:
        """Rounding can send a token to other experts. So there a route that differs may still pass on two more sets."""
        problem = self._agreed(self._difference_on(route, sizes, _SEEDS[0]))
        if not (problem and problem.startswith("differs") and self._has_experts):
            return problem
        others = (self._agreed(self._difference_on(route, sizes, seed)) for seed in _SEEDS[1:])
        return problem if any(others) else None

    def _agreed(self, problem: str | None) -> str | None:
        """Processes that make each pass together must decide alike on the next."""
        parallelism = self.model.parallelism
        return parallelism.process_group.first_problem(problem) if parallelism.shares_passes else problem

    def _difference_on(self, route: Route, sizes: Sizes, seed: int) -> str | None:
        plain = self._plain_outcomes(sizes, seed)
        if sizes == SHORT:
            self._refuse_unusable_model(plain)
        elif not (plain.reference.is_finite and plain.truth.is_finite):  # sums over long rows may overflow float16
            return None
        try:
            with shrunk_windows(self.model, sizes), self.model.using(route):
                outcomes = [self._outcome(each, sizes, seed) for each in with_each_pick(route)]
        except NotImplementedError as error:
            return f"does not support this model ({error})"
        except Exception as error:  # any fault of a fast path is a reason to go without it
            if sizes == LONG and is_out_of_memory(error):
                raise
            return f"failed a test run ({brief(error)})"
        problem = next(filter(None, (difference(outcome, *plain) for outcome in outcomes)), None)
        return f"{problem} on long rows" if problem and sizes == LONG else problem

    def _outcome(self, route: Route, sizes: Sizes, seed: int) -> Outcome:
        self.model.resize(route)
        step = rows_of(self.model, sizes, seed, two_attachments=self.backward)
        passes: Iterator[Pass] = ((batch.examples, score(self.model, batch)) for batch in micro_batches(step, route))
        return Outcome.of(self.model, step, passes)

    def _plain_outcomes(self, sizes: Sizes, seed: int) -> PlainOutcomes:
        if (sizes, seed) not in self._plain:
            route = PLAIN_ROUTE if sizes == SHORT else self._leanest_plain_route
            step = rows_of(self.model, sizes, seed, two_attachments=self.backward)
            with shrunk_windows(self.model, sizes):
                self._plain[sizes, seed] = plain_outcomes(self.model, step, route, widens_once=sizes == SHORT)
        return self._plain[sizes, seed]

    @cached_property
    def _leanest_plain_route(self) -> Route:
        """Eager attention keeps every score of a long row, so its layers are recomputed if that changes nothing."""
        route = replace(PLAIN_ROUTE, recompute=len(decoder_layers(self.model.network)))
        return route if self.backward and not self._difference(route, SHORT) else PLAIN_ROUTE

    @cached_property
    def _has_experts(self) -> bool:
        return any("experts" in name for name, _ in self.model.network.named_parameters())

    def _refuse_unusable_model(self, plain: PlainOutcomes) -> None:
        if not plain.truth.is_finite:
            raise RunError("The model gives values that are not finite before training. Its weights may be damaged.")
        if not plain.reference.is_finite:
            raise UserError("model.dtype", f"the model overflows in {self.model.dtype}", "use float32 or bfloat16")
        if all(map(self._sees_later_tokens, _SEEDS)):
            cause = "a token of this model sees later ones, so it would learn to copy each answer and not to predict it"
            raise UserError("model.name", cause, "choose a model that reads its text from left to right")

    def _sees_later_tokens(self, seed: int) -> bool:
        """Two of the rows begin alike, so a causal model gives both the same values until they part."""
        first, second = self._plain_outcomes(SHORT, seed).truth.by_row[1:]
        shared = len(second) - SHORT.endings[1]
        error = (first[:shared] - second[:shared]).square().mean().sqrt()
        return bool(error > tolerance("causality", "float32"))


@contextmanager
def _nonzero_weights(model: Model) -> Iterator[None]:
    """A new B or head is zero, which would hide every fault before it."""
    with ExitStack() as undo:
        generator = torch.Generator().manual_seed(0)
        in_head = set(model.head.layer(model.network).parameters()) if model.head.new_weights else set()
        for name, weight in model.trainable.items():
            starts_at_zero = "lora_B" in name or "lora_embedding_A" in name or weight in in_head
            if starts_at_zero and not full_tensor(weight).any():
                undo.callback(local(weight).zero_)
                copy_into(weight, torch.randn(weight.shape, generator=generator) * 0.01)
        yield
