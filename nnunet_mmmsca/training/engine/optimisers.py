"""The optimisers that the plans can name."""

from collections.abc import Iterable

import torch
from torch import nn

ADAMW_DECAY = 0.01  # torch's default. Decoupled from the gradient, nnU-Net's 3e-5 would do nothing.


def make_adam(kind: str, parameters: Iterable[nn.Parameter], *, rate: float, decay: float) -> torch.optim.Optimizer:
    if kind == "adamw":
        return torch.optim.AdamW(parameters, rate, weight_decay=ADAMW_DECAY, fused=True)
    return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=True)


def fuse(optimiser: torch.optim.SGD) -> None:
    """One kernel for all parameters, which also skips a float16 overflow without asking the host.

    If that happens in the very first step, torch leaves the momentum uninitialised. So it starts at zero.
    """
    vars(optimiser)["_step_supports_amp_scaling"] = True
    for group in optimiser.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            if optimiser.state[parameter].get("momentum_buffer") is None:
                optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
