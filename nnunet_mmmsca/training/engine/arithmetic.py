"""The precision and the memory layout that are fastest on a device, and whether it can compile."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_mmmsca.training.engine.layers import channels_last


def autocast(device: torch.device) -> torch.autocast:
    """float16 on CUDA, as in nnU-Net, and bfloat16 on a CPU where that is fast."""
    return torch.autocast(device.type, enabled=device.type == "cuda" or (device.type == "cpu" and has_bfloat16()))


def has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def in_fastest_layout(images: Tensor, *, compiled: bool) -> Tensor:
    """Convolutions follow their input's layout. On a GPU, channels-last needs the norm that the compiler fuses."""
    if compiled or images.device.type == "cpu":
        return images.contiguous(memory_format=channels_last(images.ndim))
    return images


@functools.cache
def why_not_compile(device: torch.device) -> str | None:
    """Try a tiny function, which fails without Triton, a C compiler or a supported GPU."""
    try:
        torch.compile(lambda value: value.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # Each missing piece raises an error of its own.
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


class Float32Loss(nn.Module):
    """Sums over a patch need more digits than bfloat16 has."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss
        if weights := getattr(loss, "weight_factors", None):
            vars(loss)["weight_factors"] = tuple(map(float, weights))  # The compiler cannot branch on NumPy scalars.

    def forward(self, output: Tensor | Sequence[Tensor], target: Tensor | Sequence[Tensor]) -> Tensor:
        return self.loss(output.float() if isinstance(output, Tensor) else [each.float() for each in output], target)
