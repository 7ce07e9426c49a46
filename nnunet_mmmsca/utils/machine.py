"""The machine and the software that a command runs on, and faster imports of large packages."""

import atexit
import gc
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

PACKAGES = (
    "nnunet-mmmsca",
    "nnunetv2",
    "torch",
    "batchgenerators",
    "batchgeneratorsv2",
    "dynamic-network-architectures",
    "numpy",
)


def usable_cores() -> int:
    """Return the number of cores that this job may use, which on a cluster is fewer than the host has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause garbage collection, which would repeatedly scan the long-lived objects that torch and nnU-Net create."""
    gc.disable()
    modules = len(sys.modules)
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Otherwise the triton of torch 2.15 prints its objects as leaks.
        gc.enable()
