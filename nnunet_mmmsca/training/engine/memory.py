"""Host memory: how much this job may use, and how it is allocated."""

import ctypes
import math
import platform
from pathlib import Path, PurePosixPath

import psutil
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

GIB = 2**30
TRAINER_BYTES = 4 * GIB  # torch, CUDA and the batches under way.
CPU_CACHE_BYTES = 2 * GIB  # On a CPU the network needs the memory, and reading is a small part of a step.
VALUES_PER_VOXEL = 1024  # What a CPU step of a full-width network holds for each voxel of its batch.

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def cache_budget(*, on_cpu: bool, ranks: int) -> int:
    """Each rank's bytes for decoded cases: half of what the trainers themselves leave."""
    budget = max(0, usable_bytes() // ranks - TRAINER_BYTES) // 2
    return min(budget, CPU_CACHE_BYTES) if on_cpu else budget


def usable_bytes() -> int:
    return min([psutil.virtual_memory().available, *cgroup_limits()])


def host_has_room() -> bool:
    """Other jobs may have started since the budget was set, each with a budget of its own."""
    memory = psutil.virtual_memory()
    return memory.available > memory.total / 4


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits that Slurm or a container set on this process's control group and its parents."""
    membership, limits = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1 or 2.
        relative = PurePosixPath(group.lstrip("/"))
        files = [root / "sys/fs/cgroup" / controllers / folder / name for folder in (relative, *relative.parents)]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return limits


def keep_freed_memory(configuration: ConfigurationManager, *, bytes_per_value: int) -> None:
    """glibc hands large blocks back to the kernel, which then zeroes every feature map anew in each CPU step.

    Kept blocks fragment, so they are kept only where there is room for twice what a step needs.
    """
    step = configuration.batch_size * math.prod(configuration.patch_size) * VALUES_PER_VOXEL * bytes_per_value
    if platform.libc_ver()[0] == "glibc" and 2 * step <= usable_bytes():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
