"""Running folds in worker processes on this machine's GPUs or cores, with a progress bar."""

import io
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

import torch
from tqdm import tqdm

from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.status import Phase, State, log_of, write_state
from nnunet_mmmsca.utils.machine import usable_cores
from nnunet_mmmsca.utils.memory import GIB, TRAINER_BYTES, usable_bytes

_ERROR = re.compile(r"[\w.]+(Error|Exception)\b")  # Hints and warnings may follow it.
STOCK_LOADERS = 12  # nnU-Net starts this many if the host has the cores, even in a job that has fewer.


# nnU-Net's log lines, after their time stamp.
_EPOCH = re.compile(r": Epoch (\d+)\s*$")
_CASE = re.compile(r": predicting |^Subsets of ")

MAX_CPU_JOBS, MAX_GPU_JOBS = 4, 8
CORES_PER_SMALL_RUN = 2
GPU_BYTES_PER_SMALL_RUN = 4 * GIB
MAX_GPU_FAULTS = 2


@dataclass(frozen=True)
class Slot:
    """The device and cores that one run gets."""

    device: str
    cores: int
    gpu: str | None = None  # As CUDA_VISIBLE_DEVICES names it.
    compiles: bool = True  # A small network trains in less time than it takes to compile.

    @property
    def environment(self) -> dict[str, str]:
        defaults = {"nnUNet_def_n_proc": str(min(self.cores, 8))} | (
            {} if self.compiles else {"nnUNet_compile": "false"}
        )
        if self.device == "cpu" or self.cores < STOCK_LOADERS:  # On a CPU, loaders only take cores from the network.
            defaults["nnUNet_n_proc_DA"] = "0" if self.device == "cpu" else str(self.cores)
        return defaults | dict(os.environ) | ({} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu})


class Worker:
    def __init__(self, run: Run, slot: Slot, *, job: str = "") -> None:
        self._run, self._job, self._stopped, self._last_line, self._error = run, job, False, "", ""
        self._record("running")
        threads = slot.cores if slot.device == "cpu" else 1
        self._stop_file = run.workspace.logs / f"{run.name}.stop"
        self._stop_file.unlink(missing_ok=True)
        arguments = (slot.device, threads, os.getpid(), self._stop_file)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "nnunet_mmmsca.study", *map(str, arguments)],
            env=slot.environment | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def stop(self) -> None:
        """Ask the worker to stop. Our trainers first save. On Windows, a signal from here would kill it unsaved."""
        self._stopped = True
        if self._process.poll() is None:
            try:
                self._stop_file.touch()
            except OSError:  # The disk may be full.
                self._process.terminate()

    def wait(self, on_line: Callable[[str], object] = str) -> State:
        # If the worker is killed, its children may live on and keep its output open. So wait for the worker itself.
        reader = threading.Thread(target=self._follow, args=(on_line,), daemon=True)
        reader.start()
        code = self._process.wait()
        reader.join(timeout=5)
        self._stop_file.unlink(missing_ok=True)
        if not code:
            return self._record("finished")
        if self._stopped or code in (-signal.SIGINT, 128 + signal.SIGINT):
            return self._record("stopped")
        if code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return self._record("failed", f"killed by {signal.Signals(-code).name}{hint}")
        return self._record("failed", self._error.removeprefix("nnunet_mmmsca.errors.") or self._last_line)

    def _follow(self, on_line: Callable[[str], object]) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process, self._run.workspace.log(self._run.name).open("a", encoding="utf-8", buffering=1) as log:
            with suppress(BrokenPipeError):
                pickle.dump(self._run, self._process.stdin)
                self._process.stdin.close()
            for line in io.TextIOWrapper(self._process.stdout, "utf-8", errors="replace"):
                log.write(line)
                self._last_line = line.strip() or self._last_line
                self._error = line.strip() if _ERROR.match(line) else self._error
                on_line(line)

    def _record(self, phase: Phase, cause: str = "") -> State:
        write_state(self._run.workspace, self._run.name, state := self._run.state(phase, job=self._job, cause=cause))
        return state


def describe_failure(run: Run, state: State) -> str:
    ending = f"failed: {state.cause.removesuffix('.')}" if state.phase == "failed" else "did not finish"
    return f"{run} {ending}. Its log is {log_of(run.workspace, run.name, state)}."


