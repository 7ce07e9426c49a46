"""A worker's process. Those that nnU-Net spawns from it import any main module again, except one of this name."""

import os
import pickle
import signal
import sys
import threading

from nnunet_mmmsca.utils.machine import fast_imports


def _stop_with_the_study() -> None:
    """Its end of the pipe closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    with fast_imports():
        from nnunet_mmmsca.study.worker import run_worker

    given = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_the_study, daemon=True).start()
    run_worker(given, device=sys.argv[1], threads=int(sys.argv[2]))
