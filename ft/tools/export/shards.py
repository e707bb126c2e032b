"""Writes weights as safetensors shards, with one shard in memory at a time."""

import json
from collections.abc import Container, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ft.engine.model.rounding import round_stochastically
from ft.engine.model.source import INDEX, WEIGHTS
from ft.errors import UserError

SHARD_BYTES = 10**9


def write_shards(
    weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, folder: Path, in_float32: Container[str], draw: int
) -> None:
    """Weights that are wider than `dtype` are rounded stochastically, and `draw` seeds that."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.shard", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for key, weight in weights:
        weight = cast(weight, torch.float32 if key in in_float32 else dtype, key, draw)
        if held and weight.nbytes + sum(each.nbytes for each in held.values()) > SHARD_BYTES:
            flush()
        held[key] = weight
        total += weight.nbytes
    flush()
    # A shard's name says how many there are, which is known only now.
    count = len(shards)
    names = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    for index, name in enumerate(names if count > 1 else [WEIGHTS]):
        (folder / f"{index}.shard").rename(folder / name).chmod(folder.stat().st_mode & 0o666)  # else only the owner's
    if count > 1:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index_text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / INDEX).write_text(index_text + "\n", encoding="utf-8")


def cast(tensor: Tensor, dtype: torch.dtype, key: str, draw: int | None = None) -> Tensor:
    """Without a `draw`, it rounds to the nearest."""
    if not tensor.is_floating_point():
        return tensor
    narrow = (tensor.to(dtype) if draw is None else round_stochastically(tensor, dtype, f"{key} {draw}")).contiguous()
    if dtype == torch.float16 and narrow.isinf().any() and not tensor.isinf().any():
        fix = "use `--dtype bfloat16`, or for GGUF `--quantize bf16`"
        raise UserError(key, "this weight holds values that are too large for float16", fix)
    return narrow
