"""Which device to compute on."""

import torch

from nnunet_mmmsca.errors import MMSCAError


def choose_device(wanted: str | None) -> str:
    available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    if wanted and not available.get(wanted.partition(":")[0]):
        raise MMSCAError(f"torch {torch.__version__} finds no {wanted} device. Leave out -device, or use -device cpu.")
    return wanted or ("cuda" if available["cuda"] else "cpu")
