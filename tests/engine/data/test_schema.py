"""From rows to a run's schema and spelling, and the schemas that are refused."""

import json
import math
from pathlib import Path

import jsonschema
import pytest

from ft.engine.core.task import Spelling, Task
from ft.engine.data.render import Renderer
from ft.engine.data.schema.answers import JsonAnswers, Taught
from ft.engine.data.schema.checked import BadSchema, check_schema, load_schema
from ft.engine.data.schema.fields import field_confidences
from ft.errors import UserError
from ft.recipes.load import load_recipe
from tests.engine.generation.test_constraint import accepts
from tests.properties import given, st
from tests.support import TOKENIZER, job_for, write_jsonl

_KEYS = st.sampled_from(["a", "größe", 'q"', "type", "properties"])
_LEAVES = st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | st.text('é😀"\\\n/ a,:', max_size=3)
_VALUES = st.recursive(_LEAVES, lambda own: st.lists(own, max_size=2) | st.dictionaries(_KEYS, own), max_leaves=5)
_STYLES = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}])


def noted(texts):
    answers = JsonAnswers()
    assert all(answers.add(Taught(text)) for text in texts)
    return answers


def job_on(tiny, answers, **data):
    rows = [{"prompt": f"Row {at}?", "completion": each} for at, each in enumerate(answers)]
    return job_for(tiny(), data={"train": write_jsonl("rows.jsonl", rows), **data})


@given(st.lists(st.dictionaries(_KEYS, _VALUES), min_size=1, max_size=3), _STYLES, st.booleans())
def test_a_model_may_write_every_answer_just_as_it_was_trained(values, style, ensure_ascii):
    whole = [{"größe": None, "a": each} for each in values]
    texts = [json.dumps(each, sort_keys=True, ensure_ascii=ensure_ascii, **style) for each in whole]
    answers = noted(texts)
    schema = answers.shape.schema()
    renderer = Renderer(TOKENIZER, Task(is_chat=True, spelling=answers.spelling))
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        assert accepts(renderer, text, schema)


def test_an_escaped_key_may_stand_beside_an_object_that_was_always_empty():
    texts = [json.dumps({"a": each}) for each in ({}, [{"größe": None}])]
    answers = noted(texts)
    renderer = Renderer(TOKENIZER, Task(is_chat=True, spelling=answers.spelling))
    assert all(accepts(renderer, text, answers.shape.schema()) for text in texts)


def test_an_inferred_schema_has_keys_types_and_nesting_but_no_values():
    rows = [{"kind": "a", "n": 1, "tags": [], "at": {"x": 1}}, {"kind": "a", "note": None, "n": 0.5, "tags": ["t"]}]
    at = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
    schema = noted(map(json.dumps, rows)).shape.schema()
    assert list(schema["properties"].items()) == [
        ("kind", {"type": "string"}),
        ("note", {}),
        ("n", {"type": "number"}),
        ("tags", {"type": "array", "items": {"type": "string"}}),
        ("at", at),
    ]
    assert schema["required"] == ["kind", "n", "tags"]
    by_name = noted(json.dumps({f"person {at}": at}) for at in range(20)).shape.schema()
    assert by_name["additionalProperties"] == {"type": "integer"} and not by_name["properties"]


def test_several_columns_are_one_object_of_texts(tiny):
    rows = [{"text": "One", "role": "user", "content": 7, "Né": "é"}, {"text": "Two", "role": "x", "content": " "}]
    columns = {"prompt": "text", "completion": ["né", "role", "content"]}
    job = job_for(tiny(), data={"train": write_jsonl("rows.jsonl", rows), "columns": columns})
    learned = [TOKENIZER.decode(x.tokens[x.supervised][:-1]) for (side,) in job.corpus.train for x in side]
    assert learned == ['{"né": "é", "role": "user", "content": "7"}', '{"né": null, "role": "x", "content": null}']
    assert job.description()["schema"] == "inferred: né, role, content"
    with pytest.raises(UserError, match="names `rol`"):
        job_for(tiny(), data={"train": "rows.jsonl", "columns": columns | {"completion": ["rol", "content"]}})


