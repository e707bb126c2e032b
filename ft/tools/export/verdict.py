"""What the check means for an export: a refusal, or the facts that the output and the model card give."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ft.engine.core.events import Notice, Working
from ft.errors import RunError
from ft.tools.evaluate.exported import Export
from ft.tools.export.effect import Kept
from ft.tools.export.order import Order
from ft.tools.export.verify import Check
from ft.tools.llama_cpp import AUTO
from ft.tools.trained import Trained


@dataclass(frozen=True)
class Verdict:
    order: Order
    trained: Trained
    check: Check

    @property
    def _effect_name(self) -> str:
        is_adapter = self.trained.spec.adapter and not (self.trained.run and self.trained.run.spec.saved_adapter)
        return "the adapter's effect" if is_adapter else "the run's effect"

    def of_merged(self, dtype: str) -> dict[str, str]:
        """Refuses weights that lose the effect, unless the user named their quantization."""
        check = self.check
        tools = self.order.llama_cpp
        when = "before conversion, " * bool(tools)
        reference = "base plus adapter" if self.trained.spec.adapter else "the model"
        facts = {"check": f"{when}logits differ from {reference} by {check.difference}"}
        if not check.kept:
            return facts
        is_named = tools and self.order.options.quantize and tools.kind != AUTO
        if check.kept.is_clearly_too_little and not is_named:
            wider = "`--quantize f32`" if tools else "`--dtype float32`, and load it in that type"
            fix = "the adapter itself keeps it all" if dtype == "float32" else f"export it with {wider}"
            text = f"In {dtype} the export keeps only {self._share(check.kept)}, so it was not kept."
            raise RunError(f"{text}\n  fix: {fix}; or add `--no-check` to write it as it is")
        facts["keeps"] = when + self._share(check.kept)
        if (narrowed := check.kept_if_narrowed) and narrowed.is_clearly_too_little:
            facts["load in"] = f"float32; rounded to bfloat16 on loading, it keeps only {narrowed}"
            advice = "For a runtime that loads 16 bits, as vLLM does by default, export with `--dtype bfloat16`."
            self.trained.report(Notice(f"Warning: load this export in {facts['load in']}. {advice}"))
        return facts

    def of_quantized(self, file: Path, kind: str, server: Path | None) -> dict[str, str]:
        """Measures a GGUF file in llama.cpp. It is written whatever it keeps."""
        trained = self.trained
        if not (effect := self.check.effect):
            return {}
        try:
            if not server or any((each.tokens < 0).any() for each in effect.examples):
                raise RunError("llama.cpp cannot score rows with attachments." if server else "It needs llama-server.")
            trained.report(Working(f"Measuring {kind} in llama.cpp"))
            longest = max(map(len, effect.examples))
            with Export(file, server).running(longest, "cpu", trust_remote_code=False, media=()) as runtime:
                kept = effect.kept_by(np.concatenate([runtime.log_probs(each) for each in effect.examples]))
        except RunError as error:
            trained.report(Notice(f"What {kind} keeps of {self._effect_name} is not measured. {error}"))
            return {}
        if kept.is_clearly_too_little:
            advice = "A larger type keeps more, and `--quantize auto` finds the smallest that keeps the score."
            trained.report(Notice(f"Warning: {kind} keeps only {self._share(kept)}. {advice}"))
        return {"keeps": f"in llama.cpp, {self._share(kept)}"}

    def _share(self, kept: Kept) -> str:
        return f"{kept} of {self._effect_name} on {self.check.rows}"
