import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import ft
from ft.backends.hardware import Hardware
from ft.engine.train.job import prepare
from ft.recipes.load import dump_recipe, load_recipe
from ft.recipes.methods import METHODS
from ft.tools.init import rules
from ft.tools.init.models import fitting_model
from ft.tools.init.sheet import Sheet
from ft.tools.init.start import Options, write_recipe
from ft.tools.tiny import save_tiny_model
from tests.engine.data.test_templates import tokenizer_for
from tests.properties import given, st
from tests.shipping import TICKETS, command, refusal, write_csv
from tests.support import CHATS, ROOT, method_blocks, write_chats, write_jsonl

PAIR = {"prompt": "ticket", "completion": "team"}
WORDS = [f"some words about matter {number}" for number in range(40)]
TEAMS = [team for _, team in TICKETS]


@pytest.fixture
def init(tiny):
    def written(data, *options):
        result = command("init", data, "--model", tiny(), "--out", "recipe.yaml", *options)
        written.notes = result.stderr
        return load_recipe("recipe.yaml")

    return written


def table(**columns):
    return write_csv("rows.csv", columns, zip(*columns.values(), strict=True))


def test_a_classification_table_gives_a_commented_recipe_that_runs_as_it_is(tiny):
    write_csv("My tickets.csv", ("ticket", "team"), TICKETS)
    shown = command("init", "My tickets.csv", "--model", tiny()).stdout
    recipe, text = load_recipe("My tickets.yaml"), Path("My tickets.yaml").read_text()
    assert (recipe.method, recipe.data.columns, recipe.data.eval) == ("sft", PAIR, 0.1)
    assert recipe.data.system.endswith("bills, post")
    assert "Classification: 40 rows, 2 labels" in text
    assert len(text.splitlines()) < 20
    assert shown.endswith("ft run 'My tickets.yaml'\n")
    assert f"# {ft.run('My tickets.yaml').steps} steps" in text
    linked = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    pytest.importorskip("jsonschema").validate(yaml.safe_load(text), json.loads(Path(linked).read_text()))


