"""Offloading on the stand-in: the same steps as the CPU's, no race between streams, and an estimate near the count."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from ft.engine.data.pack import micro_batches
from ft.engine.device import pinned
from ft.engine.device.stash import HostStash
from ft.engine.model.base import decoder_layers
from ft.engine.model.load import load_model, load_weights
from ft.engine.model.score import score
from ft.engine.model.streaming import upload_unstreamed
from ft.engine.parallel.frozen import GatheredLayers
from ft.errors import RunError
from ft.tools.tiny import save_tiny_model
from tests.checkpoints import to_fp4
from tests.gpu import streams
from tests.gpu.memory import Allocated
from tests.gpu.stand_in import CardRun, stand_in
from tests.support import Run, job_for, method_blocks, save_own_adapter, write_jsonl

pytestmark = pytest.mark.usefixtures("small_tiles")
FLOAT32 = {"dtype": "float32"}


@pytest.mark.parametrize(
    ("method", "family", "level", "blocks"),
    [
        ("dpo", "deep", "all", {"model": {"quantize": "4bit"}}),
        ("grpo", "qwen3", "weights", {}),
        ("distill", "gemma3", "all", {"model": {"quantize": "8bit"}}),
        ("kto", "llama", "all", {"lora": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_offloaded_run_equals_the_cpus(tiny, method, family, level, blocks):
    blocks = {**method_blocks(method, tiny("llama")), "train": {"max_steps": 2, "batch_size": 2}, **blocks}
    blocks["model"] = FLOAT32 | blocks.get("model", {})
    if "lora" not in blocks:
        blocks["lora"] = {"start_from": save_own_adapter(tiny(family))}
    run = CardRun(tiny(family), **blocks, engine={"offload": level})
    run.assert_equals(Run(tiny(family), **blocks).history)
    route = run.record["route"]
    assert (route["kernels"], route["attention"], route["joined"]) == ("triton", "triton", True)
    assert route["tiled"] == (level == "all")
    run.assert_waits_once()


def test_a_published_checkpoint_streams_packed(tmp_path):
    base = save_tiny_model(tmp_path / "base", num_hidden_layers=3, hidden_size=64, intermediate_size=64, head_dim=16)
    to_fp4(base, "modelopt")
    blocks = {"model": FLOAT32, "train": {"max_steps": 1}}
    expected = Run(base, **blocks).history
    CardRun(base, **blocks, engine={"offload": "weights"}).assert_equals(expected)
    Run(base, **blocks, engine={"offload": "weights"}).assert_equals(expected)


def _stream_layers(base):
    model = load_model(base, "cuda", "float32", streams=True)
    model.stream.prefetches = True
    model.network(torch.arange(5, device="cuda")[None])


def _gather_layers(base):
    """As the only process of a mesh, whose all-gather ends when the work before it on its stream has."""

    def all_gather(whole, own, group, async_op):
        done = torch.cuda.current_stream().record_event()
        return SimpleNamespace(wait=lambda: torch.cuda.current_stream().wait_event(done))

    network, mesh = load_weights(base, "cpu", torch.float32), Mock(get_local_rank=lambda: 0, size=lambda: 1)
    layers = decoder_layers(network.requires_grad_(False))
    GatheredLayers(layers, mesh, torch.device("cuda"), {}, offloads=True).prefetches = True
    upload_unstreamed(network, layers, "cuda")
    with patch("torch.distributed.all_gather_into_tensor", all_gather):
        network(torch.arange(5, device="cuda")[None])


def _stash_and_take(base):
    stash = HostStash(torch.device("cuda"))
    takes = [stash.put([torch.ones(4, device="cuda")]) for _ in range(3)]
    assert sum(take()[0] for take in reversed(takes)).tolist() == [3] * 4


@pytest.mark.parametrize(
    ("skipped", "work", "words"),
    [
        ("wait_event", _stream_layers, "read before its event"),
        ("wait_stream", _stream_layers, "refilled while it is in use"),
        ("wait_event", _gather_layers, "read before its event"),
        ("wait_stream", _gather_layers, "refilled while it is in use"),
        ("wait_event", _stash_and_take, "read before its event"),
        ("wait_stream", _stash_and_take, "copied before it has been written"),
    ],
)
def test_a_missing_wait_fails(tiny, monkeypatch, skipped, work, words):
    base = job_for(tiny("deep")).base
    wait_event = streams.Stream.wait_event
    monkeypatch.setattr(streams.Stream, "wait_stream", lambda self, other: wait_event(self, other.record_event()))
    with stand_in():
        work(base)
    monkeypatch.setattr(streams.Stream, skipped, lambda *unused: None)
    with pytest.raises(RuntimeError, match=words), stand_in():
        work(base)


def test_memory_is_pinned_for_as_long_as_any_view_of_it_lives():
    with stand_in() as gpu:
        view = pinned.pinned_bytes(100)[10:]
        assert list(gpu.pinned.values()) == [100]
        del view
        assert not gpu.pinned


def test_a_full_host_is_one_clear_error(monkeypatch):
    monkeypatch.setattr(pinned, "host_memory", lambda: (10**10, 10**6))
    with stand_in(), pytest.raises(RunError, match=r"Could not offload another .* to the host: it has 1 MB free"):
        HostStash(torch.device("cuda")).put([torch.zeros(4, device="cuda")])


@pytest.mark.parametrize(
    ("kind", "tokens", "level", "quantize", "is_tiled"),
    [
        ("llama", 1024, "activations", "4bit", True),
        ("qwen3", 512, "none", None, True),
        ("qwen3", 384, "weights", "4bit", False),
    ],
)
def test_the_estimate_is_within_a_tenth_of_the_counted_peak(tmp_path, kind, tokens, level, quantize, is_tiled):
    """The shape is Llama 8B's at a sixteenth of the width, so weights and long rows count as they do there."""
    shape = {"hidden_size": 256, "intermediate_size": 896, "num_key_value_heads": 1, "head_dim": 64}
    base = save_tiny_model(tmp_path / "base", kind, num_hidden_layers=3, max_position_embeddings=1024, **shape)
    data = write_jsonl("rows.jsonl", [{"input_ids": [7 + at % 200 for at in range(tokens)]}])
    blocks = {"data": {"train": data}, "lora": {"r": 4}, "model": {"quantize": quantize, "dtype": "bfloat16"}}
    with stand_in():
        job = job_for(base, **blocks, engine={"device": "cuda", "offload": level, "cuda_graphs": False})
        route = replace(
            job.provisional_plan.route,
            recompute=3,
            tiled=is_tiled,
            mlp_tokens=tokens // 16 if is_tiled else None,
            head_tokens=128,
        )
        before = Allocated.now
        model = load_model(job.base, "cuda", "bfloat16", streams=route.streams_weights)
        with model.using(route):
            Allocated.peak = Allocated.now
            for batch in micro_batches(next(iter(job.schedule)), route):
                score(model, batch).sum().backward()
    counted = Allocated.peak - before + 2 * model.flat.values.nbytes  # with AdamW's state
    memory = job.planner.memory.estimate(route)
    assert memory.peak - memory.other == pytest.approx(counted, rel=0.1)
