"""`--quantize auto`: tries llama.cpp's types from the smallest up, each in llama.cpp on the held-out rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ft.engine.core.events import Notice, Working
from ft.engine.methods.method import Likelihoods
from ft.errors import UserError
from ft.recipes.schema import method_of
from ft.tools.evaluate.evaluator import Evaluator
from ft.tools.evaluate.exported import Export
from ft.tools.evaluate.figures import Outcome, score_outcome
from ft.tools.evaluate.marks import missing_rewards
from ft.tools.evaluate.rows import select_rows
from ft.tools.evaluate.shown import SHARES, written
from ft.tools.export.effect import ENOUGH
from ft.tools.llama_cpp import LlamaCpp
from ft.tools.options import EvalOptions
from ft.tools.trained import Trained

_SMALLEST_FIRST = ("q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16")
_MOST_ROWS, _MOST_TOKENS = 200, 4000  # supervised ones
_SCORES = ("exact_match", "tool_call_match", "reward")
_SCORE_MAY_FALL = 0.01  # for a reward, of its size if that is over 1
_LOSS_MAY_RISE = 0.02, 0.02  # as a share, or in nats a token: whichever is more


@dataclass
class TypeChooser:
    trained: Trained
    tools: LlamaCpp
    step: int

    def __post_init__(self) -> None:
        if self.trained.spec.media:
            cause = f"`auto` needs the loss, which llama.cpp cannot give for rows with {self.trained.spec.media[0]}"
            fix = "name a type, such as q8_0, and try it with `ft eval --export FILE`"
            raise UserError("--quantize", cause, fix)
        if not (self.trained.run and self.trained.run.recipe.data.eval):
            fix = "name a type, such as q8_0, and try it with `ft eval --export FILE --data FILE`"
            raise UserError("--quantize", "`auto` needs held-out rows, which only a run with `data.eval` has", fix)
        if missing := missing_rewards(self.trained.run.recipe):
            cause = f"`auto` needs the run's reward, and `{missing[0]}` cannot be found again"
            raise UserError("--quantize", cause, "put its file back, or name a type, such as q8_0")
        selection = select_rows(self.trained, EvalOptions(limit=_MOST_ROWS))
        tokens = int(selection.rows.supervised[selection.indices].sum())
        count = max(1, len(selection.indices) * _MOST_TOKENS // max(tokens, _MOST_TOKENS))
        spread = np.arange(count) * len(selection.indices) // count
        selection = replace(selection, indices=[selection.indices[at] for at in spread])
        self._evaluator = Evaluator(self.trained, selection, self.step, chooses_labels=False, has_export=True)
        self._rows = count

    def choose(self, f16: Path) -> tuple[str, Path, str]:
        """The type, its file beside `f16`, and why it was taken."""
        recipe = self._evaluator.recipe
        # Preferences move the plain loss too little, and either way.
        base = self._evaluator.run_on("base").likelihoods if method_of(recipe).rows.sides else None
        tuned = self._evaluator.run_on("tuned")
        wanted = self._figures(tuned, base)
        for kind in _SMALLEST_FIRST:
            self.trained.report(Working(f"Trying {kind} on {self._rows:,} held-out rows"))
            if (file := f16.with_name(f"{kind}.gguf") if kind != "f16" else f16) != f16:
                replace(self.tools, kind=kind).quantize(f16, file)
            exported = self._evaluator.run_on_export(Export(file, self.tools.server))
            found = self._figures(exported, base)
            shown = ", ".join(
                f"{name.replace('_', ' ')} {_against(name, found.get(name), x)}" for name, x in wanted.items()
            )
            if base:  # noise that is as large as the margin must not pass by chance
                found["margin"] -= _margin_error(exported, tuned)
            if all(name in found and _keeps(name, found[name], value) for name, value in wanted.items()):
                return kind, file, f"the smallest type that keeps the score on {self._rows:,} held-out rows: {shown}"
            self.trained.report(Notice(f"{kind} does not keep the held-out score: {shown}."))
            if file != f16:
                file.unlink()
        return "f16", f16, f"no type keeps the score in llama.cpp, not even this one: {shown}"

    def _figures(self, outcome: Outcome, base: Likelihoods | None) -> dict[str, float]:
        """The loss is the plain one of the wanted answers, which needs no base model."""
        values = score_outcome(self._evaluator.recipe, replace(outcome, likelihoods=None), outcome, []).values
        figures = {name: value for name in _SCORES if (value := values.get(name)) is not None}
        if (own := outcome.likelihoods) and own.tokens[:, 0].sum():
            figures["loss"] = float(-own.sums[:, 0].sum() / own.tokens[:, 0].sum())
        if own and base:
            figures["margin"] = float(own.margins_over(base).mean())
        return figures


def _margin_error(exported: Outcome, tuned: Outcome) -> float:
    """The standard error of the difference between two models' mean margins."""
    assert exported.likelihoods and tuned.likelihoods
    gaps = exported.likelihoods.margins_over(tuned.likelihoods).numpy()
    return float(gaps.std() / np.sqrt(len(gaps)))


def _keeps(name: str, found: float, wanted: float) -> bool:
    if name == "margin":
        return found >= wanted - (1 - ENOUGH) * abs(wanted)
    if name == "loss":
        return found <= wanted + max(_LOSS_MAY_RISE[0] * wanted, _LOSS_MAY_RISE[1])
    return found >= wanted - _SCORE_MAY_FALL * max(1.0, abs(wanted)) - 1e-9


def _against(name: str, found: float | None, wanted: float) -> str:
    return " against ".join(written(value, is_share=name in SHARES) for value in (found, wanted))
