"""`--url` in `ft predict`, `ft eval` and Python."""

import csv
import json
import math
import socket
import threading
from pathlib import Path

import pytest

import ft
from ft import RunError
from ft.tools.remote import client
from tests.engine.data.rows import Loaded
from tests.pictures import noise
from tests.servers import serving
from tests.shipping import command, evaluation, refusal, write_csv
from tests.support import Run, write_jsonl

PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "legs": {"type": "integer"}},
    "required": ["kind", "legs"],
    "additionalProperties": False,
}


def asking(api, *flags):
    return "predict", "wise", "--url", api.url, "--data", "in.csv", "--out", "out.csv", *flags


def prompts(*texts):
    write_csv("in.csv", ["prompt"], [[text] for text in texts])


def written():
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def predicted(api, *flags):
    command(*asking(api, *flags))
    return written()


def asked(api):
    found = sorted(body["messages"][-1]["content"] for body in api.asked)
    api.asked.clear()
    return found


def with_tokens(*tokens):
    entries = [{"token": text, "logprob": math.log(share)} for text, share in tokens]
    return {"message": {"content": "".join(text for text, _ in tokens)}, "logprobs": {"content": entries}}


def test_rows_are_asked_at_once_and_keep_their_places(api, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this address")
    together = threading.Barrier(4)
    api.answer = lambda text: together.wait(10) * "" + f"<think>Hm.</think> {text.upper()}"
    prompts(*"abcdefgh", "a")
    result = command(*asking(api, "--concurrency", 4, "--system", "Shout."))
    assert [row["prediction"] for row in written()] == [*"ABCDEFGH", "A"]
    assert api.asked[0]["messages"][0] == {"role": "system", "content": "Shout."}
    assert asked(api) == list("abcdefgh")
    assert "40 prompt and 16 completion tokens" in result.stdout
    assert api.keys == {None}
    assert [path.name for path in Path().glob("*out*")] == ["out.csv"]


def test_a_failed_row_is_marked_never_trained_and_alone_asked_again(api):
    cut = {"message": {"content": "Half"}, "finish_reason": "length"}
    flaky = iter([429, 500, "Late"])
    api.answer = lambda text: {"bad": 400, "mute": "", "long": cut}.get(text, next(flaky) if text == "flaky" else "Yes")
    prompts("good", "bad", "mute", "long", "flaky")
    rows = predicted(api)
    assert [row["prediction"] for row in rows] == ["Yes", "", "", "Half", "Late"]
    assert [row["error"][:8] for row in rows] == ["", "HTTP 400", "the repl", "", ""]
    trained = Loaded("out.csv", columns={"prompt": "prompt", "completion": "prediction"})
    assert (len(trained.rows), trained.report.left_out) == (2, 3)
    asked(api)
    api.answer = str.upper
    assert [row["prediction"] for row in predicted(api)] == ["Yes", "BAD", "MUTE", "Half", "Late"]
    assert asked(api) == ["bad", "mute"]
    assert "this file exists" in refusal(*asking(api))


def test_an_output_that_was_edited_is_not_replaced(api):
    api.answer = lambda text: 400 if text == "bad" else "Yes"
    prompts("good", "bad")
    predicted(api)
    Path("out.csv").write_text("by hand")
    assert "this file exists" in refusal(*asking(api))


def test_after_an_outage_no_row_is_asked_twice_even_if_the_file_is_sorted(api, monkeypatch):
    monkeypatch.setattr(client, "_FAILURES_IN_A_ROW", 2)
    api.answer = lambda text: text.upper() if text < "d" else 401
    prompts(*"abcdefgh")
    with pytest.raises(RunError, match="has stopped answering"):
        predicted(api, "--concurrency", 1)
    assert asked(api) == list("abcde")
    assert [bool(row["error"]) for row in written()] == [False] * 3 + [True] * 5
    api.answer = str.upper
    prompts(*"ihgfedcba")
    assert [row["prediction"] for row in predicted(api, "--overwrite")] == list("IHGFEDCBA")
    assert asked(api) == list("defghi")


@pytest.mark.parametrize("refuses", [[], ["response_format", "logprobs", "temperature"]])
def test_a_prediction_is_one_of_the_choices_or_none(api, refuses):
    api.refuses = refuses
    held = with_tokens(('{"answer": "', 0.1), ("go", 0.5), ("od", 0.8), ('"}', 0.1))
    api.answer = {"a": held, "b": "**Bad.**", "c": "not good", "d": '{"answer": "fine"}'}.get
    prompts(*"abcd")
    rows = predicted(api, "--choices", "good,bad")
    assert [(row["prediction"], row["confidence"]) for row in rows] == [
        ("good", "0.4"),
        ("bad", ""),
        ("", ""),
        ("", ""),
    ]
    assert "none of the choices" in rows[2]["error"]
    assert api.asked[0]["response_format"]["json_schema"]["schema"]["properties"]["answer"]["enum"] == ["good", "bad"]


def test_under_a_schema_each_field_has_its_column(api):
    Path("pet.json").write_text(json.dumps(PET))
    held = with_tokens(('{"kind": "', 1), ("cat", 0.5), ('", "legs": ', 1), ("4", 0.9), ("}", 1))
    api.answer = {"a": held, "b": '```json\n{"kind": "dog", "legs": 3}\n```', "c": '{"kind": "cow", "legs": 4}'}.get
    prompts(*"abc")
    rows = predicted(api, "--schema", "pet.json")
    assert [(row["prediction.kind"], row["prediction.legs"]) for row in rows] == [("cat", "4"), ("dog", "3"), ("", "")]
    assert [float(rows[0][f"confidence.{name}"]) for name in ("kind", "legs")] == [0.5, 0.9]
    assert rows[2]["prediction"] == "" and "does not fit the schema" in rows[2]["error"]
    assert api.asked[0]["response_format"]["json_schema"] == {"name": "answer", "strict": True, "schema": PET}
    assert len(Loaded("out.csv", columns={"prompt": "prompt", "completion": "{prediction.kind}!"}).rows) == 2


def test_a_prediction_has_one_spelling_however_the_model_wrote_it(api):
    size = {"properties": {"height": {}, "legs": {}}}
    Path("pet.json").write_text(json.dumps({"properties": {"name": {}, "size": size}}))
    api.answer = lambda text: '{\n  "size":{"legs":4,"height":0.50},\n  "name":"Zo\\u00eb"\n}'
    prompts("a")
    (row,) = predicted(api, "--schema", "pet.json")
    assert row["prediction"] == '{"name": "Zoë", "size": {"height": 0.50, "legs": 4}}'


def test_the_quote_that_keeps_a_prediction_from_being_a_formula_is_not_trained(api):
    api.answer = lambda text: "- a point"
    prompts("'=mine")
    assert predicted(api)[0]["prediction"] == "'- a point"
    columns = {"prompt": "prompt", "completion": "prediction"}
    write_csv("plain.csv", ["prompt", "prediction"], [["'=mine", "- a point"]])
    assert Loaded("out.csv", columns=columns).texts == Loaded("plain.csv", columns=columns).texts


def test_a_parameter_that_was_wrongly_suspected_is_sent_again(api):
    api.answer = lambda text: 400 if "max_tokens" in api.asked[-1] else "Yes"
    prompts("a")
    assert predicted(api)[0]["prediction"] == "Yes"
    assert api.asked[-1].keys() == {"model", "messages", "logprobs", "temperature"}


def test_one_long_row_does_not_lift_the_limit_for_the_others(api):
    def answer(text):
        api.refuses = ["max_tokens"] * (text == "before")
        return "Yes"

    api.answer = answer
    prompts("before", "long", "after")
    assert [row["prediction"] for row in predicted(api, "--concurrency", 1)] == ["Yes"] * 3
    assert ["max_tokens" in body for body in api.asked] == [True, True, False, True]


def test_wrong_settings_end_it_at_once_and_write_nothing(api, monkeypatch):
    prompts(*map(str, range(40)))
    assert "`--api-key-env` must name" in refusal(*asking(api, "--api-key-env", "UNSET_KEY"))
    assert "add `--url URL`" in refusal("predict", "a/b", "--data", "in.csv", "--out", "o.csv", "--api-key-env", "K")
    assert "--base" in refusal(*asking(api, "--base"))
    assert not api.asked
    monkeypatch.setenv("KEY", "open-sesame")
    api.answer = lambda text: 401
    assert "holds the key" in refusal(*asking(api, "--api-key-env", "KEY"))
    assert api.keys == {"Bearer open-sesame"} and len(api.asked) <= 8
    monkeypatch.setattr(client, "_RETRIES", 0)
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        assert "cannot be reached" in refusal(*asking(api, "--url", f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))
    assert not list(Path().glob("*out*"))


def test_python_takes_the_same_keywords_with_pictures_and_calls(api):
    model = ft.load("wise", url=api.url, system="Shout.")
    assert not api.asked
    assert model.chat("hi") == "HI"
    assert model.predict(["yes"], choices=["YES", "NO"])[0]["prediction"] == "YES"
    api.answer = lambda content: content[0]["image_url"]["url"][:10]
    assert model.chat("What?", image=noise(0)) == "data:image"
    api.answer = str.upper
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    model.chat([{"role": "user", "content": "go"}, call, {"role": "tool", "content": "done"}])
    *_, sent, reply = api.asked[-1]["messages"]
    assert sent["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'
    assert sent["tool_calls"][0]["id"] == reply["tool_call_id"]


def test_eval_against_a_remote_model_leaves_failed_rows_out_for_both(api, moved):
    rows = [{"ticket": f"{word} {at}", "team": x} for word, x in (("pay", "bills"), ("box", "post")) for at in (77, 88)]
    replies = {"pay 77": ["bills"], "pay 88": ["It is a bill.", '{"answer": "bills"}'], "box 77": ["bills"]}
    api.answer = lambda text: replies[text].pop(0) if text in replies else 400
    summary = evaluation(moved, "--data", write_jsonl("new.jsonl", rows), "--against", "wise", "--url", api.url)
    assert (summary["against"], summary["rows"], summary["base"]["loss"]) == ("wise", 3, None)
    assert (summary["base"]["exact_match"], summary["base"]["label_accuracy"]) == pytest.approx((1 / 3, 2 / 3))
    assert summary["tuned"]["loss"] > 0 and summary["remote_tokens"]["prompt_tokens"] == 20
    assert api.asked[0]["messages"][0] == {"role": "system", "content": "Sort it."}
    assert "wise" in command("report", moved, "--out", "r.html").stdout + Path("r.html").read_text()
    assert api.url not in Path("r.html").read_text()


@pytest.mark.parametrize("choices", [["c", "a", "b"], ["c", "b"]])
def test_a_served_run_chooses_among_its_labels_as_it_does_locally(tiny, monkeypatch, choices):
    monkeypatch.setenv("KEY", "key")
    rows = write_jsonl("rows.jsonl", [{"prompt": f"Row {at}", "completion": "abc"[at % 3]} for at in range(6)])
    run = Run(tiny(), data={"train": rows, "choices": list("abc"), "system": "Sort it."}, train={"max_steps": 1})
    with serving({"run": run}) as server:
        models = ft.load("run"), ft.load("run", url=server.url, api_key_env="KEY")
        own, theirs = (each.predict(["pay 3", "box 4"], choices=choices) for each in models)
    assert [row["prediction"] for row in theirs] == [row["prediction"] for row in own]
    assert [row["confidence"] for row in theirs] == pytest.approx([row["confidence"] for row in own], rel=1e-3)


def test_through_ft_serve_a_model_equals_itself(moved, monkeypatch):
    monkeypatch.setenv("KEY", "key")
    with serving({"sorter": moved}) as server:
        remote = {"url": server.url, "api_key_env": "KEY"}
        own, theirs = (
            ft.load(*x, **y).predict(["pay 3", "box 4"], choices="off")
            for x, y in (([moved], {}), (["sorter"], remote))
        )
        summary = ft.evaluate(moved, against="sorter", **remote)
    assert [row["prediction"] for row in theirs] == [row["prediction"] for row in own] == ["bills", "post"]
    assert summary["base"]["exact_match"] == summary["tuned"]["exact_match"]
    assert summary["changes"] == {"better": [], "worse": []}
