from contextlib import nullcontext
from pathlib import Path

import pytest

from ft import UserError
from ft.engine.data.read.inputs import find_inputs
from ft.engine.store.atomic import partial_path, write_text
from ft.tools.options import given_source
from ft.tools.outputs import refuse_among_inputs


@pytest.mark.parametrize(
    ("data", "out", "is_refused"),
    [
        ("data/a.csv", "link/a.csv", True),
        ("data/a.csv", "data/b.csv", False),
        ("data", "data/new/b.csv", True),
        ("data", "link/b.csv", True),
        ("data", "data-out.csv", False),
        ("data/*.csv", "data/../data/b.csv", True),
        ("data/*.csv", "link/b.csv", True),
        ("data/*.csv", "data/b.jsonl", False),
        ("data/*.csv", "data/new/b.csv", False),
        ("data/**/*.csv", "data/b.csv", True),
        ("data/**/*.csv", "data/x/y/b.csv", True),
        ("data/**/*.csv", "b.csv", False),
    ],
)
def test_an_output_is_never_among_the_inputs(data, out, is_refused):
    Path("data").mkdir()
    Path("data/a.csv").touch()
    Path("link").symlink_to("data")
    with pytest.raises(UserError, match="the input") if is_refused else nullcontext():
        refuse_among_inputs(Path(out), [given_source(data)])


def test_a_link_in_a_folder_cannot_lead_a_write_elsewhere():
    Path("private").write_text("mine")
    for link in (Path("report.html"), partial_path(Path("report.html"))):
        link.symlink_to("private")
    write_text(Path("report.html"), "page")
    assert (Path("private").read_text(), Path("report.html").read_text()) == ("mine", "page")


def test_a_run_or_an_export_inside_a_folder_of_data_is_not_read_as_data():
    for name in (
        "a.jsonl",
        "more/run.json",
        "run/run.json",
        "run/recipe.yaml",
        "run/model/x.json",
        "out/ft-export.json",
    ):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("{}")
    inputs = find_inputs(given_source("data"), print)
    assert [Path(each.name).relative_to(Path("data").absolute()).as_posix() for each in inputs] == [
        "a.jsonl",
        "more/run.json",
    ]
