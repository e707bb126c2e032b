"""Compares an exported folder, loaded by plain transformers, with the model as ft runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from ft.engine.core.events import Notice, Working
from ft.engine.core.tolerances import tolerance
from ft.engine.device.detect import detect
from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.model.base import Base
from ft.engine.model.heads.lookup import head_on
from ft.engine.model.targets import expert_weights
from ft.engine.model.towers import auto_class, saved_class
from ft.errors import RunError
from ft.tools.trained import Trained

_PROBE = "The train leaves at 7:45, so please pack two sandwiches and a map. What else might we need?"
_MOST_NEW_TOKENS = 16
_ROOM = 1.3  # times the weights


@dataclass(frozen=True)
class Difference:
    largest: float
    same_top_tokens: int
    tokens: int

    def __str__(self) -> str:
        if self.tokens == 1:
            return f"at most {self.largest:.1e}"
        return f"at most {self.largest:.1e}; the top token agrees at {self.same_top_tokens} of {self.tokens} places"


def compare_logits(trained: Trained, folder: Path, dtype: str) -> Difference | None:
    """One model is in memory at a time. None if not even one fits."""
    place = _where_it_fits(trained)
    if place is None:
        trained.report(Notice("The whole model does not fit in memory here, so its logits are not compared."))
        return None
    (device, compute), base = place, trained.base
    tokens = base.tokenizer(_PROBE)["input_ids"][: base.context // 2] + base.new_token_ids[:_MOST_NEW_TOKENS]
    stop = trained.template and trained.template.end_of_turn_id
    try:
        model = trained.load("tuned", device, compute)
        row = base.media.with_sample(np.array(tokens + ([stop] if stop else [])))
        inputs = {"input_ids": (ids := torch.tensor(row[None], dtype=torch.long, device=device))}
        inputs |= model.tower.own_inputs([row], ids)
        with model.autocast():
            expected = _logits(model.network, inputs)
        del model
        free_memory(torch.device(device))
        trained.report(Working("Comparing the export with it"))
        found = _logits(_load_plainly(folder, device, compute, base), inputs)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        trained.report(Notice("Memory ran out, so the export's logits are not compared."))
        return None
    gap = found - expected
    # Rounding sends a few tokens to another expert, and those differ widely. A wrong merge shows at every place.
    by_place = gap.square().mean(dim=1)
    has_experts = bool(expert_weights(base.skeleton)) and by_place.isfinite().all()
    relative = float(
        (by_place.median() if has_experts else by_place.mean()).sqrt() / expected.std(dim=1).mean().clamp(min=1e-6)
    )
    same = int((found.argmax(dim=1) == expected.argmax(dim=1)).sum())
    difference = Difference(float(gap.abs().max()), same, len(found))
    if not relative <= max(tolerance("export", dtype), tolerance("export", compute)):
        raise RunError(f"The export's logits differ from the tuned model's by {difference}. It was not kept.")
    return difference


def _where_it_fits(trained: Trained) -> tuple[str, str] | None:
    parameters, device = trained.base.facts().parameters, trained.hardware.device
    places = [(device, "float32"), (device, trained.dtype), ("cpu", "bfloat16")]
    return next((each for each in places if _has_room(each[0], parameters * getattr(torch, each[1]).itemsize)), None)


def _has_room(device: str, size: int) -> bool:
    return _ROOM * size <= detect(device).free_memory


def _load_plainly(folder: Path, device: str, dtype: str, base: Base) -> Any:
    trust_remote_code, class_for = base.settings.trust_remote_code, saved_class if base.media else auto_class
    options = {"dtype": getattr(torch, dtype), "device_map": {"": device}, "trust_remote_code": trust_remote_code}
    loader = class_for(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
    model, found = loader.from_pretrained(folder, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        raise RunError(f"The export lacks {len(missing)} weights, such as {missing[0]}, so it was not kept.")
    return model


@torch.no_grad()
def _logits(network: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """As [places, width]. A head with one output has no spread at a place, so all its places count as one."""
    outputs = head_on(network).plain_outputs(network, inputs)[0].float().cpu()
    return outputs.T if outputs.shape[1] == 1 else outputs
