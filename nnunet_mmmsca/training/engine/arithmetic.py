"""The precision and the memory layout that are fastest on a device, and whether it can compile."""

import functools
import math
from collections.abc import Sequence

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor, nn

from nnunet_mmmsca.training.engine.layers import channels_last


def autocast(device: torch.device, configuration: ConfigurationManager) -> torch.autocast:
    """float16 on CUDA, as in nnU-Net, and bfloat16 on a CPU where that is fast and right."""
    enabled = device.type == "cuda" or (device.type == "cpu" and suits_bfloat16(configuration))
    return torch.autocast(device.type, enabled=enabled)


def suits_bfloat16(configuration: ConfigurationManager) -> bool:
    """In torch 2.14, oneDNN's bfloat16 convolution returns wrong weight gradients for a map that is 2 voxels deep."""
    strides = zip(*configuration.pool_op_kernel_sizes, strict=True)
    smallest = min(size // math.prod(each) for size, each in zip(configuration.patch_size, strides, strict=True))
    return smallest > 2 and has_bfloat16()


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
