"""The `generate` workload: ft's engine beside transformers' `generate`, and vLLM if that is installed."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np
import torch

from ft.engine.core.events import Report, Working
from ft.engine.device.detect import detect
from ft.engine.generation.requests import Request, Sampling
from ft.engine.model.load import load_weights
from ft.engine.store.spec import ModelSpec
from ft.errors import brief
from ft.recipes.schema import Recipe
from ft.tools.generator import generating, plan_room
from ft.tools.trained import Trained

BATCHES = (1, 16, 64)
PROMPT_TOKENS, NEW_TOKENS = 32, 64
_VLLM_SHARE = 0.3  # of the card
Generate = Callable[[np.ndarray, int], object]


def time_generation(recipe: Recipe, rounds: int, report: Report) -> dict[str, Any]:
    """Each side samples from unshared prompts with no stop token. The time of the first token, with the prompt's
    pass, is measured by itself and taken off."""
    model = Trained(ModelSpec(recipe.model), report)
    model.hardware = detect(recipe.engine.device)
    random, vocabulary, errors = np.random.RandomState(0), model.base.vocabulary, {}
    with ExitStack() as stack:
        sides = {"ft": _ours(model, stack), "transformers": _transformers(model)}
        if _has_vllm(model):
            try:
                sides["vllm"] = _vllm(model)
            except Exception as error:  # a peer may fail in any way, and the others still count
                errors["vllm"] = f"vLLM did not start ({brief(error)})"

        def seconds(generate: Generate, rows: int, tokens: int) -> float:
            prompts = random.randint(vocabulary // 20, vocabulary // 2, (rows, PROMPT_TOKENS)).astype(np.int32)
            start = time.perf_counter()
            generate(prompts, tokens)
            return time.perf_counter() - start

        batches = []
        for rows in BATCHES:
            report(Working(f"Sampling {rows} rows at a time"))
            times: dict[str, list[float]] = {name: [] for name in sides}
            for number in range(rounds + 1):
                for name, generate in sides.items():  # the first round warms up
                    taken = seconds(generate, rows, NEW_TOKENS + 1 if number else 3) - seconds(generate, rows, 1)
                    times[name] += [max(taken, 1e-9)] * bool(number)
            rates = {name: rows * NEW_TOKENS / median(own) for name, own in times.items()}
            batches.append({"rows": rows, "tokens_per_second": rates, "speedup": rates["ft"] / rates["transformers"]})
    sizes = {"prompt_tokens": PROMPT_TOKENS, "new_tokens": NEW_TOKENS, "rounds": rounds}
    return {"device": model.hardware.name, "dtype": model.dtype, **sizes, "batches": batches, "errors": errors}


def _ours(trained: Trained, stack: ExitStack) -> Generate:
    model = trained.load("tuned")
    stack.enter_context(model.using(trained.fastest_route(model)))
    room = plan_room(trained, PROMPT_TOKENS + NEW_TOKENS + 1, lanes=max(BATCHES))
    engine = stack.enter_context(generating(model, room)).engine

    def generate(prompts: np.ndarray, tokens: int) -> object:
        requests = [Request(prompt, 1, (index,)) for index, prompt in enumerate(prompts)]
        return engine.complete(requests, Sampling(tokens, frozenset()))

    return generate


def _transformers(trained: Trained) -> Generate:
    from transformers import GenerationConfig

    network = load_weights(trained.base, trained.hardware.device, getattr(torch, trained.dtype))
    network.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)

    def generate(prompts: np.ndarray, tokens: int) -> object:
        ids = torch.tensor(prompts, dtype=torch.long, device=network.device)
        return network.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens).tolist()

    return generate


def _has_vllm(trained: Trained) -> bool:
    return trained.hardware.device == "cuda" and bool(find_spec("vllm"))


def _vllm(trained: Trained) -> Generate:
    from vllm import LLM, SamplingParams

    settings = trained.spec.weights
    own = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code, "dtype": trained.dtype}
    engine = LLM(settings.name, gpu_memory_utilization=_VLLM_SHARE, max_model_len=4 * NEW_TOKENS, **own)

    def generate(prompts: np.ndarray, tokens: int) -> object:
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": prompt.tolist()} for prompt in prompts], sampling, use_tqdm=False)

    return generate
