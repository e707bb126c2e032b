"""Compares an exported folder, loaded by plain transformers, with the model as ft loads it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from ft.engine.core.events import Notice, Working
from ft.engine.core.tolerances import tolerance
from ft.engine.device.detect import detect
from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.model.base import Base, inspect_base
from ft.engine.model.load import load_model
from ft.engine.model.modality import Tower
from ft.engine.model.model import Model
from ft.engine.model.targets import expert_weights
from ft.engine.model.towers import auto_class, saved_class
from ft.engine.store.spec import ModelSpec
from ft.errors import RunError, UserError
from ft.recipes.schema import Model as Settings
from ft.tools.export.effect import Effect, Kept
from ft.tools.export.merged import write_merged
from ft.tools.export.outputs import compute_in_float32, logits_of, values_of
from ft.tools.export.precision import Precision
from ft.tools.export.sample import Sample, draw_sample
from ft.tools.trained import Trained

_PROBE = "The train leaves at 7:45, so please pack two sandwiches and a map. What else might we need?"
_MOST_NEW_TOKENS = 16
_MOST_DRAWS = 8
_CLOSE_ENOUGH = 0.05  # to the whole effect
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


@dataclass(frozen=True, eq=False)
class Check:
    """`effect` and `kept` are None if there is no model from before training, or if that computes the same."""

    difference: Difference
    rows: str = ""
    effect: Effect | None = None
    kept: Kept | None = None
    kept_if_narrowed: Kept | None = None  # by a runtime that rounds float32 weights to bfloat16 as it loads them

    @property
    def is_off(self) -> bool:
        return bool(self.kept and self.kept.gap > max(_CLOSE_ENOUGH, self.kept.margin))


def check_export(trained: Trained, folder: Path, precision: Precision) -> Check | None:
    """Refuses logits that differ by more than rounding. None if not even one model fits in memory.

    In a small model, chance can move the effect of a small update. Then the weights are rounded again with other draws.
    """
    if (place := _where_it_fits(trained, precision)) is None:
        trained.report(Notice("The whole model does not fit in memory here, so the export is not checked."))
        return None
    checker = _Checker(trained, folder, precision, *place)
    try:
        reference = checker.reference()
        checks = [checker.check(reference)]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        trained.report(Notice("Memory ran out, so the export is not checked."))
        return None
    while precision.written != "float32" and checks[-1].is_off and len(checks) < _MOST_DRAWS:
        _write_again(trained, replace(precision, draw=len(checks)), folder)
        checks.append(checker.check(reference))
    if not checks[-1].is_off or len(checks) == 1:
        return checks[-1]
    closest = min(checks, key=lambda check: check.kept.gap if check.kept else 0)
    _write_again(trained, replace(precision, draw=checks.index(closest)), folder)
    return closest


def _write_again(trained: Trained, precision: Precision, folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    write_merged(trained, precision, folder)


@dataclass(frozen=True)
class _Reference:
    probe: np.ndarray
    logits: Tensor
    sample: Sample
    effect: Effect | None


@dataclass(frozen=True)
class _Checker:
    """One model is in memory at a time."""

    trained: Trained
    folder: Path
    precision: Precision
    device: str
    streams: bool

    def reference(self) -> _Reference:
        trained = self.trained
        start = _before_training(trained)
        sample = draw_sample(trained) if start else Sample([], "")
        before = self._values_before(start, sample) if start and sample.examples else None
        trained.report(Working("Running the tuned model"))
        model = self._load(trained.base)
        probe = _probe(trained)
        logits = logits_of(model.network, model.tower, probe)
        if before is None:
            return _Reference(probe, logits, sample, None)
        effect = Effect(sample.examples, before, values_of(model.network, model.tower, sample.examples))
        return _Reference(probe, logits, sample, effect if effect.is_measurable else None)

    def check(self, reference: _Reference) -> Check:
        self.trained.report(Working("Comparing the export with it"))
        network, tower = self._load_export()
        difference = self._compared(logits_of(network, tower, reference.probe), reference.logits)
        if not (effect := reference.effect):
            return Check(difference)
        kept = effect.kept_by(values_of(network, tower, effect.examples))
        check = Check(difference, reference.sample.description, effect, kept)
        if self.streams or not self.precision.is_wider_than_base:
            return check
        for weight in network.parameters():
            weight.data = weight.data.bfloat16().float()
        return replace(check, kept_if_narrowed=effect.kept_by(values_of(network, tower, effect.examples)))

    def _values_before(self, start: Base, sample: Sample) -> np.ndarray:
        self.trained.report(Working("Running the model from before training"))
        model = self._load(start)
        return values_of(model.network, model.tower, sample.examples)

    def _load(self, base: Base) -> Model:
        free_memory(torch.device(self.device))
        is_quantized = base.is_quantized or base.settings.quantize  # its packed weights cannot be widened later
        base = replace(base, is_unpacked=True)
        dtype = "float32" if is_quantized else self.precision.loaded
        model = load_model(base, self.device, dtype, trains=False, streams=self.streams)
        compute_in_float32(model.network)
        return model

    def _load_export(self) -> tuple[Any, Tower]:
        free_memory(torch.device(self.device))
        base = self.trained.base
        trust = {"trust_remote_code": base.settings.trust_remote_code}
        if self.streams:
            settings = Settings(name=str(self.folder.absolute()), trust_remote_code=base.settings.trust_remote_code)
            exported = inspect_base(ModelSpec(settings, media=base.spec.media))
            model = load_model(exported, self.device, self.precision.written, trains=False, streams=True)
            compute_in_float32(model.network)
            return model.network, base.modality.tower(model.network, model.device, trains=False)
        options = {"dtype": getattr(torch, self.precision.written), "device_map": {"": self.device}, **trust}
        class_for = saved_class if base.media else auto_class
        loader = class_for(AutoConfig.from_pretrained(self.folder, **trust))
        network, found = loader.from_pretrained(self.folder, output_loading_info=True, **options)
        if missing := sorted(found["missing_keys"]):
            raise RunError(f"The export lacks {len(missing)} weights, such as {missing[0]}, so it was not kept.")
        compute_in_float32(network)
        return network, base.modality.tower(network, torch.device(self.device), trains=False)

    def _compared(self, found: Tensor, expected: Tensor) -> Difference:
        gap = found - expected
        # Rounding sends a few tokens to another expert, and those differ widely. A wrong merge shows at every place.
        by_place = gap.square().mean(dim=1)
        has_experts = bool(expert_weights(self.trained.base.skeleton)) and by_place.isfinite().all()
        typical = (by_place.median() if has_experts else by_place.mean()).sqrt()
        relative = float(typical / expected.std(dim=1).mean().clamp(min=1e-6))
        same = int((found.argmax(dim=1) == expected.argmax(dim=1)).sum())
        difference = Difference(float(gap.abs().max()), same, len(found))
        if not relative <= tolerance("export", self.precision.written):
            raise RunError(f"The export's logits differ from the tuned model's by {difference}. It was not kept.")
        return difference


def _probe(trained: Trained) -> np.ndarray:
    """A row that also has the new tokens, the end of a turn, and an attachment if the model takes any."""
    base = trained.base
    tokens = base.tokenizer(_PROBE)["input_ids"][: base.context // 2] + base.new_token_ids[:_MOST_NEW_TOKENS]
    stop = trained.template and trained.template.end_of_turn_id
    return base.media.with_sample(np.array(tokens + ([stop] if stop else [])))


def _before_training(trained: Trained) -> Base | None:
    """The model as the run found it. If that has changed or is gone, an adapter's base stands in for it."""
    spec = trained.spec
    try:
        start = replace(trained, report=lambda event: None).untuned
        if not spec.adapter:
            return replace(inspect_base(start), modality=trained.base.modality) if trained.run else None
    except UserError:
        start = replace(spec, adapter=None)
    return replace(trained.base, spec=replace(start, weights=spec.weights)) if spec.adapter else None


def _where_it_fits(trained: Trained, precision: Precision) -> tuple[str, bool] | None:
    """The device for the check, and whether the layers stream through it."""
    facts = trained.base.facts()
    width = max(getattr(torch, name).itemsize for name in (precision.loaded, precision.written))
    size = (facts.parameters - facts.embedding_parameters) * width + facts.embedding_parameters * 4
    hardware = detect(trained.hardware.device)
    if not trained.streams_weights and _has_room(hardware.device, size):
        return hardware.device, False
    if not facts.streaming_problem and _ROOM * size <= max(hardware.host_memory, hardware.free_disk):
        return hardware.device, True
    return ("cpu", False) if _has_room("cpu", size) else None


def _has_room(device: str, size: int) -> bool:
    return _ROOM * size <= detect(device).free_memory
