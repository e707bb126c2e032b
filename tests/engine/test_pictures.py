"""Training on pictures equals plain transformers, one row at a time."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ft import UserError
from ft.engine.core.events import Stepped
from ft.engine.data.pack import micro_batches
from ft.engine.generation.requests import Request, Sampling
from ft.engine.generation.sampler import CachedSampler
from ft.engine.model.families.gemma3 import Gemma3
from ft.engine.model.load import load_model
from ft.engine.model.vision.features import Features
from ft.engine.plan.verify import Comparison
from tests.engine.parallel.test_modes import assert_same_run
from tests.pictures import (
    FAMILIES,
    UNKNOWN,
    Plain,
    draw,
    picture_rows,
    save_vision_model,
    started_adapter,
    write_pictures,
)
from tests.support import DEVICE, ROOT, Run, job_for, needs_c, write_jsonl

KNOWN = [kind for kind in FAMILIES if kind != UNKNOWN]


@pytest.fixture
def towers(monkeypatch):
    """The pictures that have gone through the tower in a flat row."""
    seen, own = [], Features._pixels
    monkeypatch.setattr(Features, "_pixels", lambda self, entry: seen.append(entry.attachment.name) or own(self, entry))
    return seen


@pytest.mark.parametrize(
    ("kind", "vision"),
    [
        *((kind, "frozen" if at % 2 else "projector") for at, kind in enumerate(FAMILIES)),
        *((kind, "all") for kind in ("idefics3", "qwen2_5_vl", "gemma4")),
        *((kind, "projector") for kind in ("qwen2_5_vl", "gemma3", "mistral3")),
    ],
)
def test_three_steps_equal_plain_transformers(kind, vision):
    adapter = started_adapter(base := save_vision_model(kind), vision)
    run = Run(base, data={"train": write_pictures()}, lora={"start_from": adapter}, train={"vision": vision})
    run.assert_equals(Plain(base, adapter).training(picture_rows()))
    trained = " ".join(load_file(run.model / "adapter_model.safetensors"))
    assert any(part in trained for part in ("connector", "merger", "projector", "embed_vision")) == (vision != "frozen")
    if kind == UNKNOWN:
        assert (run.plan["packing"], "pictures of this class" in run.record["plan"]["packing"]["reason"]) == (
            "padded",
            True,
        )
    else:
        assert (run.plan["packing"], run.plan["share_prefixes"]) == ("padding_free", True)
        assert run.plan["kernels"] != "off"
        assert "own head" not in run.record["plan"]["kernels"]["reason"]
        assert "differs" not in str(run.record["plan"])


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("qwen3_vl", {"packing": "padded"}),
        ("gemma3", {"packing": "packed", "recompute": "all", "micro_batch_tokens": 64}),
        pytest.param("qwen2_5_vl", {"kernels": "c", "attention": "c"}, marks=needs_c),
    ],
)
def test_every_weight_on_other_routes(kind, engine):
    base = save_vision_model(kind)
    run = Run(base, data={"train": write_pictures()}, lora=False, train={"vision": "all"}, engine=engine)
    run.assert_equals((plain := Plain(base)).training(picture_rows()))
    row = picture_rows()[0]
    assert Plain(run.model).log_probs(row, "a").tolist() == pytest.approx(plain.log_probs(row, "a").tolist(), abs=0.05)


@pytest.mark.parametrize(
    ("kind", "vision", "lora"),
    [
        ("idefics3", "projector", {}),
        ("qwen3_vl", "all", {}),
        ("gemma3", "all", False),
        ("gemma4", "projector", {}),
        ("mistral3", "frozen", {}),
    ],
)
def test_bfloat16_keeps_the_fast_path(kind, vision, lora):
    own = {"data": {"train": write_pictures()}, "lora": lora, "train": {"vision": vision, "max_steps": 1}}
    wide, narrow = (Run(save_vision_model(kind), model={"dtype": dtype}, **own) for dtype in ("float32", "bfloat16"))
    assert (narrow.plan["packing"], narrow.plan["kernels"]) == (wide.plan["packing"], wide.plan["kernels"])
    narrow.assert_equals(wide.history, first=0.1)


def test_equal_pictures_are_shared_and_unequal_ones_never():
    copy = draw(1, name="elsewhere/copy.png")
    rows = [
        {"image": x, "prompt": "What is it?", "completion": str(at)} for at, x in enumerate([draw(1), copy, draw(2)])
    ]
    job = job_for(save_vision_model(), data={"train": write_jsonl("rows.jsonl", rows)})
    (batch,) = micro_batches(next(iter(job.schedule)), job.provisional_plan.route)
    first, same, other = (set(at[x.tokens < 0]) for x, at in zip(batch.examples, batch.places, strict=True))
    assert first == same
    assert len(other) == len(first) > 0 == len(first & other)


@pytest.mark.parametrize("vision", ["frozen", "projector"])
def test_a_frozen_tower_sees_each_picture_once_and_resuming_is_exact(vision, towers, monkeypatch):
    monkeypatch.setattr("ft.engine.model.vision.cache.RECENT_FEATURE_BYTES", 0)
    base, data = save_vision_model("qwen3_vl"), {"train": write_pictures()}
    whole = Run(base, data=data, train={"vision": vision, "epochs": 2})
    assert sorted(name for name in towers if name.endswith(".png")) == ["1.png", "2.png", "3.png"]
    monkeypatch.setenv("FT_FEATURE_CACHE", "0")
    Run(base, data=data, train={"vision": vision, "max_steps": 2}, output="resumed")
    resumed = Run(base, overwrite=False, data=data, train={"vision": vision, "epochs": 2}, output="resumed")
    assert resumed.outcome == whole.outcome
    assert towers.count("1.png") > 3


def test_a_changed_picture_stops_a_run_and_its_resuming():
    base, data = save_vision_model(), {"train": write_pictures()}
    Run(base, data=data, train={"max_steps": 1})
    draw(9, name="1.png")
    with pytest.raises(UserError, match="data"):
        Run(base, overwrite=False, data=data)
    with pytest.raises(UserError, match=r"3\.png: this file has changed"):
        Run(base, data=data, train={"batch_size": 2}, on=lambda x: isinstance(x, Stepped) and draw(8, name="3.png"))


def test_the_comparison_notices_a_fault_that_only_pictures_show(monkeypatch):
    job = job_for(save_vision_model("gemma3"), data={"train": write_pictures()})
    monkeypatch.setattr(Gemma3, "sees_both_ways", lambda *_: False)
    plan = job.planner.verified(Comparison(load_model(job.base, DEVICE, "float32"), None))
    assert plan.route.packing == "padded"


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_preferences(method, towers):
    adapter = started_adapter(base := save_vision_model("qwen2_5_vl"), "projector")
    rows = [
        x | {"chosen": x.pop("completion"), "rejected": "No.", "label": at % 3 > 0}
        for at, x in enumerate(picture_rows())
    ]
    columns = {"prompt": "prompt", **({"chosen": "chosen"} if method == "dpo" else {"completion": "chosen"})}
    plain, reference = Plain(base, adapter), Plain(base, adapter)

    def ratio(row, answer):
        return plain.log_probs(row, answer).sum() - reference.log_probs(row, answer).sum().detach()

    def dpo(step):
        return -sum(torch.nn.functional.logsigmoid(0.1 * (ratio(x, x["chosen"]) - ratio(x, "No."))) for x in step) / 4

    def kto(step):
        kl = max(0, sum(ratio(x, step[at - 1]["chosen"]).item() for at, x in enumerate(step)) / 4)
        return sum(((-0.1 if x["label"] else 0.1) * (ratio(x, x["chosen"]) - kl)).sigmoid() for x in step) / 4

    data = {"train": write_jsonl("judged.jsonl", rows), "columns": columns}
    run = Run(base, method=method, data=data, lora={"start_from": adapter})
    run.assert_equals(plain.training(rows, dpo if method == "dpo" else kto))
    assert towers.count("1.png") == 1


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_the_engine_answers_as_generate_does(kind, monkeypatch):
    monkeypatch.setattr("ft.engine.generation.cache._LEAST_PASS_TOKENS", 9)  # so that a pass would end inside a picture
    base, rows = save_vision_model(kind), [picture_rows()[at] for at in (0, 1, 2, 3, 8)]
    data = write_jsonl("asked.jsonl", [{"images": x["images"], "prompt": x["prompt"]} for x in rows])
    job = job_for(base, method="grpo", data={"train": data}, lora=False, engine={"micro_batch_tokens": 9})
    model, plain = load_model(job.base, DEVICE, "float32", trains=False), Plain(base)
    with model.using(job.provisional_plan.route):
        requests = [Request(sides[0][0].tokens, 1, (0,)) for sides in job.corpus.train]
        answers = CachedSampler(model, Sampling(4, frozenset(), 0.0), 3)(requests)
    for row, answer in zip(rows, answers, strict=True):
        expected = plain.greedy(row, 4)
        assert answer.tokens[: len(expected)] == expected


def test_grpo_is_the_same_in_the_engine_and_through_generate(towers):
    Path("rewards.py").write_text(
        "def odd(completion_ids, images, **_):\n    return [sum(x) % 7 for x in completion_ids]\n"
    )
    grpo = {"rewards": ["rewards.py:odd"], "generations": 3, "max_new_tokens": 4, "beta": 0.1}
    own = {"method": "grpo", "grpo": grpo, "data": {"train": write_pictures()}}
    fast = Run(base := save_vision_model("qwen3_vl"), **own)
    assert (fast.plan["sampler"], towers.count("1.png")) == ("ft", 1)
    padded = Run(base, output="padded", engine={"packing": "padded"}, **own)
    assert padded.plan["sampler"] == "generate"
    assert [x["reward"] for x in padded.steps] == [x["reward"] for x in fast.steps]
    assert [x["grad_norm"] for x in padded.steps] == pytest.approx([x["grad_norm"] for x in fast.steps], rel=1e-3)
    assert '"pictures": ["data:image/jpeg' in (fast.folder / "samples.jsonl").read_text()


@pytest.mark.parametrize(
    ("parallel", "vision", "lora"),
    [
        ("ddp", "all", {}),
        ("fsdp", "all", False),
        ("fsdp", "projector", {}),
        ("tensor", "projector", {}),
        ("context", "all", {}),
    ],
)
def test_a_process_without_pictures_does_not_hang_the_others(parallel, vision, lora):
    rows = [picture_rows()[at] for at in (0, 3, 4, 5, 8, 1)]
    train = {"vision": vision, "batch_size": 2, "weight_decay": 0}
    data = {"train": write_jsonl("mixed.jsonl", rows)}
    assert_same_run(save_vision_model("qwen3_vl"), 2, parallel, data=data, lora=lora, train=train)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"train": {"vision": "all"}, "data": {}}, "train.vision: this would have no effect"),
        ({"model": {"max_image_pixels": 100}, "data": {}}, "model.max_image_pixels: this would have no effect"),
        ({"model": {"chat_template": str(ROOT / "ft/engine/data/templates/chatml.jinja")}}, "chat template"),
    ],
)
def test_what_cannot_work_is_refused(blocks, message):
    with pytest.raises(UserError, match=message):
        job_for(save_vision_model(), **{"data": {"train": write_pictures()}} | blocks)


def test_the_estimate_counts_a_trained_tower():
    base, data = save_vision_model(), {"train": write_pictures()}
    frozen, trained = (
        job_for(base, data=data, lora=False, train={"vision": x}).provisional_plan.memory for x in ("frozen", "all")
    )
    tower = sum(
        x.numel() for name, x in Plain(base).model.named_parameters() if "vision" in name or "connector" in name
    )
    assert trained.optimizer - frozen.optimizer == 12 * tower
