"""The entry point of a worker. Processes that nnU-Net spawns re-import any main module, except one of this name."""

import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nnunet_mmmsca.discovery import tune_torch
from nnunet_mmmsca.utils.machine import fast_imports


def _stop_with_the_study(pid: int, stop_file: Path) -> None:
    """Stop when asked, or when the study's process ends. On Windows, waiting on stdin would hang spawned processes."""
    with suppress(psutil.NoSuchProcess):
        study = psutil.Process(pid)
        while study.is_running() and study.status() != psutil.STATUS_ZOMBIE and not stop_file.exists():
            time.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    device, threads, pid, stop_file = sys.argv[1:]
    threading.Thread(target=_stop_with_the_study, args=(int(pid), Path(stop_file)), daemon=True).start()
    tune_torch()
    with fast_imports():
        from nnunet_mmmsca.study.worker import run_worker

    run_worker(pickle.load(sys.stdin.buffer), device=device, threads=int(threads))
