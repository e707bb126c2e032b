"""The start-of-run comparison passes what is right, and can fail."""

from dataclasses import replace

import pytest
import torch

from ft.engine.attention.backends import cudnn, sdpa
from ft.engine.attention.backends.sdpa import SdpaAttention
from ft.engine.attention.picks import EXAMPLES, Pick
from ft.engine.core.batch import Segments
from ft.engine.core.plan import PLAIN_ROUTE, Route
from ft.engine.data.pack import micro_batches
from ft.engine.model import mixers
from ft.engine.model.comparison_inputs import short_rows
from ft.engine.model.load import load_model
from ft.engine.model.score import score
from ft.engine.plan import verify
from ft.engine.plan.plain import plain_outcomes
from ft.engine.plan.verify import Comparison
from ft.errors import UserError
from ft.kernels import joined, projections
from ft.tools.tiny import save_tiny_model
from tests.engine.attention import stand_ins
from tests.support import example, job_for, step_of

FAST = Route("padding_free", True, 512, "sdpa", "torch")
dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])


def loaded(base, dtype="float32", **blocks):
    job = job_for(base, **blocks)
    return load_model(job.base, "cpu", dtype)


def compare(model, route=FAST):
    return Comparison(model, "test")(route)


@dtypes
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
@pytest.mark.parametrize("lora", [{}, False])
def test_a_right_path_passes_and_leaves_the_model_as_it_was(tiny, name, dtype, lora):
    model = loaded(tiny(name), dtype, lora=lora)
    before = {name: weight.clone() for name, weight in model.module.state_dict().items()}
    config, random_state = model.network.config.to_dict(), torch.get_rng_state()
    assert compare(model) is None
    assert all(torch.equal(weight, before[name]) for name, weight in model.module.state_dict().items())
    assert all(weight.grad is None for weight in model.module.parameters())
    assert not any("forward" in vars(module) for module in model.module.modules())
    assert model.network.config.to_dict() == config
    assert torch.equal(torch.get_rng_state(), random_state)


@dtypes
def test_a_leak_between_rows_is_caught(tiny, dtype, monkeypatch):
    def leaking(segments, *rest):
        return SdpaAttention(Segments((sum(segments.lengths),), (-1,)), *rest)

    monkeypatch.setattr(sdpa, "TiledAttention", leaking)
    assert "in log-probability" in compare(loaded(tiny(), dtype))


def test_an_ignored_window_is_caught_although_the_real_one_outreaches_the_rows(tiny, monkeypatch):
    monkeypatch.setattr(sdpa, "TiledAttention", lambda segments, window, *rest: SdpaAttention(segments, None, *rest))
    model = loaded(tiny("mistral"))
    model.network.config.sliding_window = 4096
    assert "differs" in compare(model)


@dtypes
def test_a_wrong_gradient_for_a_is_caught_although_b_starts_at_zero(tiny, dtype, monkeypatch):
    right = projections._Projections.backward

    def wrong(ctx, *grads):
        grad_x, _, _, _, grad_down, *rest = right(ctx, *grads)
        return grad_x, None, None, None, grad_down * 2, *rest

    monkeypatch.setattr(projections._Projections, "backward", wrong)
    assert "of the gradient" in compare(loaded(tiny(), dtype))


@dtypes
@pytest.mark.parametrize("lora", [{}, False])
def test_a_wrong_gradient_in_the_joined_products_is_caught(tiny, dtype, lora, monkeypatch):
    model, route, right = loaded(tiny(), dtype, lora=lora), replace(FAST, joined=True), joined._add_gradients
    assert Comparison(model, "right")(route) is None
    monkeypatch.setattr(joined, "_add_gradients", lambda product, x, *rest: right(product, x * 2, *rest))
    assert "of the gradient" in compare(model, route)


