"""A short run's small update survives 16 bits, and the check notices where it does not."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

from ft.engine.generation.vllm import with_whole_updates
from ft.engine.model.load import load_model
from ft.engine.model.rounding import round_stochastically
from ft.engine.store.run import StoredRun
from ft.errors import RunError
from ft.tools.evaluate.evaluator import Evaluator
from ft.tools.export import shards, verify
from ft.tools.export.effect import Effect
from ft.tools.export.smallest import TypeChooser
from ft.tools.llama_cpp import LlamaCpp
from ft.tools.trained import Trained
from tests.shipping import command, evaluation, load_plainly, run_in
from tests.support import (
    TOKENIZER,
    Run,
    chat_tokens,
    example,
    job_for,
    method_blocks,
    plain_loss,
    save_adapter,
    write_jsonl,
)

PAIRS = [
    {"prompt": f"Is it {n}?", "chosen": f"Yes, it is {n}.", "rejected": "No, go away" + "!" * n} for n in range(16)
]


def preference(folder, rate):
    data = {"train": write_jsonl(Path(folder, "pairs.jsonl"), PAIRS), "eval": 0.5, "chat": True}
    return {"method": "dpo", "data": data, "train": {"max_steps": 4, "learning_rate": rate}}


@pytest.fixture(scope="module")
def narrow(tiny, tmp_path_factory):
    """A base that is stored in bfloat16."""
    folder = tmp_path_factory.mktemp("narrow")
    load_plainly(tiny("wide"), dtype=torch.bfloat16).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def short(narrow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    return run_in(folder, narrow, model={"dtype": "bfloat16"}, **preference(folder, 4e-5))


@torch.no_grad()
def margin(model):
    def log_prob(row, side):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        return -float(plain_loss(model, [chat_tokens(chat)])) * (len(row[side]) + 1)

    return sum(log_prob(row, "chosen") - log_prob(row, "rejected") for row in PAIRS[::2])


def kept(folder, base, tuned):
    before = margin(load_plainly(base))
    return (margin(load_plainly(folder)) - before) / (margin(load_plainly(tuned)) - before)


def said(*arguments):
    return " ".join(command(*arguments).output.split())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_takes_a_neighbour_and_keeps_the_mean(dtype):
    stored = torch.tensor([0.0, 1e-6, -0.013, 1.0, -2.0, 300.0]).to(dtype)
    assert torch.equal(round_stochastically(stored.float(), dtype, "a"), stored)
    for end in (-torch.inf, torch.inf):
        neighbours = torch.nextafter(stored[1:], torch.tensor(end, dtype=dtype))
        wanted = torch.lerp(stored[1:].float(), neighbours.float(), 0.125).repeat(20_000, 1)
        rounded = round_stochastically(wanted.T, dtype, "a").T
        assert ((rounded == stored[1:]) | (rounded == neighbours)).all()
        assert (rounded == neighbours).float().mean(dim=0).tolist() == pytest.approx([0.125] * 5, abs=0.015)
        assert torch.equal(rounded, round_stochastically(wanted.T, dtype, "a").T)
    assert round_stochastically(torch.tensor([-torch.inf]), dtype, "a").item() == -torch.inf


@pytest.mark.parametrize("seed", range(3))
def test_noise_widens_the_interval_and_only_a_loss_is_too_little(seed):
    random = np.random.RandomState(seed)
    before, change, noise = random.randn(3, 400)
    effect = Effect([example(random.randint(99, size=21)) for _ in range(20)], before, before + change)
    assert effect.kept_by(before + change / 3).share == pytest.approx(1 / 3)
    assert effect.kept_by(before + 0.8 * change + noise / 10).is_clearly_too_little
    noisy = effect.kept_by(before + change + noise / 2)
    assert 0.02 < noisy.margin < 0.1 and not noisy.is_clearly_too_little


def test_a_short_run_in_bfloat16_keeps_its_effect_and_exports_the_same_bytes(short, narrow):
    assert re.search(
        r"keeps (9\d|10\d)% \(.*\) of the adapter's effect on \d of the run's rows", said("export", short.folder)
    )
    assert kept("run-merged", narrow, short.model) == pytest.approx(1, abs=0.1)
    command("export", short.folder, "--out", "again")
    assert Path("again/model.safetensors").read_bytes() == Path("run-merged/model.safetensors").read_bytes()


def test_rounding_to_the_nearest_is_refused_and_shows_in_the_margin(short, monkeypatch):
    monkeypatch.setattr(shards, "round_stochastically", lambda weight, dtype, name: weight.to(dtype))
    monkeypatch.setattr(verify, "_MOST_DRAWS", 2)
    with pytest.raises(RunError, match=r"In bfloat16 the export keeps only [1-6]?\d%"):
        command("export", short.folder, "--out", "out")
    assert not Path("out").exists()
    command("export", short.folder, "--out", "out", "--no-check")
    summary = evaluation(shutil.copytree(short.folder, "run"), "--export", "out", "--max-new-tokens", 1)
    assert summary["export"]["margin"] < 0.9 * summary["tuned"]["margin"]


def test_float32_weights_say_that_they_must_be_loaded_so(short):
    assert "load this export in float32" in said("export", short.folder, "--dtype", "float32")


def test_every_weight_trained_in_float32_and_then_narrowed_without_its_data(narrow):
    run = Run(narrow, lora=False, **preference(".", 2e-6))
    Path("pairs.jsonl").unlink()
    assert "of the run's effect on general rows" in said("export", "run", "--dtype", "bfloat16")
    assert kept("run-merged", narrow, run.model) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dora", [False, True])
@torch.no_grad()
def test_vllm_gets_the_whole_update_and_a_layer_trained_whole_loads_unrounded(narrow, dora):
    adapter = save_adapter(narrow, lora_alpha=0.01, use_dora=dora, modules_to_save=["norm"])
    stored = PeftModel.from_pretrained(load_plainly(narrow), adapter)
    stored.base_model.model.model.norm.modules_to_save.default.weight.data.fill_(1.0001)
    stored.save_pretrained(adapter, save_embedding_layers=False)
    network = load_model(job_for(narrow, lora={"start_from": adapter}).base, "cpu", "bfloat16").network
    assert (network.model.norm.modules_to_save.default.weight == 1.0001).all()
    name = "model.layers.0.mlp.up_proj.weight"
    before = load_plainly(narrow).get_parameter(name)
    update = stored.merge_and_unload().get_parameter(name) - before
    sent = dict(with_whole_updates(network, [(name, before.bfloat16())]))[name]
    assert sent.dtype == torch.bfloat16
    assert float(((sent - before) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_auto_passes_over_a_type_that_loses_the_margin(tiny, method, monkeypatch):
    def exported(evaluator, export):
        return evaluator.run_on("base" if export.path.stem == "q2_k" else "tuned")

    blocks = method_blocks(method)
    Run(tiny(), method=method, data=blocks["data"] | {"eval": 0.4}, train={"learning_rate": 1e-4})
    monkeypatch.setattr(Evaluator, "run_on_export", exported)
    monkeypatch.setattr(LlamaCpp, "quantize", lambda tools, source, file: file.touch())
    trained = Trained.open(StoredRun.open(Path("run")), lambda event: None)
    kind, _, reason = TypeChooser(trained, LlamaCpp("auto", Path(), None), 0).choose(Path("f16.gguf"))
    assert kind == "q3_k_m" and "margin" in reason


def test_a_run_on_prompts_alone_is_checked_on_sampled_answers(tiny):
    Run(tiny(), **method_blocks("grpo"), train={"max_steps": 1})
    assert "100% (100 to 100) of the adapter's effect on 10 of the run's rows" in said("export", "run")
