"""A user's table comes back with every row in its place, and every value, column and dialect as it was.

A stand-in gives the answers, so no model is loaded.
"""

import csv
import datetime
import io
import json
import math
import re
import resource
import signal
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.table import Table

from ft.engine.data.read.inputs import find_inputs
from ft.errors import RunError, UserError
from ft.tools.options import given_source
from ft.tools.table.output import check_output, write_table
from ft.tools.table.read import read_table
from tests.properties import given, settings, st

FORMATS = ["csv", "tsv", "xlsx", "jsonl", "json", "parquet"]


def answered(data, out, answer=str.upper, *, order=None, meanwhile=lambda: None, notes=None, **source):
    note = ([] if notes is None else notes).append
    inputs = find_inputs(given_source(data).model_copy(update=source), note)
    with read_table(inputs, frozenset(["ticket"]), note, Path(out), of_prompts=True) as table:
        meanwhile()
        prompts = [fields.get("ticket", next(iter(fields.values()))) for _, fields, _ in table.records()]
        prompts = prompts if order is None else [prompts[at] for at in order]
        write_table(table, Path(out), {"prediction": str}, [(answer(x) if x else None,) for x in prompts], order)
    return Path(out)


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def save(name, rows):
    """By plain libraries. The first row is the header."""
    objects = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    match Path(name).suffix:
        case ".csv" | ".tsv" as suffix:
            with Path(name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter="," if suffix == ".csv" else "\t").writerows(rows)
        case ".xlsx":
            book = workbook(*rows)
            for cell in (cell for row in book.active for cell in row if isinstance(cell.value, str)):
                cell.data_type = "s"
            book.save(name)
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(objects), name)
        case suffix:
            saved(name, json.dumps(objects) if suffix == ".json" else "\n".join(map(json.dumps, objects)))
    return name


def load(name):
    """By plain libraries, as a header and rows."""
    match Path(name).suffix:
        case ".csv" | ".tsv" as suffix:
            with Path(name).open(newline="", encoding="utf-8") as file:
                return list(csv.reader(file, delimiter="," if suffix == ".csv" else "\t"))
        case ".xlsx":
            rows = openpyxl.load_workbook(name, read_only=True).active.iter_rows(values_only=True)
            return [[unescape(x) if isinstance(x, str) else x for x in row] for row in rows]
        case ".parquet":
            objects = pq.read_table(name).to_pylist()
        case suffix:
            texts = [Path(name).read_bytes()] if suffix == ".json" else Path(name).read_bytes().splitlines()
            objects = [json.loads(text, parse_constant=pytest.fail) for text in texts]
            objects = objects[0] if suffix == ".json" else objects
    return [list(objects[0]), *(list(row.values()) for row in objects)]


def is_same(value, original, kind):
    if kind in ("csv", "tsv") and not isinstance(original, str):
        return json.loads(value.lower() or "null") == original
    if kind == "xlsx" and original == "":
        return not value
    return value == original and all(isinstance(value, x) == isinstance(original, x) for x in (str, bool))


_PIECES = [
    ",",
    ";",
    "\t",
    '"',
    "\n",
    "\r\n",
    "|",
    " ",
    "007",
    "1.50",
    "null",
    "=1",
    "#N/A",
    "é",
    "🙂",
    "\\",
    "<&",
    "ab",
]
_TEXT = st.lists(st.sampled_from(_PIECES), max_size=4).map("".join)
_KINDS = [_TEXT, st.integers(-(10**14), 10**14), st.floats(allow_nan=False, allow_infinity=False), st.booleans()]


@st.composite
def tables(draw):
    others = draw(st.lists(st.sampled_from(["id", "Prediction", " Net €", "a,b", 'c"']), unique=True, max_size=3))
    header = draw(st.permutations(["ticket", *others]))
    row = st.tuples(*(_TEXT if name == "ticket" else st.none() | draw(st.sampled_from(_KINDS)) for name in header))
    rows = draw(st.lists(row | st.just([None] * len(header)), max_size=4))
    return [header, *rows, ["last" if name == "ticket" else None for name in header]]


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
@settings(max_examples=8)
@given(rows=tables())
def test_any_table_comes_back_in_any_format(source, target, rows):
    header, *before = load(save(f"in.{source}", rows))
    names, *after = load(answered(f"in.{source}", f"out.{target}", lambda prompt: f"to {prompt}"))
    assert names == [*header, "ft_prediction" if "Prediction" in header else "prediction"]
    for old, (*new, prediction) in zip(before, after, strict=True):
        assert all(is_same(value, original, target) for value, original in zip(new, old, strict=True))
        if (prompt := old[header.index("ticket")] or "").strip():
            assert prediction.replace("\r\n", "\n") == f"to {prompt}".replace("\r\n", "\n")


