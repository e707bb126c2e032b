"""`train.retain` and `drift`, against plain PyTorch."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ft
from ft.engine.methods.retain import general_text
from ft.engine.methods.retain.retention import Rotation
from tests.engine.parallel.test_modes import assert_same_run
from tests.engine.sweep.test_sweep import Sweep, write_recipe
from tests.engine.test_resume import on_a_cpu, stop
from tests.pictures import save_vision_model, write_pictures
from tests.shipping import command
from tests.support import (
    CHATS,
    TOKENIZER,
    Run,
    chat_tokens,
    job_for,
    method_blocks,
    plain_loss,
    plain_model,
    save_adapter,
    write_jsonl,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SCALE = 0.15


@pytest.fixture
def written(monkeypatch):
    """Each call's rows."""
    calls, write = [], general_text.write
    monkeypatch.setattr(general_text, "write", lambda *given: calls.append(write(*given)) or calls[-1])
    return calls


def text_of(run):
    return [json.loads(line) for line in (run.folder / "general_text.jsonl").read_text().splitlines()]


def plain_divergence(base, tuned, rows):
    """The mean KL(base, tuned) over the answers of rows that are given as a prompt's and an answer's ids."""
    total = 0
    for prompt, answer in rows:
        ids = torch.tensor([[*prompt, *answer]])
        taught, own = (x(input_ids=ids).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1) for x in (base, tuned))
        total = total + (taught.exp() * (taught - own)).sum()
    return total / sum(len(answer) for _, answer in rows)


def as_ids(examples):
    return [(x.tokens[~x.supervised].tolist(), x.tokens[x.supervised].tolist()) for x in examples]


