"""Tables as pandas, Arrow and Excel save them, and small files that would expand without end."""

import json
import signal
import threading
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ft.engine.data.encode import Encoder
from tests.engine.data.rows import CHATML, Loaded, chatml, refusal, turns
from tests.support import write_jsonl

TABLE = {"question": ["A?", "B?"], "answer": ["a", "b"]}
BOTH = [chatml("U: A?", "A: a"), chatml("U: B?", "A: b")]
LONG = "a" * (8 << 20)
REPEATS = pa.DictionaryArray.from_arrays(pa.array([0] * 5000, pa.int32()), [LONG])


@pytest.mark.parametrize("index", [None, ["x", "y"], [7, 3]])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_each_way_that_pandas_saves_json(orient, index):
    pd.DataFrame(TABLE, index).to_json("rows.json", orient=orient)
    assert Loaded("rows.json").texts == BOTH


def test_lists_in_place_of_the_objects():
    assert Loaded([TABLE]).texts == BOTH
    assert "from 1 to 2 values" in refusal([TABLE | {"answer": ["a"]}])
    assert Loaded([{"messages": [turns("U: A?", "A: a"), turns("U: B?", "A: b")]}]).texts == BOTH


def test_a_column_of_conversations_survives_pandas():
    frame = pd.DataFrame({"messages": [turns("U: A?", "A: a"), turns("U: B?", "A: b")]})
    frame.to_json("rows.json")
    frame.to_csv("rows.csv")
    frame.to_parquet("rows.parquet")
    pd.read_parquet("rows.parquet").to_csv("again.csv")
    assert [Loaded(name).texts for name in ("rows.json", "rows.csv", "again.csv")] == [BOTH] * 3


def test_json_features_and_maps_are_decoded():
    import datasets

    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": None, "b": 1.5}}]}
    row = {"prompt": turns("U: Q"), "completion": [call], "system": "S"}
    features = {"prompt": datasets.List(datasets.Json()), "completion": datasets.Json(), "system": datasets.Json()}
    dataset = datasets.Dataset.from_list([row], datasets.Features(features))
    dataset.to_parquet("rows.parquet")
    dataset.save_to_disk("saved")
    assert Loaded("rows.parquet", CHATML).texts == Loaded("saved", CHATML).texts == Loaded([row], CHATML).texts
    maps = pa.array([[list(turn.items()) for turn in turns("U: A?", "A: a")]], pa.list_(pa.map_(pa.utf8(), pa.utf8())))
    pq.write_table(pa.table({"messages": maps}), "maps.parquet")
    assert Loaded("maps.parquet").texts == BOTH[:1]