@pytest.mark.parametrize(
    ("before", "after", "encoding"),
    [
        ('id;ticket\r\n1,5;a;\r\n2;"b"', 'id;ticket;prediction\r\n1,5;a;A\r\n2;"b";B\r\n', "utf-8-sig"),
        (",ticket,\n0,café,x\n\n,,\n1,b,\n\n", ",ticket,,prediction\n0,café,x,CAFÉ\n,,,\n,,,\n1,b,,B\n", "cp1252"),
        ("id\tticket\r\n1\ta\r\n", "id\tticket\tprediction\r\n1\ta\tA\r\n", "utf-16"),
        ('"id","ticket"\r"1","a\rb"\r', '"id","ticket","prediction"\r"1","a\rb","A\nB"\r', "utf-8"),
        ("sep=|\nExport\n\nid|ticket\n1|a\n", "sep=|\nExport\n\nid|ticket|prediction\n1|a|A\n", "utf-8"),
        ("id, ticket\n1, a\n", "id, ticket, prediction\n1, a, A\n", "utf-8"),
        ("id,ticket\nid,ticket\n1,a\n", "id,ticket,prediction\nid,ticket,\n1,a,A\n", "utf-8"),
        ('id\tticket\n1\t"a" b\n', 'id\tticket\tprediction\n1\t"a" b\t"A" B\n', "utf-8"),
        ('ticket\na\n\nb\n""\n', 'ticket,prediction\na,A\n,\nb,B\n"",\n', "utf-8"),
        (
            "Export, May\nticket\na, b\nc, d\n",
            'Export, May\nticket,prediction\n"a, b","A, B"\n"c, d","C, D"\n',
            "utf-8",
        ),
        ("Export\nticket\na\nb,c\n", 'Export\nticket,prediction\na,A\n"b,c","B,C"\n', "utf-8"),
        ("Complaint\npay 1\n", "Complaint,prediction\npay 1,PAY 1\n", "utf-8"),
    ],
)
def test_a_csv_file_keeps_its_lines(before, after, encoding):
    assert answered(saved("in.csv", before.encode(encoding)), "out.csv").read_bytes() == after.encode(encoding)


def test_a_dialect_gives_way_only_to_an_answer_that_it_cannot_hold():
    notes = []
    out = answered(saved("in.csv", "id;ticket\n1;café\n".encode("cp1252")), "out.csv", lambda _: "ł", notes=notes)
    assert out.read_bytes() == "id;ticket;prediction\n1;café;ł\n".encode("utf-8-sig")
    assert "cp1252 has no 'ł'" in notes[-1]
    answered(saved("in.tsv", 'id\tticket\n1\t"a" b\n'), "out.tsv", lambda _: "c\nd")
    assert load("out.tsv")[1] == ["1", '"a" b', "c\nd"]


@pytest.mark.parametrize("content", ["pay 1\nbox 2\n", "Support export\nComplaint\npay 1\n", "hello\nthanks\n"])
def test_a_lone_column_whose_header_may_be_a_row_is_refused(content):
    workbook(*([line] for line in content.splitlines())).save("in.xlsx")
    for name in (saved("in.csv", content), "in.xlsx"):
        with pytest.raises(UserError, match="may be a title, or the first row"):
            answered(name, "out.csv")


def test_a_text_file_has_a_prompt_on_each_line_and_a_folder_one_in_each_file():
    lines = load(answered(saved("in.txt", 'a, "b"\r\n\r\nc\r\n\r\n'), "out.csv"))
    assert lines == [["text", "prediction"], ['a, "b"', 'A, "B"'], ["", ""], ["c", "C"]]
    assert load(answered(saved("in.txt", "Ticket\na\n"), "out.csv")) == [["Ticket", "prediction"], ["a", "A"]]
    assert load(answered(saved("in.txt", "id\tticket\n1\ta\n".encode("utf-16")), "out.csv"))[1] == ["1", "a", "A"]
    Path("letters").mkdir()
    saved("letters/1.txt", "a\nb")
    assert load(answered("letters", "out.csv"))[1:] == [["a\nb", "A\nB"]]


