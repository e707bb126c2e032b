"""AdamW whose two moments stay on a GPU's host, or on a CPU's disk. They visit the device in pieces."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ft.engine.core.sharding import local, sharded_like
from ft.engine.device.disk import drop_pages, to_disk
from ft.engine.device.pinned import pinned_bytes

_MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECE = 1 << 23  # values


class OffloadedAdamW(torch.optim.AdamW):
    """It computes and saves what PyTorch's fused AdamW does."""

    @classmethod
    def like(cls, optimizer: Any) -> "OffloadedAdamW":
        return cls([dict(group) for group in optimizer.param_groups], fused=True)

    def new_moment(self, weight: Tensor) -> Tensor:
        """Zeros, sharded as the weight is."""
        own = local(weight)
        if not own.numel():
            return torch.zeros_like(weight, device="cpu")
        if own.is_cpu:
            return sharded_like(weight, to_disk(torch.zeros_like(own)))
        return sharded_like(weight, pinned_bytes(own.nbytes).view(own.dtype).view(own.shape))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)

    def _update(self, weight: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state |= {name: self.new_moment(weight) for name in _MOMENTS}
        tensors = weight, weight.grad, *(state[name] for name in _MOMENTS)
        for values, gradient, *stored in zip(*(local(x).view(-1).split(_PIECE) for x in tensors), strict=True):
            mean, square = moments = [each.to(weight.device, non_blocking=True) for each in stored]
            step = state["step"].clone()
            adamw(
                params=[values],
                grads=[gradient],
                exp_avgs=[mean],
                exp_avg_sqs=[square],
                max_exp_avg_sqs=[],
                state_steps=[step],
                fused=True,
                found_inf=getattr(self, "found_inf", None),
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")},
            )
            for home, moment in zip(stored, moments, strict=True):
                if moment is not home:
                    home.copy_(moment, non_blocking=True)
                drop_pages(home)
        state["step"] = step
