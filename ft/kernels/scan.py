"""The recurrence of the gated delta rule and of Mamba-2, over a tree of chunks. Each head has a matrix as its state:

    state = exp(log_decay) * state
    state += outer(key, beta * (value - key @ state))       Mamba-2: outer(key, beta * value)
    output = query @ state                                  Mamba-2: query @ state + skip * value

A chunk starts from its parent's last state, and autograd sums the gradients of the children.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ft.backends.kernels import SCAN_CHUNK
from ft.kernels.dispatch import no_autocast

CHUNK = SCAN_CHUNK
LANES = 16  # runs of chunks that the Triton scan goes through side by side


class ScanInputs(NamedTuple):
    """Vectors are [tokens, heads, size], and the others [tokens, heads]. Several heads may share a query and a key."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor
    skip: Tensor | None = None  # one number for each head in Mamba-2, and None under the delta rule


class ChunkRow(NamedTuple):
    """The columns of the Triton scan's table, where -1 is no chunk. A row of zeros is padding.

    The table is one vector. It begins with the first chunk of each lane of two stages, and the end of the last lane.
    A chunk's parent is earlier in its own lane, or in the first stage.
    """

    start: Any  # its first token
    rest: Any  # tokens from there to the end of its segment
    parent: Any
    first: Any  # the first chunk of its segment
    child: Any  # the first in a list of its children
    sibling: Any  # the next in its parent's list


class Levels(NamedTuple):
    """The chunks, sorted by how many ancestors they have."""

    places: Tensor  # [chunks, size]: the flat place of each entry. Padding points past the last token
    entries: Tensor  # the other way round: each token's entry
    counts: list[int]
    parents: Sequence[Tensor]  # for each level, as indices into the level before it


def scan(
    inputs: ScanInputs, levels: Levels, wanted: Sequence[int] = (), initial: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output, and the last states of the `wanted` chunks, in float32. Roots start from `initial`, or from zeros."""
    groups = inputs.value.shape[1] // inputs.key.shape[1]

    def chunked(x: Tensor) -> Tensor:
        """As [chunks, heads, size of a chunk, ...]. Padding is zero, so it leaves the state as it is."""
        padded = F.pad(x.float(), (0, 0) * (x.ndim - 1) + (0, 1)).index_select(0, levels.places.flatten())
        return padded.unflatten(0, levels.places.shape).transpose(1, 2).contiguous()

    def for_each_head(x: Tensor) -> Tensor:
        return x if groups == 1 else x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2)

    with no_autocast(inputs.value):
        query, key, value, log_decay = map(chunked, inputs[:4])
        # Sums over the places between two tokens. A difference of running sums would lose digits.
        between = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[2]).tril(-1).cumsum(dim=2).exp().tril()
        since_start, to_end = log_decay.cumsum(dim=2).exp()[..., None], between[:, :, -1, :, None]
        scores, corrections = for_each_head(query @ key.mT) * between, []
        beta = chunked(inputs.beta)
        if inputs.skip is not None:
            value = value * beta[..., None]
        else:
            system = for_each_head(key @ key.mT) * between * beta[..., None]
            corrections = [torch.linalg.solve_triangular(system, beta.diag_embed(), upper=False, unitriangular=True)]
        parts = for_each_head(query), for_each_head(key), value, scores, since_start, to_end, *corrections
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for parents, *own in zip(levels.parents, *(x.split(levels.counts) for x in parts), strict=True):
            output, state = _scan_level(states[-1][parents] if states else initial, *own)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
            states.append(state)
    output = with_skip(torch.cat(outputs).index_select(0, levels.entries), inputs)
    return output, torch.cat(states)[list(wanted)] if wanted else None


def with_skip(read: Tensor, inputs: ScanInputs) -> Tensor:
    """The output, from what the queries have read."""
    output = read if inputs.skip is None else torch.addcmul(read, inputs.skip[:, None], inputs.value)
    return output.to(inputs.value.dtype)


def _scan_level(
    state: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Tensor,
    since_start: Tensor,
    to_end: Tensor,
    correction: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs and last states of chunks that start from `state`. `correction` applies the delta rule within one."""
    if correction is not None:
        value = correction @ (value if state is None else value - since_start * (key @ state))
    output, added = scores @ value, key.mT @ (to_end * value)
    if state is None:
        return output, added
    return output + since_start * (query @ state), added + since_start[:, :, -1:] * state


def scan_one_token(inputs: ScanInputs, state: Tensor) -> Tensor:
    """The output for one more token of each row. `state` is [rows, heads, key size, value size], and is updated."""
    groups, value = inputs.value.shape[1] // inputs.key.shape[1], inputs.value.float()[:, :, None]
    query, key = (x.float()[:, :, None, None].expand(-1, -1, groups, 1, -1).flatten(1, 2) for x in inputs[:2])
    with no_autocast(state):
        state.mul_(inputs.log_decay.float().exp()[..., None, None])
        if inputs.skip is None:
            value = value - key @ state
        state.addcmul_(key.mT, value * inputs.beta[..., None, None])
        return with_skip((query @ state)[:, :, 0], inputs)
