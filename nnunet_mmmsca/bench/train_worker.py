"""Times one trainer in a process of its own, so that no trainer's allocator or compiler state helps another."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.engine.trainer import to_device
from nnunet_mmmsca.training.resumable import Batch
from nnunet_mmmsca.utils.files import read_json, write_json
from nnunet_mmmsca.utils.machine import usable_cores

WARM_UP_ITERATIONS = 50  # More than nnU-Net's loader can have queued: 2 × 8 batches and one for each of 16 workers.
MIN_ITERATIONS = 3


@dataclass(frozen=True)
class Job:
    trainer: str
    dataset: str
    plans: str
    configuration: str
    device: str
    seconds: float
    workers: list[int]  # The counts to try for nnU-Net's own loader.


@dataclass(frozen=True)
class Timing:
    """Seconds per iteration, and the peak of allocated GPU memory."""

    workers: int
    training: float
    validation: float
    step: float
    memory_bytes: int


def measure(job: Job) -> list[Timing]:
    """Time the trainer at each worker count, with threads and cuDNN set as `nnUNetv2_train` sets them."""
    torch.set_num_threads(usable_cores() if job.device == "cpu" else 1)
    torch.backends.cudnn.benchmark = True
    device = torch.device(job.device)
    trainer = get_trainer_from_args(job.dataset, job.configuration, "all", job.trainer, job.plans, False, device)
    trainer.initialize()
    loaded: list[tuple[int, float, float, int]] = []
    for workers in job.workers:
        os.environ["nnUNet_n_proc_DA"] = str(workers)  # noqa: SIM112
        training, validation, batch, peak = _with_loaders(trainer, job.seconds, first=not loaded)
        loaded.append((workers, training, validation, peak))
    resident = to_device(batch, device)
    trainer.network.train()
    step = _mean_seconds(lambda: trainer.train_step(resident), device, seconds=job.seconds / 2)
    return [Timing(workers, training, validation, step, peak) for workers, training, validation, peak in loaded]


def _with_loaders(trainer: nnUNetTrainer, seconds: float, *, first: bool) -> tuple[float, float, Batch, int]:
    training, validation = trainer.get_dataloaders()
    device = trainer.device

    def train() -> None:
        trainer.train_step(next(training))

    def validate() -> None:
        trainer.validation_step(next(validation))

    trainer.network.train()
    if first:
        train()  # The first step compiles the network.
    _mean_seconds(train, device, seconds=seconds, at_most=WARM_UP_ITERATIONS, at_least=1)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    per_training = _mean_seconds(train, device, seconds=seconds)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    trainer.network.eval()
    with torch.no_grad():
        validate()
        per_validation = _mean_seconds(validate, device, seconds=seconds / 2, at_most=50)
    batch = next(training)
    upstream.close_loader(training)
    upstream.close_loader(validation)
    return per_training, per_validation, batch, peak


def _mean_seconds(
    iterate: Callable[[], object],
    device: torch.device,
    *,
    seconds: float,
    at_least: int = MIN_ITERATIONS,
    at_most: int = sys.maxsize,
) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start, count = time.perf_counter(), 0
    while count < at_least or (count < at_most and time.perf_counter() - start < seconds):
        iterate()
        count += 1
    synchronize()
    return (time.perf_counter() - start) / count


if __name__ == "__main__":
    file = Path(sys.argv[1])
    write_json(file, [asdict(timing) for timing in measure(Job(**read_json(file)))])
