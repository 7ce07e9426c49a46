"""Writing a checkpoint so that the one before it is never lost."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_mmmsca.errors import DivergedError, MMSCAError
from nnunet_mmmsca.files import atomic_file

KEPT = "The last good checkpoint, if there is one, is kept, and --c continues from it."


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any]) -> None:
    if not torch.stack([weight.isfinite().all() for weight in checkpoint["network_weights"].values()]).all():
        raise DivergedError(f"Training diverged: the weights are no longer finite. {KEPT}")
    try:
        with atomic_file(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch wraps the file's OSError in an error about its own archive.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise MMSCAError(f"Could not write {path}; the disk may be full ({cause}). {KEPT}") from error


def random_state(device: torch.device) -> dict[str, Any]:
    """In types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = np.random.get_state()
    on_device = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    } | on_device


def restore_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].cpu())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
