from torch import Tensor

from ft.kernels.c.library import call, typed
from ft.kernels.running_softmax import Running


def advance(logits: Tensor, first_word: int, targets: Tensor, scale: float, running: Running) -> None:
    width = 0 if running.weighted is None else running.weighted.shape[1]
    arrays = targets.long().contiguous(), running.top, running.total, running.picked
    call(
        "advance_softmax",
        typed(logits),
        typed(running.weighted),
        *arrays,
        *logits.shape,
        width,
        first_word,
        float(scale),
    )