@pytest.mark.parametrize(("kind", "backend"), [("long", "flash"), ("equal", "cudnn")])
def test_a_wrong_kernel_is_caught_although_it_is_picked_only_for_long_rows(tiny, kind, backend, monkeypatch):
    picks = dict.fromkeys(EXAMPLES, Pick("sdpa").as_json()) | {kind: Pick(backend).as_json()}
    model, route = loaded(tiny()), replace(FAST, picks=picks)
    stand_ins.install(monkeypatch)
    assert Comparison(model, "right")(route) is None
    stand_ins.install(monkeypatch, flash=lambda query, key, value, *rest, **options: query)
    monkeypatch.setattr(cudnn, "_attend", lambda rows, query, *rest: query)
    assert "differs" in compare(model, route)


def test_a_backend_that_fails_only_in_backward_is_named(tiny, monkeypatch):
    stand_ins.install(monkeypatch, flash=stand_ins.failing_in_backward(stand_ins.flash_attn_varlen_func))
    model = loaded(tiny())
    assert "no kernel image" in compare(model, replace(FAST, attention="flash"))
    assert compare(model) is None


def test_a_convolution_between_rows_is_caught_without_knowing_of_it(tiny, monkeypatch):
    monkeypatch.setattr(mixers, "_MIXERS", ())
    assert "differs" in compare(loaded(tiny("lfm2")))


def test_a_pass_is_remembered_for_its_setting_only(tiny, monkeypatch):
    model = loaded(tiny())
    assert Comparison(model, "one")(FAST) is None
    monkeypatch.setattr(sdpa, "TiledAttention", None)
    assert Comparison(model, "one")(FAST) is None
    assert "failed a test run" in Comparison(model, "another")(FAST)


def test_a_pass_is_not_taken_for_a_model_that_may_get_other_kernels(tiny, monkeypatch):
    assert compare(loaded(tiny())) is None
    monkeypatch.setattr(sdpa, "TiledAttention", None)
    assert compare(loaded(tiny(), train={"seed": 5, "learning_rate": 1e-5})) is None
    for lora in ({"r": 3}, {"alpha": 7}, {"dropout": 0.1}, {"rslora": True}, {"targets": ["q_proj"]}, False):
        assert "failed a test run" in compare(loaded(tiny(), lora=lora))
    assert "failed a test run" in compare(loaded(tiny(), "bfloat16"))


@pytest.mark.parametrize(
    ("family", "wrong_sets", "passes"), [("qwen3_moe", 1, True), ("qwen3_moe", 2, False), ("llama", 1, False)]
)
def test_a_difference_on_one_set_of_rows_may_be_a_flipped_routing(tiny, family, wrong_sets, passes, monkeypatch):
    calls = []

    def wrong_at_first(model, batch):
        calls.append(batch)
        return score(model, batch) + (len(calls) <= wrong_sets)

    monkeypatch.setattr(verify, "score", wrong_at_first)
    assert (compare(loaded(tiny(family), "bfloat16")) is None) == passes
    assert len({tuple(batch.targets.tolist()) for batch in calls}) == len(calls)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_whose_tokens_see_later_ones_is_refused(tmp_path, dtype):
    base = save_tiny_model(tmp_path / "both ways", "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(UserError, match="sees later ones"):
        compare(loaded(base, dtype), PLAIN_ROUTE)


@pytest.mark.parametrize("backend", ["flash", "varlen", "xformers", "sdpa"])
def test_replacing_one_packed_row_does_not_move_the_next(tiny, backend, monkeypatch):
    model, route, y = loaded(tiny()), replace(FAST, attention=backend), example([9, 8, 7, 6])
    stand_ins.install(monkeypatch)
    with model.using(route), torch.no_grad():
        alone, *packed = (
            score(model, next(micro_batches(step_of(*x, y), route)))[-3:]
            for x in ([], [example([1, 2, 3])], [example([40, 50, 60])])
        )
    assert torch.equal(*packed)
    torch.testing.assert_close(packed[0], alone)


def test_the_reference_keeps_no_merged_copy_of_the_experts(tiny):
    model, kept = loaded(tiny("qwen3_moe")), []
    stacks = {weight.numel() for name, weight in model.network.named_parameters() if weight.ndim == 3}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        _, truth = plain_outcomes(model, short_rows(model), PLAIN_ROUTE, widens_once=True)
    assert stacks and truth.norms.any() and not [x for x in kept if x.ndim == 3 and x.numel() in stacks]
