import math
import random
from pathlib import Path

import pytest

from ft import UserError
from ft.engine.core.events import Notice, Stepped
from ft.engine.train.symptoms import Symptoms
from tests.support import Run, job_for, method_blocks


def warnings_for(losses, held_out=()):
    symptoms = Symptoms((during := []).append, warmup=0, ship="last", figure="eval_loss")
    for step, loss in enumerate(losses, start=1):
        symptoms.add({"step": step, "loss": loss})
    for step, loss in enumerate(held_out):
        symptoms.add({"step": step * 10, "eval_loss": loss})
    symptoms.report = (after := []).append
    symptoms.conclude(shipped=100)
    return [" ".join(each.text for each in said) for said in (during, after)]


def noisy(curve, seed):
    noise = random.Random(seed)
    return [curve(step) + noise.gauss(0, 0.1) for step in range(100)]


def test_a_flat_loss_is_told_from_a_falling_one_through_noise():
    flat = [warnings_for(noisy(lambda step: 2, seed)) for seed in range(20)]
    assert all("has not fallen" in during for during, _ in flat)
    assert sum("has not fallen" in after for _, after in flat) >= 18
    assert all(warnings_for(noisy(lambda step: 1 + 0.85**step, seed)) == ["", ""] for seed in range(20))


@pytest.mark.parametrize(
    ("held_out", "expected"),
    [([2, 1.5, 1.4], ""), ([2, 2, 2], "has not fallen"), ([2, 1, 1.2], "--checkpoint 10"), ([2, 3], "worse than")],
)
def test_the_held_out_loss_decides(held_out, expected):
    for said in warnings_for([1, 1], held_out):
        assert expected in said if expected else not said


def test_equal_rewards_and_cut_off_completions_are_said_during_the_run_and_at_its_end(tiny):
    blocks = method_blocks("grpo")
    Path("rewards.py").write_text("def odd(completions, **_):\n    return [1] * len(completions)\n")
    run = Run(tiny(), **blocks, train={"max_steps": 4})
    events = [getattr(each, "text", "step") for each in run.events if isinstance(each, Notice | Stepped)]
    last_step = len(events) - 1 - events[::-1].index("step")
    for said in (" ".join(events[:last_step]), " ".join(events[last_step:])):
        assert "nothing was learned in all" in said
        assert "completions were cut off" in said


@pytest.mark.parametrize(
    ("scheduler", "share"), [("linear", lambda x: 1 - x), ("cosine", lambda x: (1 + math.cos(math.pi * x)) / 2)]
)
def test_the_schedule_ends_at_the_least_rate_also_after_resuming(tiny, scheduler, share):
    train = {"scheduler": scheduler, "min_learning_rate": 1e-3, "warmup": 1}
    Run(tiny(), train=train | {"max_steps": 1})
    run = Run(tiny(), overwrite=False, train=train | {"max_steps": 5})
    expected = [0, *(1e-3 + 2e-3 * share(step / 4) for step in range(4))]
    assert [line["learning_rate"] for line in run.steps] == pytest.approx(expected)


@pytest.mark.parametrize(("scheduler", "floor", "cause"), [("constant", 1e-4, "no effect"), ("cosine", 0.1, "above")])
def test_a_least_rate_that_cannot_hold_is_refused(tiny, scheduler, floor, cause):
    with pytest.raises(UserError, match=cause):
        job_for(tiny(), train={"scheduler": scheduler, "min_learning_rate": floor})
