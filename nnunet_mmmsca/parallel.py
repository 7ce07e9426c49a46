"""Work on many cases at once."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from nnunet_mmmsca.errors import MMSCAError, explained, raise_if_any

MAX_THREADS = 32  # Each holds a case, and they share one interpreter.

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """The cores that this job may use, which on a cluster are fewer than the host's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def try_cases(
    work: Callable[[Item], Result], cases: Sequence[Item], *, title: str, most: int = MAX_THREADS
) -> list[Result | MMSCAError]:
    """Map in threads (decompression and NumPy release the GIL) and show progress. A bad case yields its error."""

    def attempt(case: Item) -> Result | MMSCAError:
        try:
            return work(case)
        except Exception as error:
            return explained(error, getattr(case, "name", case))

    pool = ThreadPoolExecutor(min(usable_cores(), most))
    try:
        return list(tqdm(pool.map(attempt, cases), title, len(cases), unit="case", **progress_style()))
    finally:
        pool.shutdown(cancel_futures=True)


def map_cases(
    work: Callable[[Item], Result], cases: Sequence[Item], *, title: str, most: int = MAX_THREADS
) -> list[Result]:
    """Reports every bad case together."""
    outcomes = try_cases(work, cases, title=title, most=most)
    raise_if_any([str(each) for each in outcomes if isinstance(each, MMSCAError)])
    return [each for each in outcomes if not isinstance(each, MMSCAError)]


def progress_style() -> dict[str, Any]:
    """A live bar on a terminal, and in a job's log a line now and then."""
    return {"leave": False} if sys.stderr.isatty() else {"delay": 10, "mininterval": 10}
