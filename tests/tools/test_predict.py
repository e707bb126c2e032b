"""`ft predict` keeps every row and value, answers as plain transformers does, and goes on where it stopped."""

import csv
import datetime
import json
import math
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from ft.tools.predict.progress import Progress
from tests.engine.data.rows import turns
from tests.shipping import asking, command, load_plainly, plain_answer, refusal, write_csv
from tests.support import Run, Stored, write_jsonl

NEW = [("007", "pay 31", "=1+1"), ("2", "box 32", 'a "b",\nc'), ("3", "", "NA"), ("4", "pay 33", "")]


def predicted(run, data="new.csv", *options, out="out.jsonl"):
    if data == "new.csv":
        write_csv(data, ("id", "ticket", "Prediction"), NEW)
    result = command("predict", run, "--data", data, "--out", out, "--overwrite", *options)
    return list(map(json.loads, Path(out).read_text().splitlines())) if out == "out.jsonl" else result


def plain_log_prob(folder, chat, answer):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + tokenizer.encode(answer + "<|im_end|>")])
    logits = load_plainly(folder)(ids).logits[0, len(prompt) - 1 : -1]
    return float(logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None]).sum().detach())


def test_labels_are_chosen_with_their_share_and_every_value_stays(sorter):
    result = predicted(sorter.folder, out="out.csv")
    with Path("out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "ticket", "Prediction", "ft_prediction", "confidence"]
    assert [tuple(row[:4]) for row in rows] == [
        (*own, x) for own, x in zip(NEW, ("bills", "post", "", "bills"), strict=True)
    ]
    bills, post = (math.exp(plain_log_prob(sorter.model, asking("pay 31"), each)) for each in ("bills", "post"))
    assert float(rows[0][4]) == pytest.approx(bills / (bills + post), abs=0.01)
    assert "1 of 4 rows get no prediction" in result.output and "`ticket` is empty" in result.output
    assert sorted(each.name for each in Path().glob("*out*")) == ["out.csv"]


def test_free_answers_other_choices_and_other_models(sorter, tiny):
    free = predicted(sorter.folder, "new.csv", "--choices", "off", "--system", "", "--max-new-tokens", 9)[0]
    assert free["ft_prediction"] == plain_answer(sorter.model, asking("pay 31", None), 9).strip()
    first = predicted(sorter.folder, "new.csv", "--choices", "off")[0]
    assert first["confidence"] == pytest.approx(
        math.exp(plain_log_prob(sorter.model, asking("pay 31"), "bills")), rel=1e-3
    )
    assert predicted(sorter.folder, "new.csv", "--choices", "post, postal,other")[1]["ft_prediction"] == "post"
    base = predicted(sorter.folder, "new.csv", "--base", "--choices", "off", "--system", "", "--max-new-tokens", 3)
    rows = write_jsonl("asked.jsonl", [{"text": "pay 31"}, {"messages": turns("U: box 32")}])
    plain = predicted(tiny("wide"), rows, "--max-new-tokens", 3)
    assert [row["prediction"] for row in plain] == [row["ft_prediction"] for row in base[:2]]


def test_it_goes_on_where_it_stopped_with_the_same_samples(sorter, monkeypatch):
    rows = write_csv("many.csv", ["ticket"], [[f"why {number}"] for number in range(9)])
    options = "--temperature", 3, "--seed", 5, "--max-new-tokens", 4
    expected, add = predicted(sorter.folder, rows, *options), Progress.add
    Path("out.jsonl").unlink()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Progress, "add", lambda own, prediction: 1 / (own.rows < 4) and add(own, prediction))
        predicted(sorter.folder, rows, *options)
    assert not Path("out.jsonl").exists()
    with Path(".out.jsonl.progress").open("a") as file:
        file.write('["torn')
    added = []
    monkeypatch.setattr(Progress, "add", lambda own, prediction: added.append(prediction) or add(own, prediction))
    assert [row["prediction"] for row in predicted(sorter.folder, rows, *options)] == [
        x["prediction"] for x in expected
    ]
    assert len(added) == 5 and len({row["prediction"] for row in expected}) > 5


