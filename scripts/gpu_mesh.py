"""The stage of `gpu_check.py` that runs each split of the mesh in two processes, against one.

Without a GPU the processes run on the CPU, which shows that the splits work and nothing about NCCL.
"""

from importlib.util import find_spec

import numpy as np
import torch

from ft.engine.store.folder import RunFolder
from ft.engine.train.run import run_recipe
from ft.errors import brief
from scripts.gpu_inputs import HAS_GPU, chat_row, recipe_for, release, silently

FOUR_BITS = {"model": {"quantize": "4bit"}}
# Each has the shape, the recipe's blocks, and the `engine` keys to try.
CASES = {
    "LoRA": (
        "small",
        {},
        [
            *({"parallel": axis} for axis in ("ddp", "fsdp", "tensor")),
            {"parallel": "context", "offload": "activations"},
        ],
    ),
    "every weight": ("small", {"lora": False}, [{"parallel": "fsdp"}, {"parallel": "fsdp", "offload": "all"}]),
    "4 bits": ("small", FOUR_BITS, [{"parallel": "fsdp"}, {"parallel": "fsdp", "offload": "weights"}]),
    "hybrid": ("small hybrid", {}, [{"parallel": "context"}]),
    "experts": ("small experts", {}, [{"parallel": "expert", "recompute": "all"}]),
}
ALLOWED = 0.03  # in 16 bits
ROUTE = ("packing", "share_prefixes", "kernels", "scan")


def mesh():
    if HAS_GPU and torch.cuda.device_count() < 2:
        return True, "left out, because it needs two GPUs"
    lines = []
    for name, (shape, blocks, engines) in CASES.items():
        if blocks is FOUR_BITS and not find_spec("bitsandbytes"):
            continue
        alone = _trained(shape, blocks, {"cuda_graphs": False})
        for engine in engines:
            try:
                problem = _problem(_trained(shape, blocks, engine | {"processes": 2, "cuda_graphs": False}), alone)
            except Exception as error:  # the other runs may still work
                problem = brief(error)
            lines.append(f"{name}, with {engine}: {problem or 'equals one process'}")
    return all(line.endswith("equals one process") for line in lines), "\n".join(lines)


def _trained(shape, blocks, engine):
    """The run's record, and each step's loss and gradient norm."""
    recipe = recipe_for(shape, chat_row, 3, engine=engine, **blocks)
    folder = RunFolder(run_recipe(recipe, overwrite=True, report=silently).output)
    release()
    return folder.record(), np.array([(x["loss"], x["grad_norm"]) for x in folder.metrics() if "loss" in x])


def _problem(several, alone):
    if lost := [key for key in ROUTE if several[0]["route"][key] != alone[0]["route"][key]]:
        return f"it lost a fast path: {', '.join(lost)}"
    error = float(np.abs(several[1] / alone[1] - 1).max())
    return None if error < ALLOWED else f"loss or gradient norm differs by {error:.1e}"
