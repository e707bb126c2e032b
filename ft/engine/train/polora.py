"""PoLoRA: steps each pair of LoRA matrices so that their product moves equally far in all its directions.

A and the transpose of B are treated alike, as factors with one row for each rank. A factor's momentum is whitened by
its partner and by a curvature for each of its columns, orthogonalised, and whitened again.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn

from ft.engine.plan.estimate import POLORA_GROUP_VALUES
from ft.engine.train.spectral import TINY, inverse_roots, largest_eigenvalues

_MOMENTUM = 0.7  # steps have a fixed length, so a higher one follows a small batch's noise for too long
_CURVATURE_DECAY = 0.99
_DAMPING = 1e-4
_POLAR_DAMPING = 1e-5  # directions with less than about 0.3% of the strongest one's length are not lifted
_SMALLEST_SQUARE = 1e-12  # stands in for the squared norm of a new adapter's B, which is zero


@dataclass(frozen=True, eq=False)
class _Factor:
    """A layer's A or B. For routed experts it holds one matrix for each."""

    weight: nn.Parameter
    experts: int
    is_b: bool
    scale: float  # of the pair's product

    def matrices(self, tensor: Tensor) -> Tensor:
        """A view of the weight or its gradient, as (experts, rank, width)."""
        if self.is_b:
            return tensor.unflatten(1, (-1, self.experts)).permute(2, 1, 0)
        return tensor.unflatten(0, (self.experts, -1))

    @property
    def shape(self) -> torch.Size:
        return self.matrices(torch.empty(self.weight.shape, device="meta")).shape


_Pair = tuple[_Factor, _Factor]


class PoLoRA:
    """Updates the LoRA pairs of `module`. They are whole in every process, and so is their `state`."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._groups = [_Group(pairs, device) for pairs in _grouped(list(_pairs(module)))]
        stacks = [stack for group in self._groups for stack in group.stacks]
        self.state = {weight: state for stack in stacks for weight, state in stack.state()}

    @torch.no_grad()
    def step(self, rate: float, decay: float, is_finite: Tensor | None) -> None:
        """`rate` bounds the spectral norm of each layer's change, and `decay` is the share that the weights lose.

        A matrix whose gradient is zero is left as it is, and so are all if `is_finite` is false.
        """
        for group in self._groups:
            group.step(rate, decay, is_finite)


class _Stack:
    """Factors of one shape, so that one launch serves them all."""

    def __init__(self, factors: list[_Factor], device: torch.device) -> None:
        self.factors = factors
        self.counts = [factor.experts for factor in factors]
        _, rank, width = factors[0].shape
        self.momentum = torch.zeros(sum(self.counts), rank, width, device=device)
        self.curvature = torch.zeros(sum(self.counts), 1, width, device=device)

    def state(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        parts = zip(self.factors, self.momentum.split(self.counts), self.curvature.split(self.counts), strict=True)
        for factor, momentum, curvature in parts:
            yield factor.weight, {"momentum": momentum, "curvature": curvature}

    def read(self) -> tuple[Tensor, Tensor]:
        """Returns the weights' Gram matrices: plain, and weighted by the curvature."""
        self._weights = [factor.matrices(factor.weight) for factor in self.factors]
        curvature = self.curvature + TINY
        self._column_scales = (curvature / curvature.amax(2, keepdim=True) + _DAMPING).rsqrt()
        weights = torch.cat(self._weights)
        plain = _gram(weights)
        return plain, _gram(weights.div_(self._column_scales))

    def take_gradients(self, whitening: Tensor, is_finite: Tensor | None) -> tuple[Tensor, Tensor]:
        """Updates the state. Returns which matrices move, and the Gram matrices of their whitened momentum."""
        gradients = torch.cat([factor.matrices(_gradient(factor.weight)) for factor in self.factors])
        if is_finite is not None:
            gradients.masked_fill_(~is_finite, 0)
        whitened = whitening @ gradients
        curvature = whitened.square_().mean(1, keepdim=True)
        moves = (curvature.amax(2, keepdim=True) != 0).float()
        self.curvature.lerp_(curvature, moves * (1 - _CURVATURE_DECAY))
        self.momentum.lerp_(gradients, moves * (1 - _MOMENTUM))
        nesterov = gradients.lerp_(self.momentum, _MOMENTUM)
        self._direction = torch.bmm(whitening, nesterov, out=whitened).mul_(self._column_scales)
        return moves, _gram(self._direction)

    def mix(self, mixing: Tensor) -> Tensor:
        """Finishes the direction, and returns its Gram matrices.

        They are made from the direction itself. Made from the momentum's, they would be lost in rounding where that
        has a lower rank than the adapter.
        """
        self._direction = mixing @ self._direction.mul_(self._column_scales)
        return _gram(self._direction)

    def write(self, sizes: Tensor, decay: Tensor | None) -> None:
        """Subtracts `sizes` times the direction from the weights, and `decay` times themselves."""
        change = self._direction.mul_(sizes)
        if decay is not None:
            change.addcmul_(torch.cat(self._weights), decay)
        torch._foreach_sub_(self._weights, change.split(self.counts))
        del self._weights, self._direction


