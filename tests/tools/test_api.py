"""The Python API: rows from memory, a loaded model, and messages that name Python's arguments."""

import ast
import csv
import datetime
import json
import re
import shutil
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
from transformers.utils import logging

import ft
from ft.api.rows import are_rows, stored_for_now
from ft.api.wording import for_python, problem_for_python
from ft.engine.data.read.inputs import find_inputs
from ft.errors import Problem
from ft.tools.options import given_source
from ft.tools.trained import Trained
from tests.shipping import TICKETS, asking, command, evaluation, write_csv
from tests.support import ROOT, Stored, recipe_for, write_jsonl

ROWS = [{"ticket": ticket, "team": team} for ticket, team in TICKETS]
COLUMNS = {"prompt": "ticket", "completion": "team"}


def read_back(rows):
    with stored_for_now(rows, "data", {}) as path:
        (found,) = find_inputs(given_source(path), print)
        return [record.fields for record in found.records(frozenset(), print)]


def message_of(call, *arguments, **options):
    with pytest.raises(ft.UserError) as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize("kind", [list, tuple, pd.DataFrame, datasets.Dataset.from_list, pyarrow.Table.from_pylist])
def test_every_kind_of_table_gives_the_same_rows(kind):
    rows = [
        {"id": "007", "text": "a\u2028b\r\n", "chat": [{"role": "user", "content": "é"}], "count": 2**60 + 1},
        {"id": "1e3", "text": " ", "chat": [], "count": 0},
    ]
    assert read_back(kind(rows)) == rows
    assert read_back(kind(rows[:1])) == rows[:1]


def test_a_dataset_is_read_as_it_was_selected():
    assert read_back(datasets.Dataset.from_list(ROWS).select([3, 1]).with_format("torch")) == [ROWS[3], ROWS[1]]


def test_values_that_json_lacks():
    row = {
        "a": pd.NA,
        "b": pd.NaT,
        "c": np.float32(0.1),
        "d": np.arange(2),
        "e": datetime.date(2026, 1, 2),
        3: np.True_,
    }
    assert read_back([row]) == [{"a": None, "b": None, "c": 0.1, "d": [0, 1], "e": "2026-01-02", "3": True}]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"a": 1}, {"a": b"text"}], "data, row 2: `a` cannot be stored"),
        ([{"a": 1}, None], "data, row 2: None is not a row"),
        ([], "data: there are no rows"),
        (iter(ROWS), "give them as a list"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns are called `a`"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "several splits: train"),
    ],
)
def test_rows_that_cannot_be_stored(rows, expected):
    assert expected in message_of(read_back, rows)


def test_a_list_of_sources_is_not_rows():
    assert not any(map(are_rows, (["a.csv"], [{"path": "a", "weight": 2}], [{"path": "a"}, "b"], [pd.DataFrame(ROWS)])))
    assert all(map(are_rows, ([{"path": "a.png", "label": "cat"}], [{"path": "a"}, {"system": "b"}], [asking("Hi")])))


@pytest.mark.filterwarnings("ignore")
def test_a_run_keeps_its_rows(tiny, capfd):
    def recipe(rows, steps, output="run"):
        data = {"train": rows, "eval": pd.DataFrame(ROWS[:3]), "columns": COLUMNS}
        return recipe_for(tiny(), data=data, train={"max_steps": steps}, output=output)

    tiny()
    capfd.readouterr()
    logging.enable_progress_bar()
    ft.run(recipe(write_jsonl("rows.jsonl", ROWS[3:]), 2, "from-a-file"))
    assert ft.run(recipe(ROWS[3:], 1)).steps == 1
    kept = sorted(Path("run/rows").iterdir())
    refused = message_of(ft.run, recipe(ROWS[4:], 1))
    assert "differs in the data" in refused and "`overwrite=True`" in refused
    assert sorted(Path("run/rows").iterdir()) == kept

    shutil.move("run", "moved")
    assert ft.evaluate("moved", max_new_tokens=1)["rows"] == 3
    assert capfd.readouterr() == ("", "") and logging.is_progress_bar_enabled()
    command("run", "moved/recipe.yaml", "train.max_steps=2")
    assert Stored("moved").history == Stored("from-a-file").history
    ft.run(recipe("rows.jsonl", 1, "moved"), overwrite=True)
    assert {file.name.partition("-")[0] for file in Path("moved/rows").iterdir()} == {"data.eval"}