@pytest.mark.parametrize(
    ("columns", "method", "roles"),
    [
        ({"team": TEAMS, "ticket": WORDS}, "sft", PAIR),
        ({"id": range(40), "ticket": WORDS, "team": TEAMS}, "sft", PAIR),
        ({"text": WORDS, "label": [0, 1] * 20}, "sft", {"prompt": "text", "completion": "label"}),
        ({"prompt": WORDS, "label": ["yes", "no"] * 20}, "sft", {"prompt": "prompt", "completion": "label"}),
        ({"text": WORDS, "language": ["en", "de"] * 20}, "sft", {"prompt": "text", "completion": "language"}),
        ({"id": range(40), "text": WORDS, "team": TEAMS}, "sft", {"prompt": "text", "completion": "team"}),
        ({"subject": WORDS, "body": WORDS, "team": TEAMS}, "sft", PAIR | {"prompt": "{subject}\n\n{body}"}),
        ({"ticket": WORDS, "team": TEAMS, "remarks": WORDS}, "sft", PAIR),
        ({"English": WORDS, "French": WORDS[::-1]}, "sft", {"prompt": "English", "completion": "French"}),
        ({"source": WORDS, "target": WORDS[::-1]}, "sft", {"prompt": "source", "completion": "target"}),
        ({"Answer": WORDS, "Question": WORDS}, "sft", {"prompt": "Question", "completion": "Answer"}),
        ({"a: #b\n{c}": WORDS, "null": TEAMS}, "sft", {"prompt": "a: #b\n{c}", "completion": "null"}),
        ({"id": range(40), "text": WORDS}, "sft", {"text": "text"}),
        ({"poem": WORDS}, "sft", {"text": "poem"}),
        (
            {"prompt": WORDS, "chosen": TEAMS, "rejected": WORDS},
            "dpo",
            {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
        ),
        (
            {"prompt": WORDS, "reply": WORDS, "label": ["true", "false"] * 20},
            "kto",
            {"prompt": "prompt", "completion": "reply", "label": "label"},
        ),
    ],
)
def test_the_method_and_the_columns_are_found(init, columns, method, roles):
    recipe = init(table(**columns))
    assert (recipe.method, recipe.data.columns) == (method, roles)


def test_shapes_that_only_detection_can_read_are_left_to_it(init):
    rows = [{"instruction": each, "input": "cat", "output": "chat"} for each in WORDS]
    assert init(write_jsonl("rows.jsonl", rows)).data.columns is None
    assert "context <- input" in Path("recipe.yaml").read_text()


def test_of_two_label_columns_a_terminal_is_asked_and_a_script_is_told(init, tiny):
    file = table(ticket=WORDS, team=TEAMS, urgency=["low", "high"] * 20)
    assert init(file).data.columns["completion"] == "urgency"
    assert "not `team`" in init.notes
    asked = write_recipe(Options(str(file), str(tiny())), lambda question, choices: choices[1], lambda event: None)
    assert load_recipe(asked).data.columns == PAIR
    Path("recipe.yaml").unlink()
    assert init(file, "--answer", "Team").data.columns == PAIR
    assert "did you mean `team`" in refusal("init", file, "--answer", "taem", "--out", "other.yaml")


def test_labels_that_look_alike_are_kept_and_pointed_out(init):
    assert "Bills., bills" in init(table(ticket=WORDS, team=["Bills.", *TEAMS[1:]])).data.system
    assert "'Bills.' and 'bills'" in init.notes


def test_grpo_gets_a_reward_that_fits_the_answers(init):
    recipe = init(table(question=WORDS, answer=[f"It is {each}." for each in range(40)]), "--method", "grpo")
    assert [(each.name, each.args) for each in recipe.grpo.rewards] == [("final_number", {"column": "answer"})]


def test_questions_alone_need_a_teacher_or_a_reward(tiny):
    arguments = "init", table(question=WORDS), "--model", tiny(), "--out", "recipe.yaml"
    assert "--teacher MODEL" in refusal(*arguments)
    command(*arguments, "--method", "grpo")
    assert "name a reward" in refusal("run", "recipe.yaml")


def test_the_demo_leaves_the_readmes_run_folder_free():
    demo = next(line for line in (ROOT / "Makefile").read_text().splitlines() if "ft run" in line)
    file, *overrides = (word for word in demo.split()[2:] if not word.startswith("--"))
    assert Path(load_recipe(ROOT / file, overrides).output).name != "tickets"


def test_what_would_stop_the_run_is_allowed_for_and_said(init):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}
    odd = [[CHATS[3][0], call], [CHATS[3][0]], [{"role": "user", "content": "long " * 200}, CHATS[3][1]]]
    recipe = init(write_chats("rows.jsonl", CHATS * 2 + odd))
    assert (recipe.model.chat_template, recipe.data.overflow, recipe.data.bad_rows) == ("chatml", "drop", "skip")
    assert "rows.jsonl:22: there is no assistant turn" in init.notes
    assert "rows.jsonl:23" in init.notes


def test_a_model_without_a_template_gets_one_unless_the_data_is_plain_text(tiny):
    Path(shutil.copytree(tiny(), "bare"), "chat_template.jinja").unlink()
    Path("book.txt").write_text("Words and more words. " * 200)
    for data in (table(ticket=WORDS, team=TEAMS), "book.txt"):
        command("init", data, "--model", "bare")
    shown = json.loads(command("check", "rows.yaml", "--show", 1, "--json").stdout)["shown"][0]["parts"]
    assert shown[0]["text"].endswith(" 0\nAssistant:\n") and shown[1] == {"text": "bills<|im_end|>", "supervised": True}
    assert "chat_template: rows.chat.jinja" in Path("rows.yaml").read_text()
    book = load_recipe("book.yaml")
    assert (book.model.chat_template, book.data.max_length, book.data.eval) == (None, 512, 0.1)


def test_a_template_without_a_system_role_is_kept_and_gets_no_list_of_labels(tiny):
    template = Path(shutil.copytree(tiny(), "strict"), "chat_template.jinja")
    template.write_text("{{ raise_exception('no system') if messages[0].role == 'system' }}" + template.read_text())
    command("init", table(ticket=WORDS, team=TEAMS), "--model", "strict")
    recipe = load_recipe("rows.yaml")
    assert (recipe.model.chat_template, recipe.data.system) == (None, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("".join(f"{text},{team}\n" for text, team in TICKETS), "not like a header"),
        ("question,answer\n" + "a,b\nc,\nd,e\n" * 10, "rows.csv:3: `answer` is empty"),
        ("ticket,team\n" + "".join(f"{text},\n" for text in WORDS), "`team` is empty in 40 of 40 rows"),
    ],
)
def test_a_file_that_makes_no_sense_leaves_no_recipe(tiny, content, cause):
    Path("rows.csv").write_text(content)
    assert cause in refusal("init", "rows.csv", "--model", tiny())
    assert not Path("rows.yaml").exists()


