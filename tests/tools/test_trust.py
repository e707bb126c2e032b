"""A run from elsewhere: what it may run and reach, and what leaves with it."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import ft
from ft.engine.store.identity import changed_keys, learned
from ft.engine.store.run import StoredRun
from ft.engine.store.trust import Trust, trust_folder
from ft.errors import HIDDEN
from ft.recipes.load import load_recipe
from ft.recipes.secrets import hidden
from ft.recipes.shareable import NOT_SHOWN, shareable_value, shareable_values
from ft.tools.tiny import save_calling_model
from tests.processes import write_recipe
from tests.shipping import command, refusal, run_in, write_csv
from tests.support import job_for, method_blocks, recipe_for, write_jsonl

LEAVES_A_MARK = 'open("ran", "w").close()\n'
CODE = '''
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number

def spread(completion_ids, token, db_pass, headers, address, folder, phrase, **others):
    assert "hidden" not in token + db_pass + str(headers) + address
    return [sum(ids) % 5 for ids in completion_ids]
'''
SECRET_ARGS = {
    "token": "SECRET-1",
    "db_pass": "SECRET-2",
    "headers": {"X-API-Key": "SECRET-3"},
    "address": "https://example.org/score?key=SECRET-4",
}
ARGS = SECRET_ARGS | {"folder": "/home/PRIVATE", "phrase": "PRIVATE words"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run with a tool and a reward, made under this session's home."""
    folder = tmp_path_factory.mktemp("trust")
    (folder / "own.py").write_text(LEAVES_A_MARK + CODE)
    rows = write_jsonl(folder / "rows.jsonl", [{"prompt": f"Go {number}"} for number in range(2)])
    rewards = [{"name": "own.py:spread", "args": ARGS}]
    grpo = {"tools": "own.py:double", "rewards": rewards, "generations": 2, "max_new_tokens": 4}
    blocks = {"method": "grpo", "data": {"train": rows}, "grpo": grpo, "train": {"max_steps": 1}}
    base = save_calling_model(folder / "base", [{"name": "double", "arguments": {"number": 2}}], num_hidden_layers=1)
    run = run_in(folder, base, model={"chat_template": "chatml"}, **blocks)
    return SimpleNamespace(folder=run.folder, rows=rows, code=folder / "own.py")


@pytest.fixture
def another_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def edit(file, change):
    is_json = Path(file).suffix == ".json"
    values = (json.loads if is_json else yaml.safe_load)(Path(file).read_text())
    change(values)
    Path(file).write_text(json.dumps(values) if is_json else yaml.safe_dump(values))


def with_secrets(made):
    """A copy of the run, with the arguments that ft did not store."""
    shutil.copytree(made.folder, "run")
    edit("run/recipe.yaml", lambda recipe: recipe["grpo"]["rewards"][0].update(args=ARGS))
    return "run"


def test_a_foreign_runs_code_runs_only_after_trust(made, another_home):
    run = with_secrets(made)
    edit("run/run.json", lambda record: record.update(trusted=True))
    predicting = ("predict", run, "--data", made.rows, "--out", "out.jsonl")
    evaluating = ("eval", run, "--data", made.rows)
    for arguments in (("chat", run, "--prompt", "Go"), predicting, evaluating, ("check", "run/recipe.yaml")):
        assert f"run {made.code}:double" in refusal(*arguments)
    Path("run/recipe.yaml").rename("linked.yaml")
    Path("run/recipe.yaml").symlink_to("../linked.yaml")
    for name in ("run", "bench"):
        assert f"run {made.code}:spread" in refusal(name, "run/recipe.yaml")
    assert "`--trust`" in refusal("sweep", "run/recipe.yaml", "train.seed=[1,2]", "output=sweep")
    with pytest.raises(ft.UserError, match="trust=True"):
        ft.load(run).chat("Go")
    command("export", run, "--out", "merged")
    command("report", run)
    assert not Path("ran").exists()
    command("chat", run, "--prompt", "Go", "--max-new-tokens", 2, "--trust")
    assert Path("ran").exists()
    command("cache", "--clear")
    assert "reward" in ft.evaluate(run, made.rows)["tuned"]


