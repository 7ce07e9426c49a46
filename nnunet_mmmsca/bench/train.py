"""`mmsca bench train`: the training speed of our trainers against stock `nnUNetTrainer`."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from nnunet_mmmsca.bench.phantoms import plan_on_phantoms
from nnunet_mmmsca.bench.train_worker import Job, Timing
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.discovery import untuned_environment
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import Schedule
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study import prepare
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.devices import choose_device, describe_device
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.utils.files import read_json, write_json
from nnunet_mmmsca.utils.machine import describe_machine, usable_cores
from nnunet_mmmsca.utils.tables import format_shape, markdown_table

log = logging.getLogger(__name__)

BASELINE = "nnUNetTrainer"


def bench_train(
    *,
    trainers: Sequence[str] = ("MMSCATrainer",),
    dataset_id: int | None = None,
    plans: str = "nnUNetPlans",
    configuration: str = "3d_fullres",
    preset: str | None = None,
    device: str | None = None,
    seconds: float = 15,
) -> str:
    """Time the trainers and return the result as Markdown. Nothing is written to the user's nnU-Net folders."""
    if dataset_id is not None and preset:
        raise MMSCAError("--preset shapes the generated dataset. With -d, choose a configuration with -c.")
    device = choose_device(device)
    classes = {name: find_trainer(name) for name in (BASELINE, *trainers)}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mmsca-bench-")))
        if dataset_id is None:
            workspace = Workspace(scratch)
            stack.enter_context(workspace.locked())
            experiment = plan_on_phantoms(workspace, StudyOptions(configuration=configuration, preset=preset))
            prepare.preprocess_once(workspace, experiment)
        else:
            experiment = Experiment.find(dataset_id, plans, configuration)
            if not experiment.is_preprocessed:
                raise MMSCAError(f"The configuration {configuration} of {experiment.file} is not preprocessed.")
        job = Job(
            BASELINE, experiment.plans.dataset_name, experiment.plans.plans_name, experiment.name, device, seconds, []
        )
        timings = {
            name: _run(replace(job, trainer=name, workers=_worker_counts(trainer, device)), scratch)
            for name, trainer in classes.items()
        }
    data = f"{FOLDS} generated cases of BraTS size, few enough to be cached" if dataset_id is None else job.dataset
    return f"{_setting(experiment, data, device)}\n\n{_table(timings, device)}"


def _worker_counts(trainer: type, device: str) -> list[int]:
    """Return the worker counts to try, always with nnU-Net's 12 (capped at the cores). Workers slow a CPU run."""
    if issubclass(trainer, EngineTrainer):
        return [0]
    cores = usable_cores()
    counts = (0, 1, 12) if device == "cpu" else (max(1, cores - 1), cores, 12)
    return sorted({min(count, os.cpu_count() or 1) for count in counts})


def _run(job: Job, scratch: Path) -> list[Timing]:
    log.info("Timing %s.", job.trainer)
    file = scratch / "job.json"
    write_json(file, asdict(job))
    environment = untuned_environment() if job.trainer == BASELINE else dict(os.environ)
    done = subprocess.run(
        [sys.executable, "-m", "nnunet_mmmsca.bench.train_worker", file],
        env=environment | {"nnUNet_results": str(scratch / "results")},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise MMSCAError(f"{job.trainer} failed with exit code {done.returncode}:\n{done.stderr[-2000:]}")
    return [Timing(**timing) for timing in read_json(file)]


def _setting(experiment: Experiment, data: str, device: str) -> str:
    configuration = experiment.configuration
    return (
        f"{experiment.name} on {data}: patch {format_shape(configuration.patch_size)}, "
        f"batch {configuration.batch_size}.\n{describe_device(device)}; {describe_machine('torch', 'nnunetv2')}."
    )


def _epoch(timing: Timing) -> float:
    full = Schedule()
    return full.num_iterations_per_epoch * timing.training + full.num_val_iterations_per_epoch * timing.validation


def _table(timings: dict[str, list[Timing]], device: str) -> str:
    best = {name: min(tried, key=_epoch) for name, tried in timings.items()}
    measures = {
        "Epoch of 250 + 50 iterations (s)": _epoch,
        "Training iteration with loading (ms)": lambda timing: 1000 * timing.training,
        "Step on a resident batch (ms)": lambda timing: 1000 * timing.step,
    }
    if device == "cuda":
        measures["Peak GPU memory (MiB)"] = lambda timing: timing.memory_bytes / 2**20
    rows = []
    for title, value in measures.items():
        baseline, *ours = map(value, best.values())
        rows.append([title, f"{baseline:,.1f}", *(f"{figure:,.1f} ({baseline / figure:.2f}×)" for figure in ours)])
    tried = ", ".join(f"{_epoch(timing):,.1f} s with {timing.workers}" for timing in timings[BASELINE])
    note = f"A ratio is {BASELINE}'s figure over ours, at its best worker count. Its epoch took {tried} workers."
    return f"{markdown_table(['Measure', *best], rows)}\n\n{note}"
