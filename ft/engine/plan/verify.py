"""Compares a route with plain PyTorch, on the user's own device and weights, forward and backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ft.backends.attention import BACKENDS
from ft.engine.core.example import Example
from ft.engine.core.plan import PLAIN_ROUTE, Route
from ft.engine.core.sharding import copy_into, full_tensor, local
from ft.engine.core.tolerances import tolerance
from ft.engine.data.pack import micro_batches
from ft.engine.device.memory import is_out_of_memory
from ft.engine.model.comparison_inputs import short_rows, shrunk_windows
from ft.engine.model.experts import experts_in
from ft.engine.model.layers import replaced_forward
from ft.engine.model.model import Model
from ft.engine.model.score import score
from ft.engine.store import cache
from ft.errors import RunError, UserError, brief

_WIDENED_VALUES = 1 << 24
_GRADIENT_SAMPLE = 4096  # values of each gradient that are kept, so that comparing needs no second copy of them
_Pass = tuple[tuple[Example, ...], Tensor]  # some rows, and their log-probabilities


@dataclass(frozen=True)
class _Outcome:
    log_probs: Tensor
    gradients: list[Tensor]

    def errors(self, truth: "_Outcome") -> tuple[float, float, Tensor]:
        """The RMS error in log-probability, the whole gradient's relative error, and each tensor's absolute one."""
        each = torch.stack([(own - true).norm() for own, true in zip(self.gradients, truth.gradients, strict=True)])
        log_prob_error = (self.log_probs - truth.log_probs).square().mean().sqrt()
        return float(log_prob_error), float(each.norm() / truth.norms.norm().clamp(min=1e-30)), each

    @cached_property
    def norms(self) -> Tensor:
        return torch.stack([gradient.norm() for gradient in self.gradients])

    @property
    def is_finite(self) -> bool:
        return bool(self.log_probs.isfinite().all() and self.norms.isfinite().all())


class Comparison:
    """Called with a route, returns how that differs from plain PyTorch, or None. A pass is cached under `setting`,
    which names all else that the verdict depends on. With None, nothing is cached."""

    def __init__(self, model: Model, setting: object, *, backward: bool = True) -> None:
        self.model, self.setting, self.backward = model, setting, backward
        self.step = short_rows(model, two_attachments=backward)

    def __call__(self, route: Route) -> str | None:
        # The rows must meet in one batch for a leak to show.
        route = replace(route, micro_batch_tokens=1 if route.micro_batch_tokens == 1 else 1024, apart_above=None)
        route = replace(route, head_tokens=PLAIN_ROUTE.head_tokens, mlp_tokens=route.mlp_tokens and 16)
        route = replace(route, graphs=False, sampler_slots=0)
        process_group = self.model.parallelism.process_group
        if self.setting is not None and all(process_group.gather(cache.recall("route", self.setting, route))):
            return None
        if not (problem := process_group.first_problem(self._problem(route))) and self.setting is not None:
            cache.remember(True, "route", self.setting, route)
        return problem

    def _problem(self, route: Route) -> str | None:
        with _exposing_faults(self.model), torch.set_grad_enabled(self.backward):
            truth, reference = self._references
            try:
                with self.model.using(route):
                    outcomes = [self._outcome(self._on_route(each)) for each in _with_each_pick(route)]
            except NotImplementedError as error:
                return f"does not support this model ({error})"
            except Exception as error:  # any fault of a fast path is a reason to go without it
                return f"failed a test run ({brief(error)})"
        return next(filter(None, (_difference(outcome, reference, truth) for outcome in outcomes)), None)

    @cached_property
    def _references(self) -> tuple[_Outcome, _Outcome]:
        """The unchanged model with eager attention: in float32, and row by row in the run's dtype."""
        with self.model.using(PLAIN_ROUTE), _recomputing_experts(self.model), _naming_library_errors(self.model):
            truth = reference = self._outcome(self._row_by_row())
            if self.model.dtype != torch.float32:
                with _in_float32(self.model):
                    truth = self._outcome(self._all_at_once())
        if not truth.is_finite:
            raise RunError("The model gives values that are not finite before training. Its weights may be damaged.")
        if not reference.is_finite:
            raise UserError("model.dtype", f"the model overflows in {self.model.dtype}", "use float32 or bfloat16")
        return truth, reference

    def _row_by_row(self) -> Iterator[_Pass]:
        for example in self.step.examples:
            with self.model.autocast():
                log_probs = self._plain([example])
            yield (example,), log_probs

    def _all_at_once(self) -> Iterator[_Pass]:
        """Runs all rows in one pass, because widening the weights is slow and this only measures rounding."""
        yield tuple(self.step.examples), self._plain(self.step.examples)

    def _plain(self, examples: list[Example]) -> Tensor:
        rows = [torch.tensor(example.tokens, dtype=torch.long, device=self.model.device) for example in examples]
        head = self.model.head
        inputs = {"input_ids": (ids := pad_sequence(rows, batch_first=True))}
        inputs |= self.model.tower.own_inputs([each.tokens for each in examples], ids)
        is_target = pad_sequence([ids.new_tensor(x.supervised, dtype=torch.bool) for x in examples], batch_first=True)

        def forward() -> Tensor:
            return head.plain_values(head.plain_outputs(self.model.network, inputs), ids, is_target)

        return self.model.parallelism.run(forward)

    def _on_route(self, route: Route) -> Iterator[_Pass]:
        self.model.route = route
        return ((batch.examples, score(self.model, batch)) for batch in micro_batches(self.step, route))

    def _outcome(self, passes: Iterator[_Pass]) -> _Outcome:
        log_probs: dict[Example, Tensor] = {}
        self.model.clear_gradients()
        try:
            for examples, values in passes:
                if self.backward:
                    (values.sum() / 8).backward()  # a size at which float16 neither overflows nor underflows
                parts = values.detach().cpu().split([example.supervised_tokens for example in examples])
                log_probs |= zip(examples, parts, strict=True)
            gradients = [_sample(weight) for weight in self.model.trainable.values() if self.backward]
        finally:
            self.model.module.zero_grad(set_to_none=True)
        in_order = torch.cat([log_probs[example] for example in self.step.examples])
        return _Outcome(in_order, gradients or [torch.zeros(1)])


