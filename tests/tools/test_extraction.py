"""A table in and a table out: from `ft init --answer` to predictions, scores and an export that follow a schema."""

import csv
import json
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

import ft
from ft.engine.core.task import Spelling
from ft.engine.methods.grpo import GrpoMethod
from ft.engine.store.run import StoredRun
from ft.errors import UserError
from ft.tools.init.start import Options, write_recipe
from ft.tools.remote.forms import response_format
from ft.tools.report.page import render
from tests.engine.generation.test_constraint import SCHEMA, plain_log_probs
from tests.gpu.stand_in import CardRun
from tests.pictures import draw, save_vision_model
from tests.servers import real_template, save_long_model, serving
from tests.shipping import asking, command, evaluation, refusal, write_csv
from tests.support import Run, job_for, method_blocks, plain_model, save_adapter, write_jsonl

ROWS = [
    {"note": f"Order {at} is {'red' if at % 2 else 'blue'}", "id": "7", "color": "red" * (at % 2)} for at in range(20)
]


def test_from_a_table_to_a_table_scores_and_an_export(tiny):
    with Path("orders.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ROWS[0])
        writer.writeheader()
        writer.writerows(ROWS)
    written = write_recipe(Options("orders.csv", str(tiny()), answer="Color, id"), None, lambda event: None)
    recipe = yaml.safe_load(written.read_text())
    assert recipe["data"]["columns"] == {"prompt": "note", "completion": ["color", "id"]}
    train = {"max_steps": 40, "learning_rate": 0.02, "batch_size": 4, "eval_every": 40}
    run = ft.run(recipe | {"train": train, "lora": False, "output": "run"}).output
    model = ft.load(run)

    (row,) = model.predict([{"note": "Order 99 is red"}])
    answer = json.loads(row["prediction"])
    assert answer == {"color": row["prediction.color"], "id": "7"} == json.loads(model.chat("Order 99 is red"))
    assert row["confidence"] == pytest.approx(row["confidence.color"] * row["confidence.id"], rel=1e-4)
    (cut,) = model.predict(["Order 99"], max_new_tokens=12)
    assert cut["cut_off"] and cut["prediction"] is cut["prediction.id"] is cut["confidence"] is None
    assert "prediction.id" not in model.predict(["Order 99"], schema="off", max_new_tokens=3)[0]
    other = {"properties": {"n": {"type": "integer", "minimum": 3, "maximum": 5}}, "additionalProperties": False}
    (row,) = model.predict(["Order 99"], schema=other | {"type": "object", "required": ["n"]}, temperature=1)
    assert row["prediction.n"] in (3, 4, 5)
    with pytest.raises(UserError, match="uniqueItems"):
        model.predict(["Order 99"], schema={"uniqueItems": True})

    scores = ft.evaluate(run, data=[{"note": f"Order {at}0", "id": str(at), "color": ""} for at in (7, 8)])
    assert (scores["tuned"]["valid_json"], scores["tuned"]["fields"]["id"]) == (1, 0.5)
    assert list(scores["base"]["fields"]) == ["color", "id"]
    assert "field id" in render([StoredRun.open(Path(run))])

    ft.export(run, out="shipped", check=False)
    assert json.loads(Path("shipped/schema.json").read_text())["required"] == ["color", "id"]
    assert all(name in Path("shipped/README.md").read_text() for name in ("llama.cpp", "Ollama", "vLLM"))
    assert ft.load("shipped").predict(["Order 99 is red"])[0]["prediction.id"] == "7"


def run_under_a_file(base, answer='{"size":"small","née":"a"}', **data):
    """One step, so that only the schema makes its answers valid."""
    Path("own.json").write_text(json.dumps(SCHEMA))
    rows = write_jsonl("rows.jsonl", [{"prompt": f"Row {at}?", "completion": answer} for at in range(8)])
    blocks = {"data": {"train": rows, "schema": "own.json", **data}, "train": {"max_steps": 1}}
    return Run(base, **blocks), blocks


def test_a_run_keeps_its_schema_for_every_command_once_the_file_is_gone(tiny):
    run, blocks = run_under_a_file(tiny(), eval=0.25)
    Path("own.json").write_text(json.dumps(SCHEMA | {"title": "Other"}))
    with pytest.raises(UserError, match=r"`data.schema` \(or its file\)"):
        Run(tiny(), overwrite=False, **blocks)
    Path("own.json").unlink()
    assert evaluation("run", "--max-new-tokens", 60)["base"]["valid_json"] == 1
    assert evaluation("run", "--schema", "off")["tuned"]["valid_json"] == 0
    assert command("chat", "run", "--prompt", "Row?").stdout.startswith('{"size":')
    assert "cannot read own.json" in refusal(
        "predict", "run", "--data", "rows.jsonl", "--out", "o.csv", "--schema", "own.json"
    )
    with serving({"run": run}) as server:

        def answer(**options):
            request = {"model": "run", "messages": asking("Row?", None), "max_tokens": 50, "seed": 0}
            return server.client.chat.completions.create(**request, **options).choices[0].message.content

        backwards = SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))}
        for options in ({}, {"response_format": response_format(backwards)}):
            assert list(json.loads(answer(**options))) == ["size", "née"]
        assert not answer(response_format={"type": "text"}).startswith('{"size"')


