import json
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from ft import UserError
from ft.cli.app import app
from tests.support import CHATS, Run, chat_tokens, job_for, write_chats, write_jsonl


@pytest.fixture
def check(tiny):
    """Runs `ft check` on a model folder that has no weights."""
    shutil.copytree(tiny(), "base", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("job.yaml").write_text(yaml.safe_dump({"model": "base", "data": str(write_chats())}))
    return lambda *arguments: (
        CliRunner().invoke(app, ["check", "job.yaml", *map(str, arguments)], catch_exceptions=False).stdout
    )


def test_the_report_counts_what_a_run_would_learn(check, tiny):
    data = write_chats("more.jsonl", [*CHATS, CHATS[0], CHATS[0][:-1]])
    held = write_chats("held.jsonl", [CHATS[1], [*CHATS[1], *CHATS[3]]])
    report = json.loads(
        check(f"data={data}", f"data.eval={held}", "data.bad_rows=skip", "train.batch_size=4", "--json")
    )
    assert [(each["read"], each["skipped"]) for each in report["sources"]] == [(12, 1), (2, 0)]
    assert (report["train"]["duplicate_rows"], report["rows_in_train_and_eval"], report["steps"]) == (1, 1, 3)
    assert sum(each["rows"] for each in report["train"]["histogram"]) == report["train"]["rows"] == 11
    assert report["plan"]["packing"]["provisional"]
    assert not Path("runs").exists()
    run = Run(tiny(), data={"train": data, "bad_rows": "skip"}, train={"shuffle": True})
    totals = [sum(line[name] for line in run.steps) for name in ("tokens", "supervised_tokens", "computed_tokens")]
    assert totals == [report["train"]["tokens"], report["train"]["supervised_tokens"], report["savings"]["planned"]]


def test_show_marks_supervised_tokens_without_colour(check):
    shown = check("--show", 2)
    assert "assistant\n[[a<|im_end|>]]\n" in shown
    assert (shown.count("--- "), "chats.jsonl:2" in shown, "messages <- messages" in shown) == (2, True, True)


def test_a_dump_is_in_file_order_and_trains_the_same(check, tiny):
    check("--dump", "dump.jsonl")
    lines = [json.loads(line) for line in Path("dump.jsonl").read_text().splitlines()]
    assert lines == [
        {"row": row, "input_ids": ids, "labels": labels} for row, (ids, labels) in enumerate(map(chat_tokens, CHATS))
    ]
    history = [(line["loss"], line["grad_norm"]) for line in Run(tiny()).steps]
    Run(tiny(), data={"train": "dump.jsonl"}).assert_equals(history, first=1e-7, later=1e-7)


def test_a_dump_replaces_only_an_earlier_dump_unasked(check):
    with pytest.raises(UserError, match="is the input"):
        check("--dump", "chats.jsonl", "--overwrite")
    Path("notes.jsonl").write_text('{"row": "mine"}')
    with pytest.raises(UserError, match="`--overwrite`"):
        check("--dump", "notes.jsonl")
    assert Path("notes.jsonl").read_text() == '{"row": "mine"}'
    check("--dump", "notes.jsonl", "--overwrite")
    check("--dump", "notes.jsonl")
    assert len(Path("notes.jsonl").read_text().splitlines()) == len(CHATS)


@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
def test_every_method_can_be_checked(check, method):
    fields = {"chosen": "A", "rejected": "B"} if method == "dpo" else {"completion": "A", "label": True}
    shown = check(f"method={method}", f"data={write_jsonl('rows.jsonl', [{'prompt': 'Q', **fields}])}", "--show", 1)
    assert shown.count("--- ") == (2 if method == "dpo" else 1)


def test_a_template_file_is_used_saved_and_stopped_on(tiny):
    Path("own.jinja").write_text("{% for m in messages %}{{ mark }}{{ m.role }}:{{ m.content }}<stop>\n{% endfor %}")
    run = Run(tiny(), model={"chat_template": "own.jinja", "template_args": {"mark": "#"}, "add_tokens": ["<stop>"]})
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert tokenizer.chat_template == Path("own.jinja").read_text()
    assert tokenizer.convert_tokens_to_ids("<stop>") in GenerationConfig.from_pretrained(run.model).eos_token_id
    assert run.steps[0]["tokens"] == sum(len(m["role"] + m["content"]) + 4 for chat in CHATS[:4] for m in chat)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"model": {"template_args": {"enable_thinking": False}}}, "never reads this"),
        ({"data": {"max_length": 513}}, "context of 512"),
        ({"model": {"chat_template": "chats.jsonl"}}, "model.chat_template"),
    ],
)
def test_settings_that_cannot_work_with_this_model(tiny, blocks, message):
    with pytest.raises(UserError, match=message):
        job_for(tiny(), **blocks)
