"""The settings that follow from the size of the data."""

import math

from ft.recipes.methods import ANSWERS, MethodSpec, usual_method

_ENOUGH_STEPS = 100
_ENOUGH_ROWS_FOR_A_LABEL = 200
_ENOUGH_STEPS_FOR_LABELS = 250  # in an epoch
_STEP_TOKENS = 550
_MOST_HELD_OUT_ROWS = 500  # a share of right answers is then known to about two points
_MOST_HELD_OUT_TOKENS = {"cpu": 40_000, "mps": 100_000, "cuda": 1_000_000}


def winning_keys(method: MethodSpec) -> dict[str, str]:
    """The keys of `train` that have beaten their defaults in a race. Only SFT has been raced."""
    return {"optimizer": "polora", "scheduler": "linear"} if method is usual_method(ANSWERS) else {}


def batch_size(method: MethodSpec, rows: int, row_tokens: float, labels: int = 0) -> int:
    """Short rows and labels each teach little, so a step takes more of them if there are enough."""
    if method.needs_rewards:
        return 4
    for_tokens = min(16, round(_STEP_TOKENS / row_tokens), rows // _ENOUGH_STEPS)
    for_labels = min(32, labels // 2, rows // _ENOUGH_STEPS_FOR_LABELS)
    return max(8, for_tokens, for_labels)


def epochs(rows: int, rows_per_step: int, labels: int) -> int:
    """Small data is gone through again, though not so often that free text is learned by heart."""
    for_steps = math.ceil(_ENOUGH_STEPS / math.ceil(rows / rows_per_step))
    for_labels = 2 if rows < _ENOUGH_ROWS_FOR_A_LABEL * labels else 1
    return min(5 if labels else 3, max(for_steps, for_labels))


def held_out_share(rows: int, row_tokens: float, device: str) -> float | None:
    """A tenth, or less where that would make each evaluation slow."""
    if rows < 3:
        return None
    count = min(_MOST_HELD_OUT_ROWS, max(16, _MOST_HELD_OUT_TOKENS[device] / row_tokens))
    return float(f"{min(0.1, count / rows):.2g}")