def test_a_workbook_stays_as_it_was_stored():
    day = datetime.datetime(2031, 4, 9)
    book = workbook(["Export"], [], ["ticket", "n", "twice"], ["a", 1234.5678, "=B4*2"], [], ["b", "#N/A", day, "x"])
    sheet = book.active
    sheet["B4"].number_format = "0"
    sheet["E4"].number_format = sheet["G4"].number_format = "0.0"
    sheet.auto_filter.ref = "A3:D6"
    chart = BarChart()
    chart.add_data(Reference(sheet, 2, 4))
    sheet.add_chart(chart)
    book.create_sheet("Old").append(["ticket"])
    content = io.BytesIO()
    book.save(content)
    with zipfile.ZipFile(content) as plain, zipfile.ZipFile("in.xlsx", "w") as computed:
        parts = {
            name: re.sub(rb"</f><v( />|></v>)", b"</f><v>2469.1356</v>", plain.read(name)) for name in plain.namelist()
        }
        for name, part in parts.items():
            computed.writestr(name, part)
    with pytest.raises(UserError, match="`--sheet Sheet`"):
        answered("in.xlsx", "out.xlsx")

    with zipfile.ZipFile(answered("in.xlsx", "out.xlsx", sheet="Sheet")) as out:
        assert [name for name in parts if out.read(name) != parts[name]] == ["xl/worksheets/sheet1.xml"]
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [row[:5] for row in sheet.values] == [
        ("Export", None, None, None, None),
        (None,) * 5,
        ("ticket", "n", "twice", None, "prediction"),
        ("a", 1234.5678, "=B4*2", None, "A"),
        (None,) * 5,
        ("b", "#N/A", day, "x", "B"),
    ]
    assert (sheet["B4"].number_format, sheet["G4"].number_format, sheet.auto_filter.ref) == ("0", "0.0", "A3:E6")
    assert openpyxl.load_workbook("out.xlsx", data_only=True).active["C4"].value == 2469.1356
    assert load(answered("in.xlsx", "out.csv", sheet="Sheet")) == [
        ["ticket", "n", "twice", "", "prediction"],
        ["a", "1234.5678", "2469.1356", "", "A"],
        [""] * 5,
        ["b", "#N/A", "2031-04-09", "x", "B"],
    ]


def test_an_excel_table_takes_in_the_added_columns():
    book = workbook(["id", "ticket"], [1, "a"])
    book.active.add_table(Table(displayName="Tickets", ref="A1:B2"))
    book.save("in.xlsx")
    table = openpyxl.load_workbook(answered("in.xlsx", "out.xlsx")).active.tables["Tickets"]
    assert (table.ref, table.autoFilter.ref, table.column_names) == ("A1:C2", "A1:C2", ["id", "ticket", "prediction"])


def test_values_that_a_format_lacks():
    day = datetime.date(2031, 4, 9)
    columns = {"ticket": ["a\x01_x0041_"], "nan": [math.nan], "inf": [math.inf], "id": [2**60], "day": [day]}
    pq.write_table(table := pa.table(columns | {"more": [{"a": None, "b": b"\xff"}]}), "in.parquet")
    expected = ["a\x01_x0041_", None, "Infinity", 2**60, "2031-04-09", {"a": None, "b": "/w=="}]
    assert load(answered("in.parquet", "out.jsonl"))[1][:-1] == expected
    expected[3:] = str(2**60), datetime.datetime(2031, 4, 9), '{"a": null, "b": "/w=="}'
    assert load(answered("in.parquet", "out.xlsx"))[1][:-1] == expected
    assert pq.read_schema(answered("in.parquet", "out.parquet")).types[:-1] == table.schema.types
    saved("in.jsonl", '{"ticket": "a", "x": [1.50, "\\ud83d"]}\n{"ticket": "b", "x": 7}')
    assert [row[1] for row in load(answered("in.jsonl", "out.parquet"))] == ["x", '[1.50, "\\ud83d"]', "7"]


@pytest.mark.parametrize(
    ("text", "in_csv"), [("=1+1", "'=1+1"), ("@x", "'@x"), (" -cmd", "' -cmd"), ("-5", "-5"), ("-1.5e-05", "-1.5e-05")]
)
def test_a_models_text_stays_text_in_a_spreadsheet(text, in_csv):
    for name in (save("in.jsonl", [["ticket"], [text]]), save("in.xlsx", [["ticket"], [text]])):
        assert load(answered(name, "out.csv", str))[1] == [text, in_csv]
        cells = openpyxl.load_workbook(answered(name, "out.xlsx", str)).active[2]
        assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s")] * 2


@pytest.mark.parametrize("kind", FORMATS)
def test_the_rows_are_those_first_read_in_any_order(kind):
    rows = [["id", "ticket"], ["1", "a"], ["2", "b"], ["3", "c"]]
    expected = [["1", "a", "A"], ["2", "b", "B"], ["3", "c", "C"]]
    name = save(f"in.{kind}", rows)
    assert load(answered(name, f"out.{kind}", order=[2, 0]))[1:] == [expected[2], expected[0]]
    out = answered(name, f"out.{kind}", meanwhile=lambda: save(name, [rows[0], ["4", "d"], *rows[:0:-1]]))
    assert load(out)[1:] == expected


def test_several_files_are_joined_by_their_columns_names():
    saved("1.csv", "id;ticket\n1;a\n\n")
    saved("2.csv", "ticket;day\nb;May\n")
    assert answered("[12].csv", "out.csv").read_text() == "id;ticket;day;prediction\n1;a;;A\n;b;May;B\n"
    with pytest.raises(UserError, match="whose files are the input"):
        check_output(Path("new.csv"), given_source("*.csv"), overwrite=True)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_full_disk_is_one_message_that_names_the_output(kind):
    name = save(f"in.{kind}", [["id", "ticket"], ["1", "a"]])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(RunError, match=f"out.{kind}: cannot write it"):
        try:
            answered(name, f"out.{kind}", meanwhile=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1])))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert not list(Path().glob("*out*"))
