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