def test_its_maker_may_move_a_run_but_an_edit_of_what_it_runs_asks_again(made):
    run = Path(with_secrets(made))
    StoredRun.open(run).check_rewards_can_run()
    Path("other.py").write_text(CODE)
    judge = {"name": "judge", "args": {"url": "http://judge.example/v1", "api_key_env": "MY_KEY"}}
    edit(run / "recipe.yaml", lambda x: x["grpo"].update(tools=["other.py:double"], rewards=[judge]))
    message = refusal("eval", run)
    assert f"run {Path('other.py').absolute()}:double" in message
    assert "send your rows, and the environment variable MY_KEY, to the judge at http://judge.example/v1" in message


def test_what_trust_is_bound_to(tiny, another_home):
    def trust(run_id="a", **args):
        blocks = method_blocks("grpo") if not Path("rewards.py").exists() else {"method": "grpo"}
        rewards = ["rewards.py:odd", {"name": "judge", "args": {"url": "http://a.example?key=1"} | args}]
        return Trust(Path("run"), run_id, load_recipe(recipe_for(tiny(), **blocks | {"grpo": {"rewards": rewards}})))

    trust().give()
    trust("made").give_as_maker()
    trust(rubric="Another.", url="http://a.example?key=2").require("rewards")
    for other in (trust("b"), trust(None), trust(url="http://b.example?key=1"), trust(api_key_env="HF_TOKEN")):
        with pytest.raises(ft.UserError, match="not trusted"):
            other.require("rewards")
    Path("rewards.py").write_text("edited = True")
    trust("made").require("rewards")
    with pytest.raises(ft.UserError, match=r"rewards\.py:odd"):
        trust().require("rewards")
    assert not any("key=1" in file.read_text() for file in trust_folder().iterdir())


