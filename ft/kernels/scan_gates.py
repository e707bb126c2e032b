"""How much of a recurrent layer's state each token keeps, and how strongly it writes."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Decay(NamedTuple):
    """A head's time step is `softplus(step + bias)` within `limits`, and it decays at the rate `exp(log_rate)`."""

    log_rate: Tensor
    bias: Tensor
    limits: tuple[float, float] = (0.0, math.inf)


def scan_gates(step: Tensor, strength: Tensor | None, decay: Decay) -> tuple[Tensor, Tensor]:
    """The scan's `log_decay` and `beta` in float32. Beta is the sigmoid of `strength`, or without it the time step."""
    time_step = F.softplus(step.float() + decay.bias).clamp(*decay.limits)
    return -decay.log_rate.float().exp() * time_step, time_step if strength is None else strength.float().sigmoid()