def test_a_warning_points_at_the_callers_line(sorter):
    with pytest.warns(UserWarning, match="no prediction") as caught:
        ft.load(sorter.folder).predict(["pay 3", ""])
    assert [each.filename for each in caught if "no prediction" in str(each.message)] == [__file__]


def test_a_bad_row_is_named_and_leaves_no_folder(tiny):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": None}]
    assert message_of(ft.run, {"model": tiny(), "data": rows}).startswith("data, row 2: `completion` is empty")
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_loaded_model_answers_as_the_commands_do(sorter, monkeypatch):
    write_csv("new.csv", ("ticket",), [("pay 3",), ("box 4",)])
    command("predict", sorter.folder, "--data", "new.csv", "--out", "out.csv")
    written = [
        row | {"confidence": float(row["confidence"])}
        for row in csv.DictReader(Path("out.csv").read_text().splitlines())
    ]
    untuned = command("chat", sorter.folder, "--prompt", "pay 3", "--base", "--max-new-tokens", 3).stdout
    model = ft.load(sorter.folder)
    with monkeypatch.context() as patch:
        patch.delattr(Trained, "load")
        assert [model.chat("pay 3"), model.chat(asking("box 4")), model.chat(asking("pay 3", None))] == [
            "bills",
            "post",
            "bills",
        ]
        assert model.predict("new.csv") == model.predict(pd.read_csv("new.csv")) == written
        assert [row["prediction"] for row in model.predict(["pay 3", None, "box 4"])] == ["bills", None, "post"]
        assert model.predict([{"ticket": "box 4", "day": (day := datetime.date.today())}])[0]["day"] is day
        assert model.predict([]) == []
    assert model.chat("pay 3", base=True, max_new_tokens=3) + "\n" == untuned
    assert message_of(model.predict, ["a"], choices=["x"]).startswith("choices: it needs two")
    assert message_of(model.chat, "a", max_tokens=1).endswith("did you mean `max_new_tokens`?")
    assert message_of(model.predict, [{"a": 1, "b": 2}]).startswith("data, row 1: no column gives the prompt")
    assert "the assistant's" in message_of(model.chat, [*asking("a"), {"role": "assistant", "content": "b"}])


def test_evaluate_and_export(moved):
    rows = [{"ticket": "pay 30", "team": "bills"}, {"ticket": "box 30", "team": "post"}]
    printed = evaluation(moved, "--data", write_jsonl("new.jsonl", rows), "--max-new-tokens", 6)
    returned = ft.evaluate(moved, data=rows, max_new_tokens=6)
    assert {name for name in printed if printed[name] != returned[name]} == {"data", "saved", "changes"}
    assert ft.export(moved, format="merged", out="folder", check=False) == Path("folder").absolute()
    assert "add `overwrite=True` to replace it, or choose another `out`" in message_of(ft.export, moved, out="folder")
    assert message_of(ft.evaluate, moved, limit=0).startswith("limit: 0 is not valid")


def test_flags_become_arguments():
    text = "`--public --overwrite`, `--data FILE`, `ft export --checkpoint 3`, `ft predict`, `--logprobs-mode x`, ``"
    expected = (
        "`public=True, overwrite=True`, `data=...`, `ft.export(checkpoint=3)`, `predict`, `--logprobs-mode x`, ``"
    )
    assert for_python(text, {}) == expected
    assert problem_for_python(Problem("--format gguf", "no"), {}).where == 'format="gguf"'


def test_no_message_keeps_a_flag_that_is_an_argument():
    files = [*ROOT.glob("ft/engine/**/*.py"), *ROOT.glob("ft/tools/[ep][vxr]*/*.py")]
    nodes = [node for file in files if "sweep" not in file.parts for node in ast.walk(ast.parse(file.read_text()))]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    loose = re.compile(r" --(overwrite|accept-changes|trust|out|data|max-new-tokens)\b")
    assert [text for text in texts if loose.search(re.sub("`[^`]*`?", "", text))] == []


def test_the_notebook(tiny):
    cells = json.loads((ROOT / "examples/tickets.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())).replace('"epochs": 3', '"max_steps": 1')
    shutil.copy(ROOT / "examples/tickets.csv", ".")
    with warnings.catch_warnings(action="ignore"):
        exec(code, names := {})
    assert set(names["routed"]["prediction"]) <= set(names["tickets"]["team"])
    assert Path("tickets-merged/config.json").exists()
