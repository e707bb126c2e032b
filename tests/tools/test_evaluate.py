import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from ft.engine.core.facts import ModelFacts
from ft.engine.core.task import Task
from ft.engine.data.calls import call_of
from ft.engine.data.formats import Completion
from ft.engine.data.render import Renderer
from ft.engine.data.response import Response
from ft.engine.generation.engine import CachedEngine
from ft.engine.store.run import StoredRun
from ft.kernels.c import tree_attention
from ft.tools.evaluate.calls import makes_the_calls
from ft.tools.evaluate.shown import caveats
from ft.tools.trained import Trained
from tests.engine.data.rows import CHATML, turns
from tests.engine.data.test_round_trip import renderer_for, written_for
from tests.properties import given, st
from tests.shipping import (
    LEARNING,
    SYSTEM,
    TICKETS,
    asking,
    command,
    evaluation,
    load_plainly,
    plain_answer,
    refusal,
    ticket_data,
    write_csv,
)
from tests.support import Run, chat_tokens, needs_c, plain_loss, write_chats, write_jsonl

PAIRS = [
    {"prompt": f"Say {index}", "chosen": "ab"[index % 2] * 3, "rejected": "xyz"[index % 3] * 3} for index in range(12)
]


def saved(summary):
    return [json.loads(line) for line in Path(summary["saved"]).read_text().splitlines()]


def assert_losses_are_the_runs(summary, run):
    losses = [run.evaluations[at]["eval_loss"] for at in (0, -1)]
    assert [summary[side]["loss"] for side in ("base", "tuned")] == pytest.approx(losses, rel=1e-4)


def test_a_fully_trained_model_is_used_in_the_runs_dtype_with_no_float32_copy(tiny):
    run = Run(tiny(), lora=False, model={"dtype": "bfloat16"}, data={"eval": 0.3}, train={"max_steps": 1})
    model = Trained.open(StoredRun.open(run.folder), print).load("tuned")
    assert {weight.dtype for weight in model.module.parameters()} == {torch.bfloat16}
    loss = evaluation("run", "--max-new-tokens", 1)["tuned"]["loss"]
    assert loss == pytest.approx(run.evaluations[-1]["eval_loss"], rel=0.01)


@needs_c
def test_a_model_that_repays_compiling_is_evaluated_in_c_with_the_same_result(moved, monkeypatch):
    plain, spy = evaluation(moved), mock.Mock(wraps=tree_attention.call)
    monkeypatch.setattr(ModelFacts, "is_worth_compiling", True)
    monkeypatch.setattr(tree_attention, "call", spy)
    assert evaluation(moved)["tuned"] == pytest.approx(plain["tuned"], rel=1e-3)
    assert spy.call_count > 10


def test_a_moved_run_is_compared_with_its_base_on_the_rows_it_held_out(sorter, moved, tiny):
    summary = evaluation(moved)
    assert_losses_are_the_runs(summary, sorter)
    assert (summary["rows"], summary["base"]["exact_match"], summary["tuned"]["exact_match"]) == (8, 0, 1)
    assert Path(summary["saved"]).is_relative_to(moved.absolute())
    for line in saved(summary)[::3]:
        assert line["prompt"][0]["content"] == SYSTEM
        assert line["base"]["answer"] == plain_answer(tiny("wide"), line["prompt"], 16)
        assert line["tuned"]["answer"] == plain_answer(sorter.model, line["prompt"]) == line["expected"]
    shown = command("eval", moved).stdout
    assert all(part in shown for part in ("exact match", "100.0%", "Better: ", "All 8 answers"))


def test_other_data_is_read_with_the_runs_columns_and_system_prompt(sorter, moved):
    rows = [("pay 23", " bills\n"), ("box 24", "Post"), ("box 25", "post"), ("pay 26", "bill"), ("pay 27", "bills")]
    summary = evaluation(moved, "--data", write_csv("new.csv", ("ticket", "team"), rows), "--limit", 4)
    assert (summary["rows"], summary["tuned"]["exact_match"]) == (4, 0.5)
    tokens = [chat_tokens([*asking(text), {"role": "assistant", "content": team}]) for text, team in rows[:4]]
    assert summary["tuned"]["loss"] == pytest.approx(plain_loss(load_plainly(sorter.model), tokens).item(), rel=1e-4)
    assert "lacks the run's columns" in command("eval", moved, "--data", write_chats(), "--limit", 1).stderr
    assert "`ticket`" in refusal("eval", moved, "--data", write_csv("odd.csv", ("a", "b"), rows))


