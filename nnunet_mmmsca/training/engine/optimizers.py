"""The optimisers that the plans can name."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.utils.files import JsonObject

ADAMW_DECAY = 0.01  # torch's default. Decoupled from the gradient, nnU-Net's 3e-5 would do nothing.
MUON_DECAY = 0.05
WARM_UP = 0.05  # The share of the steps over which Muon's rate rises.
DECAY_EXPONENT = 0.9  # nnU-Net's.
SMALLEST_MATRIX = 8  # Rows and input channels. A stem reads few channels, and a head writes few.


def make_adam(kind: str, parameters: Iterable[nn.Parameter], *, rate: float, decay: float) -> torch.optim.Optimizer:
    if kind == "adamw":
        return torch.optim.AdamW(parameters, rate, weight_decay=ADAMW_DECAY, fused=True)
    return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=True)


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the weights of hidden layers, and AdamW for the stems, heads, norms and biases, at one rate.

    `torch.optim.Muon` takes only matrices, so it is given a view of each weight with one row for each filter.
    """

    def __init__(self, network: nn.Module, *, rate: float) -> None:
        named = dict(network.named_parameters())
        hidden = {name: weight for name, weight in named.items() if _is_hidden(name, weight)}
        others = [parameter for name, parameter in named.items() if name not in hidden]
        super().__init__(named.values(), {"lr": rate})
        self._views = [(weight, weight.detach().view(len(weight), -1)) for weight in hidden.values()]
        self._emulates_bfloat16 = others[0].device.type == "cpu" and not upstream.has_bfloat16()
        matrices = [view for _, view in self._views]
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon([{"params": matrices}], rate, weight_decay=MUON_DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, rate, weight_decay=ADAMW_DECAY, fused=True),
        ]

    def step(self) -> None:  # type: ignore[override]
        for weight, view in self._views:
            view.grad = None if weight.grad is None else weight.grad.reshape(view.shape)
        muon, adamw = self._parts
        muon.param_groups[0]["lr"] = adamw.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        with _WithoutBfloat16() if self._emulates_bfloat16 else nullcontext():
            muon.step()
        adamw.step()
        muon.zero_grad()  # The views would keep these gradients in memory through the next step.

    def state_dict(self) -> JsonObject:
        return {"parts": [part.state_dict() for part in self._parts]}

    def load_state_dict(self, state_dict: JsonObject) -> None:
        for part, state in zip(self._parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)


class _WithoutBfloat16(TorchFunctionMode):
    """A mode that keeps Muon's orthogonalisation out of bfloat16, which is ten times slower on a CPU that lacks it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        converts = func is torch.Tensor.bfloat16 or (func is torch.Tensor.to and kwargs.get("dtype") is torch.bfloat16)
        return args[0].clone() if converts else func(*args, **kwargs)


def warmup_poly_lr(initial: float, *, step: int, steps: int) -> float:
    """Return the rate with linear warm-up and nnU-Net's decay, per step because a short training has few epochs."""
    return initial * min(1, (step + 1) / (WARM_UP * steps)) * max(0, 1 - step / steps) ** DECAY_EXPONENT


def _is_hidden(name: str, weight: nn.Parameter) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= SMALLEST_MATRIX and "seg_layers" not in name


def use_fused_step(optimizer: torch.optim.SGD) -> None:
    """Make SGD use one fused kernel for all parameters, which also skips a float16 overflow without a host sync.

    If that happens in the very first step, torch leaves the momentum uninitialised. So it starts at zero.
    """
    upstream.let_step_skip_overflows(optimizer)
    for group in optimizer.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
