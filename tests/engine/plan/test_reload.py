"""A run's own adapter can be loaded, or the run is refused before its first step."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ft.engine.core.events import Stepped
from ft.engine.model.load import load_model
from ft.errors import UserError
from ft.tools.export.adapter import WeightAdapter
from ft.tools.tiny import save_tiny_model
from tests.support import Run, job_for, plain_model

SHARED = "model.layers.1.mlp.shared_experts.up_proj"


@pytest.fixture
def laguna(tmp_path):
    """On loading, PEFT takes its `shared_experts` for the checkpoint's `shared_expert`, and renames them."""
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    return save_tiny_model(tmp_path / "laguna", "laguna", num_experts=4, num_experts_per_tok=2, **sizes)


def test_an_adapter_whose_names_peft_would_spoil_loads_everywhere(laguna):
    adapter = Path("adapter").absolute()
    shutil.copytree(Run(laguna, train={"max_steps": 1}).model, adapter, ignore=shutil.ignore_patterns("checksums.json"))
    layer = plain_model(laguna, adapter).get_base_model().get_submodule(SHARED)
    assert layer.lora_B.default.weight.any()
    merged = layer.weight + layer.get_delta_weight("default")
    file = adapter / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    as_in_earlier_releases = {key.replace("shared_expert.", "shared_experts."): x for key, x in tensors.items()}
    for stored in (tensors, as_in_earlier_releases):
        file.unlink()
        save_file(stored, file)
        job = job_for(laguna, lora={"start_from": adapter}, output="next")
        torch.testing.assert_close(WeightAdapter(job.base, adapter)(f"{SHARED}.weight", layer.weight), merged)
        loaded = load_model(job.base, "cpu", "float32").network.get_submodule(SHARED)
        assert torch.equal(loaded.lora_B.default.weight, layer.lora_B.default.weight)


def test_an_adapter_that_cannot_be_loaded_again_is_refused_before_the_first_step(laguna, monkeypatch):
    monkeypatch.setattr("ft.engine.model.adapter_files._checkpoint_names", lambda network, keys: {})
    events = []
    with pytest.raises(UserError, match=r"lora\.targets.*could not load this adapter again.*shared_experts"):
        Run(laguna, on=events.append)
    assert not any(isinstance(event, Stepped) for event in events)
