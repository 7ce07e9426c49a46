"""Submitting a study's runs to Slurm, through submitit."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.study.cluster import PREPROCESSING_JOB, REPORT_JOB, Cluster, job_name, record_jobs
from nnunet_mmmsca.study.runner import Slot, Worker, describe_failure
from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.status import write_state
from nnunet_mmmsca.study.workspace import Workspace, environment_variables
from nnunet_mmmsca.utils.files import JsonObject
from nnunet_mmmsca.utils.machine import usable_cores

MAX_TIMEOUTS = 200  # Per job. Pre-emptions are not counted.
_USERS_DEFAULTS = ("account", "partition", "qos", "reservation")


def require_slurm() -> ModuleType:
    try:
        import submitit
    except ImportError:
        raise MMSCAError(
            "--slurm needs submitit. Install this package with its extra: pip install '.[slurm]'"
        ) from None
    if not shutil.which("sbatch"):
        raise MMSCAError("--slurm needs sbatch, which is not on the PATH. Run this on the cluster's login node.")
    return submitit


def submit(
    workspace: Workspace,
    runs: Sequence[Run],
    cluster: Cluster,
    *,
    device: str,
    first: Callable[[], object] | None,
    last: Callable[[], object],
) -> int:
    """Submit `first`, the runs, then `last`, which runs even if they fail. Return the number of jobs."""
    submitit = require_slurm()
    jobs: JsonObject = {}
    executor = submitit.SlurmExecutor(workspace.logs / "slurm", max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(job_name=job_name(workspace), time=cluster.minutes, ntasks_per_node=1, wckey=None)
    # From Slurm 22.05, srun does not inherit the job's --cpus-per-task.
    executor.update_parameters(
        setup=['[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK']
    )

    def add(name: str, work: Callable[[], object], after: Sequence[str]) -> str:
        dependencies = ":".join(jobs[each].job_id for each in after if each in jobs)
        options = cluster.options(device) | ({"dependency": f"afterany:{dependencies}"} if dependencies else {})
        executor.update_parameters(stderr_to_stdout=True, additional_parameters=options)
        kept = ["SLURM_CONF", *(f"SBATCH_{key.upper()}" for key in _USERS_DEFAULTS if key not in options)]
        environment = {name: os.environ[name] for name in kept if name in os.environ}
        # This process may itself be in a job, whose resources the new job must not inherit.
        with submitit.helpers.clean_env(), environment_variables(environment):
            jobs[name] = executor.submit(work)
        record_jobs(workspace, {job.job_id: name for name, job in jobs.items()})
        return jobs[name].job_id

    try:
        if first:
            add(PREPROCESSING_JOB, _Step(first), ())
        for run in runs:
            after = [PREPROCESSING_JOB, *([run.pretraining.name] if run.pretraining else [])]
            job = add(run.name, _Training(run, device), after)
            write_state(workspace, run.name, run.state("waiting", job=job))
        add(REPORT_JOB, _Step(last), list(jobs))
    except BaseException as error:
        for submitted in jobs.values():
            submitted.cancel(check=False)
        if isinstance(error, submitit.core.utils.FailedJobError):
            raise MMSCAError(f"Slurm refused a job, so none is left in its queue. {str(error).strip()}") from error
        raise
    return len(jobs)


@dataclass
class _Step:
    """A job without a checkpoint, which is simply started again when it is requeued."""

    work: Callable[[], object]

    def __call__(self) -> None:
        self.work()

    def checkpoint(self) -> object:
        """Return the job to requeue. submitit calls this shortly before the time limit."""
        return require_slurm().helpers.DelayedSubmission(self)


class _Training:
    def __init__(self, run: Run, device: str) -> None:
        self._run, self._device = run, device
        self._worker: Worker | None = None
        self._terminated = False

    def __call__(self) -> None:
        job = require_slurm().JobEnvironment().job_id
        # Slurm signals every process of a job. The worker inherits the signals that are ignored when it starts.
        on_warning = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self._worker = Worker(self._run, Slot(self._device, usable_cores()), job=job)
        self._ending = ThreadPoolExecutor(1).submit(self._worker.wait)
        signal.signal(signal.SIGUSR2, on_warning)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if (state := self._ending.result()).phase == "finished":
            return
        while self._terminated:  # Pre-empted or cancelled. Slurm ends the job, and only it knows whether to requeue.
            signal.pause()
        raise MMSCAError(describe_failure(self._run, state))

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        if self._worker:
            self._worker.stop()

    def checkpoint(self) -> object:
        if self._worker:
            self._worker.stop()
            self._ending.result()
        return require_slurm().helpers.DelayedSubmission(_Training(self._run, self._device))
