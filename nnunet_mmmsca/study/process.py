"""A run's worker process, its log, and the record of how it ended."""

import io
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.states import Phase, State, log_of, write_state

_ERROR = re.compile(r"[\w.]+(Error|Exception)\b")  # Hints and warnings may follow it.
STOCK_LOADERS = 12  # nnU-Net starts so many if the host has the cores, even in a job that has fewer.


@dataclass(frozen=True)
class Slot:
    """The part of a machine that one run gets."""

    device: str
    cores: int
    gpu: str | None = None  # As CUDA_VISIBLE_DEVICES names it.

    @property
    def environment(self) -> dict[str, str]:
        defaults = {"nnUNet_def_n_proc": str(min(self.cores, 8))}
        if self.device == "cpu" or self.cores < STOCK_LOADERS:  # On a CPU, loaders only take cores from the network.
            defaults["nnUNet_n_proc_DA"] = "0" if self.device == "cpu" else str(self.cores)
        return defaults | dict(os.environ) | ({} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu})


class Worker:
    def __init__(self, run: Run, slot: Slot, *, job: str = "") -> None:
        self._run, self._job, self._stopped, self._last_line, self._error = run, job, False, "", ""
        self._record("running")
        threads = slot.cores if slot.device == "cpu" else 1
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "nnunet_mmmsca.study", slot.device, str(threads), run.name],
            env=slot.environment | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def stop(self) -> None:
        """Our trainers then save after the current step."""
        self._stopped = True
        self._process.terminate()

    def wait(self, on_line: Callable[[str], object] = str) -> State:
        # If the worker is killed, its processes may live on and keep its output open. So wait for the worker itself.
        reader = threading.Thread(target=self._follow, args=(on_line,), daemon=True)
        reader.start()
        code = self._process.wait()
        reader.join(timeout=5)
        if not code:
            return self._record("finished")
        if self._stopped or code in (-signal.SIGINT, 128 + signal.SIGINT):
            return self._record("stopped")
        killed = code < 0 and f"killed by {signal.Signals(-code).name}" + ", perhaps for lack of memory" * (code == -9)
        return self._record("failed", killed or self._error.removeprefix("nnunet_mmmsca.errors.") or self._last_line)

    def _follow(self, on_line: Callable[[str], object]) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process, self._run.workspace.log(self._run.name).open("a", encoding="utf-8", buffering=1) as log:
            with suppress(BrokenPipeError):
                pickle.dump(self._run, self._process.stdin)
                self._process.stdin.flush()
            for line in io.TextIOWrapper(self._process.stdout, "utf-8", errors="replace"):
                log.write(line)
                self._last_line = line.strip() or self._last_line
                self._error = line.strip() if _ERROR.match(line) else self._error
                on_line(line)

    def _record(self, phase: Phase, cause: str = "") -> State:
        write_state(self._run.workspace, self._run.name, state := self._run.state(phase, job=self._job, cause=cause))
        return state


def failure(run: Run, state: State) -> str:
    ending = f"failed: {state.cause.removesuffix('.')}" if state.phase == "failed" else "did not finish"
    return f"{run} {ending}. Its log is {log_of(run.workspace, run.name, state)}."
