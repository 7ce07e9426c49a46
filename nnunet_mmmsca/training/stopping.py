"""SIGTERM and Ctrl-C, put off until a training step has ended."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import distributed

ECHO_SECONDS = 2  # When the parent of DDP ranks dies, each of its threads sends them a SIGINT.
_NUMBERS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """While entered, a signal is only noted. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._noted_at = 0.0
        # On gloo, so that asking the other ranks does not wait for the GPU.
        self._ranks: Any = distributed.new_group(backend="gloo") if distributed.is_initialized() else None

    def __enter__(self) -> StopRequest:
        numbers = _NUMBERS if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._noted_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._noted_at > ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Under DDP, all ranks must stop after the same step."""
        if self._ranks is None:
            return self.signal
        number = torch.tensor(self.signal)
        distributed.all_reduce(number, distributed.ReduceOp.MAX, self._ranks)
        return int(number)


@contextmanager
def sheltering() -> Iterator[None]:
    """Processes that start meanwhile outlive a signal to the whole job, so whoever starts them must end them."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _NUMBERS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