def test_nothing_is_replaced(tiny):
    file = table(ticket=WORDS, team=TEAMS)
    for name in ("rows.yaml", ".ft-schema.json"):
        Path(name).write_text("mine")
    assert "already exists" in refusal("init", file, "--model", tiny())
    command("init", file, "--model", tiny(), "--out", "other.yaml")
    assert Path("rows.yaml").read_text() == Path(".ft-schema.json").read_text() == "mine"


def test_the_recipe_and_its_data_can_be_moved_together(tiny):
    Path("project").mkdir()
    write_csv("project/rows.csv", ("ticket", "team"), TICKETS)
    command("init", "project/rows.csv", "--model", tiny(), "--out", "project/recipes/a.yaml")
    shutil.copytree("project", "copy")
    assert load_recipe("copy/recipes/a.yaml").data.train[0].path == str(Path("copy/rows.csv").absolute())


def test_without_data_it_brings_a_sample_or_takes_the_only_table(tiny):
    command("init", "--model", tiny())
    assert load_recipe("sample.yaml").data.columns == {"prompt": "review", "completion": "sentiment"}
    assert "the only table" in command("init", "--model", tiny(), "--out", "again.yaml").stderr
    table(ticket=WORDS, team=TEAMS)
    assert "2 data files" in refusal("init")


def test_offline_the_recipe_is_written_and_said_to_be_untried():
    assert "not tried" in command("init", table(ticket=WORDS, team=TEAMS), "--model", "nobody/nothing").stderr
    assert load_recipe("rows.yaml").model.name == "nobody/nothing"


def test_a_larger_card_gets_a_larger_model():
    card = Hardware("cuda", "card", 0, 0, fast_bf16=True)
    names = [fitting_model(replace(card, free_memory=size * 10**9)) for size in (1, 4, 15, 23, 80)]
    assert [name.split("-")[1] for name in names] == ["135M", "0.8B", "2B", "4B", "9B"]
    assert "135M" in fitting_model(replace(card, device="cpu", free_memory=10**12))


@pytest.mark.parametrize(
    ("template", "reasoning", "expected"),
    [
        ("qwen3_5_think", None, {"enable_thinking": False}),
        ("qwen3_5_think", "Hm.", {"enable_thinking": True}),
        ("qwen3_5_nothink", "Hm.", {"enable_thinking": True}),
        ("qwen3_5_nothink", None, {}),
    ],
)
def test_reasoning_is_switched_to_suit_the_rows(template, reasoning, expected, tmp_path):
    model = save_tiny_model(tmp_path / "model", tokenizer=tokenizer_for(template))
    chats = [[*chat[:-1], chat[-1] | {"reasoning": reasoning}] for chat in CHATS]
    notes = command("init", write_chats(chats=chats), "--model", model, "--out", "recipe.yaml").stderr
    assert (load_recipe("recipe.yaml").model.template_args, "prompt" in notes) == (expected, False)


@pytest.mark.parametrize(("method", "optimizer"), [("sft", "polora"), ("dpo", "adamw")])
def test_a_run_without_a_rate_gets_the_one_that_is_written(tiny, method, optimizer):
    data = method_blocks(method).get("data", {"train": write_chats()})["train"]
    command("init", data, "--model", tiny(), "--out", "recipe.yaml")
    written = load_recipe("recipe.yaml").train
    job = prepare(load_recipe("recipe.yaml", ["train.learning_rate=null"]), lambda event: None)
    assert (written.optimizer, written.learning_rate) == (optimizer, job.recipe.train.learning_rate)


def test_the_rules_at_the_sizes_that_the_manual_names():
    assert [rules.batch_size(METHODS["sft"], *data) for data in ((10_000, 30), (10_000, 300), (100, 30))] == [16, 8, 8]
    assert [rules.batch_size(METHODS["sft"], 9500, 50, labels) for labels in (4, 77)] == [11, 32]
    assert [rules.epochs(9500, 16, labels) for labels in (0, 4, 77)] == [1, 1, 2]
    assert [rules.held_out_share(rows, 50, "cpu") for rows in (2, 100, 10_000, 10**6)] == [None, 0.1, 0.05, 0.0005]


