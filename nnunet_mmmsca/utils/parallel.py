"""Processing many cases in threads, with a progress bar."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from nnunet_mmmsca.errors import MMSCAError, as_user_error, raise_if_any
from nnunet_mmmsca.utils.files import JsonObject
from nnunet_mmmsca.utils.machine import usable_cores

MAX_THREADS = 32  # Each holds a case, and they share one interpreter.


def try_cases[Item, Result](
    work: Callable[[Item], Result], cases: Sequence[Item], *, title: str, limit: int = MAX_THREADS
) -> list[Result | MMSCAError]:
    """Map in threads (decompression and NumPy release the GIL) and show progress. A bad case yields its error."""

    def attempt(case: Item) -> Result | MMSCAError:
        try:
            return work(case)
        except Exception as error:
            return as_user_error(error, getattr(case, "name", case))

    pool = ThreadPoolExecutor(min(usable_cores(), limit))
    try:
        return list(tqdm(pool.map(attempt, cases), title, len(cases), unit="case", **progress_style()))
    finally:
        pool.shutdown(cancel_futures=True)


def map_cases[Item, Result](
    work: Callable[[Item], Result], cases: Sequence[Item], *, title: str, limit: int = MAX_THREADS
) -> list[Result]:
    """Map like `try_cases`, but raise one error that reports all the bad cases."""
    outcomes = try_cases(work, cases, title=title, limit=limit)
    raise_if_any([str(each) for each in outcomes if isinstance(each, MMSCAError)])
    return [each for each in outcomes if not isinstance(each, MMSCAError)]


def progress_style() -> JsonObject:
    """Return tqdm's options: a live bar on a terminal, and an occasional line in a job's log."""
    return {"leave": False} if sys.stderr.isatty() else {"delay": 10, "mininterval": 10}
