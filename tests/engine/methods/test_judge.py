import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ft import UserError
from ft.engine.data.pictures.picture import data_url
from ft.engine.methods.rewards import judge
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.methods.user_code import UserCode
from ft.recipes.load import load_recipe
from ft.tools.tiny import save_tiny_model
from tests.pictures import draw, noise, save_vision_model
from tests.support import Run, write_chats, write_jsonl


@pytest.fixture
def mock(monkeypatch):
    """A judge that answers with what `mock.answer` gives for a case: a verdict, or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append((self.path, self.headers["Authorization"], body))
            content = body["messages"][1]["content"]
            answer = server.answer(json.loads(content if isinstance(content, str) else content[-1]["text"]))
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

        def log_message(self, *unused):
            pass

    monkeypatch.setattr(judge, "_FIRST_PAUSE", 0.001)
    monkeypatch.setenv("JUDGE_KEY", "open-sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.args = {"url": url, "model": "wise", "rubric": "Be {brief}.", "api_key_env": "JUDGE_KEY"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def rewards_for(args, *others):
    grpo = {"rewards": [{"name": "judge", "args": args}, *others]}
    return UserCode.of(
        load_recipe({"model": "a/b", "data": write_chats(), "method": "grpo", "grpo": grpo}), print
    ).rewards


def rollouts(*texts):
    return [Rollout("rows.csv:2", "Why?", {"Answer": "So."}, text, [1]) for text in texts]


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        *(("Score: 7", 0.7), ("It has 3 faults.\n**Score:** 2.5", 0.25), ('{"score": 0}', 0.0), (" 10.\n", 1.0)),
        *(
            ("Score: 9? No. Final score: 4/5", 0.8),
            ("<think>Score: 1</think>8 out of 10", 0.8),
            ("My rating is 6", 0.6),
        ),
        *(("Score: 11", None), ("Score: -1", None), ("", None), ("It lists 3 reasons.", None), ("Score: 0/0", None)),
    ],
)
def test_verdicts(verdict, score):
    assert judge.read_verdict(verdict) == score


def test_failures_are_retried_and_counted_and_never_become_zero(mock):
    script = {"fine": ["Score: 8"], "flaky": [500, 429, "Hm.", "Score: 3"], "hopeless": ["Hm.", 500, "?", "?", "?"]}
    mock.answer = lambda case: script[case["response"]].pop(0)
    rewards = rewards_for(mock.args | {"reference": "answer"}, "length")
    totals = rewards.total(rewards(rollouts("fine", "flaky", "hopeless", "fine"), {}))
    assert totals.tolist() == pytest.approx([0.76, 0.25, math.nan, 0.76], nan_ok=True)
    assert rewards.counts() == {"judge/failures": 2, "judge/rate_limits": 1, "judge/unreadable": 5, "judge/unscored": 1}
    path, key, body = mock.asked[0]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer open-sesame", "wise")
    assert "Be {brief}." in body["messages"][0]["content"]
    assert json.loads(body["messages"][1]["content"])["reference answer"] == "So."


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "refused the request"), (503, "answered no request, each tried 5")]
)
def test_a_judge_that_cannot_be_asked_says_so(mock, status, cause):
    mock.answer = lambda case: status
    with pytest.raises(UserError, match=cause):
        rewards_for(mock.args)(rollouts("a"), {})
    assert len(mock.asked) == (1 if status == 401 else 5)


@pytest.mark.parametrize(
    "change", [{"url": "file:///etc"}, {"api_key_env": "UNSET_NAME"}, {"rubric": ""}, {"scale": 5}]
)
def test_wrong_args_are_refused(mock, change):
    with pytest.raises(UserError, match="the `args` of `judge` are wrong"):
        rewards_for(mock.args | change)


def test_a_run_logs_the_counts_and_stores_the_variables_name_but_not_the_key(mock, tiny):
    mock.answer = lambda case: 429 if len(mock.asked) == 1 else f"Score: {sum(case['response'].encode()) % 10}"
    grpo = {
        "rewards": [{"name": "judge", "args": mock.args | {"concurrency": 1}}],
        "generations": 2,
        "max_new_tokens": 3,
    }
    run = Run(tiny(), method="grpo", grpo=grpo, data={"train": write_jsonl("rows.jsonl", [{"prompt": "Why?"}] * 2)})
    assert (run.steps[0]["judge/rate_limits"], run.steps[0]["judge/unscored"]) == (1, 0)
    assert run.steps[0]["grad_norm"] > 0
    assert load_recipe(run.folder / "recipe.yaml").grpo.rewards[0].args["api_key_env"] == "JUDGE_KEY"
    assert not any(b"open-sesame" in file.read_bytes() for file in run.folder.rglob("*") if file.is_file())


def test_ft_serve_can_be_the_judge(monkeypatch):
    from tests.tools.test_serve import serving

    case = {"prompt": "Why?", "completion": "Because."}
    rows = write_jsonl("verdicts.jsonl", [{"prompt": json.dumps(case), "completion": "7"}] * 2)
    settings = {"max_steps": 30, "learning_rate": 0.02}
    run = Run(
        save_tiny_model(Path("base").absolute(), max_position_embeddings=4096),
        data={"train": rows, "system": "Judge. " * 30},
        train=settings,
        lora=False,
    )
    monkeypatch.setenv("JUDGE_KEY", "key")
    with serving({"wise": run}) as server:
        args = {"url": f"http://127.0.0.1:{server.port}/v1", "model": "wise", "rubric": "Brief."}
        rewards = rewards_for(args | {"api_key_env": "JUDGE_KEY"})
        assert rewards(rollouts("Because.", "So."), {}).tolist() == [[0.7], [0.7]]


def test_a_judge_is_shown_the_prompts_pictures_unless_the_recipe_says_no(mock):
    def shown(**settings):
        mock.asked.clear()
        grpo = {"rewards": [{"name": "judge", "args": mock.args}], "generations": 2, "max_new_tokens": 2, **settings}
        Run(base, method="grpo", grpo=grpo, data=data, train={"max_steps": 1}, engine={"kernels": "off"})
        return [body["messages"][1]["content"] for *_, body in mock.asked]

    mock.answer = lambda case: "Score: 5"
    base = save_vision_model()
    data = {"train": write_jsonl("rows.jsonl", [{"images": [draw(1), draw(2)], "prompt": "Which?"}])}
    *pictures, text = shown()[0]
    assert [part["image_url"]["url"] for part in pictures] == [data_url(noise(seed), "png") for seed in (1, 2)]
    assert json.loads(text["text"])["prompt"] == "Which?"
    assert {type(content) for content in shown(show_media=False)} == {str}