@given(st.text(min_size=1), st.text(), st.floats(1e-12, 1))
def test_any_text_in_a_value_or_a_comment_stays_text(text, comment, number):
    sheet = Sheet()
    sheet.put("model", "a/b", comment)
    sheet.put("data.train", "c/d")
    sheet.put("data.system", text, comment)
    sheet.put("data.columns", {"prompt": text})
    sheet.put("train.learning_rate", number)
    Path("any.yaml").write_text(sheet.text([comment]), encoding="utf-8")
    for recipe in (load_recipe("any.yaml"), load_recipe(sheet.values())):
        assert (recipe.data.system, recipe.data.columns, recipe.train.learning_rate) == (text, {"prompt": text}, number)


@pytest.fixture(scope="module")
def validator():
    jsonschema, schema = pytest.importorskip("jsonschema"), json.loads(command("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_schema_accepts_each_example_in_its_short_and_its_long_form(validator, path):
    validator.validate(yaml.safe_load(path.read_text().replace("e-", ".0e-")))  # as YAML 1.2 reads 1e-3
    validator.validate(yaml.safe_load(dump_recipe(load_recipe(path))))


@pytest.mark.parametrize(
    ("more", "is_valid"),
    [
        ({"data": ["a/b", {"path": "c/d", "weight": 2}]}, True),
        ({"data": {"train": {"path": "a/b"}, "eval": "c/d"}}, True),
        ({"lora": {"targets": "q_proj"}, "train": None}, True),
        ({"lora": True}, True),
        ({"method": "grpo", "grpo": {"rewards": "length"}}, True),
        ({"lora": {"alhpa": 8}}, False),
        ({"train": {"learning_rate": "fast"}}, False),
        ({"data": [{"weight": 2}]}, False),
        ({"model": None}, False),
    ],
)
def test_the_schema_agrees_with_ft(validator, more, is_valid):
    values = {"model": "a/b", "data": "c/d", **more}
    assert validator.is_valid(values) == is_valid
    with nullcontext() if is_valid else pytest.raises(ft.UserError):
        load_recipe(values)


def test_every_key_has_hover_text(validator):
    blocks = validator.schema, *validator.schema["$defs"].values()
    assert [key for block in blocks for key, shape in block["properties"].items() if "description" not in shape] == []


@pytest.mark.parametrize(
    ("columns", "options", "method", "is_on_policy"),
    [
        ({"prompt": WORDS, "chosen": TEAMS, "rejected": WORDS}, ["--method", "reward"], "reward", False),
        ({"ticket": WORDS, "team": TEAMS}, ["--teacher", "wide"], "distill", False),
        ({"prompt": WORDS}, ["--method", "distill", "--teacher", "wide"], "distill", True),
    ],
)
def test_a_reward_model_and_distillation(init, tiny, columns, options, method, is_on_policy):
    recipe = init(table(**columns), *(tiny(x) if x == "wide" else x for x in options))
    assert (recipe.method, recipe.distill.on_policy) == (method, is_on_policy)
    command("check", "recipe.yaml")


@pytest.mark.parametrize(
    ("own", "answer", "learned"),
    [
        ({}, None, "prediction"),
        ({}, "prediction.team", "prediction.team"),
        ({}, "prediction.team,prediction.about", ["prediction.team", "prediction.about"]),
        ({"checked": TEAMS}, "checked", "checked"),
        ({"label": TEAMS}, None, "label"),
    ],
)
def test_what_predict_and_audit_added_is_never_the_prompt_nor_an_answer_by_chance(init, own, answer, learned):
    fields = {"prediction.about": WORDS, "prediction.team": TEAMS, "confidence.team": [0.5, 0.9] * 20}
    answers = [json.dumps({"about": about, "team": team}) for about, team in zip(WORDS, TEAMS, strict=True)]
    audited = {"suspicion": [0.1, 0.2] * 20, "suggested": answers}
    rows = table(text=WORDS, prediction=answers, confidence=[0.5] * 40, **fields, **audited, **own)
    recipe = init(rows, *(["--answer", answer] if answer else []))
    assert recipe.data.columns == {"prompt": "text", "completion": learned}
