"""The entry point of a worker. Processes that nnU-Net spawns re-import any main module, except one of this name."""

import os
import pickle
import signal
import sys
import threading

from nnunet_mmmsca.utils.machine import fast_imports


def _stop_with_the_study() -> None:
    """Stop this worker when the study's process ends for any reason, which closes the pipe to stdin."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    with fast_imports():
        from nnunet_mmmsca.study.worker import run_worker

    run = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_the_study, daemon=True).start()
    run_worker(run, device=sys.argv[1], threads=int(sys.argv[2]))
