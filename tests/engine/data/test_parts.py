"""Slices, samples, files and streams of a source; conditions in a template; balanced cuts."""

from collections import Counter
from pathlib import Path

import datasets
import pytest

from ft.engine.data.corpus import CorpusLoader
from ft.recipes.load import load_recipe
from ft.recipes.split import Split
from tests.engine.data.rows import NO_TEMPLATE, Loaded, refusal
from tests.properties import given, st
from tests.support import TOKENIZER, write_jsonl


def numbered(path, numbers):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return str(write_jsonl(path, [{"text": f"row {number}"} for number in numbers]))


def numbers(rows):
    return [int(TOKENIZER.decode(sides[0][0].tokens[:-1]).split()[1]) for sides in rows]


def read(**source):
    return numbers(Loaded([source]).rows)


@given(st.integers(1, 300), st.none() | st.integers(-100, 100), st.none() | st.integers(-100, 100), st.booleans())
def test_a_slice_takes_the_rows_that_datasets_takes(count, start, stop, in_percent):
    text = "train[{}:{}]".format(*("" if x is None else f"{x}{'%' * in_percent}" for x in (start, stop)))
    [theirs] = datasets.ReadInstruction.from_spec(text).to_absolute({"train": count})
    assert Split.parse(text).rows(count) == range(theirs.from_, theirs.to)


def test_slices_run_across_the_files_of_a_folders_split():
    numbered("set/train-1.jsonl", range(6))
    numbered("set/train-2.jsonl", range(6, 10))
    file = numbered("set/test.jsonl", range(10, 14))
    numbered("set/dev/part.jsonl", [20])
    assert read(path="set", split="train[:90%]") == list(range(9))
    assert read(path="set", split="train[90%:]") == [9]
    assert read(path="set", split="train[5:]", max_rows=2) == [5, 6]
    assert read(path="set", split="test") == [10, 11, 12, 13]
    assert read(path="set", split="validation") == [20]
    numbered("set/extra/test-1.jsonl", [30])
    numbered("set/extra/more.jsonl", [31])
    assert read(path="set", split="extra") == [31, 30]
    assert read(path="set", files=["train-2*", "train-1.jsonl"], split="train[3:5]") == [9, 0]
    assert read(path=file, split="[-1:]") == [13]
    assert "no file here belongs to the split `other`" in refusal([{"path": "set", "split": "other"}])
    assert "takes no row" in refusal([{"path": file, "split": "train[:1%]"}])
    assert "not one split" in refusal([{"path": file, "split": "train[1:50%]"}])


def test_a_sample_is_spread_over_the_rows_and_repeats_them_evenly():
    file = numbered("rows.jsonl", range(100))
    taken = read(path=file, sample=20)
    assert len(set(taken)) == 20 and max(taken) > 50
    assert read(path=file, sample=0.2) == taken
    assert Counter(Counter(read(path=file, split="train[:10]", sample=25)).values()) == {2: 5, 3: 5}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`org/corpus` is a folder that the real `datasets` loads. Gives the options of each call."""
    numbered("corpus/a.jsonl", range(3000))
    numbered("corpus/b.jsonl", range(3000, 3010))
    calls = []
    load = datasets.load_dataset

    def load_dataset(path, *arguments, **options):
        calls.append(options)
        return load(str(tmp_path / path.removeprefix("org/")), *arguments, **options)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")
    return calls


def test_only_the_named_files_of_a_hub_data_set_are_read(hub):
    assert read(path="org/corpus", files="b.*", split="train[50%:]") == list(range(3005, 3010))


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"batch_tokens": 100}])
def test_a_stream_is_read_as_far_as_the_steps_need(hub, size):
    data = {"train": {"path": "org/corpus", "stream": True, "split": "train[7:]"}}
    recipe = load_recipe({"model": "a/b", "data": data, "train": {"max_steps": 5, **size}})
    rows = CorpusLoader(recipe, TOKENIZER, len(TOKENIZER), 50, lambda event: None).load().train
    assert numbers(rows) == list(range(7, 7 + len(rows)))
    assert len(rows) == 20 if "batch_size" in size else 500 <= rows.tokens.sum() < 600
    assert all(options["streaming"] for options in hub)
    assert "how many rows" in refusal([data["train"]])


def test_a_condition_chooses_the_text_for_each_row():
    rows = [{"q": "a", "more": "{q}", "out": "!"}, {"q": "b", "more": "", "out": "!"}, {"q": "c", "out": "!"}]
    columns = {"prompt": "{if more}Both{else}One{endif}: {q}{if q, more}+{endif}{more} ", "completion": "out"}
    texts = Loaded(rows, NO_TEMPLATE, columns=columns).texts
    assert [text.partition("«")[0] for text in texts] == ["Both: a+{q} ", "One: b ", "One: c "]
    assert "too many" in refusal(rows, columns={"prompt": "{q}{endif}", "completion": "out"})


@pytest.mark.parametrize(
    ("prompt", "answer", "kept"), [(30, 3, (16, 4)), (4, 30, (4, 16)), (60, 19, (15, 5)), (8, 11, (8, 12))]
)
def test_a_balanced_cut_keeps_some_of_the_prompt_and_of_the_answer(prompt, answer, kept):
    rows = [{"prompt": "p" * prompt, "completion": "a" * answer}]
    [example] = Loaded(rows, NO_TEMPLATE, max_length=20, overflow="balance").examples
    assert ((~example.supervised).sum(), example.supervised.sum()) == kept


def test_the_sides_of_a_balanced_pair_keep_one_prompt():
    rows = [{"prompt": "p" * 15, "chosen": "a", "rejected": "b" * 7}]
    chosen, rejected = Loaded(rows, NO_TEMPLATE, "dpo", max_length=20, overflow="balance").examples
    assert (len(chosen), len(rejected), (~chosen.supervised).sum()) == (14, 20, 12)
