"""Each process holds some of a layer's routed experts, and tokens travel to theirs and back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from ft.engine.core.batch import rows_at
from ft.engine.core.sharding import is_sharded
from ft.engine.model.experts import ApplyExperts, experts_in
from ft.engine.model.layers import replaced_forward
from ft.engine.parallel.exchange import all_to_all


def split_experts(layer: nn.Module, mesh: DeviceMesh, *, shards_copies: bool, has_adapter: bool) -> None:
    """With `shards_copies`, the processes that have the same experts each hold a shard, as `fsdp` would have it."""
    outermost = {experts_in(module): module for module in reversed(list(layer.modules()))}
    placements = [Shard(1) if shards_copies else Replicate(), Shard(0)]
    for experts, module in outermost.items():
        weights = {} if experts is None else dict(experts.named_parameters(recurse=False))
        # Whatever an adapter trains stays whole.
        if not weights or (has_adapter and any(weight.requires_grad for weight in weights.values())):
            continue
        for name, weight in weights.items():
            shard = distribute_tensor(weight.data, mesh, placements, src_data_rank=None)
            setattr(experts, name, nn.Parameter(shard, weight.requires_grad))
        experts.exchange = Exchange(mesh, experts.num_experts)
        module.forward = partial(_with_all_experts, experts, module.forward)


def split_weights(network: nn.Module) -> set[nn.Parameter]:
    """The weights that `split_experts` has split. Their gradients arrive summed over all processes."""
    return {weight for experts in _split_modules(network) for weight in experts.parameters(recurse=False)}


@contextmanager
def keeping_choices(layer: nn.Module) -> Iterator[None]:
    """Makes a recomputed layer send each token where it went before. Rounding could choose other experts, and the
    processes would then wait for tensors of other sizes.

    The choices ride in the layer's arguments, which recomputing passes again.
    """
    exchanges, own_forward = [experts.exchange for experts in _split_modules(layer)], layer.forward

    def begin(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"ft_choices": {exchange: [] for exchange in exchanges}}

    def forward(*args: Any, ft_choices: dict[Exchange, list[Tensor]] | None = None, **kwargs: Any) -> Any:
        for exchange, choices in (ft_choices or {}).items():
            exchange.choices = choices
        return own_forward(*args, **kwargs)

    with layer.register_forward_pre_hook(begin, with_kwargs=True), replaced_forward(layer, forward):
        yield


class Exchange:
    """Runs one layer's experts where they lie. All processes must call it together."""

    def __init__(self, mesh: DeviceMesh, count: int) -> None:
        self._mesh, self._count = mesh["expert"], count
        self._own_count = count // self._mesh.size()
        first = self._own_count * self._mesh.get_local_rank()
        self.own = slice(first, first + self._own_count)
        self.choices: list[Tensor] = []  # of the call of the layer that is running, once it has made them

    def own_part(self, weight: Any) -> Tensor:
        if weight.placements[0].is_shard():
            weight = weight.redistribute(placements=[Replicate(), Shard(0)])
        return weight.to_local(grad_placements=[Partial(), Shard(0)])

    def __call__(self, apply: ApplyExperts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        self.choices[:] = self.choices or [chosen]
        experts, order = self.choices[0].flatten().sort(stable=True)
        counts = torch.bincount(experts, minlength=self._count).view(self._mesh.size(), -1)
        incoming = all_to_all(counts, self._mesh)
        sent, received = torch.stack([counts, incoming]).sum(dim=2).tolist()
        rows = all_to_all(rows_at(x, order // chosen.shape[1]), self._mesh, sent, received)
        shares = all_to_all(weights.reshape(-1, 1).index_select(0, order), self._mesh, sent, received)
        own = torch.arange(self._own_count, device=x.device).repeat(self._mesh.size())
        own = own.repeat_interleave(incoming.flatten(), output_size=len(rows))[:, None]
        if not len(rows):  # the products need a row
            rows, own, shares = (F.pad(each, (0, 0, 0, 1)) for each in (rows, own, shares))
        outputs = apply(rows, own, shares, self._own_count)[: sum(received)]
        returned = all_to_all(outputs, self._mesh, received, sent)
        return returned.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(dim=1).to(x.dtype)


def _split_modules(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(vars(each).get("exchange"), Exchange)]


def _with_all_experts(experts: Any, own_forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The model's own forward, on gathered weights. This is what the exchange is compared with."""
    shards = {name: weight for name, weight in experts._parameters.items() if is_sharded(weight)}
    try:
        for name, shard in shards.items():
            whole = shard.full_tensor(grad_placements=[Partial(), Partial()])
            experts._parameters[name] = whole if shard.requires_grad else nn.Parameter(whole, requires_grad=False)
        return own_forward(*args, **kwargs)
    finally:
        experts._parameters.update(shards)