def run_locally(runs: Sequence[Run], *, device: str, side_by_side: bool = False) -> list[str]:
    """Execute the runs on this machine, and return a message for each that failed.

    Small networks leave most of a device idle, and run faster `side_by_side`. Full-size ones need the memory.
    """
    if not runs:
        return []
    gpus: Sequence[str | None] = [None]
    at_once = min(usable_cores(), MAX_CPU_JOBS) if device == "cpu" and side_by_side else 1
    if device.startswith("cuda"):
        names = visible_gpus(torch.cuda.device_count())
        indices = range(len(names)) if device == "cuda" else [torch.device(device).index]
        device, gpus = "cuda", [names[index] for index in indices]
        at_once = _small_runs_per_gpu(indices) if side_by_side else 1
    used = ([*gpus] * at_once)[: len(runs)]
    cores = max(1, usable_cores() // len(used))
    return Runner([Slot(device, cores, gpu, compiles=not side_by_side) for gpu in used]).run(runs)


def _small_runs_per_gpu(indices: Sequence[int]) -> int:
    gpu_bytes = min(torch.cuda.get_device_properties(index).total_memory for index in indices)
    by_host = min(usable_cores() // CORES_PER_SMALL_RUN, usable_bytes() // TRAINER_BYTES) // len(indices)
    return max(1, min(MAX_GPU_JOBS, gpu_bytes // GPU_BYTES_PER_SMALL_RUN, by_host))


def visible_gpus(count: int) -> list[str]:
    """Return the GPUs' names for a worker's CUDA_VISIBLE_DEVICES. CUDA reads ours only up to an invalid entry."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in named.split(",")[:count]] if named else list(map(str, range(count)))


class Runner:
    """A scheduler that keeps one worker in each slot. A failure stops no other run, and Ctrl-C stops them all."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._count, self._free = len(slots), SimpleQueue[Slot]()
        for slot in slots:
            self._free.put(slot)
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._faults: Counter[Slot] = Counter()
        self._stopped = False

    def run(self, runs: Sequence[Run]) -> list[str]:
        """Execute the runs and return the failures. List a pre-training before the runs that start from it."""
        for run in runs:
            write_state(run.workspace, run.name, run.state("waiting"))
        self._bar = _Bar(
            total=sum(run.work for run in runs),
            bar_format="{percentage:3.0f}% |{bar:20}| {elapsed} so far, {remaining} left{postfix}",
            smoothing=0,
            miniters=0,
            mininterval=0.5 if sys.stderr.isatty() else 30,
        )
        futures: dict[Run | None, Future[str | None]] = {}
        with self._bar, ThreadPoolExecutor(self._count) as pool:
            try:
                for run in runs:
                    futures[run] = pool.submit(self._run_one, run, after=futures.get(run.pretraining))
                return [problem for future in futures.values() if (problem := future.result())]
            finally:
                self._stop()

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            for worker in self._workers:
                worker.stop()

    def _run_one(self, run: Run, *, after: Future[str | None] | None) -> str | None:
        if after:
            after.result()
        slot = self._free.get()
        state, progress = State("stopped"), None
        try:
            with self._lock:
                if self._stopped:
                    return None
                progress = _Progress(run, self._bar)
                self._workers.append(worker := Worker(run, slot))
            state = worker.wait(progress.read)
        except OSError as error:
            state = run.state("failed", cause=f"its process could not start or end ({error})")
            with suppress(OSError):  # The disk may be what failed.
                write_state(run.workspace, run.name, state)
        finally:
            retired = self._release(slot, state)
        problem = None if state.phase == "finished" else describe_failure(run, state)
        if progress and state.phase != "stopped":
            progress.finish()
            self._bar.say(problem or f"Finished {run}.")
        if retired:
            self._bar.say(f"GPU {slot.gpu} gets no more runs: {MAX_GPU_FAULTS} in a row failed in CUDA.")
        return problem

    def _release(self, slot: Slot, state: State) -> bool:
        """Free the slot, or retire it and return True: a full or broken GPU fails fastest, and would take every run."""
        with self._lock:
            self._faults[slot] = self._faults[slot] + 1 if slot.gpu and "CUDA" in state.cause else 0
            if self._faults[slot] >= MAX_GPU_FAULTS and self._count > 1:
                self._count -= 1
                return True
        self._free.put(slot)
        return False


class _Bar(tqdm):
    """A progress bar whose reader may go away. After an error in drawing, tqdm would hold its lock for ever."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        with suppress(OSError):
            return super().display(msg, pos)
        return False

    def say(self, message: str) -> None:
        with suppress(OSError):
            self.write(message, file=sys.stderr)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _Progress:
    """One run's share of the progress bar, advanced as its log announces each epoch and validation case."""

    def __init__(self, run: Run, bar: tqdm) -> None:
        self._run, self._cost, self._bar = run, run.cost, bar
        self._left, self._to_score = run.work, run.cases_to_score
        self._under_way = self._cases = 0

    def read(self, line: str) -> None:
        if match := _EPOCH.search(line):
            epoch = int(match[1])
            self._begin(self._cost.per_epoch, f"epoch {epoch + 1}/{self._cost.epochs}", skipped=epoch)
        elif _CASE.search(line):
            self._cases += 1
            self._begin(self._cost.per_case, f"validating {self._cases}/{self._to_score}")

    def finish(self) -> None:
        self._begin(0, "ended")
        with self._bar.get_lock():
            self._bar.total = max(self._bar.total - max(self._left, 0), self._bar.n, 1)

    def _begin(self, work: int, state: str, *, skipped: int = 0) -> None:
        with self._bar.get_lock():
            if not self._under_way:  # Epochs from before a resume would make this attempt look fast.
                self._bar.total -= skipped * self._cost.per_epoch
                self._left -= skipped * self._cost.per_epoch
            self._bar.set_postfix_str(f"{self._run}: {state}", refresh=False)
            self._bar.update(self._under_way)
            self._left, self._under_way = self._left - self._under_way, work
