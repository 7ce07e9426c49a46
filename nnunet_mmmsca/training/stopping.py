"""SIGTERM and Ctrl-C, put off until a training step has ended."""

from __future__ import annotations

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

import torch
from torch import distributed

ECHO_SECONDS = 2  # When the parent of DDP ranks dies, each of its threads sends them a SIGINT.


class StopRequest:
    """While entered, a signal is only noted. A second Ctrl-C stops at once.

    Loader processes that are forked meanwhile inherit the handler. They too outlive a signal to the whole group,
    so that the trainer can save first and then shut them down.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._noted_at = 0.0
        self._owner = os.getpid()
        # On gloo, so that asking the other ranks does not wait for the GPU.
        self._ranks: Any = distributed.new_group(backend="gloo") if distributed.is_initialized() else None

    def __enter__(self) -> StopRequest:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._noted_at = number, time.monotonic()
        elif time.monotonic() - self._noted_at > ECHO_SECONDS and (
            number == signal.SIGINT or os.getpid() != self._owner
        ):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Under DDP, all ranks must stop after the same step."""
        if self._ranks is None:
            return self.signal
        number = torch.tensor(self.signal)
        distributed.all_reduce(number, distributed.ReduceOp.MAX, self._ranks)
        return int(number)
