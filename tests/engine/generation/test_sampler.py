from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from ft.engine.core.example import Example
from ft.engine.core.plan import Route
from ft.engine.data.pack import micro_batches
from ft.engine.generation.engine import CachedEngine, Room
from ft.engine.generation.generate import GenerateEngine
from ft.engine.generation.requests import Request, Sampling
from ft.engine.generation.sampler import CachedSampler
from ft.engine.model.load import load_model
from ft.engine.model.score import score
from ft.engine.plan.sampler import sampling_kernels
from tests.gpu.stand_in import any_card, stand_in
from tests.support import job_for, needs_c, plain_model, save_adapter, step_of

FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3",
    "gemma2",
    "gpt2",
    "qwen3_5",
    "lfm2",
    "granitemoehybrid",
    "gemma4",
]
ROUTE = Route("padding_free", True, 512, "sdpa", "torch")
STOPS = frozenset(range(0, 258, 9))  # many, so that rows finish at different times
SAMPLING = Sampling(20, STOPS)
_PROMPTS = [[*range(50, 62), 1], [*range(50, 62), 2, 3, 4], [7], list(range(100, 120))]
REQUESTS = [Request(np.array(prompt, dtype=np.int32), 3, (index,)) for index, prompt in enumerate(_PROMPTS)]


@contextmanager
def running(base, route=ROUTE, device="cpu", dtype="float32"):
    job = job_for(base, lora={"start_from": save_adapter(base)})
    model = load_model(job.base, device, dtype)
    with model.using(route):
        yield model


def tokens_of(completions):
    return [each.tokens for each in completions]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_generate(tiny, family):
    with running(tiny(family)) as model:
        found = tokens_of(CachedSampler(model, replace(SAMPLING, temperature=0), 12)(REQUESTS))
    plain = plain_model(tiny(family), "adapter")
    options = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": sorted(STOPS), "pad_token_id": 257}
    expected = [plain.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist() for prompt in _PROMPTS]
    assert found == [tokens for tokens in expected for _ in range(3)]


@needs_c
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_the_c_kernels_sample_the_same_also_after_the_weights_change(tiny, family):
    found = []
    for route in (ROUTE, replace(ROUTE, attention="c", kernels="c", joined=True)):
        with running(tiny(family), route) as model:
            found.append(tokens_of((sampler := CachedSampler(model, SAMPLING, 12))(REQUESTS)))
            model.flat.values.mul_(2)
            model.refresh()
            found.append(tokens_of(sampler(REQUESTS)))
    assert found[0] == found[2] != found[1] == found[3]


@needs_c
@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_the_c_kernels_sample_for_a_run_in_bfloat16(tiny, family):
    with running(tiny(family), replace(ROUTE, attention="c", kernels="c", joined=True), dtype="bfloat16") as model:
        assert sampling_kernels(model) == ("c", None)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_completion_depends_only_on_its_own_stream(tiny, family):
    with running(tiny(family)) as model:
        together = tokens_of(CachedSampler(model, SAMPLING, 12)(REQUESTS))
        assert tokens_of(CachedSampler(model, SAMPLING, 5)(REQUESTS)) == together
        assert tokens_of(CachedSampler(model, SAMPLING, 1)(REQUESTS[2:])) == together[6:]
        model.network.generation_config.update(repetition_penalty=5.0, top_k=2, do_sample=True)
        assert tokens_of(GenerateEngine(model).complete(REQUESTS, SAMPLING)) == together
    with running(tiny(family), Route("packed", False, 16, kernels="off", chunked_head=False)) as model:
        assert tokens_of(CachedSampler(model, SAMPLING, 12)(REQUESTS)) == together
    assert len({tuple(tokens) for tokens in together}) > 9
    assert all(not STOPS & set(tokens[:-1]) and (tokens[-1] in STOPS or len(tokens) == 20) for tokens in together)


def test_each_prompt_is_computed_once_and_finished_rows_leave(tiny):
    with running(tiny(), replace(ROUTE, share_prefixes=False)) as model:
        sizes = []
        model.network.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: sizes.append(inputs[0].numel())
        )
        lengths = [len(tokens) for tokens in tokens_of(CachedSampler(model, SAMPLING, 12)(REQUESTS))]
    assert sizes[0] == sum(map(len, _PROMPTS)) - 12
    assert sizes[1:] == [sum(length > step for length in lengths) for step in range(1, max(lengths))]


@pytest.mark.parametrize("kernels", ["torch", "off"])
@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_scoring_gives_the_probabilities_that_tokens_were_drawn_with(tiny, kernels, top_p):
    with running(tiny("gemma3"), replace(ROUTE, kernels=kernels)) as model:
        completions = CachedSampler(model, replace(SAMPLING, temperature=0.5, top_p=top_p), 3)(REQUESTS[:1])
        examples = [replace(Example.of(REQUESTS[0].prompt, each.tokens), kept=each.kept) for each in completions]
        (batch,) = micro_batches(step_of(*examples), model.route)
        drawn = [value for each in completions for value in each.log_probs]
        assert score(model, batch, 0.5).tolist() == pytest.approx(drawn, abs=1e-4)
    assert all(0 < len(ids) < 200 for ids in completions[0].kept) and bool(completions[0].kept) == (top_p < 1)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "moe" not in name])  # experts need Triton for it
def test_the_decode_step_is_safe_to_capture(tiny, family):
    """A graph that was captured at position 0 gives an eager step's logits at others."""
    base = tiny(family)
    with stand_in(), running(base, device="cuda") as model, torch.no_grad():
        engine = CachedEngine(model, Room(1, 40, 40))
        assert engine.capture() is None
        positions = torch.tensor([17], device="cuda")
        states = {name: stored.clone() for name, stored in engine._states.stored.items()}
        (replayed,) = engine.graphs(positions)
        for name, stored in engine._states.stored.items():
            stored.copy_(states[name])
        assert torch.equal(replayed, engine.decode(positions)[0])


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_sampling_through_graphs_equals_eager_also_after_the_weights_change(tiny, family):
    base = tiny(family)
    with any_card() as gpu, running(base, device="cuda") as model:
        sampling = replace(SAMPLING, max_new_tokens=6)
        sampler = CachedSampler(model, sampling, 4)
        assert sampler.capture(20) is None
        for _ in range(2):
            assert tokens_of(sampler(REQUESTS[:2])) == tokens_of(CachedSampler(model, sampling, 4)(REQUESTS[:2]))
            for weight in model.trainable.values():
                weight.data.mul_(2)
    assert gpu is None or gpu.activity.replays > 10
