"""Work on many cases at once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from nnunet_mmmsca.errors import MMSCAError, raise_if_any

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """The cores that this job may use, which on a cluster are fewer than the host's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_cases(work: Callable[[Item], Result], cases: Sequence[Item], *, title: str) -> list[Result]:
    """Map in threads (zlib and NumPy release the GIL), show progress, and report every bad case together."""
    results, problems = [], []
    pool = ThreadPoolExecutor(min(usable_cores(), 16))
    try:
        for future in tqdm([pool.submit(work, case) for case in cases], title, unit="case", disable=None, leave=False):
            try:
                results.append(future.result())
            except MMSCAError as error:
                problems.append(str(error))
    finally:
        pool.shutdown(cancel_futures=True)
    raise_if_any(problems)
    return results
