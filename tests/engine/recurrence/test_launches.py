"""What one more recurrent layer, with its MLP and norms, asks of a card. Kernels are counted, and not run."""

import numpy as np
import pytest
import torch

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.plan import Route
from ft.engine.data.pack import micro_batches
from ft.engine.generation.engine import CachedEngine, Room
from ft.engine.model.score import score
from ft.tools.tiny import save_tiny_model
from tests.engine.model.test_joined import loaded
from tests.families import FAMILIES
from tests.gpu.stand_in import stand_in

ROUTE = Route("padding_free", True, 4096, "triton", "triton", joined=True, scan="triton", head_tokens=4096)
# The setting that lists a family's layers, the recurrent kind, and what makes its MLP a dense one.
HYBRIDS = {
    "qwen3_5": ("layer_types", "linear_attention", {}),
    "qwen3_next": ("layer_types", "linear_attention", {"mlp_only_layers": [0, 1, 2]}),
    "nemotron_h": ("layers_block_type", "mamba", {"num_hidden_layers": ...}),
    "granitemoehybrid": ("layer_types", "mamba", {"num_local_experts": 0, "residual_multiplier": 0.5}),
    "lfm2": ("layer_types", "conv", {}),
}


def launches(gpu, folder, lora):
    """In a training pass over short rows, over a deep tree of long ones, and for a sampled token."""
    model = loaded(folder, "bfloat16", lora=lora, engine={"device": "cuda"}, device="cuda")[0]
    deep = [np.r_[np.zeros(70 * depth), np.ones(90)].astype(np.int32) for depth in range(1, 5)]
    counts = []
    with model.using(ROUTE):
        engine = CachedEngine(model, Room(2, 16, 8))
        for rows in ([np.arange(5, dtype=np.int32)],) * 2 + (deep,):
            [batch] = micro_batches(Step.of(Example.of(row, [1]) for row in rows), ROUTE)
            model.clear_gradients()
            with gpu.logging() as training:
                score(model, batch).sum().backward()
            with gpu.logging() as sampling, torch.no_grad():
                engine.decode(torch.zeros(2, dtype=torch.long, device="cuda"))
            counts.append(training.launches.total())
    assert not training.waits and not sampling.waits
    return np.array([*counts[1:], sampling.launches.total()])


@pytest.mark.parametrize(
    ("family", "lora"), [*((family, {}) for family in HYBRIDS), ("qwen3_5", False)], ids=lambda x: str(x or "")
)
def test_a_recurrent_layer_takes_few_launches_whatever_the_rows(tmp_path, monkeypatch, family, lora):
    kind, settings = FAMILIES[family]
    name, recurrent, dense = HYBRIDS[family]
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda *args, **kwargs: None)
    counts = []
    for layers in (2, 3):
        own = settings | {"num_hidden_layers": layers, name: [recurrent] * layers} | dense
        folder = save_tiny_model(tmp_path / str(layers), kind, **own)
        with stand_in(interpreted="all") as gpu:
            counts.append(launches(gpu, folder, lora))
    short, deep, sampled = counts[1] - counts[0]
    assert 0 < short == deep <= 70
    assert 0 < sampled <= 20
