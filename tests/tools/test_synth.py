import json
import re
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ft import RunError
from ft.tools.synth import local
from ft.tools.synth.pairs import Pair, read_pair
from ft.tools.synth.passages import LONGEST, cut
from ft.tools.synth.support import is_supported
from tests.documents import PICTURE, lines_on_a_page, paragraph, write_pdf, write_word
from tests.engine.data.rows import Loaded
from tests.shipping import command, refusal

RETURNS = "Parcels go back to Lisbon within 30 days. A refund takes five working days, and costs 1,200 points."


@pytest.fixture
def docs(api):
    """Twelve passages, and a model that asks about each in ever new words."""
    Path("docs/more").mkdir(parents=True)
    Path("docs/a.md").write_text("".join(f"# Shelf {at}\n\nShelf {at} holds {at + 100} jars.\n\n" for at in range(10)))
    write_pdf("docs/b.pdf", lines_on_a_page("Shelf 10 holds 110 jars."))
    write_word("docs/more/c.docx", paragraph("Shelf 11 holds 111 jars."))
    write_pdf("docs/scan.pdf", PICTURE)
    api.answer = a_pair
    return ["synth", "docs", "--model", "wise", "--url", api.url, "--out", "rows.jsonl"]


def a_pair(prompt):
    shelf, jars = re.search(r"Shelf (\d+) holds (\d+)", prompt).groups()
    return json.dumps(
        {"question": f"How {'very ' * prompt.count('- How')}full is shelf {shelf}?", "answer": f"{jars} jars."}
    )


def rows():
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


def shelves():
    return Counter(int(re.search(r"\d+", row["passage"])[0]) for row in rows())


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["word ", "End. ", "\n", "\n\n", "\n# Title\n", "x" * 700, "字" * 300 + "。"]), max_size=60
    )
)
def test_passages_hold_all_the_text_and_are_short(parts):
    passages = cut(text := "".join(parts))
    assert re.sub(r"\W", "", "".join(passages)) == re.sub(r"\W", "", text)
    assert all(len(each) <= 1.25 * LONGEST for each in passages)


def test_a_heading_stays_with_its_own_text():
    assert cut("# Shop\n\n## Hours\n\nNine to five.\n\n## Dogs\n\nNone.") == [
        "# Shop\n\n## Hours\n\nNine to five.",
        "## Dogs\n\nNone.",
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Within thirty days.", True),
        ("Refunds take 5 working days and cost 1200 points.", True),
        ("You send the parcel back to Lisbon.", True),
        ("Parcels go back to Lisbon within 40 days.", False),
        ("A refund takes six working days, and costs 1,200 points.", False),
        ("Parcels go back to Porto within 30 days.", False),
        ("Parcels do not go back to Lisbon.", False),
        ("Friendly staff collect everything.", False),
        ("Yes.", False),
        ("Send a parcel.", False),
    ],
)
def test_which_answers_a_passage_supports(answer, expected):
    assert is_supported(RETURNS, "How do I send a parcel?", answer) is expected


def test_text_without_spaces_is_judged_too():
    assert [is_supported("退货期限是三十天。", "多久", each) for each in ("三十天", "两个星期")] == [True, False]


def test_replies_are_read_without_their_mention_of_the_passage():
    reply = '```json\n[{"question": "Who pays, according to the passage?", "answer": "In the text, we do."}]\n```'
    assert read_pair(reply) == Pair("Who pays?", "We do.")
    assert not any(map(read_pair, ["Sure!", '{"question": "Why?"}', '{"question": "a\\ud83d", "answer": "b"}']))


@pytest.mark.parametrize(
    ("flags", "expected"), [([], {3: 12}), (["--rows", 30], {2: 6, 3: 6}), (["--rows", 3], {1: 3})]
)
def test_passages_are_covered_evenly(docs, flags, expected):
    result = command(*docs, *flags)
    assert Counter(shelves().values()) == expected
    assert list(rows()[0]) == ["prompt", "completion", "source", "passage"]
    assert "scan.pdf is left out: it has only pictures" in result.stderr
    if len(shelves()) == 3:
        assert [(row["source"], row["completion"]) for row in rows()] == [
            ("a.md", "102 jars."),
            ("a.md", "106 jars."),
            ("b.pdf", "110 jars."),
        ]


def test_what_is_dropped_is_counted_and_made_up_for(docs, api):
    def answer(prompt):
        bad = {"Shelf 0": a_pair(prompt.partition("- How")[0]), "Shelf 2": "Sorry.", "Shelf 3": 400}
        bad["Shelf 4"] = json.dumps({"question": "And here?", "answer": "9 jars."})
        return next((reply for shelf, reply in bad.items() if shelf in prompt), a_pair(prompt))

    api.answer = answer
    said = command(*docs, "--rows", 17).stdout
    assert shelves() == {0: 1} | dict.fromkeys([1, *range(5, 12)], 2)
    assert "17 rows on 9 of 12 passages" in said
    assert re.search(r"\d repeated a question, 3 had an answer .* 3 were cut off or unreadable, 3 failed", said)


def test_going_on_asks_nothing_twice_and_gives_the_same_rows(docs, api, monkeypatch):
    command(*docs)
    whole = rows()
    api.asked.clear()
    numbers = count()
    api.answer = lambda prompt: a_pair(prompt) if next(numbers) < 17 else 403
    monkeypatch.setattr("ft.tools.remote.client._FAILURES_IN_A_ROW", 2)
    with pytest.raises(RunError, match="stopped answering"):
        command(*docs, "--overwrite", "--concurrency", 1)
    api.asked.clear()
    api.answer = a_pair
    command(*docs, "--overwrite")
    assert (rows(), len(api.asked)) == (whole, 36 - 17)


def test_wrong_input_is_refused_before_anything_is_sent(docs, api):
    assert "inside" in refusal(*docs, "--out", "docs/rows.jsonl")
    assert "like a scan" in refusal("synth", "docs/scan.pdf", *docs[2:])
    assert not api.asked


def test_init_holds_out_whole_passages_and_the_card_says_who_wrote_the_rows(docs, tiny):
    command(*docs, "--out", "rows.csv")
    command("init", "rows.csv", "--model", tiny())
    data = yaml.safe_load(Path("rows.yaml").read_text())["data"]
    loaded = Loaded(data.pop("train"), **data)
    assert set(loaded.corpus.eval.column("groups")).isdisjoint(loaded.rows.column("groups"))
    assert not any("holds" in text for text in loaded.texts)
    command("run", "rows.yaml", "train.max_steps=1", "output=run")
    Path("rows.csv").unlink()
    command("export", "run", "--format", "merged", "--out", "merged")
    assert "model-written" in Path("merged/README.md").read_text()


def test_a_local_model_is_held_to_the_schema(docs, long_model, monkeypatch):
    """A random model has nothing to say, so here the schema leaves it two questions and one answer."""
    narrow = {"question": {"enum": ["Which?", "What?"]}, "answer": {"const": "Jars."}}
    monkeypatch.setattr(local, "SCHEMA", local.SCHEMA | {"properties": narrow})
    command("synth", "docs", "--model", long_model, "--out", "rows.jsonl", "--rows", 1)
    assert [row["completion"] for row in rows()] == ["Jars."]


def test_a_word_that_is_broken_over_two_lines_supports_an_answer():
    assert is_supported("Parcels go to Lis-\nbon.", "Where do parcels go?", "To Lisbon.")
