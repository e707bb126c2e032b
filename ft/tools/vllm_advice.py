"""Says how vLLM can serve an adapter that it does not take as it is."""

import json
import shlex
from pathlib import Path

_RANKS = (16, 32, 64, 128, 256, 320, 512)  # vLLM's default, and its higher values of --max-lora-rank
_REFUSED = {
    "trainable_token_indices": "trained tokens",
    "modules_to_save": "layers that are trained whole",
    "use_dora": "DoRA",
}


def vllm_advice(adapter: Path) -> str | None:
    """None for a plain adapter, and for a folder that holds none."""
    if not (file := adapter / "adapter_config.json").exists():
        return None
    config = json.loads(file.read_text(encoding="utf-8"))
    if parts := [name for key, name in _REFUSED.items() if config.get(key)]:
        return f"vLLM takes no adapter with {' or '.join(parts)}, so serve the merged export there."
    if not config.get("target_parameters"):
        return None
    module = json.dumps({"name": "tuned", "path": str(adapter), "is_3d_lora_weight": True})
    rank = next((each for each in _RANKS if each >= config["r"]), config["r"])
    flags = ["--enable-lora", "--enable-mixed-moe-lora-format", "--max-lora-rank", str(rank), "--lora-modules", module]
    command = shlex.join(["vllm", "serve", config["base_model_name_or_path"], *flags])
    return f"The adapter reaches fused experts. For vLLM, use the merged export, or:\n  {command}"
