"""Runs that a7e4229 made before experts were adapted and quantized by their kind. Never make these files again.

Both ran their `recipe.yaml` to the end as `finished`, and up to a Ctrl-C half way as `stopped`. On Qwen3-MoE,
`all-linear` took the router and 4 bits left the experts alone. On Qwen3.5 the adapter has the text model's names.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel

import ft
from tests.checkpoints import tensors_of
from tests.shipping import asking, command, evaluation, plain_answer
from tests.support import ROOT, TOKENIZER, Stored, chat_tokens, plain_loss, plain_model


@pytest.fixture(params=["qwen3-moe", "qwen3.5"])
def name(request, isolated):
    if request.param == "qwen3-moe":
        pytest.importorskip("bitsandbytes")
    shutil.copytree(ROOT / "tests" / "fixtures" / "layout-1" / request.param, ".", dirs_exist_ok=True)
    for stored in Path().glob("*/recipe.yaml"):  # as if it had been trained here
        stored.write_text(stored.read_text().replace(f"/srv/example/{request.param}", str(Path.cwd())))
    return request.param


def as_trained(name):
    model = plain_model("base")
    for layer in model.model.modules() if name == "qwen3-moe" else ():
        if isinstance(layer, torch.nn.Linear):
            from bitsandbytes.functional import dequantize_4bit, quantize_4bit

            packed = quantize_4bit(layer.weight.data, compress_statistics=True, quant_type="nf4")
            layer.weight.data = dequantize_4bit(*packed)
    return PeftModel.from_pretrained(model, "finished/model")


def test_it_resumes_as_it_was_started_and_is_new_only_when_overwritten(name):
    with pytest.warns(UserWarning):
        assert ft.run("recipe.yaml").status == "finished"
    Stored("stopped").assert_equals(Stored("finished").history)
    torch.testing.assert_close(tensors_of("stopped/model"), tensors_of("finished/model"), rtol=0, atol=1e-3)
    assert not Stored("stopped").record["model"]["layout"]["quantizes_experts"]
    ft.run("recipe.yaml", overwrite=True)
    assert tensors_of("stopped/model").keys() != tensors_of("finished/model").keys()


def test_it_exports_chats_and_is_evaluated_as_it_was_trained(name):
    command("export", "finished", "--out", "out", "--dtype", "float32")
    ids = torch.arange(20)[None]
    logits = (model(ids).logits[..., : len(TOKENIZER)] for model in (plain_model("out"), as_trained(name)))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert tensors_of("out").keys() == tensors_of("base").keys()
    answer = command("chat", "finished", "--prompt", "Hi", "--max-new-tokens", 4).stdout
    assert answer.strip() == plain_answer("out", asking("Hi", None), limit=4).strip() != ""
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    chats = [[*asking(row["prompt"], None), {"role": "assistant", "content": row["completion"]}] for row in rows]
    loss = evaluation("finished", "--data", "rows.jsonl", "--max-new-tokens", 1)["tuned"]["loss"]
    assert loss == pytest.approx(plain_loss(as_trained(name), list(map(chat_tokens, chats))).item(), rel=1e-4)
