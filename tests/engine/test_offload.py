"""`engine.offload` on a CPU: each level against plain PyTorch, on rows of several tiles."""

import errno
import os
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

import ft
from ft.engine.device import disk
from ft.engine.model import tiles
from ft.engine.model.base import decoder_layers
from ft.engine.model.load import load_model
from ft.errors import RunError, UserError
from ft.kernels.c import tree_attention
from ft.tools.tiny import save_tiny_model
from tests.pictures import save_vision_model, write_pictures
from tests.support import (
    DEVICE,
    Run,
    chat_tokens,
    job_for,
    method_blocks,
    needs_c,
    plain_model,
    plain_training,
    save_adapter,
    save_own_adapter,
    write_chats,
)

pytestmark = pytest.mark.usefixtures("small_tiles")
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU offloads to its host")


def test_an_adapter_with_all_offloaded_equals_plain_pytorch_and_is_evaluated_and_exported(tiny):
    base = tiny("deep")
    adapter = save_adapter(base)
    run = Run(base, lora={"start_from": adapter}, engine={"offload": "all"})
    run.assert_equals(plain_training(plain_model(base, adapter)))
    route = run.record["route"]
    assert route["tiled"] and route["joined"] and route["streams_weights"] and route["offloads_activations"]
    assert run.record["memory"]["offloaded_bytes"] > 0
    data = write_chats("other.jsonl", [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "x" * 40}]])
    streamed = ft.evaluate(run.folder, data=data)
    ft.export(run.folder, format="merged", out="merged")
    assert streamed["tuned"]["loss"] == pytest.approx(ft.evaluate("merged", data=data)["tuned"]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("gemma3", {}),  # its layers are not fused whole
        ("qwen3_5_moe", {"model": {"quantize": "4bit"}}),  # experts, and the gated delta rule
        ("deepseek_v3", {"engine": {"packing": "padded"}}),
        ("qwen3_moe", {"train": {"router_loss": 0.1}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_layer_gives_the_same_when_all_is_offloaded(tiny, family, blocks):
    blocks = {"lora": {"start_from": save_own_adapter(tiny(family))}, **blocks}
    blocks["train"] = {"max_steps": 1, **blocks.get("train", {})}
    expected = Run(tiny(family), **blocks).history
    run = Run(tiny(family), **blocks | {"engine": {"offload": "all", **blocks.get("engine", {})}})
    run.assert_equals(expected)
    assert run.record["route"]["tiled"] == ("router_loss" not in blocks["train"])


def test_pictures_with_a_trained_tower_give_the_same():
    base = save_vision_model("qwen3_vl")
    blocks = {"data": {"train": write_pictures()}, "train": {"max_steps": 2, "vision": "all"}}
    expected = Run(base, **blocks).history
    Run(base, **blocks, engine={"offload": "all"}).assert_equals(expected)


@needs_c
def test_a_reward_model_keeps_attentions_output_and_computes_it_once(tiny, monkeypatch):
    blocks = {**method_blocks("reward"), "train": {"max_steps": 2}, "engine": {"attention": "c"}}
    expected = Run(tiny(), **blocks).history
    calls = Counter()
    run_kernel = tree_attention._run
    monkeypatch.setattr("ft.engine.plan.memory._ATTENTION_SHARE", 0)
    monkeypatch.setattr(
        tree_attention, "_run", lambda tensors, *x: calls.update([len(tensors)]) or run_kernel(tensors, *x)
    )
    blocks["engine"]["offload"] = "all"
    Run(tiny(), **blocks).assert_equals(expected)
    assert calls[4] == calls[8] > 0  # as many forward passes as backward ones


def test_tiles_are_recomputed_with_the_dropout_of_their_forward_pass():
    weight = torch.randn(6, 6, requires_grad=True)

    def dropped(x):
        return [torch.nn.functional.dropout(x, 0.5) @ weight]

    layer = tiles.TiledLayer(
        dropped, lambda x: dropped(x[0].cumsum(0))[0], lambda x, y: dropped(x * y), 4, True, True, None, False
    )
    x, gradients = torch.randn(10, 6, requires_grad=True), []
    for forward in (layer, layer.forward):
        torch.manual_seed(0)
        x.grad = weight.grad = None
        forward(x).square().sum().backward()
        gradients.append((x.grad, weight.grad))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("lora", [{}, False], ids=["adapter", "optimizer"])
def test_an_offloaded_run_resumes_exactly(tiny, monkeypatch, lora):
    monkeypatch.setattr("ft.engine.train.offloaded_adamw._PIECE", 1000)
    blocks = {"lora": lora, "engine": {"offload": "all"}, "train": {"save_every": 1, "keep_checkpoints": 3}}
    whole = Run(tiny("deep"), **blocks)
    outcome = whole.outcome
    if lora is False:
        whole.assert_equals(plain_training(plain_model(tiny("deep"))))
        assert whole.record["route"]["offloads_optimizer"]

    def interrupt(event):
        if getattr(event, "step", None) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Run(tiny("deep"), on=interrupt, **blocks)
    assert Run(tiny("deep"), overwrite=False, **blocks).outcome == outcome


def test_a_tree_is_computed_once_although_it_is_larger_than_a_micro_batch(tiny):
    system = {"role": "system", "content": "Sort these tickets. " * 5}
    chats = [[system, {"role": "user", "content": x * 9}, {"role": "assistant", "content": x}] for x in "abcd"]
    blocks = {"data": {"train": write_chats("long.jsonl", chats)}, "lora": False}
    whole = Run(tiny(), **blocks).steps[0]["computed_tokens"]
    run = Run(tiny(), **blocks, engine={"offload": "activations", "micro_batch_tokens": 64})
    run.assert_equals(plain_training(plain_model(tiny()), list(map(chat_tokens, chats))))
    assert run.steps[0]["computed_tokens"] == whole < run.steps[0]["tokens"] / 2


@on_a_cpu
def test_only_one_layer_is_resident_and_no_file_has_a_name(tmp_path):
    base = save_tiny_model(tmp_path / "base", num_hidden_layers=6, hidden_size=128, intermediate_size=512)
    model = load_model(job_for(base).base, "cpu", "bfloat16", streams=True)
    layers = decoder_layers(model.network)
    resident = []
    for layer in layers:
        layer.register_forward_hook(lambda *unused: resident.append(_resident_from_disk()))
    model.network(torch.arange(9)[None])
    stored = sum(x.nbytes for x in layers[0].parameters() if not x.requires_grad and x.ndim > 1)
    assert 0.9 * stored < min(resident) <= max(resident) < 1.2 * stored
    assert not [path for path in Path(os.environ["FT_CACHE_DIR"]).glob("*") if path.is_file()]


def _resident_from_disk():
    mappings = psutil.Process().memory_maps(grouped=False)
    return sum(each.rss for each in mappings if each.path.startswith(f"{disk.offload_folder()}/#"))


@on_a_cpu
def test_a_folder_in_memory_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_file_systems", lambda: {Path("/"): "ext4", tmp_path: "tmpfs"})
    assert disk.offload_folder() == Path("/var/tmp")
    monkeypatch.setattr(disk, "_file_systems", lambda: {Path("/"): "tmpfs"})
    assert disk.free_disk() == 0


@on_a_cpu
@pytest.mark.parametrize("level", ["weights", "activations"])
def test_a_full_disk_is_one_clear_error(tiny, monkeypatch, level):
    def full(**unused):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk, "TemporaryFile", full)
    with pytest.raises((RunError, UserError), match=rf"(?s)Could not offload.*{os.strerror(errno.ENOSPC)}"):
        Run(tiny("biased"), engine={"offload": level}, lora={"r": 3})


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        ({"lora": {"dora": True}, "engine": {"offload": "weights"}}, "`lora.dora`"),
        ({"lora": False, "train": {"optimizer": "sgd"}, "engine": {"offload": "all"}}, "adamw"),
        ({"engine": {"offload": "activations", "recompute": "none"}}, "every layer recomputed"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_before_loading(tiny, blocks, words):
    with pytest.raises(UserError, match=rf"engine\.offload.*{words}"):
        job_for(tiny(), **blocks)
