"""On a GPU the comparison also reaches what only long rows and replayed libraries do."""

from dataclasses import replace

import pytest
import torch

from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.core.plan import Route
from ft.engine.model.comparison_inputs import SHORT, sizes_for
from ft.engine.model.replay import ReplayedPass
from ft.engine.plan import verify
from ft.engine.plan.sampler import sampling_kernels
from ft.engine.plan.verify import Comparison
from ft.kernels import cached_attention, tree_attention
from ft.tools.tiny import save_tiny_model
from tests.engine.model.test_replay import loaded
from tests.gpu.stand_in import stand_in

FAST = Route("packed", True, 2048, "triton", "triton", joined=True)


@pytest.fixture
def base(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    return save_tiny_model(tmp_path / "base", "mistral", sliding_window=4096, max_position_embeddings=1024, **sizes)


def test_a_fault_that_needs_long_rows_is_caught_and_a_pass_is_cached(base):
    def wrong_past_a_block(grad, *others):
        return tree_attention.backward(torch.cat([grad[:64], 2 * grad[64:]]), *others)

    with stand_in(long_rows=True) as gpu:
        _, model = loaded(base)
        compare = Comparison(model, "test")
        gpu.faulty["tree_attention.backward"] = wrong_past_a_block
        assert compare(FAST).endswith("of the gradient on long rows")
        gpu.faulty.clear()
        assert compare(FAST) is None
        with gpu.logging() as again:
            assert Comparison(model, "test")(FAST) is None
    assert not again.launches


def test_a_card_that_is_too_full_for_long_rows_keeps_its_fast_path(base, monkeypatch):
    refused = []
    plain_outcomes = verify.plain_outcomes

    def only_short(model, step, *others, **options):
        if step.tokens > 100:
            refused.append(step.tokens)
            raise torch.OutOfMemoryError
        return plain_outcomes(model, step, *others, **options)

    monkeypatch.setattr(verify, "plain_outcomes", only_short)
    with stand_in(long_rows=True):
        assert Comparison(loaded(base)[1], None)(FAST) is None
    assert refused


def test_a_cpu_compares_only_short_rows(base):
    assert sizes_for(loaded(base, "cpu")[1]) == (SHORT,)


def test_a_fault_in_decoding_after_a_long_prompt_is_caught(base):
    def wrong_when_split(query, key, value, keys, values, layout, scoring):
        is_split = not layout.counts and layout.table.shape[1] >= 512
        return cached_attention.attend(query, key, value, keys, values, layout, scoring) * (2 if is_split else 1)

    with stand_in(long_rows=True) as gpu:
        gpu.faulty["cached_attention.attend"] = wrong_when_split
        _, model = loaded(base)
        with model.using(FAST):
            kernels, problem = sampling_kernels(model)
    assert kernels == "torch" and problem.endswith("after a long prompt")


@pytest.mark.parametrize("backend", ["varlen", "cudnn"])
def test_a_library_whose_replay_differs_is_noticed_at_the_start(tiny, backend, monkeypatch):
    base = tiny()
    picks = dict.fromkeys(EXAMPLES, Pick("triton").as_json()) | {"equal": Pick(backend).as_json()}
    with stand_in() as gpu:
        _, model = loaded(base)

        def wrong_in_a_graph(*settings):
            return lambda query, key, value, *others: query * (2 if gpu.graph else 1)

        monkeypatch.setattr(f"ft.engine.attention.backends.{backend}.prepare_static", wrong_in_a_graph)
        with model.using(replace(FAST, picks=picks)):
            assert ReplayedPass(model).start(32) == "a replay differs from an eager pass"
