"""Rows join, leave and go on, and each gets what it would get alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ft.engine.device.recorded import RecordedSteps
from ft.engine.generation.cache import Cache
from ft.engine.generation.choices import Branch, score_all, search
from ft.engine.generation.engine import CachedEngine, Room
from ft.engine.generation.generate import GenerateEngine
from ft.engine.generation.prefixes import PrefixTree
from ft.engine.generation.requests import Handle, Request, Sampling
from tests.engine.generation.test_sampler import REQUESTS, ROUTE, SAMPLING, running, tokens_of
from tests.gpu.stand_in import any_card
from tests.properties import given, st
from tests.support import needs_triton_loops

ROOM = Room(4, 400, 80)
PREFIX = list(range(30, 50))


def request(*tokens, **more):
    return Request(np.array(tokens, np.int32), 1, (len(tokens),), **more)


def counting(model):
    sizes = []
    model.network.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


def finish(engine):
    while engine.is_busy:
        engine.step()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe", "granitemoehybrid"])
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_rows_that_join_a_running_batch_get_what_they_get_alone(tiny, family, looks_ahead):
    settings = [
        replace(SAMPLING, max_new_tokens=3 + 2 * at, temperature=at % 3 / 2, top_p=1 - at % 2 / 3) for at in range(7)
    ]
    asked = [(request(*PREFIX[: 20 - 3 * (at % 3)], *range(at)), each) for at, each in enumerate(settings)]
    with running(tiny(family)) as model:
        engine, handles = CachedEngine(model, Room(3, 90, 50), looks_ahead=looks_ahead), []
        for each in asked:
            handles.append(engine.submit(Handle(*each)))
            engine.step()
        finish(engine)
        alone = [GenerateEngine(model).complete([own], sampling)[0] for own, sampling in asked]
        assert engine.cache.tree.make_room(90)
    assert [handle.completion.tokens for handle in handles] == tokens_of(alone)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_an_extended_row_keeps_its_cache(tiny, family, looks_ahead):
    with running(tiny(family)) as model:
        engine = CachedEngine(model, ROOM, looks_ahead=looks_ahead)
        first = engine.submit(Handle(request(*PREFIX, may_go_on=True), SAMPLING))
        finish(engine)
        sizes, second = counting(model), engine.extend(first, [5, 6, 7])
        finish(engine)
        assert sizes[0] <= 4 < len(first.completion.tokens) + 3
        plain = (reference := GenerateEngine(model)).extend(first, [5, 6, 7])
        finish(reference)
    assert second.completion.tokens == plain.completion.tokens
    assert second.completion.log_probs == pytest.approx(plain.completion.log_probs, abs=1e-4)


@pytest.mark.parametrize(("family", "computed"), [("llama", [21, 1, 1]), ("qwen3_5", [21, 21, 1])])
def test_a_prefix_is_kept_for_later_prompts(tiny, family, computed):
    with running(tiny(family)) as model:
        engine, sizes = CachedEngine(model, ROOM), counting(model)
        for last in (1, 2, 3, 3):
            engine.complete([request(*PREFIX, last)], replace(SAMPLING, max_new_tokens=1))
    assert sizes == computed


def test_a_cancelled_row_frees_its_room_for_one_that_waits(tiny):
    with running(tiny()) as model:
        engine, endless = CachedEngine(model, Room(4, 60, 60)), Sampling(50, frozenset())
        first, never, second = (engine.submit(Handle(request(at), endless)) for at in range(3))
        assert engine.step() == engine.step() == [first]
        first.cancel()
        never.cancel()
        assert engine.step() == [second] and not never.completion.tokens
        with pytest.raises(ValueError, match="does not fit"):
            engine.submit(Handle(request(*PREFIX), endless))


@needs_triton_loops
def test_the_triton_kernels_under_graphs_sample_the_same(tiny):
    sampling = replace(SAMPLING, max_new_tokens=3)
    with running(tiny("qwen3")) as model:
        expected = tokens_of(CachedEngine(model, ROOM).complete(REQUESTS[:1], sampling))
    route = replace(ROUTE, kernels="triton", joined=True)
    with any_card(interpreted="all"), running(tiny("qwen3"), route, "cuda") as model:
        engine = CachedEngine(model, replace(ROOM, lanes=2))
        assert engine.capture() is None
        assert tokens_of(engine.complete(REQUESTS[:1], sampling)) == expected


def test_a_recorded_step_runs_no_python_unless_it_reads_a_value():
    calls, state = [], torch.zeros(4)

    def step(values):
        calls.append(len(values))
        return (state.add_(values) * 2,)

    recorded = RecordedSteps(step, 4)
    assert [recorded(torch.ones(count))[0].tolist() for count in (3, 4)] == [[2, 2, 2], [4, 4, 4, 2]]
    assert calls == [4]
    reading = RecordedSteps(lambda values: (values * float(values[0]),), 4)
    assert [reading(torch.tensor([value]))[0].item() for value in (2.0, 3.0)] == [4, 9]


@given(
    st.lists(st.tuples(st.integers(0, 24), st.lists(st.integers(0, 1), min_size=1, max_size=12), st.booleans())),
    st.booleans(),
)
def test_no_slot_ever_holds_two_prefixes_and_none_is_lost(prompts, has_states):
    tree, held, written = PrefixTree(80, 3, 16, has_states=has_states), [], {}
    for shared, rest, leaves in prompts:
        prompt = np.array([*range(2, 2 + shared), *rest], np.int32)
        end = node = tree.place(prompt, 0, 0)
        if end is not None:
            while not node.is_computed:
                written |= {node.slots[at]: prompt[: at + 1].tolist() for at in range(len(node.parent), len(node))}
                node.is_computed, node = True, node.parent
            held.append((end, prompt))
        for node, own in held:
            assert [written[slot] for slot in node.slots] == [own[: at + 1].tolist() for at in range(len(own))]
        if leaves and held:
            tree.release(held.pop(0)[0])
    for node, _ in held:
        tree.release(node)
    assert tree.make_room(80) and sorted(tree.take(80)) == list(range(1, 81))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("sharpness", [1, 12])
def test_the_search_finds_the_likeliest_answer_and_its_share(tiny, family, sharpness):
    random = np.random.RandomState(0)
    answers = sorted({(*random.randint(60, 65, random.randint(1, 5)).tolist(), 257) for _ in range(40)})
    prompts, tree = [np.array([*PREFIX, at, at + 1], np.int32) for at in range(7)], Branch.of(answers)
    with running(tiny(family)) as model:
        model.network.get_output_embeddings().weight.data.mul_(sharpness)
        expected, sizes = [score_all(model, prompt, answers) for prompt in prompts], counting(model)
        winners = search(Cache(model, 4 * tree.size, 8), prompts, tree, 5, wants_confidence=False)
        for_winners = sum(sizes)
        sizes.clear()
        found = search(cache := Cache(model, 4 * tree.size, 8), prompts, tree, 5)
    assert [each.answer for each in winners] == [each.answer for each in expected] and for_winners <= sum(sizes)
    assert [each.answer for each in found] == [each.answer for each in expected]
    assert [each.confidence for each in found] == pytest.approx([each.confidence for each in expected], abs=0.01)
    assert sum(sizes) < len(prompts) * tree.size / 2 and cache.tree.make_room(cache.slots)


def test_unlikely_prefixes_are_read_token_by_token(tiny):
    """Under a flat model every long answer is lost at its third token, where the short one has ended."""
    answers = [(60, 257), *((first, 70, 71, 72, 73, 74, 75, 76, 77, 257) for first in range(61, 69))]
    prompts = [np.array([*PREFIX, at], np.int32) for at in range(5)]
    with running(tiny()) as model:
        sizes = counting(model)
        found = search(Cache(model, 1000, 8), prompts, Branch.of(answers), 5, wants_confidence=False)
    assert [each.answer for each in found] == [0] * 5
    assert sum(sizes[1:]) <= len(prompts) * len(answers) * 3
