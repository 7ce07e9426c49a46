"""Choosing a device, and the precision and memory layout that are fastest on it."""

import functools
import os

import torch
from torch import Tensor

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.engine.layers import channels_last


def choose_device(wanted: str | None) -> str:
    available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    if wanted and not available.get(wanted.partition(":")[0]):
        raise MMSCAError(f"torch {torch.__version__} finds no {wanted} device. Leave out -device, or use -device cpu.")
    if wanted and wanted not in (*available, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        raise MMSCAError(f"There is no device {wanted}. torch finds {torch.cuda.device_count()} GPUs.")
    return wanted or ("cuda" if available["cuda"] else "cpu")


def describe_device(device: str) -> str:
    if device == "cpu":
        return f"CPU {'with' if fastest_dtype(torch.device(device)) == torch.bfloat16 else 'without'} bfloat16"
    return torch.cuda.get_device_name() if device == "cuda" else device


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=fastest_dtype(device) != torch.float32)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return float16 on CUDA, as in nnU-Net, and bfloat16 on a CPU where that is fast and not switched off."""
    if device.type == "cuda":
        return torch.float16
    wanted = device.type == "cpu" and os.environ.get("MMSCA_BFLOAT16") != "0"
    return torch.bfloat16 if wanted and upstream.has_bfloat16() else torch.float32


def in_fastest_layout(images: Tensor, *, compiled: bool) -> Tensor:
    """Make the input, and so the convolutions, channels-last. On a GPU that needs the norm that the compiler fuses."""
    if compiled or images.device.type == "cpu":
        return images.contiguous(memory_format=channels_last(images.ndim))
    return images


@functools.cache
def why_not_compile(device: torch.device) -> str | None:
    """Return why torch.compile fails on a tiny function (no Triton, C compiler or supported GPU), or None."""
    try:
        torch.compile(lambda value: value.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # Each missing dependency raises a different error.
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
