"""What a measurement was made on."""

import platform
import re
from importlib import metadata
from pathlib import Path

from nnunet_mmmsca.parallel import usable_cores


def describe_machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    return f"{usable_cores()} cores of {named[1] if named else platform.machine()}; {versions}"


def describe_device(device: str) -> str:
    import torch  # The benchmark of scoring does without it.

    from nnunet_mmmsca.training.engine.arithmetic import has_bfloat16

    return (
        torch.cuda.get_device_name() if device == "cuda" else f"CPU {'with' if has_bfloat16() else 'without'} bfloat16"
    )
