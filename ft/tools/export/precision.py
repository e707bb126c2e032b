"""The number types of an export."""

from dataclasses import dataclass

from ft.engine.core.events import Notice
from ft.engine.model.source import SourceModel
from ft.tools.llama_cpp import LlamaCpp
from ft.tools.trained import Trained


@dataclass(frozen=True)
class Precision:
    """The stored weights are rounded to the nearest in `loaded`, as loading them does. Then any adapter is added, and
    the sums are rounded stochastically to `written`."""

    computed: str  # by the run
    loaded: str
    written: str
    is_wider_than_base: bool  # an adapter in float32, on a base that is stored in 16 bits
    draw: int = 0  # seeds the rounding

    @classmethod
    def of(cls, trained: Trained, asked: str | None, tools: LlamaCpp | None) -> "Precision":
        computed = _computed_in(trained)
        written = tools.source_dtype if tools else asked or _fitting_dtype(trained, computed)
        if asked and asked != written:
            trained.report(Notice("`--dtype` is not used: the type of a GGUF file is set by `--quantize`."))
        # A run that trained every weight computed with them in its own type, and was scored so.
        keeps_own_type = trained.run and not trained.spec.adapter and written != "float32"
        is_wide = bool(trained.spec.adapter) and written == "float32" and not tools
        is_wider_than_base = is_wide and not SourceModel(trained.spec.weights).is_float32
        return cls(computed, computed if keeps_own_type else written, written, is_wider_than_base)


def _computed_in(trained: Trained) -> str:
    """The run's dtype. Any other model has that of its files."""
    if trained.run:
        return trained.run.record["plan"].get("dtype", {}).get("choice", "float32")
    return str(trained.base.config.dtype or "float32").removeprefix("torch.")


def _fitting_dtype(trained: Trained, computed: str) -> str:
    """No narrower than the run computed in, or than its base is stored in."""
    if trained.base.is_quantized or trained.spec.weights.quantize:
        return "float16" if computed == "float16" else "bfloat16"
    return "float32" if SourceModel(trained.spec.weights).is_float32 else computed
