"""Which columns a run is asked with, and commands on models that are not runs."""

import shutil
from pathlib import Path

import pytest
import torch

from ft.engine.core.task import Task
from ft.engine.data.read.record import BadRow
from ft.tools.predict.columns import PromptColumns
from ft.tools.serve.models import offer, open_all
from ft.tools.stored import open_run_or_model
from tests.shipping import SYSTEM, TICKETS, asking, command, evaluation, load_plainly, plain_answer, refusal, write_csv

NOTES = [{"prompt": "note", "completion": "team"}]
CHATS = [{"messages": "messages"}]
ALPACA = {"prompt": "instruction", "completion": "output"}
OWN_SYSTEMS = [{"prompt": "note", "system": "System"}]


def roles(layouts, names, replaces_system=False, **task):
    columns = PromptColumns(Task(columns=layouts, **task), replaces_system).find(dict.fromkeys(names.split(","), "a"))
    return {role: column.written for role, column in columns.roles.items()}


@pytest.mark.parametrize(
    ("layouts", "names", "expected"),
    [
        (NOTES, "note,System,tools,input,history,prompt", {"prompt": "note"}),
        (NOTES, "NOTE,user", {"prompt": "note"}),
        (NOTES, "anything", {"prompt": "anything"}),
        (NOTES, "id,prompt,system", {"prompt": "prompt"}),
        (NOTES, "id,messages", {"messages": "messages"}),
        (CHATS, "id,question,answer,system", {"prompt": "question"}),
        (CHATS, "id,ticket", {"prompt": "ticket"}),
        (CHATS, "image,question", {"prompt": "question", "images": "image"}),
        ([ALPACA | {"context": "input"}, ALPACA], "instruction", {"prompt": "instruction"}),
        ([ALPACA, ALPACA | {"context": "input"}], "input,instruction", {"prompt": "instruction", "context": "input"}),
        ([{"prompt": "{a}: {b}"}], "b,a,prompt", {"prompt": "{a}: {b}"}),
        ([{"prompt": "What is it?", "images": "photo"}], "image,label", {"prompt": "What is it?", "images": "image"}),
        ([{"text": "body"}], "body,question", {"prompt": "body"}),
        (OWN_SYSTEMS, "note,System", {"prompt": "note", "system": "System"}),
        ([], "question,system", {"prompt": "question", "system": "system"}),
    ],
)
def test_only_the_runs_own_roles_make_a_prompt(layouts, names, expected):
    assert roles(layouts, names) == expected


@pytest.mark.parametrize(
    ("layouts", "names", "role"),
    [
        (NOTES, "Note text,user", "prompt"),
        (NOTES, "id,question", "prompt"),
        (CHATS, "Note text,user", "prompt"),
        ([{"prompt": "Ticket: {note}"}], "other", "prompt"),
        ([{"prompt": "{a}: {b}"}], "a", "prompt"),
        ([ALPACA | {"context": "input"}], "instruction", "context"),
        ([{"prompt": "note", "images": "photo"}], "note", "images"),
        (OWN_SYSTEMS, "note", "system"),
    ],
)
def test_a_missing_role_is_refused(layouts, names, role):
    with pytest.raises(BadRow) as caught:
        roles(layouts, names)
    assert caught.value.cause.startswith(f"no column gives the {role};")


def test_a_system_prompt_that_is_known_needs_no_column_and_a_given_one_wins():
    assert roles(OWN_SYSTEMS, "note", system="Sort.") == {"prompt": "note"}
    assert roles(OWN_SYSTEMS, "note,System", replaces_system=True) == {"prompt": "note"}
    assert roles([], "prompt,system", replaces_system=True) == {"prompt": "prompt"}


def test_an_adapters_folder_and_a_models_are_evaluated_asked_exported_and_served(sorter):
    adapter = Path(shutil.copytree(sorter.model, "adapter"))
    rows = write_csv("rows.csv", ("prompt", "completion"), [("pay 21", "bills"), ("box 21", "post")])
    of_run = evaluation(shutil.copytree(sorter.folder, "run"), "--data", rows)
    command("export", adapter, "--out", "merged")
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_plainly("merged")(ids).logits, load_plainly(adapter)(ids).logits, atol=1e-4, rtol=0)
    for model in (adapter, "merged"):
        summary = evaluation(model, "--data", rows, "--system", SYSTEM)
        assert (summary["base"], summary["saved"], summary["tuned"]["exact_match"]) == (None, None, 1)
        assert summary["tuned"]["loss"] == pytest.approx(of_run["tuned"]["loss"], rel=1e-3)
    assert (
        "Wrong"
        in command("eval", "merged", "--data", write_csv("odd.csv", ("prompt", "answer"), [("pay", "x")])).stdout
    )
    answer = command("chat", "merged", "--prompt", "box 3", "--system", SYSTEM).stdout
    assert answer == plain_answer("merged", asking("box 3")) + "\n"
    served = offer(open_all([open_run_or_model(name) for name in ("merged", "./merged", "run")], print))
    assert [each.name for each in served] == ["merged", "run", "wide"]
    assert list(open_all([open_run_or_model(name) for name in ("run", sorter.folder)], print)) == ["run", "run-2"]
    assert "`--data FILE`" in refusal("eval", "merged")
    assert "not a run" in refusal("eval", "merged", "--checkpoint", 1)
    assert "`prompt` and `completion`" in refusal("eval", "merged", "--data", write_csv("t.csv", "ab", TICKETS))


def test_damaged_weights_are_refused_by_every_command(moved):
    with (moved / "model" / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-8, 2)
        file.write(bytes(8))
    rows = write_csv("rows.csv", ["ticket"], [["pay 1"]])
    for name, *flags in (["eval"], ["chat"], ["export"], ["predict", "--data", rows, "--out", "out.csv"]):
        assert "does not match its checksum" in refusal(name, moved, *flags)
    assert "not as the run left it" in command("chat", moved, "--prompt", "pay 1", "--accept-changes").output
