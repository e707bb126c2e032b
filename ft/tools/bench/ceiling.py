"""The limit of a step's speed: the arithmetic that it needs, at this device's rate of matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.facts import ModelFacts
from ft.engine.data import prefixes
from ft.engine.methods.method import method_class
from ft.engine.model.base import Base
from ft.engine.plan.autotune import median_seconds
from ft.kernels.products import multiply
from ft.recipes.schema import Recipe, generation_settings, method_of, needs_reference

# Rows, inner size and columns. A CPU's caches are at their worst with powers of two.
_SHAPES = {
    "cpu": ((1536, 576, 1536), (1920, 960, 960), (1920, 1920, 1920)),
    "mps": ((2048, 2048, 2048), (4096, 4096, 4096)),
    "cuda": ((8192, 4096, 4096), (8192, 8192, 8192), (16384, 4096, 14336)),
}


def product_rate(device: str, dtype: str, kernels: str) -> float:
    """Operations per second, for the shape that is fastest here, in torch or in ft's C kernel if the run takes that."""
    calls, operations = [], []
    for rows, inner, columns in _SHAPES[device]:
        sizes = (rows, inner), (columns, inner), (rows, columns)
        x, weight, out = (torch.randn(size, device=device).to(getattr(torch, dtype)) for size in sizes)
        own = [partial(torch.mm, x, weight.T, out=out)]
        own += [partial(multiply, x, weight.T, "c", into=out)] * (kernels == "c")
        calls += own
        operations += [2 * rows * inner * columns] * len(own)
    times = median_seconds(calls, device, rounds=15)
    return max(count / seconds for count, seconds in zip(operations, times, strict=True))


def step_arithmetic(
    recipe: Recipe, model: ModelFacts, step: Step, completion_tokens: float = 0, teacher: ModelFacts | None = None
) -> float:
    """Two operations for each multiply-add that no trainer can avoid: no padding, each prefix once, logits only
    where they are supervised, and nothing recomputed. `completion_tokens` is a sampled answer's mean length, without
    its tools' replies, which are not counted."""
    examples = step.examples
    if settings := generation_settings(recipe):
        answers = np.repeat(np.arange(settings.generations)[:, None], round(completion_tokens), axis=1)
        examples = [Example.of(prompt.tokens, answer) for prompt in examples for answer in answers]
    model = replace(model, vocabulary=1) if not method_of(recipe).writes_text else model
    weights, adapter, attention = _forward(model, examples)
    taught = sum(_forward(teacher, examples)) if teacher else 0
    learning = (2 if recipe.lora else 3) * weights + 3 * (adapter + attention)
    sampling = weights + adapter + attention if settings else 0
    others = method_class(recipe.method).baseline_examples(step, 1 << 30)
    reference = needs_reference(recipe) * (weights + attention)
    return learning + sampling + taught + reference + 2 * sum(_forward(model, others))


def tower_arithmetic(recipe: Recipe, base: Base, steps: Sequence[Step]) -> float:
    """The mean over the steps after the first. A frozen tower need see each attachment only once."""
    if not (tower := base.facts().tower):
        return 0
    by_step = [set(base.media.entries_in(x.tokens for x in step.examples)) for step in steps]
    is_trained = tower.keeps_activations
    entries = [x for own in by_step[1:] for x in own] if is_trained else set().union(*by_step) - by_step[0]
    patches = [entry.footprint.values / tower.patch_values for entry in entries]
    in_layers = tower.layers * tower.hidden * (4 * tower.hidden + 2 * tower.intermediate)
    # Few towers attend over more than a tile of 1,024 patches in every layer.
    forward = sum(2 * count * (in_layers + 2 * tower.layers * tower.hidden * min(count, 1024)) for count in patches)
    return forward * (1 + is_trained * (1 if recipe.lora else 2)) / (len(steps) - 1)


def _forward(model: ModelFacts, examples: Sequence[Example]) -> tuple[float, float, float]:
    """One forward pass: through the model's weights, through the adapter's, and in attention or scans."""
    starts: dict[prefixes.Node, int] = {}
    for branch in prefixes.branches([examples], share=True)[0]:
        starts |= zip(branch, np.cumsum([0, *(node.length for node in branch)]).tolist(), strict=False)
    tokens = sum(node.length for node in starts)
    pairs = sum(node.length * (start + (node.length + 1) / 2) for node, start in starts.items())
    in_head = sum(example.supervised_tokens for example in examples) * model.vocabulary * model.hidden
    in_layers = tokens * (model.parameters - model.embedding_parameters) * model.active_share
    widths = (x.query_size * (1 + x.value_size / x.key_size) for x in model.layers if x.has_attention)
    # A token writes a state and reads it, and under the delta rule reads it once more.
    states = ((2 + x.has_delta_rule) * x.state for layer in model.layers if (x := layer.recurrence))
    in_adapter, in_mixing = (
        tokens * model.adapter_parameters * model.active_share,
        pairs * sum(widths) + tokens * sum(states),
    )
    return 2 * (in_layers + in_head), 2 * in_adapter, 2 * in_mixing