def test_bad_and_long_rows_are_left_out_only_when_that_is_asked_for(moved):
    file = write_csv("new.csv", ("ticket", "team"), [("pay 1", ""), ("x" * 600, "post"), ("pay 2", "bills")])
    message = refusal("eval", moved, "--data", file)
    assert "new.csv:2" in message and "--skip-bad-rows" in message and "data." not in message.replace(str(file), "")
    result = command("eval", moved, "--data", file, "--skip-bad-rows")
    assert result.stdout.startswith("1 row of new.csv")
    assert "skipped 1 bad" in result.stderr and "longer than 512" in result.stderr


def test_a_limit_is_spread_over_a_held_out_share(moved):
    assert {line["expected"] for line in saved(evaluation(moved, "--limit", 2))} == {"bills", "post"}


def test_each_prompt_goes_through_our_engine_once(moved, monkeypatch):
    submitted, submit = [], CachedEngine.submit
    monkeypatch.setattr(CachedEngine, "submit", lambda own, handle: submitted.append(handle) or submit(own, handle))
    rows = [(f"new {ticket}", team) for ticket, team in TICKETS[:10]]
    assert evaluation(moved, "--data", write_csv("new.csv", ("ticket", "team"), rows * 2))["answers"] == 20
    assert sum(not handle.sampling.temperature for handle in submitted) == 2 * 10


def test_rows_that_cannot_be_found_again_are_refused(tiny):
    Run(tiny(), output="none", train={"max_steps": 1})
    assert "--data FILE" in refusal("eval", "none")
    assert "there is no file" in refusal("eval", "none", "--data", "absent.csv")
    Run(tiny(), data=ticket_data("."), train={"max_steps": 1})
    write_csv("tickets.csv", ("ticket", "team"), TICKETS[1:])
    assert "has changed" in refusal("eval", "run")
    Path("tickets.csv").rename("kept.csv")
    assert "is gone" in refusal("eval", "run")
    assert evaluation("run", "--data", "kept.csv", "--limit", 1)["rows"] == 1
    assert len(list(Path("run/eval").iterdir())) == 2
    Run(tiny(), train={"max_steps": 1})  # overwriting the run takes its evaluations along
    assert not list(Path("run").glob("eval/*"))
    assert "not an ft run folder" in refusal("eval", "kept.csv")
    shutil.rmtree("run/model")
    assert "was removed" in refusal("eval", "run")


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("gpt2", {"lora": False}),
        ("lfm2", {}),
        ("llama", {"model": {"add_tokens": ["Ticket"]}}),
        ("llama", {"data": {"train_on": "all"}}),
    ],
)
def test_other_models_and_kinds_of_training(tiny, name, blocks):
    run = Run(tiny(name), **blocks | {"data": {"eval": 0.3} | blocks.get("data", {})})
    summary = evaluation("run", "--max-new-tokens", 6)
    assert_losses_are_the_runs(summary, run)
    line = saved(summary)[0]
    assert line["tuned"]["answer"] == plain_answer(run.model, line["prompt"], 6)


def test_plain_text_has_a_loss_and_no_answers(tiny):
    Path("book.txt").write_text("Words and more words. " * 20)
    run = Run(tiny(), data={"train": "book.txt", "max_length": 40, "eval": 0.2})
    summary = evaluation("run")
    assert_losses_are_the_runs(summary, run)
    assert summary["tuned"]["exact_match"] is None


def test_after_a_chain_base_is_the_earlier_run_and_pairs_are_ranked(sorter):
    file = write_jsonl("pairs.jsonl", PAIRS)
    run = Run(sorter.folder, method="dpo", data={"train": file, "eval": file}, train={"epochs": 3})
    summary = evaluation("run")
    assert_losses_are_the_runs(summary, run)
    assert summary["base"]["loss"] == pytest.approx(math.log(2))
    assert summary["tuned"]["margin_accuracy"] == pytest.approx(run.evaluations[-1]["eval_accuracy"])
    for side, model in (("base", load_plainly(sorter.model)), ("tuned", load_plainly(run.model))):
        losses = [
            [plain_loss(model, [chat_tokens(turns(f"U: {row['prompt']}", f"A: {row[key]}"))]) for row in PAIRS]
            for key in ("chosen", "rejected")
        ]
        right = (torch.tensor(losses[0]) < torch.tensor(losses[1])).float().mean().item()
        assert summary[side]["preference_accuracy"] == pytest.approx(right)


def test_kto_has_its_own_loss_and_only_good_answers_are_to_be_matched(tiny):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": at % 3 > 0} for at, row in enumerate(PAIRS)]
    file = write_jsonl("rated.jsonl", rows[:11])
    run = Run(tiny(), method="kto", data={"train": file, "eval": file}, train={"epochs": 2})
    summary = evaluation("run", "--max-new-tokens", 2)
    assert_losses_are_the_runs(summary, run)
    assert summary["answers"] == 7


