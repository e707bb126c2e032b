import inspect
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration

import ft
from ft.engine.methods.grpo import group_advantages
from ft.tools.tiny import save_tiny_model
from tests.engine.methods.peers import SAME_TRAINING, trl_history
from tests.support import TOKENIZER, Run, plain_model, recipe_for, save_adapter, write_jsonl

PROMPTS = [{"prompt": f"Say something about {index}:", "topic": index} for index in range(6)]


def first_token(completion_ids, **columns):
    return [None if tokens[0] % 7 == 0 else tokens[0] % 5 for tokens in completion_ids]


class Watched:
    """A reward that remembers what it was given."""

    def __init__(self, reward=first_token):
        self.reward, self.calls = reward, []

    def __call__(self, **given):
        self.calls.append(given)
        return self.reward(**given)

    @property
    def completions(self):
        return [call["completion_ids"] for call in self.calls]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Stops on many tokens, so that completions differ in length. Its own sampling settings must not be used."""
    folder = save_tiny_model(tmp_path_factory.mktemp("grpo"))
    settings = {"eos_token_id": [257, *range(0, 256, 12)], "do_sample": True, "temperature": 0.9, "top_k": 5}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def blocks_for(rewards, rows=PROMPTS, data=None, grpo=None, train=None, **blocks):
    data = {"train": write_jsonl("prompts.jsonl", rows), "chat": False, **(data or {})}
    grpo = {"rewards": rewards, "generations": 4, "max_new_tokens": 10, **(grpo or {})}
    return {"method": "grpo", "data": data, "grpo": grpo, "train": {"batch_size": 2, **(train or {})}, **blocks}


def train(base, *arguments, **options):
    return Run(base, **blocks_for(*arguments, **options))


def assert_equal_steps(run, history):
    assert len(run.steps) == len(history)
    for line, (loss, norm) in zip(run.steps, history, strict=True):
        tolerance = 1e-4 if line["step"] == 1 else 1e-3
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss, norm), rel=tolerance, abs=1e-6)
        assert norm > 0


def replayed_in_trl(base, adapter, completions, log_probs=None, **settings):
    """TRL's steps on the same completions."""
    remaining = iter(completions)

    def rollout(prompts, trainer):
        own = next(remaining)
        sampled = log_probs and [[log_probs] * len(tokens) for tokens in own]
        return {"prompt_ids": TOKENIZER(prompts)["input_ids"], "completion_ids": own, "logprobs": sampled}

    own = {
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 10,
        "shuffle_dataset": False,
    }
    config = GRPOConfig(**SAME_TRAINING, **own, max_steps=3, **settings)
    logs = trl_history(
        GRPOTrainer, config, plain_model(base, adapter), PROMPTS, reward_funcs=first_token, rollout_func=rollout
    )
    return [(log["loss"], log["grad_norm"]) for log in logs], logs


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(
    ("grpo", "trl"),
    [
        ({}, {}),
        ({"beta": 0.5, "temperature": 0.5}, {}),
        ({}, {"mask_truncated_completions": True, "scale_rewards": "batch"}),
        ({"beta": 0.2}, {"loss_type": "grpo", "scale_rewards": "none"}),
        ({}, {"loss_type": "dr_grpo"}),
    ],
    ids=str,
)
def test_it_equals_trl_on_the_same_completions(base, grpo, trl):
    adapter, reward = save_adapter(base), Watched()
    run = train(base, [reward], grpo=grpo, trl=trl, lora={"start_from": adapter}, engine={"micro_batch_tokens": 40})
    history, logs = replayed_in_trl(base, adapter, reward.completions, **grpo, **trl)
    assert_equal_steps(run, history)
    names = {
        "reward": "reward",
        "cut_off_share": "completions/clipped_ratio",
        "completion_tokens": "completions/mean_length",
    }
    names |= {} if "mask_truncated_completions" in trl else {"entropy": "entropy"}
    for ours, theirs in names.items():
        assert [line[ours] for line in run.steps] == pytest.approx([log[theirs] for log in logs], rel=1e-3)
    assert 0 < np.mean([line["cut_off_share"] for line in run.steps]) < 1


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_no_engine_key_changes_a_step(base, top_p):
    engines = [
        {},
        {"packing": "packed", "micro_batch_tokens": 1, "recompute": 1},
        {"packing": "padded", "kernels": "off"},
    ]
    rewards = [Watched() for _ in engines]
    blocks = {"grpo": {"top_p": top_p, "beta": 0.1}, "lora": {"start_from": save_adapter(base)}}
    first, *others = (
        train(base, [reward], engine=engine, **blocks) for reward, engine in zip(rewards, engines, strict=True)
    )
    assert [run.plan["sampler"] for run in (first, *others)] == ["ft", "ft", "generate"]
    for run, reward in zip(others, rewards[1:], strict=True):
        assert reward.completions == rewards[0].completions
        assert_equal_steps(run, [(line["loss"], line["grad_norm"]) for line in first.steps])
    assert first.steps[0]["computed_tokens"] < first.steps[0]["tokens"] / 2


def test_a_model_that_our_sampler_cannot_serve_uses_generate_and_the_plan_says_so(tiny, monkeypatch):
    run = train(tiny("bloom"), [first_token], lora=False, train={"max_steps": 1})
    assert (run.plan["sampler"], run.steps[0]["grad_norm"] > 0) == ("generate", True)
    monkeypatch.setattr("ft.engine.generation.cache.attend", lambda query, *others: query.roll(1, dims=1))
    monkeypatch.setattr("ft.engine.generation.cache.pick", lambda function, kernels: function)
    assert "differs from the training pass" in train(tiny(), [first_token]).record["plan"]["sampler"]["reason"]


