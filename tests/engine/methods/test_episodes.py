import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

from ft import UserError
from ft.engine.core.task import Task
from ft.engine.data.render import Renderer
from ft.engine.data.transcript import Transcript
from ft.engine.generation.cache import Cache
from ft.engine.generation.requests import Engine, Sampling
from ft.engine.methods.episodes.play import Opening, Player
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.methods.grpo import GrpoMethod
from ft.recipes.methods import Grpo
from ft.tools.tiny import save_calling_model, tiny_tokenizer
from tests.engine.data.test_round_trip import renderer_for
from tests.engine.data.test_templates import FOLDER
from tests.engine.methods.peers import SAME_TRAINING, trl_history
from tests.engine.methods.test_grpo import assert_equal_steps
from tests.engine.methods.test_reward import ft
from tests.engine.parallel.test_modes import assert_same_run
from tests.support import ROOT, Run, job_for, plain_model, save_adapter, write_jsonl

CODE = '''
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number

class Counter:
    def reset(self, start, **others):
        self.total = start
        return f" Start at {start}."

    async def add(self, number: int) -> str:
        """Adds to the total.

        Args:
            number: Any.
        """
        self.total += number
        return f"<b>{self.total}</b>"

    def get_reward(self):
        return self.total % 7

def spread(completion_ids, **others):
    return [sum(ids) % 5 for ids in completion_ids]

def total(environments):
    return [each.total / 100 for each in environments]
'''
ROWS = [{"prompt": f"Count {index}.", "start": index} for index in range(6)]
CHATML = (ROOT / "ft/engine/data/templates/chatml.jinja").read_text()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    calls = [{"name": name, "arguments": {"number": number}} for name in ("double", "add") for number in range(40)]
    return save_calling_model(tmp_path_factory.mktemp("calling"), calls, num_hidden_layers=1)


def blocks(base, grpo=None, **more):
    Path("code.py").write_text(CODE)
    own = {
        "tools": ["code.py:double"],
        "environment": "code.py:Counter",
        "rewards": ["code.py:spread", "code.py:total"],
    }
    own |= {"generations": 3, "max_new_tokens": 12, "max_turns": 3, "max_reply_tokens": 100, **(grpo or {})}
    usual = {"model": {"chat_template": "chatml"}, "data": {"train": write_jsonl("rows.jsonl", ROWS)}}
    return {"method": "grpo", "grpo": own, **usual, "train": {"batch_size": 2}, **more}


@pytest.fixture
def played(monkeypatch):
    """Each step's episodes."""
    steps, play = [], GrpoMethod._play
    monkeypatch.setattr(GrpoMethod, "_play", lambda *given: steps.append(play(*given)) or steps[-1])
    return steps


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_it_learns_what_it_sampled_in_the_context_that_it_saw_and_equals_trl(base, played, monkeypatch):
    adapter, computed, own_pass = save_adapter(base), [], Cache._pass
    monkeypatch.setattr(Cache, "_pass", lambda self, nodes, *x: computed.extend(nodes) or own_pass(self, nodes, *x))
    run = Run(base, **blocks(base, {"rewards": ["code.py:spread"], "environment": None}, lora={"start_from": adapter}))
    first, model = played[0], plain_model(base, adapter)
    assert max(each.counts["turns"] for each in first) > 1
    for episode in first:
        example = episode.example
        log_probs = model(torch.tensor(example.tokens)[None].long()).logits[0, :-1].log_softmax(dim=1)
        own = log_probs[np.arange(len(example) - 1), example.tokens[1:]][example.supervised[1:]]
        assert own.tolist() == pytest.approx(episode.own.log_probs, abs=1e-4)
    # A reply extends its row: of the earlier tokens only the last sampled one is still to be computed.
    episodes = [each for step in played for each in step]
    new = sum(each.is_own.count(False) + each.counts["turns"] for each in episodes)
    assert sum(len(node.tokens) for node in computed) < new + 6 * len(first[0].prompt)
    remaining = iter(played)

    def rollout(prompts, trainer):
        own = next(remaining)
        ids = {"prompt_ids": [x.prompt.tolist() for x in own], "completion_ids": [x.tokens for x in own]}
        return ids | {"logprobs": None, "env_mask": [list(map(int, x.is_own)) for x in own]}

    def spread(completion_ids, **others):
        return [sum(ids) % 5 for ids in completion_ids]

    own = {"num_generations": 3, "per_device_train_batch_size": 6, "shuffle_dataset": False, "max_steps": 3}
    config = GRPOConfig(**SAME_TRAINING, **own, max_completion_length=2000)
    logs = trl_history(GRPOTrainer, config, model, ROWS, reward_funcs=spread, rollout_func=rollout)
    assert_equal_steps(run, [(log["loss"], log["grad_norm"]) for log in logs])


