"""Held-out shares, the digests of trained prompts, and rows that are marked as not to be trained."""

from pathlib import Path

import numpy as np
import pytest

from ft.engine.data.split import NO_HISTORY, History, RowDigests, held_out_rows
from ft.engine.store.prompts import PromptDigests
from tests.engine.data.rows import CHATML, Loaded, refusal, turns
from tests.properties import given, settings, st
from tests.support import write_jsonl

SPELLINGS = (str, str.upper, lambda text: f" {text.replace(' ', '  ')}\n", lambda text: text.replace("?", " ?"))
# A prompt, its spelling, its group (0 is none) and a random label.
ROW = st.tuples(st.integers(0, 39), st.sampled_from(SPELLINGS), st.integers(0, 30), st.sampled_from("abc"))
MONTH = st.fixed_dictionaries(
    {
        "appended": st.lists(ROW, min_size=1, max_size=15),
        "eval": st.one_of(st.sampled_from([None, 0.1, 0.3]), st.lists(ROW, min_size=1, max_size=8)),
        "group_by": st.sampled_from([None, "customer"]),
        "system": st.sampled_from([None, "Sort it.", "Be brief."]),
        "chat": st.booleans(),
        "as_chats": st.booleans(),
    }
)


def asked(count, start=0, **columns):
    return [{"prompt": f"Ticket {number}?", "completion": "a", **columns} for number in range(start, start + count)]


def numbers(rows):
    return rows.numbers.tolist()


def written(name, rows, as_chats):
    def fields(prompt, spell, group, label):
        text = spell(f"is ticket {prompt} ours?")
        own = {"messages": turns(f"U: {text}", f"A: {label}")} if as_chats else {"prompt": text, "completion": label}
        return own | {"customer": group or None}

    return str(write_jsonl(name, [fields(*row) for row in rows]))


@settings(max_examples=30)
@given(st.lists(MONTH, min_size=1, max_size=3))
def test_no_trained_prompt_is_ever_scored_as_unseen(months):
    rows = [(100 + number, str, 100 + number, "a") for number in range(3)]
    history = NO_HISTORY
    trained = set()
    groups = set()
    for month in months:
        rows += month["appended"]
        has_file = isinstance(month["eval"], list)
        candidates = month["eval"] if has_file else rows
        held_out = written("test.jsonl", candidates, not month["as_chats"]) if has_file else month["eval"]
        data = {"eval": held_out, "group_by": month["group_by"], "system": month["system"], "chat": month["chat"]}
        file = written("rows.jsonl", rows, month["as_chats"])
        corpus = Loaded(file, history=history, **data).corpus
        trained |= {rows[number][0] for number in numbers(corpus.train)}
        if month["group_by"]:
            groups |= {rows[number][2] for number in numbers(corpus.train)} - {0}
        scored = [candidates[number] for number in numbers(corpus.eval)] if corpus.eval else []
        if corpus.eval:
            is_seen = {row[0] in trained or (bool(month["group_by"]) and row[2] in groups) for row in scored}
            assert is_seen == {False} if corpus.is_held_out else True in is_seen
        if has_file:
            assert corpus.trained_rows == sum(row[0] in trained for row in candidates)
        corpus.prompts.write(Path())
        stored = PromptDigests.read(Path())
        resumed = Loaded(file, history=History(stored, is_own=True), **data).corpus
        assert numbers(resumed.train) == numbers(corpus.train)
        history = History(stored)
    every = [(prompt, str.title, 0, "a") for prompt in range(40)]
    found = Loaded(written("all.jsonl", every, as_chats=False), system="Another.").rows.trained_by(history.digests)
    assert found.tolist() == [prompt in trained for prompt in range(40)]


def test_a_share_has_its_size_follows_the_seed_and_ignores_the_order():
    prompts = np.random.RandomState(0).randint(2**62, size=1000)

    def held(prompts, seed=0):
        rows = RowDigests(prompts, prompts, np.zeros_like(prompts), np.zeros_like(prompts))
        return set(prompts[held_out_rows(rows, 0.1, seed, NO_HISTORY)].tolist())

    assert len(held(prompts)) == 100
    assert held(prompts) == held(prompts[::-1]) != held(prompts, seed=1)
    for size in range(900, 910):  # one more row moves at most one other
        assert len((held(prompts[:size]) ^ held(prompts[: size + 1])) - {prompts[size]}) <= 1


def test_a_run_on_another_keeps_its_held_out_rows_and_trains_most_new_ones():
    first = Loaded(asked(50), eval=0.2).corpus
    second = Loaded(asked(100), eval=0.2, history=History(first.prompts)).corpus
    assert [number for number in numbers(second.eval) if number < 50] == numbers(first.eval)
    assert len(second.eval) == 20
    on_all = History(Loaded(asked(50)).corpus.prompts)
    assert [number >= 50 for number in numbers(Loaded(asked(60), eval=0.2, history=on_all).corpus.eval)] == [True] * 2
    again = Loaded(asked(50), eval=0.2, history=on_all)
    assert (len(again.corpus.eval), again.corpus.is_held_out) == (10, False)
    assert "not those of unseen rows" in again.notes


