"""The output layer fused with its loss. Logits exist for one chunk of tokens at a time, in one buffer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ft.kernels.dispatch import Implementation, no_autocast, pick, product_dtype
from ft.kernels.logprobs import LOWEST, LogitTransform, kept_scores
from ft.kernels.products import linear, multiply
from ft.kernels.running_softmax import Running, advance

# Gives the [tokens, vocab] mask of kept tokens for a run of tokens, or None if all are kept.
Keep = Callable[[slice], Tensor | None]
# Given some rows' logits, gives a value for each row. With that value's gradient, it overwrites the logits with theirs.
RowLoss = Callable[[Tensor, slice, Tensor | None], Tensor]
# Small probabilities would underflow in float16 before the loss scale reaches them.
_FLOAT16_LIFT = 256.0
_STREAMED_WORDS = 2048
_STREAMED_TOKENS = 1024
_ROW_MULTIPLE = 16  # a GPU reads and multiplies rows of logits at full speed only if their stride is a multiple of it


class Replaced(NamedTuple):
    """Trained tokens: these rows stand in for those of a frozen weight."""

    ids: Tensor
    rows: Tensor

    def logits(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        dtype = product_dtype(hidden)
        own_bias = None if bias is None else bias.index_select(0, self.ids).to(dtype)
        return F.linear(hidden.to(dtype), self.rows.to(dtype), own_bias)


def new_logits(like: Tensor, rows: int, vocabulary: int, implementation: Implementation) -> Tensor:
    """An empty [rows, vocabulary], whose stride is padded on a GPU."""
    padding = -vocabulary % _ROW_MULTIPLE if implementation == "triton" or like.is_cuda else 0
    return like.new_empty(rows, vocabulary + padding)[:, :vocabulary]


def all_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    implementation: Implementation,
    replaced: Replaced | None = None,
) -> Tensor:
    """`transform(hidden @ weight.T + bias)`, for sampling and for a teacher. Not for autograd."""
    hidden = hidden.to(product_dtype(hidden))
    vocabulary = len(weight)
    if hidden.is_cpu and implementation != "triton":
        logits = linear(hidden, weight, bias, implementation)
    else:
        [(_, logits)] = _chunks(hidden, weight.to(hidden.dtype), bias, len(hidden), implementation)
    if replaced:
        logits.index_copy_(1, replaced.ids, replaced.logits(hidden, bias))
    if transform == LogitTransform():
        return logits
    with_padding = logits.as_strided((len(logits), max(vocabulary, logits.stride(0))), logits.stride())
    return transform(with_padding.float())[:, :vocabulary]


def head_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    chunk_tokens: int,
    implementation: Implementation,
    keep: Keep | None = None,
    replaced: Replaced | None = None,
) -> Tensor:
    """The float32 log-probability of each target under `transform(hidden @ weight.T + bias)`."""
    hidden, weight, bias = _as_needed(hidden, weight, bias)
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    if is_frozen and hidden.is_cpu and implementation != "triton" and keep is None and not transform.cap:
        runs = zip(hidden.split(_STREAMED_TOKENS), targets.split(_STREAMED_TOKENS), strict=True)
        settings = transform.scale, implementation
        return torch.cat(
            [_StreamedHead.apply(x, *_columns(replaced, x, bias), weight, bias, own, *settings) for x, own in runs]
        )
    cross_entropy = pick(cross_entropy_, "triton" if implementation == "triton" else "torch")  # it has no twin in C

    def loss(logits: Tensor, rows: slice, grad: Tensor | None) -> Tensor:
        return cross_entropy(logits, targets[rows], keep(rows) if keep else None, transform, grad)

    return head_loss(hidden, weight, bias, loss, chunk_tokens, implementation, replaced)


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    loss: RowLoss,
    chunk_tokens: int,
    implementation: Implementation,
    replaced: Replaced | None = None,
) -> Tensor:
    """The float32 value of `loss` for each row of `hidden @ weight.T + bias`."""
    columns = _columns(replaced, hidden, bias)
    return _Head.apply(*_as_needed(hidden, weight, bias), *columns, loss, chunk_tokens, implementation)


def _columns(replaced: Replaced | None, hidden: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The trained tokens' logits, and their ids. Autograd takes the gradient from those logits on."""
    return (replaced.logits(hidden, bias), replaced.ids) if replaced else (None, None)