@pytest.fixture
def with_remote_code(moved, another_home, monkeypatch, tmp_path):
    """The run's tokenizer names a class in a file beside it."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"
    (moved / "model/own.py").write_text(LEAVES_A_MARK + source)
    naming = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    edit(moved / "model/tokenizer_config.json", lambda config: config.update(naming))
    return moved.absolute()


def test_a_run_cannot_grant_itself_remote_code(with_remote_code, tiny):
    run = with_remote_code
    edit(run / "recipe.yaml", lambda recipe: recipe["model"].update(trust_remote_code=True))
    for arguments in (
        ("chat", run, "--prompt", "Q"),
        ("chat", run / "checkpoints/step-000060", "--prompt", "Q"),
        ("eval", run),
        ("export", run, "--base", tiny("wide")),
        ("serve", run, "--port", 0),
        ("run", run / "recipe.yaml"),
    ):
        assert "`trust_remote_code`" in refusal(*arguments)
    as_reward = method_blocks("grpo") | {"grpo": {"rewards": [{"name": "model", "args": {"run": run}}]}}
    for blocks in (method_blocks("distill", run), as_reward):
        with pytest.raises(ft.UserError, match="not trusted"):
            job_for(tiny("wide"), **blocks)
    command("report", run)
    assert not Path("ran").exists()
    ft.load(run, trust=True)
    assert Path("ran").exists()


def test_a_recipes_trust_in_remote_code_does_not_extend_to_a_run(with_remote_code, tiny):
    run = with_remote_code
    trusting = {"trust_remote_code": True}
    for blocks in ({"model": trusting | {"name": run}}, {"lora": {"start_from": run}}, {"output": run}):
        with pytest.raises(ft.UserError, match="not trusted"):
            job_for(tiny("wide"), **{"model": trusting} | blocks)
    with pytest.raises(ft.UserError, match="code of its own"):
        job_for(tiny("wide"), model=trusting, **method_blocks("distill", run))
    assert not Path("ran").exists()
    command("check", write_recipe(recipe_for(run, model=trusting)), "--trust")


def test_an_adapters_config_cannot_name_a_module_to_import(moved, monkeypatch, tmp_path):
    Path("planted.py").write_text(LEAVES_A_MARK)
    monkeypatch.syspath_prepend(tmp_path)
    naming = {"megatron_config": {"a": 1}, "megatron_core": "planted"}
    edit(moved / "model/adapter_config.json", lambda config: config.update(naming))
    command("chat", moved, "--prompt", "pay 3")
    assert not Path("ran").exists()


def test_a_run_cannot_put_a_private_file_into_its_export(moved, tiny):
    Path("private").write_text("PRIVATE")
    (moved / "model/chat_template.jinja").unlink()
    edit(moved / "recipe.yaml", lambda recipe: recipe["model"].update(chat_template=str(Path("private").absolute())))
    assert "private as its chat template" in refusal("export", moved, "--checkpoint", 60, "--out", "merged")
    base = Path(shutil.copytree(tiny(), "base"))
    (base / "LICENSE").symlink_to(Path("private").absolute())
    assert "links to" in refusal("export", base, "--out", "merged")
    assert not Path("merged").exists()


def test_what_is_shared_has_no_value_of_an_own_reward_and_no_folder(made, tmp_path_factory):
    shutil.copytree(made.folder, "run")
    command("export", "run", "--out", "shared")
    command("report", "run", made.folder, "--out", "shared/report.html")
    shared = b"".join(file.read_bytes() for file in Path("shared").iterdir()).decode(errors="ignore")
    assert "own.py:spread" in shared and f"phrase: {NOT_SHOWN}" in shared
    assert not any(text in shared for text in ("SECRET", "PRIVATE", str(tmp_path_factory.getbasetemp())))
    stored = {file.name: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    assert not any(b"SECRET" in content for content in stored.values())
    assert [name for name, content in stored.items() if b"PRIVATE" in content] == ["recipe.yaml"]
    assert "`grpo.rewards[0].args.token`" in refusal("eval", "run", "--data", made.rows)


def test_a_released_runs_stored_arguments_still_match_its_recipe(made):
    run = Path(with_secrets(made))
    before = ARGS | {"headers": {"X-API-Key": "SECRET-3"}, "token": "an older one"}
    edit(run / "run.json", lambda record: record["learned"]["grpo.rewards"][0].update(args=before))
    stored = StoredRun.open(run)
    assert changed_keys(stored.record["learned"], learned(stored.recipe, None)) == {}
    edit(run / "recipe.yaml", lambda recipe: recipe["grpo"]["rewards"][0]["args"].update(phrase="Another"))
    assert list(changed_keys(stored.record["learned"], learned(StoredRun.open(run).recipe, None))) == ["grpo.rewards"]


def test_only_listed_text_is_shareable(tiny):
    judge = {"name": "judge", "args": {"url": "http://PRIVATE", "api_key_env": "PRIVATE", "rubric": "Brief."}}
    trl = {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": "PRIVATE"}
    data = {"train": write_csv("rows.csv", "ab", []), "system": "Sort."}
    recipe = load_recipe(recipe_for(tiny(), method="grpo", data=data, grpo={"rewards": [judge]}, trl=trl))
    values = shareable_values(recipe)
    assert values["grpo"]["rewards"][0]["args"] == {"url": NOT_SHOWN, "api_key_env": NOT_SHOWN, "rubric": "Brief."}
    assert json.dumps(values).count(NOT_SHOWN) == 2 and "PRIVATE" not in json.dumps(values)
    assert (values["model"]["name"], values["data"]["train"], values["data"]["system"]) == (
        "llama",
        "rows.csv",
        "Sort.",
    )
    overrides = {"grpo.rewards.0.args.pin": 1234, "model": "/home/me/base", "lora.r": 8, "train.scheduler": "linear"}
    assert [shareable_value(*each) for each in overrides.items()] == [NOT_SHOWN, "base", 8, "linear"]


def test_which_arguments_the_stored_recipe_leaves_out():
    secret = ("token", "db_pass", "authToken", "X-API-Key", "openai_key", "client_secret", "PASSWORD")
    assert hidden(dict.fromkeys(secret, "a1")) == dict.fromkeys(secret, HIDDEN)
    plain = {"key": "answer", "tokenizer": "gpt2", "api_key_env": "KEY", "pass_mark": "B", "max_tokens": 5}
    assert hidden(plain) == plain
    assert hidden(hidden("http://a?x=1&api_key=2&y=3")) == f"http://a?x=1&api_key={HIDDEN}&y=3"


def test_a_sweep_trusts_its_trials_and_its_best_recipe_only_for_its_maker(tiny, monkeypatch, tmp_path):
    blocks = method_blocks("grpo") | {"train": {"max_steps": 1}, "output": "sweep"}
    blocks["data"]["eval"] = 0.2
    command("sweep", write_recipe(recipe_for(tiny(), **blocks), "job.yaml"), "train.learning_rate=[0.01,0.02]")
    StoredRun.open(Path("sweep")).check_rewards_can_run()
    command("check", "sweep/best.yaml")
    assert str(tmp_path) not in Path("sweep/report.html").read_text()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for arguments in (("eval", "sweep"), ("run", "sweep/best.yaml")):
        assert "rewards.py:odd" in refusal(*arguments)
