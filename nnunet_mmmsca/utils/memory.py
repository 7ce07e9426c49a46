"""Host memory: how much this job may use, and how it is allocated."""

import ctypes
import math
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import psutil

GIB = 2**30
TRAINER_BYTES = 4 * GIB  # torch, CUDA and the batches in flight.
CPU_CACHE_BYTES = 2 * GIB  # On a CPU the network needs the memory, and reading is a small part of a step.
VALUES_PER_VOXEL = 1024  # What a CPU step of a full-width network holds for each voxel of its batch.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP_FREED = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
_GLIBC_USUAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}  # Where glibc itself settles.


def cache_budget(*, on_cpu: bool, ranks: int) -> int:
    """Return the bytes that each rank may use for decoded cases: half of what the trainers themselves leave."""
    budget = max(0, usable_bytes() // ranks - TRAINER_BYTES) // 2
    return min(budget, CPU_CACHE_BYTES) if on_cpu else budget


def usable_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit for limit, _ in cgroup_memory())])


def has_free_memory() -> bool:
    """Return whether a quarter of the host's and the job's memory is free. Other runs have budgets of their own."""
    host = psutil.virtual_memory()
    return all(used < 0.75 * limit for limit, used in [(host.total, host.total - host.available), *cgroup_memory()])


def cgroup_memory(root: Path = Path("/")) -> list[tuple[int, int]]:
    """Return each limit that Slurm or a container set on this process's cgroup or a parent, and the bytes in use.

    Cached files do not count as in use, because the kernel drops them before it kills.
    """
    membership, limits = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1 or 2.
        relative = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (relative, *relative.parents)):
            if (folder / name).exists() and (limit := (folder / name).read_text().strip()).isdecimal():
                used = re.findall(r"^(?:anon|total_rss) (\d+)$", (folder / "memory.stat").read_text(), re.MULTILINE)
                limits.append((int(limit), sum(map(int, used))))
    return limits


def keep_freed_memory(batch_size: int, patch_size: Sequence[int], *, bytes_per_value: int) -> None:
    """Stop glibc from handing large blocks back to the kernel, which zeroes every feature map anew in each CPU step."""
    if _can_keep(batch_size * math.prod(patch_size) * VALUES_PER_VOXEL * bytes_per_value):
        _tune_allocator(_KEEP_FREED)


@contextmanager
def keeping_freed_memory(needed: int) -> Iterator[None]:
    """Keep freed memory within the block, for work that takes `needed` bytes. Then hand it back to the kernel."""
    if not _can_keep(needed):
        yield
        return
    _tune_allocator(_KEEP_FREED)
    try:
        yield
    finally:
        _tune_allocator(_GLIBC_USUAL)
        ctypes.CDLL(None).malloc_trim(0)


def _can_keep(needed: int) -> bool:
    """Return whether this is glibc and there is room for twice the bytes `needed`, since kept blocks fragment."""
    return platform.libc_ver()[0] == "glibc" and 2 * needed <= usable_bytes()


def _tune_allocator(settings: dict[int, int]) -> None:
    for key, value in settings.items():
        ctypes.CDLL(None).mallopt(key, value)
