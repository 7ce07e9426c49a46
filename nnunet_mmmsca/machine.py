"""What a measurement or a training was made on."""

import platform
import re
from importlib import metadata
from pathlib import Path

from nnunet_mmmsca.files import read_whole_json, write_json
from nnunet_mmmsca.parallel import usable_cores

PACKAGES = (
    "nnunet-mmmsca",
    "nnunetv2",
    "torch",
    "batchgenerators",
    "batchgeneratorsv2",
    "dynamic-network-architectures",
    "numpy",
)
SETUPS_FILE = "setups.json"  # In a fold's folder.


def describe_machine(*packages: str) -> str:
    return f"{describe_processor()}; {describe_software(*packages)}"


def describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{usable_cores()} cores of {named[1] if named else platform.machine()}"


def describe_software(*packages: str) -> str:
    return ", ".join(
        [f"Python {platform.python_version()}", *(f"{name} {metadata.version(name)}" for name in packages)]
    )


def describe_device(device: str) -> str:
    import torch  # The benchmark of scoring does without it.

    from nnunet_mmmsca.training.engine.arithmetic import has_bfloat16

    if device == "cpu":
        return f"CPU {'with' if has_bfloat16() else 'without'} bfloat16"
    return torch.cuda.get_device_name() if device == "cuda" else device


def record_setup(fold: Path, *, device: str) -> None:
    """A fold that is resumed may go on elsewhere, so each setup is kept."""
    setup = {"hardware": f"{describe_device(device)}; {describe_processor()}", "software": describe_software(*PACKAGES)}
    if setup not in (known := read_setups(fold)):
        write_json(fold / SETUPS_FILE, [*known, setup])


def read_setups(fold: Path) -> list[dict[str, str]]:
    return read_whole_json(fold / SETUPS_FILE) or []