def test_advantages():
    rewards = np.array([[1, np.nan, 0, 1], [0.1, 0.1, 0.1, np.nan], [np.nan] * 4])
    spread = np.std([1, 0, 1], ddof=1) + 1e-4
    assert group_advantages(rewards, "group")[0] * spread == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])
    assert not group_advantages(rewards, "group")[1:].any()


def test_equal_rewards_cost_no_pass_but_the_optimizer_still_steps(base):
    adapter = save_adapter(base)
    run = train(
        base, [lambda completions: [0.1] * len(completions)], lora={"start_from": adapter}, train={"weight_decay": 10.0}
    )
    assert {
        (line["computed_tokens"], line["loss"], line["grad_norm"], line["idle_group_share"]) for line in run.steps
    } == {(0, 0, 0, 1)}
    before, after = (
        next(w for n, w in plain_model(base, path).named_parameters() if "lora_A" in n) for path in (adapter, run.model)
    )
    torch.testing.assert_close(after, before * (1 - 3e-3 * 10) ** 3)


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_reward_gets_the_row_as_the_file_had_it(base, as_messages):
    prompts = [[{"role": "user", "content": row["prompt"]}] if as_messages else row["prompt"] for row in PROMPTS[:2]]
    rows = [{"question": prompts[0], "answer": "007"}, {"question": prompts[1], "answer": [1.5], "note": "x"}]
    reward = Watched(lambda completions, **_: [len(completion) for completion in completions])
    train(base, [reward], rows, {"chat": True, "system": "Hi"})
    (given,) = reward.calls
    assert given["prompts"] == given["question"] == [prompts[0]] * 4 + [prompts[1]] * 4
    assert (given["answer"][3:5], given["note"][3:5]) == (["007", [1.5]], [None, "x"])
    assert given["trainer_state"].max_steps == 1
    texts = [TOKENIZER.decode(tokens[:-1], skip_special_tokens=True) for tokens in given["completion_ids"]]
    found = [each[0]["content"] if as_messages else each for each in given["completions"]]
    assert all(own[: len(text) - 1] == text[:-1] for own, text in zip(found, texts, strict=True) if text)


def test_weights_args_metrics_samples_and_evaluation(base):
    Path("helper.py").write_text("FACTOR = 2")
    Path("own.py").write_text(
        "from helper import FACTOR\n"
        "async def topical(topic, offset, log_metric):\n"
        "    log_metric('calls', 1)\n"
        "    return [FACTOR * each + offset for each in topic]\n"
    )
    rewards = [{"name": "own.py:topical", "weight": 0.5, "args": {"offset": 3}}, {"name": "length", "weight": -1}]
    run = train(base, rewards, data={"eval": "prompts.jsonl"})
    first = run.steps[0]
    assert (first["rewards/topical"], first["custom/calls"]) == (4, 1)
    assert first["reward"] == pytest.approx(2 - first["rewards/length"])
    assert first["rewards/length_std"] > 0
    assert [line["eval_rewards/topical"] for line in run.evaluations] == [8, 8]
    samples = [json.loads(line) for line in (run.folder / "samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [1, 1, 2, 2, 3, 3]
    assert samples[0]["reward"] >= samples[1]["reward"]
    assert ft.run(run.folder / "recipe.yaml", overwrite=True) == run.summary


def test_grpo_needs_a_reward_and_room_to_answer(base):
    with pytest.raises(ft.UserError, match="at least one reward"):
        train(base, [])
    with pytest.raises(ft.UserError, match=r"the prompt has 22 tokens, more than the limit of 12"):
        ft.run(recipe_for(base, **blocks_for(["length"], grpo={"max_new_tokens": 500})))
    with pytest.raises(ft.UserError, match="CUDA GPU"):
        train(base, ["length"], engine={"cuda_graphs": True, "device": "cpu"})


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize("mode", ["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"])
def test_vllm_mode_goes_through_trl_and_equals_it(base, mode, monkeypatch):
    completions = [[[1 + step + 3 * row + at for at in range(1 + row % 3)] for row in range(8)] for step in range(3)]
    events = []

    class FakeVllm:
        return_sampling_mask = False
        vllm_client = SimpleNamespace(get_server_info=lambda: {"model_config": {"logprobs_mode": "raw_logprobs"}})

        def __init__(self, **settings):
            inspect.signature(VLLMGeneration).bind(**settings)
            self.remaining = iter(completions)
            events.append((settings["temperature"], settings["max_completion_length"]))

        def sync_weights(self):
            events.append("sync")

        def generate(self, prompts, **unused):
            own = next(self.remaining)
            return prompts, own, [[[-6.0]] * len(tokens) for tokens in own], None, None

    with pytest.raises(ft.UserError, match="vLLM, which is not installed"):
        train(base, [first_token], trl={"use_vllm": True})
    for module in ("trl.trainer.grpo_trainer", "trl.generation.vllm_generation"):
        monkeypatch.setattr(f"{module}.VLLMGeneration", FakeVllm)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=ModuleSpec("vllm", None)))
    adapter, trl = (
        save_adapter(base),
        {"use_vllm": True, "vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.5},
    )
    run = train(base, [first_token], trl=trl | {"vllm_mode": "server"}, lora={"start_from": adapter})
    assert (run.plan["sampler"], events) == ("vllm", [(1.0, 10), "sync", "sync", "sync"])
    assert_equal_steps(run, replayed_in_trl(base, adapter, completions, -6.0, **trl)[0])
    if mode == "token_mask":
        with pytest.raises(ft.UserError, match="--logprobs-mode processed_logprobs"):
            train(base, [first_token], grpo={"temperature": 0.7}, trl=trl | {"vllm_mode": "server"})