def test_a_served_run_is_asked_as_it_was_trained_also_under_a_given_schema(tiny, monkeypatch):
    monkeypatch.setenv("KEY", "key")
    run, _ = run_under_a_file(tiny(), system="Fill it in.")
    with serving({"run": run}) as server:
        remote = ft.load("run", url=server.url, api_key_env="KEY")
        (own,), (theirs,) = (x.predict(["Row?"], schema=SCHEMA, max_new_tokens=60) for x in (ft.load("run"), remote))
    assert json.loads(theirs["prediction"]) == json.loads(own["prediction"])
    assert theirs["confidence"] == pytest.approx(own["confidence"], rel=1e-3)


def test_a_faithful_export_scores_as_its_run_does(tiny):
    run_under_a_file(tiny(), eval=0.25)
    ft.export("run", out="shipped", check=False)
    assert ft.evaluate("run", max_new_tokens=60)["tuned"]["valid_json"] > 0
    scores = ft.evaluate("run", export="shipped", max_new_tokens=60)
    assert (scores["schema"], scores["tuned"]["valid_json"]) == ("off", scores["export"]["valid_json"])
    with pytest.raises(UserError, match="an export answers without a schema"):
        ft.evaluate("run", export="shipped", schema=SCHEMA)


def test_a_teacher_that_spells_the_right_json_in_another_way_matches_exactly(tiny, api):
    run_under_a_file(tiny())
    api.answer = lambda text: json.dumps({"née": text, "size": "small"}, indent=2)
    rows = [{"prompt": text, "completion": '{"size":"small","née":"a"}'} for text in "ab"]
    assert ft.evaluate("run", data=rows, against="wise", url=api.url)["base"]["exact_match"] == 0.5


def test_a_later_run_spells_json_as_its_model_learned_to(tiny):
    run_under_a_file(tiny())
    blocks = method_blocks("grpo") | {"output": "later"}
    blocks["data"] |= {"schema": "own.json"}
    assert job_for("run", **blocks).base.task.spelling == Spelling(",", ":", reasons=False)


def test_a_model_reasons_before_its_fields(tmp_path):
    base = save_long_model(tmp_path / "base", real_template("qwen3"))
    turn = {"role": "assistant", "reasoning_content": "Hm.", "content": '{"a": "x"}'}
    rows = [{"messages": [*asking(f"Row {at}?", None), turn]} for at in range(8)]
    train = {"max_steps": 40, "learning_rate": 0.02}
    Run(base, data={"train": write_jsonl("rows.jsonl", rows)}, train=train, lora=False)
    (row,) = ft.load("run").predict(["Row 9?"], max_new_tokens=60)
    assert (row["prediction"], row["prediction.a"]) == ('{"a": "x"}', "x")
    assert "reasoning: Hm." in command("chat", "run", "--prompt", "Row 9?").output


def test_fields_are_read_from_pictures():
    rows = [(draw(seed, name=f"{seed}.png"), ("small", "large")[seed % 2], "ab"[seed % 2]) for seed in range(6)]
    write_csv("photos.csv", ("photo", "size", "née"), rows)
    options = Options("photos.csv", str(save_vision_model()), answer="size,née")
    recipe = yaml.safe_load(write_recipe(options, None, lambda event: None).read_text())
    assert recipe["data"]["columns"] == {"images": "photo", "completion": ["size", "née"]}
    run = ft.run(recipe | {"train": {"max_steps": 1}, "output": "run"}).output
    for row in ft.load(run).predict("photos.csv", schema=SCHEMA):
        jsonschema.validate(json.loads(row["prediction"]), SCHEMA)


def test_a_student_writes_its_own_answers_under_the_schema(tiny):
    blocks = grpo_blocks(tiny())
    distill = {"teacher": str(tiny()), "on_policy": True, "max_new_tokens": 48}
    run = Run(tiny(), method="distill", distill=distill, data=blocks["data"], train={"max_steps": 1})
    jsonschema.validate(json.loads(json.loads((run.folder / "samples.jsonl").read_text())["completion"]), SCHEMA)


def grpo_blocks(base):
    Path("own.json").write_text(json.dumps(SCHEMA))
    blocks = method_blocks("grpo")
    blocks["data"] |= {"schema": "own.json"}
    blocks["grpo"] |= {"max_new_tokens": 48, "top_p": 1.0, "beta": 0.0}
    train = {"max_steps": 2, "batch_size": 2}
    return blocks | {"model": {"dtype": "float32"}, "train": train, "lora": {"start_from": save_adapter(base)}}


def test_under_a_schema_grpo_equals_plain_pytorch_on_the_same_completions(tiny, monkeypatch):
    steps, objective = [], GrpoMethod.objective
    monkeypatch.setattr(GrpoMethod, "objective", lambda *given: steps.append(objective(*given)) or steps[-1])
    run = Run(tiny(), **grpo_blocks(tiny()))
    model = plain_model(tiny(), "adapter")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 3e-3, weight_decay=0)
    history = []
    for step in (each.step for each in steps):
        pairs = [(x.tokens[~x.supervised].tolist(), x.tokens[x.supervised].tolist()) for x in step.examples]
        rewards = torch.tensor([sum(answer) % 7 for _, answer in pairs]).float().view(-1, 3)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        log_probs = [plain_log_probs(model, *pair) for pair in pairs]
        losses = [
            -advantage * (x - x.detach()).exp() for advantage, x in zip(advantages.flatten(), log_probs, strict=True)
        ]
        loss = torch.cat(losses).mean()
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    assert all(norm > 0 for _, norm in history)
    run.assert_equals(history)

    on_a_card = CardRun(tiny(), **grpo_blocks(tiny()))
    on_a_card.assert_equals(history)
    assert on_a_card.gpu.sampling.replays
