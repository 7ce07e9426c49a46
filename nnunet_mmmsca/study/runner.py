"""Running the folds, with progress and time left."""

import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.parallel import usable_cores
from nnunet_mmmsca.study.runs import Run

# nnU-Net's log lines, after their time stamp.
_EPOCH = re.compile(r": Epoch (\d+)\s*$")
_CASE = re.compile(r": predicting |^Subsets of ")

MAX_CPU_JOBS = 4
_CPU_ENVIRONMENT = {"nnUNet_n_proc_DA": "0"}  # On a CPU, loader processes only take cores from the network.


class Runner:
    """Runs a worker process for each. The first failure, or Ctrl-C, stops them all."""

    def __init__(self, *, logs: Path, device: str, side_by_side: bool = False) -> None:
        """On a CPU, small networks run faster `side_by_side` than sharing each step. Full-size ones need the memory."""
        self._logs, self._device, self._side_by_side = logs, device, side_by_side and device == "cpu"
        self._lock = threading.Lock()
        self._processes: list[subprocess.Popen[str]] = []
        self._stopped = False

    def run(self, runs: Sequence[Run]) -> None:
        self._jobs = min(usable_cores(), len(runs), MAX_CPU_JOBS) if self._side_by_side else 1
        self._bar = tqdm(
            total=sum(run.work for run in runs),
            bar_format="{percentage:3.0f}% |{bar:20}| {elapsed} so far, {remaining} left{postfix}",
            smoothing=0,
            miniters=0,
            mininterval=0.5 if sys.stderr.isatty() else 30,
        )
        with self._bar, ThreadPoolExecutor(self._jobs) as pool:
            try:
                for future in as_completed([pool.submit(self._run_one, run) for run in runs]):
                    self._bar.write(f"Finished {future.result()}.", file=sys.stderr)
            finally:
                self._stop()

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._processes:
                process.terminate()

    def _run_one(self, run: Run) -> Run:
        with self._lock:
            if self._stopped:
                return run
            progress = _Progress(run, self._bar)
            process = self._start(run)
            self._processes.append(process)
        log_file = self._logs / f"{run.name}.log"
        # If the worker is killed, its loader processes live on and keep its output open. So wait for the worker itself.
        reader = threading.Thread(target=self._follow, args=(process, log_file, progress), daemon=True)
        reader.start()
        code = process.wait()
        reader.join(timeout=5)
        if code:
            raise MMSCAError(f"{run} failed with exit code {code}: {progress.last_line}\nIts log is {log_file}.")
        with self._lock:
            progress.finish()
        return run

    def _follow(self, process: subprocess.Popen[str], log_file: Path, progress: "_Progress") -> None:
        with process, log_file.open("a", encoding="utf-8", buffering=1) as log:
            for line in process.stdout or ():
                log.write(line)
                with self._lock:
                    progress.read(line)

    def _start(self, run: Run) -> subprocess.Popen[str]:
        cores = max(1, usable_cores() // self._jobs)
        on_cpu = self._device == "cpu"
        defaults = {"nnUNet_def_n_proc": str(min(cores, 8))} | (_CPU_ENVIRONMENT if on_cpu else {})
        arguments = [self._device, str(cores if on_cpu else 1), pickle.dumps(run).hex()]
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "nnunet_mmmsca.study.worker", *arguments],
            env=defaults | dict(os.environ),
            stdin=subprocess.PIPE,  # It closes when this process ends, however that happens, and the worker then stops.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )


class _Progress:
    """Moves the study's bar as one run's log announces each epoch and each validation case."""

    def __init__(self, run: Run, bar: tqdm) -> None:
        self._run, self._cost, self._bar = run, run.cost, bar
        self._under_way = 0
        self._cases = 0
        self.last_line = ""

    def read(self, line: str) -> None:
        self.last_line = line.strip() or self.last_line
        if match := _EPOCH.search(line):
            epoch = int(match[1])
            if not self._under_way:  # Epochs from before a resume would make this attempt look fast.
                self._bar.total -= epoch * self._cost.per_epoch
            self._begin(self._cost.per_epoch, f"epoch {epoch + 1}/{self._cost.epochs}")
        elif _CASE.search(line):
            self._cases += 1
            self._begin(self._cost.per_case, f"validating {self._cases}/{self._run.cases_to_score}")

    def finish(self) -> None:
        self._begin(0, "finished")

    def _begin(self, work: int, state: str) -> None:
        self._bar.set_postfix_str(f"{self._run}: {state}", refresh=False)
        self._bar.update(self._under_way)
        self._under_way = work
