"""Quantized experts, and checkpoints that are published in fewer bits."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Mxfp4Config

from ft import UserError
from ft.engine.core.plan import Route
from ft.engine.model import quantize
from ft.engine.model.load import load_model, load_weights
from ft.engine.plan.estimate import Estimator
from ft.tools.tiny import save_tiny_model
from tests.checkpoints import (
    WITH_EXPERTS,
    WITH_TOWERS,
    rewrite,
    save_with_experts,
    tensors_of,
    to_fp4,
    to_fp8,
    to_mxfp4,
)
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
    width = Estimator(job.recipe, job.planner.hardware, facts, job.planner.data, "float32").stored_width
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
        {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "transform_config": {"u": {}}},
        None,
    ],
)
def test_a_format_that_cannot_be_unpacked_is_refused_without_its_weights(stored):
    base = rewrite(save_tiny_model(Path("base").absolute()), quantization_config=stored)
    (base / "model.safetensors").unlink()
    if not stored:
        (base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_SVD"}}')
    with pytest.raises(UserError, match=r"(?i)quantized as `.*nvfp4"):
        job_for(base)


def held_bytes(model):
    return sum(weight.nbytes for weight in model.network.model.layers.parameters() if not weight.requires_grad)


@pytest.mark.parametrize(
    ("library", "kind", "kernels", "adapter"),
    [
        ("modelopt", "qwen3_moe", "c", {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]}),
        ("compressed-tensors", "mixtral", "off", {"target_modules": ["o_proj"], "target_parameters": ["gate_up_proj"]}),
        ("mxfp4", "llama", "torch", {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["up_proj"]}),
    ],
)
def test_a_checkpoint_in_4_bit_floats_trains_and_exports_as_its_values(library, kind, kernels, adapter):
    sizes = {**WIDE, "intermediate_size": 64, **({"moe_intermediate_size": 32} if kind == "qwen3_moe" else {})}
    base = save_tiny_model(Path("base").absolute(), kind, **WITH_EXPERTS.get(kind, {}) | sizes)
    plain = Path(shutil.copytree(base, "plain"))
    rewrite(plain, to_fp4(base, library))
    adapter = save_adapter(plain, **adapter)
    run = Run(base, lora={"start_from": adapter}, train=TWO_STEPS, engine={"kernels": kernels})
    run.assert_equals(plain_training(plain_model(plain, adapter), ROWS))
    assert_exports(plain_model(plain, run.model))
    assert tensors_of("out").keys() == tensors_of(plain).keys() and not Path("out/hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("kind", "pack", "bits"),
    [
        ("qwen3_moe", partial(to_fp8, block=128), 8),
        ("gpt_oss", to_mxfp4, 4),
        ("mixtral", partial(to_fp4, library="modelopt"), 4),
    ],
)
def test_published_weights_stay_packed_in_a_pass_and_the_estimate_knows(kind, pack, bits):
    sizes = {"hidden_size": 256, "head_dim": 16, "intermediate_size": 256, "num_hidden_layers": 1}
    base = save_with_experts(kind, **sizes, **{"moe_intermediate_size": 256} if kind == "qwen3_moe" else {})
    pack(base)
    job = job_for(base, lora={"r": 1})
    model, facts = loaded(job), job.planner.model
    in_layers = facts.parameters - facts.embedding_parameters
    width = facts.stored_bits / 8 + facts.unquantized_share * (4 - facts.stored_bits / 8)
    assert held_bytes(model) == pytest.approx(in_layers * width, rel=0.06)
    assert held_bytes(model) < 1.6 * in_layers * bits / 8
    saved = []
    route = Route("padding_free", share_prefixes=True, micro_batch_tokens=64, kernels="torch")
    with model.using(route), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        model.network.model.layers[0].mlp(torch.randn(1, 2, 256, requires_grad=True))
    assert 0 < max(saved) < 256 * 16


def test_fused_experts_in_fp8_that_are_stored_transposed_stay_packed():
    text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    base = save_tiny_model(Path("base").absolute(), "qwen3_moe", vocab_size=264, **WITH_EXPERTS["qwen3_moe"])
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"vocab_size": 264, "intermediate_size": 32, "head_dim": 8, **sizes}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, **WITH_TOWERS["qwen3_5"][2])
    network = AutoModelForImageTextToText.from_config(config)
    network.save_pretrained(base)
    stored, expected = tensors_of(base), {}
    for name, weight in quantize.expert_weights(network).items():
        stored[name] = (weight.data.mT * 64).to(torch.float8_e4m3fn).contiguous()
        stored[f"{name}_scale_inv"] = torch.full((4, *(size // 8 for size in weight.mT.shape[1:])), 1 / 64)
        expected[name.rpartition(".")[2]] = stored[name].float().mT / 64
    rewrite(base, stored, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    experts = load_weights(job_for(base).base, "cpu", torch.float32).get_decoder().layers[0].mlp.experts
    assert len(expected) == 2
    for name, weight in expected.items():
        assert experts.parametrizations[name].original.dtype == torch.uint8
        assert torch.equal(getattr(experts, name), weight)