def test_only_rows_that_are_all_objects_give_a_schema(tiny):
    thought = job_on(tiny, ['<think>\nHm.\n</think>\n\n{"a":1}', '{"a":2,"b":3}']).base.task
    assert thought.schema and thought.spelling == Spelling(",", ":", reasons=True)
    for answers, data in [(['{"a": 1}', "No."], {}), (["[1]", "[2]"], {}), (['{"a": 1}'], {"schema": False})]:
        assert job_on(tiny, answers, **data).base.task.schema is None


def test_a_users_schema_is_held_against_every_row_and_takes_their_order(tiny):
    fields = {"b": {"enum": ["x", "y"]}, "a": {"type": "integer"}}
    Path("own.json").write_text(json.dumps({"$ref": "#/$defs/row", "$defs": {"row": {"properties": fields}}}))
    answers = ['{"a": 1, "b": "x"}'] * 40 + ['{"a": 1, "b": "z"}', "None."]
    with pytest.raises(UserError, match=r"(?s)rows.jsonl:41.*at \$.b, 'z' is not one of.*rows.jsonl:42.*is not JSON"):
        job_on(tiny, answers, schema="own.json")
    job = job_on(tiny, answers, schema="own.json", bad_rows="skip")
    assert len(job.corpus.train) == 40
    assert list(job.base.task.schema["$defs"]["row"]["properties"]) == ["a", "b"]


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"properties": {"a": {"$ref": "other.json#/a"}}}, "fetches nothing"),
        ({"$ref": "#/$defs/gone"}, "/gone"),
        ({"type": "text"}, "not a JSON Schema"),
        ({"enum": list(range(50_000))}, "too large"),
        (nested(100), "too deep"),
        ([], "is a JSON object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(BadSchema, match=cause):
        check_schema(schema)


@pytest.mark.parametrize(
    ("text", "cause"), [("[" * 100_000, "too deep"), ("{'a': 1}", "is not JSON")], ids=["deep", "bad"]
)
def test_a_file_that_holds_no_schema_is_refused(text, cause):
    Path("own.json").write_text(text)
    with pytest.raises(UserError, match=f"--schema: .*{cause}"):
        load_schema("own.json", "--schema")


@pytest.mark.parametrize(
    ("data", "blocks", "cause"),
    [
        ({"columns": {"prompt": ["a", "b"]}}, {}, "only `completion`"),
        ({"columns": {"completion": ["a", "a"]}}, {}, "listed twice"),
        ({"schema": __file__, "choices": ["a", "b"]}, {}, "data.choices"),
        ({"schema": __file__}, {"method": "reward"}, "writes no answer"),
        ({"schema": __file__}, {"method": "grpo", "trl": {"use_vllm": True}}, "which tokens were allowed"),
        ({"schema": __file__}, {"method": "grpo", "grpo": {"tools": [print]}}, "forbid the calls"),
        ({"schema": "gone.json"}, {}, "no JSON Schema file"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(data, blocks, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe({"model": "any/model", "data": {"train": __file__, **data}, **blocks})


@pytest.mark.parametrize(("written", "value"), [("[a, 007]", ["a", "007"]), ("[{a}]", "[{a}]"), ("007", "007")])
def test_an_override_lists_columns_unless_it_is_a_template(written, value):
    recipe = load_recipe({"model": "any/model", "data": __file__}, [f"data.columns.completion={written}"])
    assert recipe.data.columns == {"completion": value}


def test_a_token_counts_for_the_field_in_which_it_begins():
    tokens = ["<think>", '{"', 'é": ', '["a,', '}"]', ', "', 'b": 1', "}"]
    pieces = [(len(text.encode()), x) for text, x in zip(tokens, [-9, 0, 0, -1, -2, -4, -0.5, -0.25], strict=True)]
    found = field_confidences("".join(tokens[1:]), pieces)
    assert found == pytest.approx({"é": math.exp(-7), "b": math.exp(-0.75)})