class _Group:
    """Pairs of one rank. All their rank-by-rank matrices are worked on together, in the order of the stacks."""

    def __init__(self, pairs: list[_Pair], device: torch.device) -> None:
        alike: dict[tuple[bool, int], list[_Factor]] = defaultdict(list)
        for factor in (factor for pair in pairs for factor in pair):
            alike[factor.is_b, factor.shape[2]].append(factor)
        self.stacks = [_Stack(factors, device) for factors in alike.values()]
        self._sizes = [sum(stack.counts) for stack in self.stacks]
        order = [
            (factor, expert) for factors in alike.values() for factor in factors for expert in range(factor.experts)
        ]
        places = {matrix: place for place, matrix in enumerate(order)}
        partner = dict(pairs) | {b: a for a, b in pairs}
        self._partners = torch.tensor([places[partner[factor], expert] for factor, expert in order], device=device)
        self._scales = torch.tensor([factor.scale for factor, _ in order], device=device).view(-1, 1, 1)

    def step(self, rate: float, decay: float, is_finite: Tensor | None) -> None:
        plain, weighted = map(torch.cat, zip(*(stack.read() for stack in self.stacks), strict=True))
        squares, largest = largest_eigenvalues(torch.cat([plain, weighted])).clamp_(min=_SMALLEST_SQUARE).chunk(2)
        norms = squares.sqrt()
        # A layer changes by each factor's step times the other's norm, and these add up to the rate.
        lengths = rate / (self._scales * (norms + norms[self._partners]))
        whitening = (inverse_roots(weighted / largest, _DAMPING) * largest.rsqrt())[self._partners]

        parts = zip(self.stacks, whitening.split(self._sizes), strict=True)
        taken = [stack.take_gradients(own, is_finite) for stack, own in parts]
        moves, gram = map(torch.cat, zip(*taken, strict=True))
        # The orthogonalised momentum is the momentum times its Gram matrix's inverse root.
        mixing = whitening @ inverse_roots(gram / largest_eigenvalues(gram), _POLAR_DAMPING)
        mixed = [stack.mix(own) for stack, own in zip(self.stacks, mixing.split(self._sizes), strict=True)]
        sizes = moves * lengths * largest_eigenvalues(torch.cat(mixed)).rsqrt()

        for stack, own, own_moves in zip(self.stacks, sizes.split(self._sizes), moves.split(self._sizes), strict=True):
            stack.write(own, own_moves * decay if decay else None)


def _pairs(module: nn.Module) -> Iterator[_Pair]:
    """The trained pairs of matrices. The adapters of embeddings and convolutions are not among them."""
    layer: Any
    for layer in module.modules():
        for key in layer.lora_A if isinstance(layer, LoraLayer) else ():
            a = layer.lora_A[key].weight
            b = layer.lora_B[key].weight
            if a.ndim == 2 and a.requires_grad and b.requires_grad:
                experts = getattr(layer, "num_experts", 1)
                yield _Factor(a, experts, False, layer.scaling[key]), _Factor(b, experts, True, layer.scaling[key])


def _grouped(pairs: list[_Pair]) -> list[list[_Pair]]:
    """Splits the pairs by rank, and into groups small enough that their working copies take little memory."""
    groups: dict[tuple[int, int], list[_Pair]] = defaultdict(list)
    values = 0
    for a, b in pairs:
        groups[a.shape[1], values // POLORA_GROUP_VALUES].append((a, b))
        values += a.weight.numel() + b.weight.numel()
    return list(groups.values())


def _gradient(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def _gram(matrices: Tensor) -> Tensor:
    return matrices @ matrices.mT