def test_typed_values_keep_their_types(sorter):
    table = pa.table({"ticket": ["pay 1"], "day": [datetime.date(2031, 4, 9)], "n": pa.array([7], pa.int8())})
    pq.write_table(table := table.append_column("more", [[{"a": None, "b": b"\xff"}]]), "in.parquet")
    predicted(sorter.folder, "in.parquet", out="out.parquet")
    assert pq.read_table("out.parquet").select(table.column_names).equals(table)
    book, cells = openpyxl.Workbook(), ["pay 1", 7, datetime.datetime(2031, 4, 9), True, "007"]
    for row in (["ticket", "n", "day", "flag", "code"], cells):
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save("in.xlsx")
    predicted(sorter.folder, "in.xlsx", out="out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [cell.value for cell in sheet[2]][:6] == [*cells, "bills"] and sheet["B2"].number_format == "000"
    Path("in.jsonl").write_text(
        line := '{"ticket": "pay 1", "price": 1.50, "id": 12345678901234567890123, "tags": [null, {}]}'
    )
    predicted(sorter.folder, "in.jsonl")
    assert Path("out.jsonl").read_text().startswith(line[:-1] + ', "prediction": "bills"')


def test_a_cut_off_answer_is_marked_and_the_rows_are_those_first_read(sorter, monkeypatch):
    rows = [["pay 31"], [""], ["box 32"]]
    add = Progress.add

    def add_and_sort_the_input(progress, prediction):
        write_csv("one.csv", ["ticket"], sorted(rows * 2))
        add(progress, prediction)

    monkeypatch.setattr(Progress, "add", add_and_sort_the_input)
    whole = predicted(sorter.folder, write_csv("one.csv", ["ticket"], rows), "--choices", "off")
    assert [(row["ticket"], row["prediction"], row["cut_off"]) for row in whole] == [
        ("pay 31", "bills", False),
        ("", None, None),
        ("box 32", "post", False),
    ]
    result = predicted(sorter.folder, "one.csv", "--choices", "off", "--max-new-tokens", 1, out="out.csv")
    assert "4 answers were cut off" in result.output and Path("out.csv").read_text().count(",true\n") == 4


def test_a_sheet_and_an_encoding_can_be_named(sorter):
    book = openpyxl.Workbook()
    for sheet, text in ((book.active, "pay 31"), (book.create_sheet("May"), "box 32")):
        sheet.append(["ticket"])
        sheet.append([text])
    book.save("in.xlsx")
    assert predicted(sorter.folder, "in.xlsx", "--sheet", "May")[0]["prediction"] == "post"
    Path("in.csv").write_text("ticket;city\npay 31;Łódź\n", encoding="cp1250")
    predicted(sorter.folder, "in.csv", "--encoding", "cp1250", out="out.csv")
    assert "\npay 31;Łódź;bills;" in Path("out.csv").read_text("cp1250")


def test_bad_input_is_refused_before_the_weights_load(sorter, monkeypatch):
    monkeypatch.setattr("ft.tools.trained.load_model", None)
    good, wrong = write_csv("good.csv", ["ticket"], [["a" * 33_000]]), write_csv("wrong.csv", ["a", "b"], [["1", "2"]])
    Path("torn.csv").write_text("ticket,id\npay 1,1\nbox 2\n")
    for data, out, options, cause in [
        (wrong, "out.csv", (), "name it `ticket`"),
        (write_csv("lost.csv", ["id", "paid"], [["1", "May"]]), "out.csv", (), "name it `ticket`"),
        ("torn.csv", "out.csv", (), "torn.csv:3"),
        (good, "out.xlsx", (), "longer than a cell"),
        (good, "out.csv", (), "its prompt has 33,0"),
        (good, "out.txt", (), "end it in .csv"),
        (good, good, ("--overwrite",), "is the input"),
        (good, wrong, (), "--overwrite"),
        (good, "out.csv", ("--choices", "a,a"), "different answers"),
        (good, "out.csv", ("--choices", "a,b", "--temperature", 1), "nothing is sampled"),
    ]:
        assert cause in refusal("predict", sorter.folder, "--data", data, "--out", out, *options)
    assert "no such folder" in refusal("predict", "absent", "--data", good, "--out", "out.csv")


def test_a_model_without_flat_rows_or_a_record_of_its_labels_is_served_too(tiny):
    data = write_csv("rows.csv", ("prompt", "completion"), [("a", "yes"), ("b", "no")] * 2)
    run = Run(tiny("bloom"), data={"train": data}, train={"max_steps": 1})
    Path("run/run.json").write_text(json.dumps({key: x for key, x in Stored().record.items() if key != "answers"}))
    (row, *_), chat = predicted("run", data), asking("a", None)
    chances = {each: math.exp(plain_log_prob(run.model, chat, each)) for each in ("yes", "no")}
    assert row["prediction"] == max(chances, key=chances.get)
    assert row["confidence"] == pytest.approx(max(chances.values()) / sum(chances.values()), abs=1e-3)
