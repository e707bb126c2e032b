from torch import Tensor

from ft.kernels.logprobs import LogitTransform, Sums
from ft.kernels.triton.logprobs import row_gradient, row_sums


def cross_entropy_(
    logits: Tensor, targets: Tensor, keep: Tensor | None, transform: LogitTransform, grad: Tensor | None
) -> Tensor:
    sums = row_sums(logits, targets, keep, transform, with_entropy=False)
    if grad is not None:
        row_gradient(logits, targets, keep, transform, sums, grad, None, out=logits)
    return Sums(*sums).log_probs