def _as_needed(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """A Function cannot tell from the inside that no gradient will be asked for."""
    if torch.is_grad_enabled():
        return hidden, weight, bias
    return hidden.detach(), weight.detach(), None if bias is None else bias.detach()


def cross_entropy_(
    logits: Tensor, targets: Tensor, keep: Tensor | None, transform: LogitTransform, grad: Tensor | None
) -> Tensor:
    """Each target's log-probability. Overwrites `logits`: with their gradient, if that of the result is given.

    On a CPU this is faster than `row_sums` and then `row_gradient`, because it takes each exponential once.
    """
    scores = transform(logits.float())
    slope = (scores / transform.cap).square_().neg_().add_(1) if transform.cap and grad is not None else None
    if keep is not None:
        scores = kept_scores(scores, keep, targets)
    scores.sub_(scores.amax(dim=1, keepdim=True))
    picked = scores.gather(1, targets[:, None])
    total = scores.exp_().sum(dim=1, keepdim=True)
    if grad is not None:
        grad = grad[:, None] * transform.scale
        scores.mul_(-grad / total).scatter_add_(1, targets[:, None], grad)
        if slope is not None:
            scores.mul_(slope)
        if scores is not logits:
            logits.copy_(scores)
    return picked.sub_(total.log()).squeeze(1)


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, limit: int, implementation: Implementation
) -> Iterator[tuple[slice, Tensor]]:
    """The logits of each of a few equal runs of tokens."""
    tokens = len(hidden)
    size = -(-tokens // -(-tokens // limit)) if tokens else 1
    buffer = new_logits(hidden, min(size, tokens), len(weight), implementation)
    for start in range(0, tokens, size):
        rows = slice(start, min(start + size, tokens))
        logits = multiply(hidden[rows], weight.T, implementation, out=buffer[: rows.stop - start])
        yield rows, logits if bias is None else logits.add_(bias)


class _Head(torch.autograd.Function):
    """With a frozen head, each token's gradient is one vector times a number that the loss supplies later.
    The forward pass keeps that vector, so the logits are made once. A trained head makes them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        columns: Tensor | None,
        ids: Tensor,
        loss: RowLoss,
        chunk_tokens: int,
        implementation: Implementation,
    ) -> Tensor:
        dtype = product_dtype(hidden)
        ctx.trains_head = any(ctx.needs_input_grad[1:3])
        assert columns is None or not ctx.trains_head
        ctx.settings = loss, chunk_tokens, implementation
        ctx.lift = _FLOAT16_LIFT if dtype == torch.float16 else 1.0
        keeps_slopes = any(ctx.needs_input_grad) and not ctx.trains_head
        with no_autocast(hidden):
            hidden, matrix = hidden.to(dtype), weight.to(dtype)
            values = hidden.new_empty(len(hidden), dtype=torch.float32)
            slopes = hidden.new_empty(hidden.shape) if keeps_slopes else None
            column_slopes = torch.empty_like(columns) if keeps_slopes and columns is not None else None
            for rows, logits in _chunks(hidden, matrix, bias, chunk_tokens, implementation):
                if columns is not None:
                    logits.index_copy_(1, ids, columns[rows])
                values[rows] = loss(logits, rows, torch.full_like(values[rows], ctx.lift) if keeps_slopes else None)
                if column_slopes is not None:
                    column_slopes[rows] = logits.index_select(1, ids)
                    logits.index_fill_(1, ids, 0)
                if slopes is not None:
                    multiply(logits, matrix, implementation, out=slopes[rows])
        ctx.save_for_backward(*((hidden, weight, bias) if ctx.trains_head else (slopes, column_slopes)))
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.trains_head:
            grad_hidden, grad_columns = _scaled_slopes(ctx.saved_tensors, grad / ctx.lift)
            return grad_hidden, None, None, grad_columns, *(None,) * 4
        hidden, weight, bias = ctx.saved_tensors
        loss, chunk_tokens, implementation = ctx.settings
        matrix = weight.to(hidden.dtype)
        grad_hidden = hidden.new_empty(hidden.shape)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows, logits in _chunks(hidden, matrix, bias, chunk_tokens, implementation):
            loss(logits, rows, grad[rows])
            multiply(logits, matrix, implementation, out=grad_hidden[rows])
            if grad_weight is not None:
                multiply(logits.T, hidden[rows], implementation, into=grad_weight)
            if grad_bias is not None:
                grad_bias.add_(logits.sum(0, dtype=torch.float32))
        return grad_hidden, grad_weight, grad_bias, *(None,) * 5


class _StreamedHead(torch.autograd.Function):
    """A frozen head on a CPU. The vocabulary goes by in blocks whose logits stay in the cache, under a running
    softmax. Each token's gradient is its target's row of the head, less the mean row under that softmax."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        columns: Tensor | None,
        ids: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        implementation: Implementation,
    ) -> Tensor:
        dtype = product_dtype(hidden)
        mean = torch.zeros(hidden.shape) if any(ctx.needs_input_grad) else None
        running = Running(
            torch.full(targets.shape, LOWEST), torch.zeros(targets.shape), torch.zeros(targets.shape), mean
        )
        with no_autocast(hidden):
            hidden = hidden.to(dtype)
            for start in range(0, len(weight), _STREAMED_WORDS):
                words = slice(start, start + _STREAMED_WORDS)
                block = weight[words].to(dtype)
                logits = linear(hidden, block, None if bias is None else bias[words].to(dtype), implementation)
                if columns is not None:
                    is_here = (ids >= start) & (ids < words.stop)
                    logits.index_copy_(1, ids[is_here] - start, columns[:, is_here])
                pick(advance, implementation)(logits, start, targets, scale, running)
                if columns is not None:
                    logits.index_fill_(1, ids[is_here] - start, 0)
                if mean is not None:
                    multiply(logits, block, implementation, into=mean)
        if mean is not None:
            target_rows = weight[targets]
            column_slopes = None
            if columns is not None:
                is_target = targets[:, None] == ids
                target_rows.masked_fill_(is_target.any(dim=1, keepdim=True), 0)
                shares = (columns.float() * scale - running.top[:, None]).exp_().div_(running.total[:, None])
                column_slopes = (is_target.float() - shares).mul_(scale)
            ctx.save_for_backward(mean.div_(-running.total[:, None]).add_(target_rows).mul_(scale), column_slopes)
        return running.picked - running.top - running.total.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_scaled_slopes(ctx.saved_tensors, grad), *(None,) * 6


def _scaled_slopes(slopes: tuple[Tensor | None, ...], grad: Tensor) -> list[Tensor | None]:
    return [None if each is None else each * grad[:, None] for each in slopes]