def write_arrow(column):
    table = pa.table({"text": column})
    with pa.ipc.new_file("bomb.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return "bomb.arrow"


def write_parquet(column, **options):
    pq.write_table(pa.table({"text": column}), "bomb.parquet", compression="zstd", store_schema=False, **options)
    return "bomb.parquet"


def write_workbook():
    """Excel keeps one copy of each text, and a cell refers to it."""
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    rows = "".join(f'<row><c t="s"><v>{index}</v></c></row>' for index in [0] + [1] * 5000)
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    openpyxl.Workbook().save("empty.xlsx")
    with ZipFile("empty.xlsx") as empty, ZipFile("bomb.xlsx", "w", ZIP_DEFLATED) as bomb:
        files = {name: empty.read(name).decode() for name in empty.namelist()}
        listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
        files["[Content_Types].xml"] = files["[Content_Types].xml"].replace("</Types>", listed)
        files["xl/sharedStrings.xml"] = f"<sst {space}><si><t>text</t></si><si><t>{LONG[:32_000]}</t></si></sst>"
        files["xl/worksheets/sheet1.xml"] = f"<worksheet {space}><sheetData>{rows}</sheetData></worksheet>"
        for name, text in files.items():
            bomb.writestr(name, text)
    return "bomb.xlsx"


BOMBS = {
    "references": lambda: write_parquet(REPEATS[:50], dictionary_pagesize_limit=1 << 30),
    "in a list": lambda: write_parquet(
        pa.ListArray.from_arrays([0, 50], REPEATS[:50]), dictionary_pagesize_limit=1 << 30
    ),
    "prefixes": lambda: write_parquet(
        REPEATS[:12].cast(pa.utf8()), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    ),
    "dictionary": lambda: write_arrow(REPEATS),
    "runs": lambda: write_arrow(pa.RunEndEncodedArray.from_arrays([5000], [LONG])),
    "views": lambda: write_arrow(pa.ListViewArray.from_arrays([0] * 5000, [1] * 5000, [LONG])),
    "nulls": lambda: write_arrow(pa.Array.from_buffers(pa.null(), 1 << 30, [None])),
    "compressed": lambda: write_arrow([LONG] * 10),
    "shared strings": write_workbook,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_that_expands_too_far_is_refused_before_anything_is_tokenized(name, monkeypatch):
    path = BOMBS[name]()
    monkeypatch.setattr(Encoder, "__call__", None)
    assert "expands" in refusal(path)


def test_a_signal_ends_the_reading_of_a_long_document(monkeypatch):
    threads = []

    def interrupted(self, marked, backend):
        threads.append(threading.current_thread())
        signal.raise_signal(signal.SIGINT)

    Path("long.txt").write_text("word " * 300_000)
    monkeypatch.setattr(Encoder, "_long", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Loaded("long.txt")
    assert threads == [threading.main_thread()]  # another would have to be waited for


def test_a_formula_without_a_value_is_named_unless_its_column_is_unused():
    book = openpyxl.Workbook()
    for cells in (["question", "answer", "length"], ["A?", "a", "=LEN(A2)"], ["B?", "=LOWER(A3)", None]):
        book.active.append(cells)
    book.save("rows.xlsx")
    assert "rows.xlsx, row 3: `answer` is the formula '=LOWER(A3)'" in refusal("rows.xlsx")
    assert Loaded("rows.xlsx", bad_rows="skip").texts == BOTH[:1]


def test_a_folders_stray_documents_and_held_out_files_are_left_out():
    Path("rows").mkdir()
    for name in ("train", "valid"):
        write_jsonl(f"rows/{name}.jsonl", [{"text": name}])
    Path("rows/notes.txt").write_text(json.dumps("remember"))
    Path("rows/table.txt").write_text("id\ttext\n1\tcell\n")
    loaded = Loaded("rows")
    assert loaded.texts == Loaded([{"text": "cell"}, {"text": "train"}]).texts
    assert "left out: notes.txt" in loaded.notes and "valid.jsonl" in loaded.notes
    assert len(Loaded("rows/*.txt").rows) == 1
    assert len(Loaded([{"path": "rows", "files": ["train.jsonl", "notes.txt"]}]).rows) == 2
    for number in range(5):
        Path(f"rows/{number}.md").write_text("A chapter.")
    assert "6 documents" in refusal("rows")


def test_text_files_may_all_be_documents_and_then_no_other_file_is():
    Path("rows").mkdir()
    write_jsonl("rows/a.jsonl", [{"text": "row"}])
    texts = {"b.txt": "remember", "c.txt": "id\ttext\n1\tcell\n"}
    for name, text in texts.items():
        Path("rows", name).write_text(text)
    Path("rows/d.html").write_text("<p>page</p>")
    expected = Loaded([{"text": text} for text in ("row", *texts.values())]).texts
    assert Loaded("rows", documents="text_files").texts == expected
    assert Loaded("rows/[b-d].*", documents="text_files").texts == expected[1:]


def test_a_code_page_applies_only_to_files_that_are_not_unicode():
    Path("rows").mkdir()
    text = "Zażółć gęślą jaźń i proszę o pomoc z płatnością"
    for encoding in ("cp1250", "utf-8"):
        Path(f"rows/{encoding}.csv").write_text(f"id,text\n1,{text}\n", encoding)
    assert "looks like cp1250" in refusal("rows")
    assert Loaded("rows", code_page="cp1250").texts == Loaded([{"text": text}] * 2).texts