@pytest.mark.parametrize("family", ["llama", "gemma2"], ids=["from an adapter", "every weight, tied and capped"])
def test_the_loss_and_the_drift_equal_plain_pytorch(tiny, family, written):
    adapter = save_adapter(tiny()) if family == "llama" else None
    blocks = {"lora": {"start_from": adapter} if adapter else False, "data": {"eval": "chats.jsonl"}}
    blocks["train"] = {"retain": 20, "batch_size": 10, "epochs": 4, "learning_rate": 0.01}
    run = Run(tiny(family), **blocks)
    rotation = job_for(tiny(family), **blocks).rotation
    assert rotation == Rotation(1, period=2)
    text = [(line["prompt_ids"], line["answer_ids"]) for line in text_of(run)]
    assert all(TOKENIZER.decode(prompt).endswith("<|im_end|>\n<|im_start|>assistant\n") for prompt, _ in text)
    assert len({tuple(prompt) for prompt, _ in text}) == 32

    base = plain_model(tiny(family), adapter).requires_grad_(False)
    model = plain_model(tiny(family), adapter)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 0.01, weight_decay=0)
    chats = list(map(chat_tokens, CHATS))
    history = []
    for line, rows in zip(run.steps, ([], text[:1], [], text[1:2]), strict=True):
        loss = task = plain_loss(model, chats)
        if rows:
            divergence = plain_divergence(base, model, rows)
            assert line["retain_kl"] == pytest.approx(divergence.item(), rel=2e-3)
            loss = loss + 20 * SCALE * 2 * divergence
        loss.backward()
        history.append((task.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    run.assert_equals(history)
    assert run.evaluations[-1]["eval_loss"] == pytest.approx(plain_loss(model, chats).item(), rel=1e-3)

    figures = ft.evaluate(run.folder, limit=1, max_new_tokens=2)
    trained, measured = map(as_ids, written)
    assert not [row for row in measured if row in trained]
    assert figures["base"]["drift"] == 0
    assert figures["tuned"]["drift"] == pytest.approx(plain_divergence(base, model, measured).item(), rel=5e-3)


def test_it_lowers_the_drift_and_each_run_is_held_against_its_own_base(tiny, written):
    train = {"max_steps": 24, "learning_rate": 0.01}
    Run(tiny(), train=train, output="plain")
    Run(tiny(), train=train | {"retain": 20})
    rows = write_jsonl("new.jsonl", [{"prompt": "New?", "completion": "Yes"}])
    options = {"data": rows, "max_new_tokens": 2}
    both = ft.evaluate("run", against="plain", **options)
    assert len(written) == 2  # for training, and once for both sides
    assert 0 < both["tuned"]["drift"] < both["base"]["drift"] / 2
    assert both["differences"]["tuned"]["drift"]["is_clear"]
    beside_base = ft.evaluate("run", against=str(tiny()), **options)
    assert (beside_base["base"]["drift"], beside_base["tuned"]["drift"]) == (0, both["tuned"]["drift"])
    assert ft.evaluate(str(tiny()), **options)["tuned"]["drift"] is None
    table = command("eval", "plain", "--data", rows, "--max-new-tokens", 2).stdout
    assert f"{both['base']['drift']:.4f}" in next(line for line in table.splitlines() if "drift" in line)
    command("report", "plain")
    assert ">drift<" in Path("plain/report.html").read_text()


def test_no_engine_key_changes_the_text_or_a_step(tiny, monkeypatch):
    blocks = method_blocks("dpo") | {"train": {"retain": 20}}
    usual = Run(tiny("sixes"), **blocks, output="usual")
    monkeypatch.setenv("FT_CACHE_DIR", str(Path("other cache").absolute()))
    other = Run(tiny("sixes"), **blocks, engine={"packing": "padded", "kernels": "off", "micro_batch_tokens": 64})
    assert text_of(other) == text_of(usual)
    assert usual.steps[1]["retain_kl"] > 0
    other.assert_equals(usual.history)


@pytest.mark.parametrize(("parallel", "method", "lora"), [("fsdp", "sft", False), ("context", "grpo", {})])
def test_several_processes_take_the_same_steps(tiny, parallel, method, lora):
    run = assert_same_run(tiny("sixes"), 2, parallel, lora=lora, train={"retain": 20}, **method_blocks(method))
    assert run.steps[1]["retain_kl"] > 0


@on_a_cpu
def test_a_later_start_takes_the_stored_text_and_writes_only_what_it_lacks(tiny, written, monkeypatch):
    monkeypatch.setattr("ft.engine.methods.retain.retention._TURNS_OF_A_BLOCK", 2)
    train = {"retain": 20, "batch_size": 10, "save_every": 2, "max_steps": 6}
    unbroken = Run(tiny(), train=train, output="unbroken")
    assert (len(text_of(unbroken)), len(written)) == (64, 2)
    stopped = stop(tiny(), 3, train=train | {"max_steps": 4})
    assert (len(text_of(stopped)), len(written)) == (32, 2)  # from the cache
    shutil.rmtree(".cache")
    assert Run(tiny(), overwrite=False, train=train).outcome == unbroken.outcome
    assert len(written) == 3

    Path("run/general_text.jsonl").write_text("{}\n")
    mended = Run(tiny(), overwrite=False, train=train | {"max_steps": 7})
    assert text_of(mended) == text_of(unbroken)
    Run(tiny(), train={"max_steps": 1})
    assert not Path("run/general_text.jsonl").exists()


@pytest.mark.parametrize("adds_template", [False, True])
def test_a_base_that_cannot_chat_writes_documents(tiny, adds_template):
    base = shutil.copytree(tiny(), Path("base").absolute())
    (base / "chat_template.jinja").unlink()
    Path("own.jinja").write_text("{% for x in messages %}<{{ x.role }}>{{ x.content }}<end>{% endfor %}")
    model = {"chat_template": "own.jinja", "add_special_tokens": ["<end>"]} if adds_template else {}
    data = {} if adds_template else {"train": write_jsonl("texts.jsonl", [{"text": f"Text {x}."} for x in range(8)])}
    run = Run(base, model=model, data=data, train={"retain": 1, "max_steps": 2})
    assert {tuple(line["prompt_ids"]) for line in text_of(run)} == {(TOKENIZER.eos_token_id,)}
    assert run.steps[1]["retain_kl"] > 0


def test_a_run_with_pictures_keeps_its_text():
    run = Run(save_vision_model("qwen3_vl"), data={"train": write_pictures()}, train={"retain": 1, "max_steps": 2})
    assert run.steps[1]["retain_kl"] > 0


def test_a_sweep_writes_the_text_once(tiny, written):
    write_recipe(tiny(), train={"batch_size": 2, "max_steps": 2})
    sweep = Sweep("train.retain=[0,1,20]", keep_all=True)
    assert len(written) == 1
    assert ["retain_kl" in run.steps[1] for run in sweep.runs] == [False, True, True]


def test_the_plan_counts_the_reference_and_a_reward_model_is_refused(tiny):
    data = {"train": write_jsonl("short.jsonl", [{"text": "Short."}])}
    without, kept = (job_for(tiny(), data=data, lora=False, train={"retain": weight}) for weight in (0, 1))
    growth = kept.provisional_plan.memory.weights - without.provisional_plan.memory.weights
    assert growth == 4 * kept.planner.model.parameters
    assert kept.planner.data.longest_row == general_text.longest_row(kept.base) > without.planner.data.longest_row
    assert "retain" in kept.description()
    with pytest.raises(ft.UserError, match=r"train\.retain.*writes no text"):
        job_for(tiny(), **method_blocks("reward"), train={"retain": 1})


@pytest.mark.parametrize(("step_tokens", "rows", "period"), [(10, 1, 4), (400, 1, 2), (1500, 2, 1), (10**6, 16, 1)])
def test_general_text_is_a_small_part_of_the_steps_and_is_written_as_it_is_needed(step_tokens, rows, period):
    rotation = Rotation.for_sizes(step_tokens, row_tokens=100)
    assert rotation == Rotation(rows, period)
    for steps in (2, 129, 130, 700):
        taken = [row for step in range(1, steps + 1) for row in rotation.rows(step)]
        assert max(taken) // 32 + 1 == rotation.blocks_for(steps)


def test_streamed_weights_take_the_same_steps(tiny, monkeypatch):
    usual = Run(tiny(), train={"retain": 20}, output="usual")
    monkeypatch.setenv("FT_CACHE_DIR", str(Path("other cache").absolute()))
    monkeypatch.setattr("ft.engine.train.retained_text.streams_for_inference", lambda *given: True)
    streamed = Run(tiny(), train={"retain": 20}, engine={"offload": "all"})
    assert text_of(streamed) == text_of(usual)
    streamed.assert_equals(usual.history)
