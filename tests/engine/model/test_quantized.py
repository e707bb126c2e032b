"""Quantized experts, and checkpoints that are published in fewer bits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Mxfp4Config

from ft import UserError
from ft.engine.model import quantize
from ft.engine.model.load import load_model
from ft.engine.plan.estimate import Estimator
from ft.tools.tiny import save_tiny_model
from tests.checkpoints import rewrite, save_with_experts, tensors_of, to_fp8, to_mxfp4
from tests.shipping import command
from tests.support import CHATS, Run, chat_tokens, job_for, plain_model, plain_training, save_adapter

INPUTS = torch.arange(12)[None]
TWO_STEPS = {"max_steps": 2, "learning_rate": 3e-3}
ROWS = list(map(chat_tokens, CHATS[:8]))
WIDE = {"hidden_size": 64, "head_dim": 16}


def loaded(job):
    return load_model(job.base, "cpu", "float32")


def rounded_copy(base, bits):
    """A plain checkpoint with the values that bitsandbytes rounds the layers' and the experts' matrices to."""
    functional = pytest.importorskip("bitsandbytes.functional")
    model = plain_model(base)
    for name, weight in model.model.layers.named_parameters():
        if name.endswith(("_proj.weight", "_proj")) and bits == "4bit":
            packed = functional.quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4")
            weight.data = functional.dequantize_4bit(*packed)
        elif name.endswith(("_proj.weight", "_proj")):
            values, maxima, _ = functional.int8_vectorwise_quant(weight.data.half().flatten(0, -2))
            weight.data = (values * maxima[:, None] / 127).view(weight.shape)
    model.save_pretrained("rounded")
    return "rounded"


def assert_exports(reference):
    command("export", "run", "--out", "out", "--dtype", "float32")
    torch.testing.assert_close(plain_model("out")(INPUTS).logits, reference(INPUTS).logits, atol=1e-4, rtol=1e-4)
    assert "quantization_config" not in Path("out/config.json").read_text()


@pytest.mark.parametrize(("kind", "bits"), [("qwen3_moe", "4bit"), ("gpt_oss", "8bit")])
def test_qlora_on_experts_equals_lora_on_their_dequantized_weights_and_exports_as_that(kind, bits):
    base = save_with_experts(kind, **WIDE, **{"moe_intermediate_size": 64} if kind == "qwen3_moe" else {})
    rounded = rounded_copy(base, bits)
    adapter = save_adapter(base, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    run = Run(base, model={"quantize": bits}, lora={"start_from": adapter}, train=TWO_STEPS)
    run.assert_equals(plain_training(plain_model(rounded, adapter), ROWS))
    assert_exports(plain_model(rounded, run.model))


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_each_expert_weight_is_packed_before_the_next_is_loaded_and_the_estimate_knows(bits, monkeypatch):
    pytest.importorskip("bitsandbytes")
    job = job_for(save_with_experts("qwen3_moe", **WIDE, moe_intermediate_size=256), model={"quantize": bits})
    convert, wide = quantize._PackExperts.convert, []

    def watched(own, tensors, **options):
        weights = quantize.expert_weights(options["model"]).values()
        wide.extend(weight for weight in weights if weight.is_floating_point() and not weight.is_meta)
        return convert(own, tensors, **options)

    monkeypatch.setattr(quantize._PackExperts, "convert", watched)
    model, facts = loaded(job), job.planner.model
    experts = model.network.model.layers[0].mlp.experts.get_base_layer()
    before = experts.gate_up_proj
    model.module(INPUTS)
    assert not wide and before.shape == (4, 512, 64)
    assert experts.gate_up_proj is not before and len(experts.parametrizations.gate_up_proj) == 1
    held = sum(weight.nbytes for weight in model.network.model.layers.parameters() if not weight.requires_grad)
    width = Estimator(job.recipe, job.planner.hardware, facts, job.planner.data, "float32")._stored_width
    assert (facts.parameters - facts.embedding_parameters) * width == pytest.approx(held, rel=0.05)


def test_quantized_experts_cannot_be_trained_whole():
    with pytest.raises(UserError, match="`mlp` holds quantized experts"):
        job_for(save_with_experts("mixtral"), model={"quantize": "4bit"}, lora={"modules_to_save": ["mlp"]})


@pytest.mark.parametrize("lora", [{}, False])
def test_an_fp8_checkpoint_trains_and_exports_as_its_values(lora):
    base = save_with_experts("qwen3_moe", moe_intermediate_size=20)  # its last blocks are partial
    plain = Path(shutil.copytree(base, "plain"))
    rewrite(plain, to_fp8(base))
    adapter = lora is not False and save_adapter(plain, target_modules=["q_proj"], target_parameters=["down_proj"])
    run = Run(base, lora=adapter and {"start_from": adapter}, train=TWO_STEPS)
    run.assert_equals(plain_training(plain_model(plain, adapter), ROWS))
    assert_exports(plain_model(plain, run.model) if adapter else plain_model(run.model))
    assert tensors_of("out").keys() == tensors_of(plain).keys()
    if adapter:
        assert json.loads((run.model / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


@pytest.mark.parametrize("bits", [None, "4bit"])
def test_an_mxfp4_checkpoint_trains_and_exports_as_transformers_dequantizes_it(bits):
    base = to_mxfp4(save_with_experts("gpt_oss", **WIDE))
    values = plain_model(base, quantization_config=Mxfp4Config(dequantize=True)).float().state_dict()
    plain = rewrite(save_with_experts("gpt_oss", "plain", **WIDE), values)
    plain = rounded_copy(plain, bits) if bits else plain
    run = Run(base, model={"quantize": bits}, train={"max_steps": 1})
    assert run.steps[0]["loss"] == pytest.approx(plain_training(plain_model(plain), ROWS[:4])[0][0], rel=1e-4)
    assert_exports(plain_model(plain, run.model))


@pytest.mark.parametrize(
    "stored",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
    ],
)
def test_a_checkpoint_in_4_bits_is_estimated_as_stored(stored):
    base = rewrite(
        save_tiny_model(Path("base").absolute()), hidden_size=512, intermediate_size=2048, num_hidden_layers=16
    )
    wide = job_for(base, lora={"r": 1}).provisional_plan.memory.weights
    narrow = job_for(rewrite(base, quantization_config=stored), lora={"r": 1}).provisional_plan.memory.weights
    assert 0.13 < narrow / wide < 0.28  # an eighth of float32, and two layers unpacked


@pytest.mark.parametrize(
    "stored",
    [
        {"quant_method": "nvfp4"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
        None,
    ],
)
def test_a_format_that_cannot_be_dequantized_is_refused_without_its_weights(stored):
    base = rewrite(save_tiny_model(Path("base").absolute()), quantization_config=stored)
    (base / "model.safetensors").unlink()
    if not stored:
        (base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(UserError, match=r"(?i)quantized as `.*nvfp4"):
        job_for(base)
