"""Running the folds on this machine, with progress and time left."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import torch
from tqdm import tqdm

from nnunet_mmmsca.parallel import usable_cores
from nnunet_mmmsca.study.process import Slot, Worker, failure
from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.states import State, write_state

# nnU-Net's log lines, after their time stamp.
_EPOCH = re.compile(r": Epoch (\d+)\s*$")
_CASE = re.compile(r": predicting |^Subsets of ")

MAX_CPU_JOBS = 4
MOST_GPU_FAULTS = 2


def run_here(runs: Sequence[Run], *, device: str, side_by_side: bool = False) -> list[str]:
    """Returns a sentence for each run that failed.

    On a CPU, small networks run faster `side_by_side` than sharing each step. Full-size ones need the memory.
    """
    if not runs:
        return []
    on_cpu = min(usable_cores(), MAX_CPU_JOBS) if device == "cpu" and side_by_side else 1
    gpus: Sequence[str | None] = visible_gpus(torch.cuda.device_count()) if device == "cuda" else [None] * on_cpu
    used = gpus[: len(runs)]
    return Runner([Slot(device, max(1, usable_cores() // len(used)), gpu) for gpu in used]).run(runs)


def visible_gpus(count: int) -> list[str]:
    """As a worker's CUDA_VISIBLE_DEVICES must name them. CUDA reads ours only up to its first invalid entry."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in named.split(",")[:count]] if named else list(map(str, range(count)))


class Runner:
    """Keeps a worker in each slot. A failure stops no other run, and Ctrl-C stops them all."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._count, self._free = len(slots), SimpleQueue[Slot]()
        for slot in slots:
            self._free.put(slot)
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._faults: Counter[Slot] = Counter()
        self._stopped = False

    def run(self, runs: Sequence[Run]) -> list[str]:
        """A pre-training comes before the runs that start from it."""
        for run in runs:
            write_state(run.workspace, run.name, run.state("waiting"))
        self._bar = tqdm(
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
        problem = None if state.phase == "finished" else failure(run, state)
        if progress and state.phase != "stopped":
            progress.finish()
            self._bar.write(problem or f"Finished {run}.", file=sys.stderr)
        if retired:
            self._bar.write(f"GPU {slot.gpu} gets no more runs: {MOST_GPU_FAULTS} in a row failed in CUDA.", sys.stderr)
        return problem

    def _release(self, slot: Slot, state: State) -> bool:
        """A GPU that is full or broken fails fastest, and would take every run. Returns whether it is retired."""
        with self._lock:
            self._faults[slot] = self._faults[slot] + 1 if slot.gpu and "CUDA" in state.cause else 0
            if self._faults[slot] >= MOST_GPU_FAULTS and self._count > 1:
                self._count -= 1
                return True
        self._free.put(slot)
        return False


class _Progress:
    """Moves the study's bar as one run's log announces each epoch and each validation case."""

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