def test_a_group_that_an_earlier_run_trained_is_not_held_out():
    first = Loaded([row | {"customer": at} for at, row in enumerate(asked(10))], group_by="customer").corpus
    rows = [row | {"Customer": float(at)} for at, row in enumerate(asked(12, start=100))]
    second = Loaded(rows, eval=0.9, group_by="customer", history=History(first.prompts)).corpus
    assert numbers(second.eval) == [10, 11]
    file = str(write_jsonl("test.jsonl", rows))
    third = Loaded(asked(1), eval=file, group_by="customer", history=History(first.prompts)).corpus
    assert (numbers(third.eval), third.trained_rows) == ([10, 11], 0)


def test_groups_and_prompts_tie_rows_together_through_any_chain():
    chain = [{"prompt": f"Q{at // 2}", "completion": "a", "customer": (at + 1) // 2} for at in range(40)]
    assert "tied together" in refusal(chain, eval=0.2, group_by="customer")
    assert numbers(Loaded(chain + asked(2), eval=0.2, group_by="customer").corpus.eval) == [40, 41]
    assert "no row has a value for `client`" in refusal(chain, eval=0.2, group_by="client")
    texts = [{"text": f"Page {at}.", "book": at // 5} for at in range(20)]
    assert len({number // 5 for number in numbers(Loaded(texts, eval=0.25, group_by="book").corpus.eval)}) == 1


def test_all_pairs_of_a_prompt_are_on_one_side():
    pairs = [{"prompt": f"Q{at % 10}", "chosen": f"Yes {at}", "rejected": "No"} for at in range(50)]
    held = numbers(Loaded(pairs, method="dpo", eval=0.2).corpus.eval)
    assert (len(held), len({number % 10 for number in held})) == (10, 2)


def test_what_makes_another_prompt():
    def digests(*rows, **data):
        return Loaded(list(rows), CHATML, **data).rows.column("prompts").tolist()

    chats = [["U: 1 23"], ["U: 12 3"], ["S: Be kind.", "U: 1 23"], ["U: Hi", "A: Yes?", "U: 1 23"]]
    chats += [["U: Hi", "A: No?", "U: 1 23"]]
    found = digests(*({"messages": turns(*chat, "A: a")} for chat in chats))
    assert len(set(found)) == len(chats)
    framed = {"columns": {"prompt": "Add: {sum}", "completion": "total"}, "system": "Be exact."}
    assert digests({"sum": "1 23", "total": "b"}, **framed) == found[:1]
    assert found[0] == 4904769044828100238  # run folders store it


def test_a_document_stays_whole_unless_it_is_larger_than_the_share():
    documents = [{"text": " ".join(f"w{at}-{word}" for word in range(20))} for at in range(10)]
    corpus = Loaded(documents, eval=0.2, max_length=30).corpus
    assert len(corpus.eval) > 2 == len(set(numbers(corpus.eval)) - set(numbers(corpus.train)))
    corpus = Loaded(documents[:1], eval=0.3, max_length=12).corpus
    assert corpus.is_held_out
    assert not corpus.eval.trained_by(corpus.prompts).any()
    assert Loaded(documents[:1]).rows.trained_by(corpus.prompts).all()


def test_a_share_must_leave_rows_to_train_on():
    assert "leaves none" in refusal(asked(1), eval=0.5)


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        (["train/a.jsonl", "train/dev-tools.jsonl"], ["test/a.jsonl", "Validation/b.jsonl", "train/eval/c.jsonl"]),
        (["sst_train-00.jsonl"], ["sst_dev-00.jsonl", "sstTest.v2.jsonl"]),
        (["data.jsonl", "blood-test-results.jsonl", "latest.jsonl"], ["valid.jsonl", "test-001-of-002.jsonl"]),
        (["test-1.jsonl", "test-2.jsonl"], []),
    ],
)
def test_files_that_are_named_as_held_out_are_not_trained(trained, others):
    for number, name in enumerate(trained + others):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(Path("data", name), asked(1, number))
    for source in ("data", "data/**/*.jsonl"):
        loaded = Loaded(source)
        assert {Path(each.name) for each in loaded.rows.parts[0].inputs} == {Path.cwd() / "data" / x for x in trained}
        assert ("marked_rows" in loaded.notes) == bool(others)
    assert len(Loaded("data", marked_rows="train").rows) == len(trained + others)


def test_the_eval_file_is_not_trained_with_its_folder():
    Path("data").mkdir()
    write_jsonl("data/may.jsonl", asked(3))
    corpus = Loaded("data", eval=str(write_jsonl("data/june.jsonl", asked(3, start=2)))).corpus
    assert (len(corpus.train), numbers(corpus.eval), corpus.trained_rows) == (3, [1, 2], 1)


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_columns_mark_rows_as_not_to_be_trained(method):
    marks = [{"split": "Test"}, {"set": "val"}, {"Data Split": "held-out"}, {"weight": 0}, {"train": "false"}]
    marks += [{"is_test": True}, {"masked": 1}]
    harmless = [{"split": "train"}, {"set": "contest"}, {"weight": "250 g"}, {"topic": "test"}, {"is_test": 0}]
    rows = [row | mark for row, mark in zip(asked(12), marks + harmless, strict=True)]
    loaded = Loaded([*rows, {"id": 1, "split": "test"}], method=method, bad_rows="error")
    assert (numbers(loaded.rows), loaded.report.left_out) == ([7, 8, 9, 10, 11], 8)
    file = str(write_jsonl("both.jsonl", rows))
    assert numbers(Loaded(file, method=method, eval=file).corpus.eval) == list(range(7))
    assert "marked_rows: train" in refusal(rows[:3], method=method)