def _with_each_pick(route: Route) -> list[Route]:
    """Returns a route for each pick that forces it on the short rows. cuDNN gets one row at a time."""
    routes: list[Route] = []
    for pick in route.picks.values():
        forced = replace(route, picks=dict.fromkeys(route.picks, pick))
        if BACKENDS[pick["backend"]].equal_rows_only:
            forced = replace(forced, packing="padding_free", micro_batch_tokens=1)
        routes += [forced] * (forced not in routes)
    return routes or [route]


def _difference(outcome: _Outcome, reference: _Outcome, truth: _Outcome) -> str | None:
    if not outcome.is_finite:
        return "gives values that are not finite"
    log_probs, gradient, each = outcome.errors(truth)
    own_log_probs, own_gradient, own_each = reference.errors(truth)
    if log_probs > 2 * own_log_probs + tolerance("log-probabilities", "float32"):
        return f"differs from plain PyTorch by {log_probs:.1e} in log-probability"
    allowed = tolerance("gradient", "float32")
    # A fault in one small layer can hide in the whole gradient, so each tensor is also held to a looser bound.
    one_is_off = (each > 6 * own_each + 0.05 * truth.norms + allowed * truth.norms.mean()).any()
    if gradient > 2 * own_gradient + allowed or one_is_off:
        return f"differs from plain PyTorch by {gradient:.1e} of the gradient"
    return None


def _sample(weight: Tensor) -> Tensor:
    gradient = local(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
    return gradient[:: max(1, len(gradient) // _GRADIENT_SAMPLE) | 1].cpu().double()  # MPS has no float64


@contextmanager
def _recomputing_experts(model: Model) -> Iterator[None]:
    """PEFT adds the adapter to a copy of a layer's experts. Kept for the backward pass, they double the model."""
    outermost = {experts_in(module): module for module in reversed(list(model.network.modules()))}
    with ExitStack() as undo:
        for module in (module for experts, module in outermost.items() if experts is not None):
            undo.enter_context(replaced_forward(module, partial(checkpoint, module.forward, use_reentrant=False)))
        yield


@contextmanager
def _naming_library_errors(model: Model) -> Iterator[None]:
    """transformers runs recurrent layers through whichever kernel package is installed, which may refuse this card."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if not model.has_mixers or is_out_of_memory(error):
            raise
        fix = "update or uninstall flash-linear-attention, mamba-ssm and causal-conv1d; ft can train without them"
        raise UserError("model.name", f"the model's own recurrent layers fail here ({brief(error)})", fix) from None


@contextmanager
def _exposing_faults(model: Model) -> Iterator[None]:
    """Makes faults visible: a new B or head is zero, and real windows outreach the rows."""
    with ExitStack() as undo:
        generator = torch.Generator().manual_seed(0)
        in_head = set(model.head.layer(model.network).parameters()) if model.head.new_weights else set()
        for name, weight in model.trainable.items():
            starts_at_zero = "lora_B" in name or "lora_embedding_A" in name or weight in in_head
            if starts_at_zero and not full_tensor(weight).any():
                undo.callback(local(weight).zero_)
                copy_into(weight, torch.randn(weight.shape, generator=generator) * 0.01)
        undo.enter_context(shrunk_windows(model))
        yield


@contextmanager
def _in_float32(model: Model) -> Iterator[None]:
    """Float32 arithmetic on 16-bit weights, each widened only while it is used, so that no copy of them is kept."""
    with ExitStack() as undo:
        for module in model.network.modules():
            if isinstance(module, torch.nn.Embedding) or module is model.network.get_input_embeddings():
                undo.callback(module.register_forward_hook(lambda module, inputs, output: output.float()).remove)
            if getattr(module, "compute_dtype", None) is not None:
                undo.callback(setattr, module, "compute_dtype", module.compute_dtype)
                module.compute_dtype = torch.float32
        undo.enter_context(_WidenMixedOperands())
        yield


class _WidenMixedOperands(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func._schema.is_mutable and any(isinstance(x, Tensor) and x.dtype == torch.float32 for x in args):
            narrow = torch.bfloat16, torch.float16
            if func is torch.ops.aten.mm.default and args[1].dtype in narrow and args[1].numel() > _WIDENED_VALUES:
                return _product_in_parts(*args)
            args = [x.float() if isinstance(x, Tensor) and x.dtype in narrow else x for x in args]
        return func(*args, **kwargs or {})


def _product_in_parts(x: Tensor, weight: Tensor) -> Tensor:
    """A large head in float32 would be the peak of the whole run."""
    size = _WIDENED_VALUES // min(weight.shape)
    if weight.shape[1] >= len(weight):
        return torch.cat([x @ part.float() for part in weight.split(size, dim=1)], dim=1)
    parts = zip(x.split(size, dim=1), weight.split(size), strict=True)
    return torch.stack([own @ part.float() for own, part in parts]).sum(dim=0)