def test_grpo_is_judged_by_its_rewards(sorter):
    Path("mine.py").write_text(
        "def size(completions, team, trainer_state):\n"
        "    return [len(each) * trainer_state.max_steps for each in completions]\n"
    )
    rows = write_csv("asked.csv", ("ticket", "team", "answer"), [(*row, "post") for row in TICKETS[18:22]])
    data = {"train": rows, "eval": rows, "columns": {"prompt": "ticket"}, "system": SYSTEM}
    grpo = {"rewards": ["exact_match", {"name": "mine.py:size", "weight": 2}], "generations": 2, "max_new_tokens": 8}
    Run(sorter.folder, method="grpo", data=data, grpo=grpo, train={"max_steps": 1})
    base = evaluation("run")["base"]
    assert (base["loss"], base["exact_match"], base["rewards/size"], base["reward"]) == (None, 0.5, 4.5, 9.5)
    Path("mine.py").unlink()
    summary = evaluation("run")
    assert (summary["base"]["reward"], summary["base"]["rewards/exact_match"]) == (None, 0.5)
    assert "no total reward, because 1 of" in caveats(summary)[-1]
    assert len(StoredRun.open(Path("run")).evaluations()) == 2


def call(name="find", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def test_every_turn_is_asked_and_tool_calls_are_matched_by_structure(tiny):
    def chat(reply=2, **arguments):
        return [*turns(f"U: Go {reply}"), calling(call("f", **arguments)), *turns(f"T: {reply}", "A: ok")]

    held_out = write_chats("held.jsonl", [chat(a=1, b=2), chat(b=2, a=1), chat(a=1, b=3)])
    data = {"train": write_chats("calls.jsonl", [chat(reply=1, a=1, b=2)]), "eval": held_out}
    train = LEARNING | {"max_steps": 70, "learning_rate": 5e-3}
    Run(tiny("wide"), model={"chat_template": "chatml"}, lora=False, data=data, train=train)
    summary = evaluation("run")
    assert [line["tuned"]["exact_match"] for line in saved(summary)][::2] == [True, False, False]
    assert (summary["answers"], summary["base"]["tool_call_match"]) == (6, 0)
    assert summary["tuned"]["tool_call_match"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "llama3_1", "qwen3_6", "deepseekv3", "glm4moe"])
def test_calls_are_told_apart_in_each_templates_spelling(name):
    renderer = renderer_for(name)

    def read(message):
        return renderer.parse(*written_for(renderer, message), [])

    wanted = read(calling(call(city="San Jose", days=3)))
    assert wanted.calls and makes_the_calls(read(calling(call(days=3.0, city="San Jose"))), wanted)
    others = [call(city="SanJose", days=3), call(city="San Jose", days=30), call("lose", city="San Jose", days=3)]
    for message in [{"content": "No."}, *map(calling, others)]:
        assert not makes_the_calls(read(message), wanted), message


_RENDERER = Renderer(CHATML, Task())
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner), max_leaves=4
)


@given(st.dictionaries(st.text(), _VALUES, max_size=3), st.sampled_from([None, 0, 2]), st.booleans())
def test_the_spelling_of_json_does_not_matter_and_its_values_do(arguments, indent, as_text):
    expected = Response(calls=[call_of("f", arguments)])
    for given_arguments in (arguments, {**arguments, "one more key": 1}):
        turned = dict(reversed(given_arguments.items()))
        answer = json.dumps({"parameters": json.dumps(turned) if as_text else turned, "name": "f"}, indent=indent)
        tokens = CHATML.encode(f"Let me look. <tool_call>{answer}</tool_call><|im_end|>")
        assert makes_the_calls(_RENDERER.parse([], tokens, []), expected) == (given_arguments is arguments)


def test_a_last_space_that_joins_the_answer_is_left_to_the_model(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    assert len(Renderer(tokenizer, Task()).prompt(Completion("It is ", None))) == 6
    tokenizer.add_tokens([" a"])
    assert len(Renderer(tokenizer, Task()).prompt(Completion("It is ", None))) == 5


@pytest.mark.parametrize("column", ["ticket", "text"])
def test_rows_without_an_answer_are_refused(moved, column):
    file = write_csv("new.csv", [column], [["pay 77"], ["box 77"]])
    assert "ft predict" in refusal("eval", moved, "--data", file)
    assert not list(moved.rglob("new*"))
