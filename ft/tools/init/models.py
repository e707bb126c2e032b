"""A model that fits the machine."""

from ft.backends.hardware import Hardware
from ft.recipes.rates import ModelSize

# Open, ungated and instruction-tuned, from the smallest up. Qwen3.5's counts include its vision tower.
KNOWN_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ModelSize("llama", 135e6, 576),
    "Qwen/Qwen3.5-0.8B": ModelSize("qwen3_5_text", 0.87e9, 1024),
    "Qwen/Qwen3.5-2B": ModelSize("qwen3_5_text", 2.3e9, 2048),
    "Qwen/Qwen3.5-4B": ModelSize("qwen3_5_text", 4.7e9, 2560),
    "Qwen/Qwen3.5-9B": ModelSize("qwen3_5_text", 9.7e9, 4096),
}
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # the Qwen models above take pictures too
# For a student, a larger model with the same tokenizer.
TEACHERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Qwen/Qwen3.5-0.8B": "Qwen/Qwen3.5-2B",
    "Qwen/Qwen3.5-2B": "Qwen/Qwen3.5-4B",
    "Qwen/Qwen3.5-4B": "Qwen/Qwen3.5-9B",
}
_WEIGHTS_SHARE = 0.55  # of the free memory; activations and the adapter need the rest
_MOST_PARAMETERS = {"cpu": 0.2e9, "mps": 2e9}  # there it is time that runs out first


def fitting_model(hardware: Hardware, *, with_teacher: bool = False, with_pictures: bool = False) -> str:
    most = _MOST_PARAMETERS.get(hardware.device, float("inf"))
    counts = {name: size.parameters for name, size in KNOWN_MODELS.items()}
    beside = {name: counts.get(TEACHERS.get(name, ""), float("inf")) if with_teacher else 0 for name in counts}
    fitting = [name for name, count in counts.items() if fits(count + beside[name], hardware) and count <= most]
    smallest = SMALL_VISION_MODEL if with_pictures else next(iter(KNOWN_MODELS))
    return [smallest, *fitting[1:]][-1]


def fits(parameters: float, hardware: Hardware) -> bool:
    """Whether the weights leave room to train an adapter without being quantized."""
    width = 2 if hardware.device == "cuda" or hardware.fast_bf16 else 4
    return parameters * width <= _WEIGHTS_SHARE * hardware.free_memory
