"""The side of the comparison that is trusted: the unchanged model with eager attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.plan import Route
from ft.engine.device.memory import is_out_of_memory
from ft.engine.model.experts import experts_in
from ft.engine.model.layers import replaced_forward
from ft.engine.model.model import Model
from ft.engine.plan.outcome import Outcome, Pass
from ft.errors import UserError, brief

_WIDENED_VALUES = 1 << 24


class PlainOutcomes(NamedTuple):
    reference: Outcome  # row by row, in the run's dtype
    truth: Outcome  # in float32


def plain_outcomes(model: Model, step: Step, route: Route, *, widens_once: bool) -> PlainOutcomes:
    """With `widens_once` the float32 side takes all rows in one pass, which is faster and needs more memory."""
    with model.using(route), _recomputing_experts(model), _naming_library_errors(model):
        reference = Outcome.of(model, step, (_narrow_pass(model, example) for example in step.examples))
        if model.dtype == torch.float32:
            return PlainOutcomes(reference, reference)
        groups = [step.examples] if widens_once else [[example] for example in step.examples]
        with _in_float32(model):
            return PlainOutcomes(reference, Outcome.of(model, step, (_pass(model, group) for group in groups)))


def _narrow_pass(model: Model, example: Example) -> Pass:
    with model.autocast():
        return _pass(model, [example])


def _pass(model: Model, examples: list[Example]) -> Pass:
    rows = [torch.tensor(example.tokens, dtype=torch.long, device=model.device) for example in examples]
    ids = pad_sequence(rows, batch_first=True)
    inputs = {"input_ids": ids} | model.tower.own_inputs([example.tokens for example in examples], ids)
    is_target = pad_sequence([ids.new_tensor(x.supervised, dtype=torch.bool) for x in examples], batch_first=True)

    def forward() -> Tensor:
        return model.head.plain_values(model.head.plain_outputs(model.network, inputs), ids, is_target)

    return tuple(examples), model.parallelism.run(forward)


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
