"""The arithmetic that a step needs, counted from the shapes of the model and the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.facts import ModelFacts
from ft.engine.data import prefixes
from ft.engine.methods.method import method_class
from ft.engine.model.base import Base
from ft.recipes.schema import Recipe, generation_settings, method_of, needs_reference


def step_arithmetic(
    recipe: Recipe, model: ModelFacts, step: Step, completion_tokens: float = 0, teacher: ModelFacts | None = None
) -> float:
    """Two operations for each multiply-add that no trainer can avoid: no padding, each prefix once, logits only
    where they are supervised, and nothing recomputed. `completion_tokens` is a sampled answer's mean length, without
    its tools' replies, which are not counted."""
    settings = generation_settings(recipe)
    examples = trained_examples(recipe, step, completion_tokens)
    model = replace(model, vocabulary=1) if not method_of(recipe).writes_text else model
    weights, adapter, attention = forward_arithmetic(model, examples)
    taught = sum(forward_arithmetic(teacher, examples)) if teacher else 0
    learning = (2 if recipe.lora else 3) * weights + 3 * (adapter + attention)
    sampling = weights + adapter + attention if settings else 0
    others = method_class(recipe.method).baseline_examples(step, 1 << 30)
    reference = needs_reference(recipe) * (weights + attention)
    return learning + sampling + taught + reference + 2 * sum(forward_arithmetic(model, others))


def trained_examples(recipe: Recipe, step: Step, completion_tokens: float) -> Sequence[Example]:
    """The step's own, or for a method that samples, its prompts with answers of that length."""
    if not (settings := generation_settings(recipe)):
        return step.examples
    answers = np.repeat(np.arange(settings.generations)[:, None], round(completion_tokens), axis=1)
    return [Example.of(prompt.tokens, answer) for prompt in step.examples for answer in answers]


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


def forward_arithmetic(model: ModelFacts, examples: Sequence[Example]) -> tuple[float, float, float]:
    """One forward pass: through the model's weights, through the adapter's, and in attention or scans."""
    starts: dict[prefixes.Node, int] = {}
    for branch in prefixes.branches([examples], share=True)[0]:
        starts |= zip(branch, np.cumsum([0, *(node.length for node in branch)]).tolist(), strict=False)
    tokens = sum(node.length for node in starts)
    positions = np.concatenate([np.arange(0), *(start + np.arange(node.length) for node, start in starts.items())])
    windows = {layer.window for layer in model.layers}
    pairs = {window: float(np.minimum(positions + 1, window or np.inf).sum()) for window in windows}
    in_head = sum(example.supervised_tokens for example in examples) * model.vocabulary * model.hidden
    in_layers = tokens * (model.parameters - model.embedding_parameters) * model.active_share
    widths = (pairs[x.window] * x.query_size * (1 + x.value_size / x.key_size) for x in model.layers if x.has_attention)
    # A token writes a state and reads it, and under the delta rule reads it once more.
    states = ((2 + x.has_delta_rule) * x.state for layer in model.layers if (x := layer.recurrence))
    in_adapter = tokens * model.adapter_parameters * model.active_share
    in_mixing = sum(widths) + tokens * sum(states)
    return 2 * (in_layers + in_head), 2 * in_adapter, 2 * in_mixing
