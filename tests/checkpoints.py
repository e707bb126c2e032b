"""Tiny checkpoints of the kinds that are published: with fused experts, with towers, and in FP8 or MXFP4."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, set_seed

from ft.tools.tiny import save_tiny_model

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, **_ROUTED}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 0, 0]},
}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 8, "sliding_window": 12}
_GEMMA4 |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 264}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 16}
WITH_EXPERTS = {
    "qwen3_moe": {"num_experts": 4, **_ROUTED},
    "qwen3_5_moe_text": {"num_experts": 4, "shared_expert_intermediate_size": 16, **_ROUTED, **_DELTA},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 12},
    "deepseek_v3": {"first_k_dense_replace": 1, "num_key_value_heads": 4, "head_dim": ..., **_LATENT, **_GROUPS},
    "glm4_moe": {"first_k_dense_replace": 1, **_GROUPS},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    | _GEMMA4,
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": ..., **_MAMBA, **_GROUPS}
    | {"moe_shared_expert_intermediate_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4, **_ROUTED},
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
# The kind and settings of the text model, and the settings of the whole.
WITH_TOWERS = {
    "qwen3_5": ("qwen3_5_text", _DELTA, {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", WITH_EXPERTS["qwen3_5_moe_text"], {"vision_config": _QWEN_TOWER}),
    "gemma3": ("gemma3_text", {}, {"vision_config": {**_TOWER, "image_size": 16}, "mm_tokens_per_image": 1}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | {"pad_token_id": 0},
        {"vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}},
    ),
    "mistral3": (
        "mistral",
        {},
        {"vision_config": {**_TOWER, "model_type": "pixtral", "image_size": 8, "patch_size": 2}}
        | {"image_token_index": 300, "tie_word_embeddings": False},
    ),
}


def save_with_experts(kind, folder="base", **settings):
    return save_tiny_model(Path(folder).absolute(), kind, **WITH_EXPERTS[kind] | settings)


def save_with_towers(kind, folder="base"):
    """A checkpoint of the multimodal class."""
    text_kind, text_settings, settings = WITH_TOWERS[kind]
    folder = save_tiny_model(Path(folder).absolute(), text_kind, vocab_size=264, **text_settings)
    text = json.loads((folder / "config.json").read_text())
    set_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, **settings)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def tensors_of(folder):
    return {key: x.clone() for file in Path(folder).glob("*.safetensors") for key, x in load_file(file).items()}


def rewrite(folder, tensors=None, **config):
    """Replaces a checkpoint's tensors, and adds to its config."""
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def to_fp8(folder, block=8):
    """Stores the projections in FP8 with a scale for each block, as Qwen and DeepSeek do. Returns their values."""
    stored = tensors_of(folder)
    values, generator = dict(stored), torch.Generator().manual_seed(0)
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        rows, columns = stored[key].shape
        scales = (1 + torch.rand(-(-rows // block), -(-columns // block), generator=generator)) / 500
        spread = torch.kron(scales, torch.ones(block, block))[:rows, :columns]
        stored[key], stored[f"{key}_scale_inv"] = (stored[key] / spread).to(torch.float8_e4m3fn), scales
        values[key] = stored[key].float() * spread
    rewrite(folder, stored, quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]})
    return values


def to_mxfp4(folder):
    """Replaces gpt-oss's experts with random ones in MXFP4."""
    stored, generator = tensors_of(folder), torch.Generator().manual_seed(0)
    for key in [key for key in stored if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        stored[f"{key}_blocks"] = torch.randint(256, (*shape, 16), **options)
        stored[f"{key}_scales"] = torch.randint(121, 124, shape, **options)
    return rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"})


def to_fp4(folder, library):
    """Replaces the projections with random ones in 4-bit floats, as that library stores them. Returns their values."""
    stored = tensors_of(folder)
    values, generator = dict(stored), torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    block = 32 if library == "mxfp4" else 16
    for key in [key for key in stored if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        rows, columns = stored.pop(key).shape
        codes = torch.randint(16, (rows, columns), generator=generator)
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        draws = torch.rand(rows, columns // block, generator=generator)
        small, whole = (1 + 99 * draws).to(torch.float8_e4m3fn), (1 + draws[0, 0]) / 8000
        scales = small.float() * whole
        if library == "mxfp4":
            stored |= {f"{key}_packed": packed, f"{key}_scale": (119 + 3 * draws).to(torch.uint8)}
            scales = 2.0 ** (stored[f"{key}_scale"].float() - 127)
        elif library == "compressed-tensors":
            stored |= {f"{key}_packed": packed, f"{key}_scale": small, f"{key}_global_scale": 1 / whole[None]}
            stored[key.replace(".weight", ".input_global_scale")] = torch.ones(1)
        else:
            stored |= {key: packed, f"{key}_scale": small, f"{key}_scale_2": whole}
            stored[key.replace(".weight", ".input_scale")] = torch.ones(())
        values[key] = magnitudes[codes % 8] * (1 - 2 * (codes // 8)) * scales.repeat_interleave(block, dim=1)
    if library == "modelopt":
        settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        rewrite(folder, stored)
    else:
        kind = "mxfp4-pack-quantized" if library == "mxfp4" else "nvfp4-pack-quantized"
        settings = {"quant_method": "compressed-tensors", "format": kind, "ignore": ["lm_head", "re:.*gate$"]}
        rewrite(folder, stored, quantization_config=settings)
    return values
