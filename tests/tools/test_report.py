import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import yaml

from ft.tools.report import chart
from tests.properties import given, st
from tests.shipping import command, refusal, write_csv
from tests.support import Run, write_jsonl

MARKUP = '</td></pre><script src="//x.invalid/a.js">alert(1)</script><img src=x onerror=alert(2)>{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.charts = [each["aria-label"] for tag, each in self.tags if tag == "svg"]
        self.lines = [each["points"].split() for tag, each in self.tags if tag == "polyline"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def assert_is_inert(self):
        assert not {tag for tag, _ in self.tags} & {"script", "img", "link", "iframe"}
        assert not {name for _, each in self.tags for name in each} & {"src", "href", "onerror"}


def test_one_run_has_its_curves_plan_and_answers(sorter, moved):
    command("eval", moved, "--data", write_csv("new.csv", ("ticket", "team"), [(MARKUP, "<b>post")]))
    assert command("report", moved).stdout == "Wrote sorter/report.html\n"
    page = Page("sorter/report.html")
    assert page.charts[:2] == ["Training loss", "Evaluation loss"] and "Speed, in tokens a second" in page.charts
    heights = [-float(point.split(",")[1]) for point in page.lines[0]]
    assert len(heights) == 60
    assert heights.index(max(heights)) == max(sorter.steps, key=lambda line: line["loss"])["step"] - 1
    assert {MARKUP, "<b>post", sorter.record["plan"]["packing"]["reason"]} <= set(page.texts)
    page.assert_is_inert()


def test_several_runs_show_where_they_differ_and_grpo_its_rewards_and_samples(moved, tiny):
    data = {"train": write_jsonl("asked.jsonl", [{"prompt": MARKUP}]), "system": MARKUP}
    grpo = {"rewards": ["length"], "generations": 2, "max_new_tokens": 4}
    Run(tiny(), method="grpo", data=data, grpo=grpo, train={"max_steps": 2}, output="<i>run")
    command("report", moved, "<i>run")
    page = Page("report.html")
    assert "Reward" in page.charts
    assert {"<i>run", "train.learning_rate", "0.003", "0.004", "data.system"} <= set(page.texts)
    assert "train.warmup" not in page.texts
    assert page.texts.count(MARKUP) >= 7  # the system prompt, the best and worst episodes, and two samples a step
    page.assert_is_inert()


def test_an_evaluation_of_an_earlier_training_is_left_out_and_a_running_run_is_drawn(moved):
    command("eval", moved)
    (moved / "metrics.jsonl").write_text("")
    command("report", moved)
    assert "No step has ended yet." in Page("sorter/report.html").texts
    step = {"loss": 1.0, "tokens": 5, "seconds": 0.1, "grad_norm": float("nan")}
    lines = "".join(json.dumps({"step": number, **step}) + "\n" for number in range(1, 20_001))
    (moved / "metrics.jsonl").write_text(lines + '{"step": 200')
    command("report", moved)
    page = Page("sorter/report.html")
    assert "exact match" not in page.texts
    assert (len(page.charts), len(page.lines[0]) <= 300) == (2, True)


def test_only_an_earlier_report_is_replaced_unasked(moved):
    Path("mine.html").write_text("mine")
    assert "not an ft report" in refusal("report", moved, "--out", "mine.html")
    command("report", moved, "--out", "mine.html", "--overwrite")
    command("report", moved, "--out", "mine.html")
    assert Page("mine.html").charts
    (moved / "recipe.yaml").write_text(yaml.safe_dump({"model": "a/b"}))
    assert "`data` is not valid" in refusal("report", moved)


def test_training_anew_removes_the_old_report_but_no_page_of_the_users(tiny):
    page = Run(tiny(), train={"max_steps": 1}).folder / "report.html"
    command("report", "run")
    Run(tiny(), train={"max_steps": 1})
    assert not page.exists()
    page.write_text("mine")
    Run(tiny(), train={"max_steps": 1})
    assert page.read_text() == "mine"


def test_report_schema_and_completion_need_no_torch(moved):
    code = (
        "import os, sys; from ft.cli.app import app\n"
        "for words in (['report', 'sorter'], ['schema']): app(words, standalone_mode=False)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "os.environ.update(_FT_COMPLETE='complete_bash', COMP_WORDS='ft run a.yaml train.max_s', COMP_CWORD='3')\n"
        "app(prog_name='ft')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.endswith("}\ntrain.max_steps=\n"), result.stderr


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats(-1e30, 1e30) | st.just(float("inf"))), min_size=1))
def test_every_point_lies_inside_its_chart(points):
    laid_out = chart.lay_out("any", [points, []])
    for point in laid_out.lines[0].points.split() if laid_out else []:
        x, y = map(float, point.split(","))
        assert chart.LEFT <= x <= chart.RIGHT and chart.TOP <= y <= chart.BOTTOM
