"""What ft adds to the Trainer's optimizer: PoLoRA, few tensors to update, a gate on the device, and state by weight."""

from typing import Any

import torch
from torch import Tensor, nn

from ft.engine.core.sharding import axes_of, copy_into, local
from ft.engine.device.disk import drop_pages
from ft.engine.model.model import Model
from ft.engine.train.offloaded_adamw import OffloadedAdamW
from ft.engine.train.polora import PoLoRA
from ft.recipes.schema import POLORA_STEP, Train


class OptimizerWrapper:
    """Adds those to `optimizer` by regrouping its weights. It must not have stepped yet."""

    def __init__(self, model: Model, optimizer: Any, train: Train) -> None:
        self.model, self.optimizer = model, optimizer
        self.has_gate = isinstance(optimizer, torch.optim.AdamW) and bool(optimizer.defaults["fused"])
        self._place_of: dict[Tensor, tuple[Tensor, slice]] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        optimizer.register_step_pre_hook(self._attach_gradients)
        optimizer.register_step_post_hook(model.count_update)
        self._own_state: dict[Tensor, dict[str, Tensor]] = {}  # of the weights that `optimizer` does not step
        if train.optimizer == "polora":
            self._add_polora(train.weight_decay)
        for group in list(optimizer.param_groups):
            if self.has_gate:
                self._merge(group)
            # One fused update can take only weights that lie on the same axes of the mesh.
            weights = group["params"]
            for index, axes in enumerate(sorted(set(map(axes_of, weights)))):
                own = [weight for weight in weights if axes_of(weight) == axes]
                if index:
                    optimizer.add_param_group({**group, "params": own})
                else:
                    group["params"] = own

    def gate(self, grad_norm: Tensor) -> None:
        """Makes the next update do nothing unless `grad_norm` is finite, as a `GradScaler` would."""
        self.optimizer.found_inf = grad_norm.isfinite().logical_not().float()

    def state_of(self, weight: Tensor) -> dict[str, Any]:
        """The optimizer's state for one weight, also if it is part of a merged tensor."""
        if weight in self._own_state:
            return self._own_state[weight]
        if weight not in self._place_of:
            return self.optimizer.state.get(weight, {})
        run, place = self._place_of[weight]
        return {part: x[place].view(weight.shape) if x.ndim else x for part, x in self.optimizer.state[run].items()}

    def restore(self, weight: Tensor, part: str, value: Any) -> None:
        if weight in self._own_state:
            self._own_state[weight][part].copy_(value)
            return
        holder, place = self._place_of.get(weight, (weight, None))
        state = self.optimizer.state[holder]
        if not isinstance(value, Tensor):
            state[part] = value
        elif value.shape != weight.shape:
            state[part] = value.to(self.model.device, copy=True)
        elif isinstance(self.optimizer, OffloadedAdamW):
            state[part] = self.optimizer.new_moment(weight)
            copy_into(state[part], value)
            drop_pages(local(state[part]))
        elif place is None:  # sharded as its weight is
            state[part] = torch.empty_like(weight, dtype=value.dtype)
            copy_into(state[part], value)
        else:
            if part not in state:
                state[part] = torch.zeros_like(holder)
            state[part][place] = value.flatten()

    def _add_polora(self, weight_decay: float) -> None:
        """Takes LoRA's pairs out of the optimizer. PoLoRA steps them whenever that steps the rest."""
        polora = PoLoRA(self.model.module, self.model.device)
        self._own_state = polora.state
        for group in self.optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in polora.state]

        def step(optimizer: Any, *unused: Any) -> None:
            rate = float(optimizer.param_groups[0]["lr"])
            found_inf = getattr(optimizer, "found_inf", None)
            polora.step(POLORA_STEP * rate, weight_decay * rate, None if found_inf is None else found_inf == 0)

        self.optimizer.register_step_pre_hook(step)

    def _attach_gradients(self, *unused: Any) -> None:
        """Points the merged tensors at their gradients before each update, in case `zero_grad` was called."""
        for merged, gradient in self._gradients.items():
            merged.grad = gradient

    def _merge(self, group: dict[str, Any]) -> None:
        """Replaces contiguous adapters with one tensor. AdamW is elementwise, and they always get a gradient."""
        flat, adapters = self.model.flat, set(self.model.joined_adapters).intersection(group["params"])
        if not (flat and adapters):
            return
        group["params"] = [weight for weight in group["params"] if weight not in adapters]
        for run in flat.runs(adapters):
            whole = flat.span(run)
            merged = nn.Parameter(flat.values[whole])
            self._gradients[merged] = flat.gradients[whole]
            group["params"].append(merged)
            for weight in run:
                start = flat.starts[weight] - whole.start
                self._place_of[weight] = merged, slice(start, start + weight.numel())
