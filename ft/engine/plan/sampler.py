"""Chooses how to generate: ft's engine with the fastest kernels that match the training pass, or else `generate`."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.plan import Choice, Plan
from ft.engine.core.tolerances import tolerance
from ft.engine.data.pack import micro_batches
from ft.engine.generation.generate import GenerateSampler
from ft.engine.generation.requests import Request, Sampler, Sampling
from ft.engine.generation.sampler import CachedSampler
from ft.engine.model.comparison_inputs import LONG, SHORT, Sizes, shrunk_windows, sizes_for
from ft.engine.model.model import Model
from ft.engine.model.score import score
from ft.engine.plan.verdicts import checked_once, fingerprint
from ft.errors import UserError, brief
from ft.recipes.schema import Recipe

_LONG_PROMPT = 600


def select_sampler(
    model: Model, plan: Plan, recipe: Recipe, sampling: Sampling, longest_prompt: int, longest: int = 0
) -> tuple[Sampler, Plan]:
    """Returns the sampler, and the plan updated with what trying it showed. The model must be on the plan's route."""
    choices, wants_graphs = dict(plan.choices), plan.choices["cuda_graphs"].choice
    sampler: Sampler = GenerateSampler(model, sampling)
    graph_problem: str | None = "`generate` is used"
    if choices["sampler"].choice == "ft":
        kernels, problem = sampling_kernels(model)
        if kernels is None:
            choices["sampler"] = Choice("generate", f"ft's sampler {problem}")
        else:
            sampler = cached = CachedSampler(model, sampling, plan.route.sampler_slots, kernels)
            graph_problem = cached.capture(longest_prompt, longest=longest) if wants_graphs else None
            if problem:
                choices["sampler"] = choices["sampler"].adding(
                    f"with PyTorch's kernels, because the first try {problem}"
                )
    if wants_graphs and graph_problem:
        if recipe.engine.cuda_graphs is True:
            raise UserError("engine.cuda_graphs", f"`true` cannot be used here: {graph_problem}", "use `auto`")
        choices["cuda_graphs"] = Choice(False, graph_problem)
    return sampler, replace(plan, choices=choices)


def sampling_kernels(model: Model) -> tuple[str | None, str | None]:
    """The kernels with which the engine matches, if any, and what was wrong with the last that did not."""
    route = model.route
    problem = None
    for kernels in dict.fromkeys([route.kernels] + ["torch"] * (route.kernels != "off")):
        key = "sampler", fingerprint(model), replace(route, micro_batch_tokens=1, sampler_slots=0), kernels
        if not (found := checked_once(model, key, partial(sampler_difference, model, kernels))):
            return kernels, problem
        problem = found
    return None, problem


def sampler_difference(model: Model, kernels: str | None = None) -> str | None:
    """Samples a few tokens, and scores them as training would. Prompts share a prefix, and one joins from the cache.

    On a GPU it also decodes after a long prompt, whose keys are split among programs.
    """
    with_sample = model.tower.media.with_sample
    prompts = [np.arange(20, 23), with_sample(np.arange(20, 39)), with_sample(np.array([*range(20, 37), 7]))]
    problem = _difference(model, kernels, prompts, SHORT)
    if problem or LONG not in sizes_for(model):
        return problem
    prompt = np.random.RandomState(0).randint(20, 120, _LONG_PROMPT)
    problem = _difference(model, kernels, [prompt], LONG)
    return problem and f"{problem} after a long prompt"


@torch.no_grad()
def _difference(model: Model, kernels: str | None, prompts: list[np.ndarray], sizes: Sizes) -> str | None:
    requests = [Request(prompt.astype(np.int32, copy=False), 2, (index,)) for index, prompt in enumerate(prompts)]
    try:
        with shrunk_windows(model, sizes):
            completions = CachedSampler(model, Sampling(4, frozenset()), 4, kernels)(requests)
            prompts = [request.prompt for request in requests for _ in range(request.count)]
            drawn = {Example.of(prompt, x.tokens): x.log_probs for prompt, x in zip(prompts, completions, strict=True)}
            errors = [
                score(model, batch).cpu() - torch.tensor([value for each in batch.examples for value in drawn[each]])
                for batch in micro_batches(Step.of(drawn), model.route)
            ]
    except Exception as error:  # any fault of a fast path is a reason to go without it
        return f"failed a test run ({brief(error)})"
    error_size = float(torch.cat(errors).abs().mean())
    is_close = error_size <= tolerance("sampler", model.dtype)
    return None if is_close else f"differs from the training pass by {error_size:.1e}"