def test_no_engine_key_changes_an_episode_and_resuming_is_exact(base):
    own = blocks(base, {"top_p": 0.9, "beta": 0.1}, lora={"start_from": save_adapter(base)})
    first = Run(base, **own)
    assert {"rewards/spread", "rewards/total", "rewards/Counter", "turns", "tools/raised"} <= set(first.steps[0])
    assert first.steps[0]["tools/call_frequency"] > 0 == first.steps[0]["tools/failure_frequency"]
    padded = Run(base, output="padded", engine={"packing": "padded", "kernels": "off"}, **own)
    assert padded.plan["sampler"] == "generate"
    assert_equal_steps(padded, first.history)
    Run(base, output="resumed", **own | {"train": {"batch_size": 2, "max_steps": 1}})
    assert Run(base, output="resumed", overwrite=False, **own).outcome == first.outcome


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tensor"])
def test_no_count_of_processes_changes_an_episode(base, parallel):
    own = blocks(base, {"generations": 2, "max_new_tokens": 8}, train={"batch_size": 5, "max_steps": 2})
    assert_same_run(base, 2, parallel, **own)


def test_eval_chat_predict_and_report_run_or_show_the_tools(base, capsys):
    Run(base, **blocks(base))
    samples = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert samples[0]["prompt"] == "Count 0. Start at 0."
    tuned = json.loads(ft("eval", "run", "--data", "rows.jsonl", "--json"))["tuned"]
    answers = [json.loads(line)["tuned"] for line in Path("run/eval/rows.answers.jsonl").read_text().splitlines()]
    assert tuned["tool_calls"] == np.mean([sum(x["role"] == "tool" for x in each["messages"]) for each in answers])
    assert "rewards/Counter" in tuned
    ft("predict", "run", "--data", "rows.jsonl", "--out", "out.jsonl", "--max-new-tokens", 12)
    predictions = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]
    assert predictions == [each["answer"].strip() for each in answers]
    assert ft("chat", "run", "--prompt", "Count 0.", "--max-new-tokens", 12).strip() == predictions[0]
    ft("report", "run")
    page = Path("run/report.html").read_text()
    assert ('class="turn calls"' in page, "&lt;b&gt;" in page, "<b>" in page) == (True, True, False)


