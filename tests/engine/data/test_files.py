"""A file as people really save it gives the same tokens as a clean one, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from ft import UserError
from ft.engine.data.read import record
from tests.engine.data.rows import NO_TEMPLATE, Loaded, chatml, refusal
from tests.properties import given, settings, st
from tests.support import write_jsonl

PAIRS = [("Café; open?", 'Yes, "always".'), ("Two\nlines", "007"), ("Price", "1.50"), ("Code", "NA"), ("Void", "null")]


def expected(pairs=PAIRS):
    return [chatml(f"U: {prompt}", f"A: {answer}") for prompt, answer in pairs]


def objects(pairs):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]


def as_csv(pairs=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *pairs])
    return text.getvalue()


def as_jsonl(pairs=PAIRS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects(pairs))


def as_xlsx(pairs=PAIRS, change=lambda book: None):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in [("prompt", "completion"), *pairs]:
        book.active.append(row)
    for cell in (cell for row in book.active for cell in row if isinstance(cell.value, str)):
        cell.data_type = "s"
    change(book)
    book.save(content)
    return content.getvalue()


def as_columnar(pairs, writer):
    table, content = pyarrow.Table.from_pylist(objects(pairs)), io.BytesIO()
    with writer(content, table.schema) as file:
        file.write_table(table)
    return content.getvalue()


WRITERS = {
    "rows.jsonl": lambda pairs: as_jsonl(pairs).encode(),
    "rows.json": lambda pairs: json.dumps(objects(pairs), indent=1).encode(),
    "rows.csv": lambda pairs: as_csv(pairs).encode(),
    "rows.tsv": lambda pairs: as_csv(pairs, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "rows.xlsx": as_xlsx,
    "rows.parquet": lambda pairs: as_columnar(pairs, pyarrow.parquet.ParquetWriter),
    "file.arrow": lambda pairs: as_columnar(pairs, pyarrow.ipc.new_file),
    "stream.arrow": lambda pairs: as_columnar(pairs, pyarrow.ipc.new_stream),
    "rows.jsonl.gz": lambda pairs: gzip.compress(as_jsonl(pairs).encode(), mtime=0),
    "rows.csv.zst": lambda pairs: pyarrow.compress(as_csv(pairs).encode(), "zstd", asbytes=True),
    "rows.parquet.gz": lambda pairs: gzip.compress(as_columnar(pairs, pyarrow.parquet.ParquetWriter), mtime=0),
}


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


_AWKWARD = st.sampled_from(
    [",", ";", "\t", '"', "\n", "|", " ", "007", "1.50", "null", "=1", "é", "日本", "🙂", "\\", "\u2028"]
)
_CELLS = st.lists(_AWKWARD | st.text("abc", min_size=1), min_size=1, max_size=5).map("".join).filter(str.strip)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(pairs=st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=5))
def test_any_rows_in_any_format_are_trained_character_for_character(name, pairs):
    assert Loaded(saved(name, WRITERS[name](pairs))).texts == expected(pairs)


@pytest.mark.parametrize("name", WRITERS)
@given(
    damage=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=3)), min_size=1, max_size=3),
    cut=st.booleans(),
)
def test_random_damage_gives_rows_or_a_user_error(name, damage, cut):
    content = WRITERS[name](PAIRS)
    for share, removed, added in damage:
        at = int(share * len(content))
        content = content[:at] + added + (b"" if cut else content[at + (removed or len(added)) :])
    try:
        assert Loaded(saved(name, content), bad_rows="skip").examples
    except UserError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", as_csv().encode("utf-8-sig")),
        ("bom.jsonl", as_jsonl().encode("utf-8-sig")),
        ("utf16.jsonl", as_jsonl().encode("utf-16")),
        ("utf16be.csv", as_csv().encode("utf-16-be")),
        ("windows.csv", as_csv().encode("cp1252")),
        ("crlf.csv", as_csv().replace("\n", "\r\n")),
        ("cr.csv", as_csv().replace("\n", "\r")),
        ("crlf.jsonl", as_jsonl().replace("\n", "\r\n\r\n")),
        ("semicolons.csv", as_csv(delimiter=";")),
        ("declared.csv", "sep=|\n" + as_csv(delimiter="|")),
        (
            "spaced.csv",
            as_csv()
            .replace(',"', ', "')
            .replace('",0', '", 0')
            .replace("t,c", "t, c")
            .replace("e,", "e, ")
            .replace("d,n", "d, n"),
        ),
        ("notes.xlsx", as_xlsx(change=lambda book: book.create_sheet("Read me", 0).append(["Exported in March"]))),
        ("unicode.txt", as_csv(delimiter="\t").encode("utf-16")),
        ("lines.txt", as_jsonl()),
        ("error.xlsx", as_xlsx(change=lambda book: book.active.cell(3, 4, "#N/A"))),
        ("tabs.csv", as_csv(delimiter="\t")),
        ("case.CSV", as_csv(header=(" Prompt", "COMPLETION "))),
        ("blank.csv", "\n" + as_csv().replace("Price", ",\n\nPrice") + ",\n"),
        ("title.csv", "Support export, March\n\n" + as_csv(delimiter=";")),
        ("padded_title.csv", "Support export,\n,\n" + as_csv()),
        ("index.csv", as_csv([(index, *pair) for index, pair in enumerate(PAIRS)], ("", "prompt", "completion"))),
        ("joined.csv", as_csv(PAIRS[:2]) + as_csv(PAIRS[2:])),
        ("array.jsonl", json.dumps(objects(PAIRS))),
        ("lines.json", as_jsonl()),
        ("pretty.jsonl", "\n".join(json.dumps(row, indent=2) for row in objects(PAIRS))),
        ("wrapped.json", json.dumps({"version": 1, "data": objects(PAIRS)}, indent=1)),
        ("really_gzip.jsonl", gzip.compress(as_jsonl().encode())),
        ("title.xlsx", as_xlsx(change=lambda book: book.active.insert_rows(1, 2) or book.active.cell(1, 1, "Export"))),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files_as_people_save_them(name, content):
    assert Loaded(saved(name, content)).texts == expected()


def test_spaces_after_separators_where_quoted_cells_have_none():
    loaded = Loaded(saved("rows.csv", 'id, prompt, completion\n1,"a, b", c\n2, d, 007\n'))
    assert loaded.texts == expected([("a, b", "c"), ("d", "007")])
    assert "space after each separator" in loaded.notes


def test_guesses_about_a_file_are_said():
    notes = Loaded(saved("old.csv", ("Export\n" + as_csv()).encode("cp1252"))).notes
    assert all(part in notes for part in ("Windows-1252", "Café", "'Export'"))


_ENGLISH = [(f"Where is my parcel number {number}?", "post") for number in range(600)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Привет, здравствуйте"),
        ("cp1250", "Przesyłka nie dotarła, proszę o zwrot pieniędzy."),
        ("cp1254", "Kargom gelmedi, lütfen paramı iade edin. Teşekkürler."),  # noqa: RUF001
        ("mac-roman", "Où est mon colis? Remboursez la commande déjà payée."),
        ("cp932", "荷物が届きません"),
    ],
)
def test_another_encoding_than_windows_1252_is_asked_for(encoding, text):
    assert f"encoding: {encoding}" in refusal(saved("rows.csv", as_csv([*_ENGLISH, (text, "a")]).encode(encoding)))
    saved("rows.csv", as_csv([(text, "a")]).encode(encoding))
    assert Loaded({"path": "rows.csv", "encoding": encoding}).texts == expected([(text, "a")])


@pytest.mark.parametrize(
    "text", ["The café charged me twice", "I paid £20", "„Gruß“ für Sie", "Müller", "Perché è così? Città", "¿Mañana?"]
)
def test_western_text_is_read_unasked(text):
    assert Loaded(saved("rows.csv", as_csv([(text, "a")]).encode("cp1252"))).texts == expected([(text, "a")])


def test_a_guess_from_far_into_the_file_is_said():
    late = Loaded(saved("late.txt", ("word " * 300_000 + "costs £5.").encode("cp1252")), max_length=100_000)
    assert late.texts[-1].endswith("costs £5.<|im_end|>»") and "Windows-1252" in late.notes


@pytest.mark.parametrize(
    "text", ["\x1b[31mred\x1b[0m", "BM25 ranks", "a\x00b", '<meta charset="koi8-r">é', "+AGE-", "Input, output,"]
)
def test_utf_8_that_looks_like_something_else_is_read_as_it_is(text):
    loaded = Loaded(saved("note.txt", text + " and more"))
    assert (loaded.texts, loaded.notes) == ([f"{text[0]}«{text[1:]} and more<|im_end|>»"], "")


def test_one_stray_byte_in_utf_8_costs_one_row():
    content = as_jsonl().encode().replace(b"Price", b"Pr\xe9ce")
    assert "rows.jsonl:3: the byte 0xE9" in refusal(saved("rows.jsonl", content))


def test_json_values_keep_their_spelling():
    answers = ["1.50", "7", "1e3", "true", '"2031-04-09"', '{"a": "é"}']
    lines = "".join(f'{{"prompt": "x", "completion": {answer}}}\n' for answer in answers)
    assert Loaded(saved("rows.jsonl", lines)).texts == expected([("x", answer.strip('"')) for answer in answers])


def test_unquoted_tsv_keeps_its_quotes():
    content = 'prompt\tcompletion\n"Go", she said\t5" nail\n"Open\tb\n'
    assert Loaded(saved("rows.tsv", content)).texts == expected([('"Go", she said', '5" nail'), ('"Open', "b")])


def test_a_workbooks_numbers_and_dates_read_as_shown():
    def formats(book):
        for row, number_format in enumerate(["000", "0.00", "0%", "General"], start=2):
            book.active.cell(row, 2).number_format = number_format

    values = [7, 1.5, 0.25, 3, datetime.date(2031, 4, 9), True]
    texts = Loaded(saved("rows.xlsx", as_xlsx([("x", value) for value in values], formats))).texts
    assert texts == expected([("x", text) for text in ("007", "1.50", "25%", "3", "2031-04-09", "TRUE")])


def test_a_workbook_with_several_sheets_asks_which():
    saved("rows.xlsx", as_xlsx(change=lambda book: book.create_sheet("Notes").append(["text"])))
    assert "sheet: Sheet" in refusal("rows.xlsx")
    assert Loaded({"path": "rows.xlsx", "sheet": "Sheet"}).texts == expected()


def test_folders_and_globs_read_files_in_name_order_and_say_what_they_leave_out():
    saved("data/b/2.csv", as_csv(PAIRS[2:]))
    saved("data/a.jsonl", as_jsonl(PAIRS[:2]))
    saved("data/README.md", "About")
    saved("data/notes.pdf", b"%PDF")
    saved("data/logo.png", b"\x89PNG")  # the rows may name it
    folder = Loaded("data")
    assert folder.texts == expected()
    assert "left out: README.md, notes.pdf" in folder.notes
    assert folder.rows.where(3).endswith("2.csv:3")
    assert Loaded("data/**/*.csv").texts == expected(PAIRS[2:])


def test_a_hub_data_set_with_subset_and_split(monkeypatch):
    def load_dataset(path, name=None, *, split):
        assert (path, name, split) == ("org/tickets", "small", "test")
        return datasets.Dataset.from_list(objects(PAIRS))

    assert "did not load as a Hub data set" in refusal("org/tickets")
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert Loaded({"path": "org/tickets", "subset": "small", "split": "test"}).texts == expected()


def test_a_folder_saved_by_datasets():
    datasets.Dataset.from_list(objects(PAIRS)).save_to_disk("saved")
    assert Loaded("saved").texts == expected()


def test_bad_rows_are_shown_counted_and_can_be_skipped():
    saved(
        "rows.jsonl",
        as_jsonl()
        + '{"prompt": "x", "completion": \n'
        + '{"prompt": "x"}\n'
        + '{"prompt": "x", "completion": ""}\n' * 6,
    )
    message = refusal("rows.jsonl")
    parts = "rows.jsonl:6: this is not valid JSON", ":7: no column gives the completion", ":8: `completion` is empty"
    assert all(part in message for part in (*parts, "8 of 13 rows", "3 more", "bad_rows: skip"))
    for _ in ("built", "from the cache"):
        skipping = Loaded("rows.jsonl", bad_rows="skip")
        assert (skipping.texts, skipping.report.skipped) == (expected(), 8)
        assert "skipped 8 bad rows of 13" in skipping.notes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.csv", as_csv() + "a,b,c\n", "rows.csv:8: the row has 3 cells, but the header has 2"),
        ("rows.csv", as_csv() + 'a,"b\nc,d\n', "rows.csv:8: a quoted cell does not close"),
        ("rows.xlsx", as_xlsx(change=lambda book: book.active.cell(3, 2, "#REF!")), "row 3: `completion` holds the"),
        ("rows.csv", "text\na,b\nc,d\n", "rows.csv:2: the row has 2 cells, but the header has 1"),
        ("rows.csv", "```csv\ntext\na\n```\n", "remove the code fence"),
        ("rows.json", '// rows\n[{"text": "a"}]', "remove the comment"),
        ("rows.csv", "prompt,prompt\na,b\n", "two columns are named `prompt`"),
        ("rows.csv", "prompt,completion\n", "no row to train on"),
        ("rows.jsonl", "", "no row to train on"),
        ("rows.jsonl", '{"text": "a", "text": "b"}', "`text` appears twice"),
        ("rows.jsonl", '{"text": "cut \\ud83d"}', "half of a character"),
        ("rows.json", json.dumps(objects(PAIRS), indent=1)[:-2], "ends inside its array"),
        ("rows.json", '[\n{"text": "a"},\n{"text" "b"}\n]', "rows.json:3: this is not valid JSON"),
        ("rows.jsonl.gz", gzip.compress(as_jsonl().encode())[:-9], "damaged or cut short"),
        ("rows.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("rows.xls", b"\xd0\xcf\x11\xe0", "save it as plain .xlsx"),
        ("rows.rtf", b"{rtf", "JSONL, JSON, CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_faulty_file_gets_its_cause(name, content, cause):
    assert cause in refusal(saved(name, content))


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("rows.jsonl", lambda: '{"text": "' + "a" * record.MAX_ROW_CHARS + '"}', "larger than 16 MB"),
        ("rows.json", lambda: '[{"text": "' + "a" * 3 * record.MAX_ROW_CHARS + '"}]', "larger than 16 MB"),
        ("rows.csv", lambda: "text\n" + "a" * (record.MAX_ROW_CHARS + 1), "larger than 16 MB"),
        ("rows.jsonl", lambda: '{"text": ' + "[" * 150 + "]" * 150 + "}", "100 levels"),
        ("rows.json", lambda: "[" * 100_000, "100 levels"),
        ("rows.txt.zst", lambda: pyarrow.compress(b"a" * (80 << 20), "zstd", asbytes=True), "1000 times its size"),
    ],
)
def test_the_stated_limits(name, make, cause):
    assert cause in refusal(saved(name, make()))


def test_the_cache_is_used_until_the_content_or_a_setting_changes(tmp_path):
    def entries():
        return list((tmp_path / ".cache/tokens").iterdir())

    write_jsonl("rows.jsonl", objects(PAIRS))
    Loaded("rows.jsonl")
    (first,) = entries()
    written = (first / "tokens").stat().st_mtime_ns
    assert Loaded("rows.jsonl", eval=0.2).corpus.eval
    assert (entries(), (first / "tokens").stat().st_mtime_ns) == ([first], written)
    (first / "tokens").write_bytes(b"cut")
    assert Loaded("rows.jsonl").texts == expected()
    assert "Be brief" in Loaded("rows.jsonl", system="Be brief").texts[0]
    assert "user" not in Loaded("rows.jsonl", NO_TEMPLATE).texts[0]
    write_jsonl("rows.jsonl", objects(PAIRS[::-1]))
    assert Loaded("rows.jsonl").texts == expected()[::-1]


def test_it_works_with_no_usable_cache_folder(monkeypatch):
    monkeypatch.setenv("FT_CACHE_DIR", saved("a_file", ""))
    assert Loaded(objects(PAIRS)).texts == expected()