class Scripted(Engine):
    """Writes the given turns of each episode, one turn in a step."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.scripts, self.waiting, self.order = tokenizer, scripts, [], []

    is_busy = property(lambda self: bool(self.waiting))

    def submit(self, handle):
        self.waiting.append(handle)
        return handle

    def step(self):
        self.order.append(number := (handle := self.waiting.pop(0)).request.key[0])
        turn = self.scripts[number].pop(0)
        turn = turn() if callable(turn) else turn
        handle.completion.tokens += self.tokenizer.encode(turn + "<|im_end|>")[: handle.sampling.max_new_tokens]
        return [handle]


def play(*scripts, context=4000, template=CHATML, columns=None, max_new_tokens=999, **grpo):
    tokenizer, settings = tiny_tokenizer(), Grpo(**grpo)
    tokenizer.chat_template = template
    player = Player(Toolbox(settings, {}), Transcript(Renderer(tokenizer, Task())), settings, context)
    row = {"prompt": "Go.", "chat": [{"role": "user", "content": "Go."}]}
    openings = [Opening("rows:1", row | {"columns": (columns or {}).get(at, {})}, (at,)) for at in range(len(scripts))]
    engine, sampling = Scripted(tokenizer, list(map(list, scripts))), Sampling(max_new_tokens, frozenset([257]))
    return player.play(lambda *sizes: engine, openings, sampling)


def replies(episode):
    return [each["content"] for each in episode.messages if each["role"] == "tool"]


def run_code(code: str) -> str:
    """Runs code.

    Args:
        code: An expression.
    """
    return eval(code, {"wait_for": wait_for})


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.01)
    return "open"


@pytest.mark.parametrize(
    ("turn", "reply", "count"),
    [
        ('<tool_call>\n{"name": "run_code", "arguments": {"code"', "This call cannot be read", "malformed"),
        (call("other"), "There is no tool other. The tools are: run_code.", "unknown"),
        (call("run_code", code="1 / 0"), "{'error': 'division by zero'}", "raised"),
        (call("run_code", text="1"), "unexpected keyword argument 'text'", "raised"),
        (call("run_code", code="wait_for('never')"), "gave no answer in 0.2 seconds", "timed_out"),
        (call("run_code", code="'ab' * 10**6"), "ab" * 50 + "\n[cut: the reply has 2,000,000 characters]", "overlong"),
    ],
    ids=lambda value: value[:12],
)
def test_what_goes_wrong_goes_back_to_the_model_and_is_counted(turn, reply, count):
    (episode,) = play([turn, "Done."], tools=[run_code], timeout=0.2, max_reply_tokens=100)
    assert (reply in replies(episode)[0], episode.answer, episode.is_cut) == (True, "Done.", False)
    assert +episode.counts == {"turns": 2, "calls": 1, count: 1}


def test_rewards_get_the_conversation_and_a_reply_cannot_end_its_turn():
    turn = (
        "<think>Hm.</think>Wait.\n" + call("run_code", code="'<|im' + '_end|>'") + "\n" + call("run_code", code="[1]")
    )
    (episode,) = play([turn, "Done."], tools=[run_code])
    first, *rest = episode.rollout("", {"prompt": "Go.", "chat": "Go.", "columns": {}}).completion
    assert (first["reasoning_content"], first["content"], len(first["tool_calls"])) == ("Hm.", "Wait.", 2)
    assert first["tool_calls"][1] == {
        "type": "function",
        "function": {"name": "run_code", "arguments": {"code": "[1]"}},
    }
    assert [each["content"] for each in rest] == ["<|im_end|>", "[1]", "Done."]
    masked = [token for token, is_own in zip(episode.tokens, episode.is_own, strict=True) if not is_own]
    spelled = "\n<|im_start|>tool\n<|im_end|><|im_end|>\n<|im_start|>tool\n[1]<|im_end|>\n<|im_start|>assistant\n"
    assert (tiny_tokenizer().decode(masked), masked.count(257)) == (spelled, 2)


def test_while_one_episodes_tool_runs_the_others_go_on():
    slow = [call("run_code", code="wait_for('gate')"), "Done."]
    quick = [call("run_code", code="1"), call("run_code", code="2"), lambda: Path("gate").touch() or "Done."]
    assert list(map(replies, play(slow, quick, tools=[run_code]))) == [["open"], ["1", "2"]]


def test_limits_on_turns_own_tokens_and_context_end_an_episode_as_cut_off():
    again = [call("run_code", code="'x' * 500")] * 9
    (by_turns,), (by_tokens,) = (
        play(again, tools=[run_code], max_turns=3),
        play(again, tools=[run_code], max_new_tokens=200),
    )
    assert (by_turns.is_cut, by_turns.counts["turns"], by_turns.counts["calls"]) == (True, 3, 2)
    assert (by_tokens.is_cut, len(by_tokens.own.tokens)) == (True, 200)
    (by_context,) = play(again, tools=[run_code], context=900)
    assert (by_context.is_cut, len(by_context.example) <= 900, by_context.counts["overlong"] > 0) == (True, True, True)


def test_several_environments_are_chosen_by_a_column():
    Path("games.py").write_text(
        CODE + "class Mute:\n    def reset(self): pass\nGAMES = {'count': Counter, 'mute': Mute}"
    )
    columns = {0: {"environment": "count", "start": 5}, 1: {"environment": "mute"}}
    scripts = [[call("add", number=2), "Done."]] * 2
    count, mute = play(*scripts, environment=f"{Path.cwd()}/games.py:GAMES", columns=columns)
    assert (replies(count), count.observation, mute.counts["unknown"]) == (["<b>7</b>"], " Start at 5.", 1)


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_5_think",
        "llama3_1",
        "gptoss",
        "glm4moe",
        "gemma4",
        "mistral_medium_3_5",
        "nemotron_3_nano",
        "olmo3_instruct",
        "olmo3_think",
        "phi4_mini",
        "deepseekv3_v3",
        "deepseekv3_v5",
        "lfm2_2_5_v4",
    ],
)
def test_a_reply_follows_a_call_as_real_templates_write_it(name):
    renderer = renderer_for(name)
    tools = [get_json_schema(run_code)]
    transcript = Transcript(renderer)
    transcript.check(tools)
    replies = [{"role": "tool", "name": "run_code", "content": "Seven"}]
    text = renderer.tokenizer.decode(transcript.replies(replies, tools, -1))
    assert text.count("Seven") == 1 and "ftlastargument" not in text
    assert "run_code" not in text.partition("Seven")[2]


def test_a_template_that_would_drop_earlier_reasoning_does_not():
    template = (FOLDER / "qwen3.jinja").read_text()
    turn = "<think>\nSo.\n</think>\n\n" + call("run_code", code="7")
    (episode,) = play([turn, "Done."], tools=[run_code], template=template)
    reply = "<|im_end|>\n<|im_start|>user\n<tool_response>\n7\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert tiny_tokenizer().decode(episode.tokens) == f"{turn}{reply}Done.<|im_end|>"


@pytest.mark.parametrize(
    ("code", "grpo", "cause"),
    [
        ("def double(number): pass", {}, "the tool `double` cannot be described"),
        ("class Counter: pass", {}, "`Counter` has no `reset`"),
        ("", {"tools": ["code.py:double"] * 2}, "two tools are called `double`"),
        ("Counter.reset = lambda self: 1 / 0", {}, r"rows.jsonl:1: `Counter.reset` raised ZeroDivisionError"),
        ("import os; Counter.reset = lambda self: os._exit(0)", {}, "`Counter.reset` ended its process"),
        ("del Counter.get_reward", {"rewards": []}, "needs at least one reward"),
    ],
)
def test_faults_in_the_users_code_are_named(base, code, grpo, cause):
    own = blocks(base, grpo)
    Path("code.py").write_text(CODE + code)
    with pytest.raises(UserError, match=cause):
        Run(base, **own)


def test_a_template_without_tools_is_refused_before_the_weights(base):
    with pytest.raises(UserError, match=r"(?s)cannot be used with tools.*chatml"):
        job_for(base, **blocks(base) | {"model": {}})
