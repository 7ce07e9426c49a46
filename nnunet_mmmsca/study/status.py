"""Recording the state of a study's runs, and showing it in `mmsca status`. It reads only logs, so needs no torch."""

import logging
import statistics
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import BEST_OF
from nnunet_mmmsca.nnunet.folders import Fold, ModelFolder
from nnunet_mmmsca.study.cluster import PREPROCESSING_JOB, REPORT_JOB, live_jobs, recorded_jobs
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.names import PRETRAINER
from nnunet_mmmsca.utils.files import read_json, write_json
from nnunet_mmmsca.utils.tables import aligned

Phase = Literal["waiting", "running", "stopped", "failed", "finished", "unknown"]
_STATE_SUFFIX = ".state.json"


log = logging.getLogger(__name__)

RECENT_EPOCHS = 5
UNKNOWN = "unknown"  # A job's state while Slurm does not answer.


@dataclass(frozen=True)
class State:
    phase: Phase
    epochs: int = 0
    job: str = ""  # The Slurm job's ID, if any.
    cause: str = ""
    validates: bool | None = None  # Whether it is finished only once validated. Format 1 does not say.

    @property
    def is_active(self) -> bool:
        """Whether the run is recorded as waiting or running, as it still is after its process was killed."""
        return self.phase in ("waiting", "running")


def write_state(workspace: Workspace, name: str, state: State) -> None:
    write_json(workspace.logs / (name + _STATE_SUFFIX), asdict(state), shared=True)


def read_states(workspace: Workspace) -> dict[str, State]:
    files = sorted(workspace.logs.glob(f"*{_STATE_SUFFIX}"))
    return {file.name.removesuffix(_STATE_SUFFIX): State(**read_json(file)) for file in files}


def log_of(workspace: Workspace, name: str, state: State) -> Path:
    """Return the log to read: Slurm's for a stopped job, because only that says why it ended, or else the run's."""
    return workspace.job_log(state.job) if state.job and state.phase == "stopped" else workspace.log(name)


def mark_stopped(workspace: Workspace) -> None:
    """Mark waiting and running runs as stopped. Call this only with the folder locked, when nothing else runs."""
    for name, state in read_states(workspace).items():
        if state.is_active:
            write_state(workspace, name, replace(state, phase="stopped"))


@dataclass(frozen=True)
class RunStatus:
    model: str
    fold: str
    state: str  # waiting, running, validating, stopped, failed, finished or unknown
    epoch: int  # The number of completed epochs.
    epochs: int
    dice: float | None  # nnU-Net's mean over the validation cases once there is one, and until then its pseudo Dice.
    seconds_left: float | None  # Training only, without validation.
    job: str
    cause: str
    log: Path


def read_status(folder: Path) -> list[RunStatus]:
    """Return the status of every run that was started or requested in a study's folder.

    Example:
        failed = [run.log for run in read_status(Path("study")) if run.state == "failed"]
    """
    workspace = _open(folder)
    return _read_runs(workspace, _jobs(workspace))


def _jobs(workspace: Workspace) -> dict[str, str]:
    try:
        return live_jobs(workspace)
    except MMSCAError as error:
        log.warning("%s", error)
        return dict.fromkeys(recorded_jobs(workspace), UNKNOWN)


def _read_runs(workspace: Workspace, jobs: dict[str, str]) -> list[RunStatus]:
    states, locked = read_states(workspace), workspace.is_locked
    models = [] if workspace.in_place else ModelFolder.all_in(workspace.results)
    begun = [fold for model in models if BEST_OF not in model.name for fold in model.folds()]
    names = states.keys() | {fold.run_name for fold in begun}
    folds = [Fold.of_run(workspace.results, name) for name in sorted(names)]
    return [_status(workspace, f, _current_state(states.get(f.run_name), f, jobs, locked=locked)) for f in folds]


def describe_status(folder: Path) -> str:
    workspace = _open(folder)
    jobs = _jobs(workspace)
    runs = _read_runs(workspace, jobs)
    rows = [
        [
            run.model,
            run.fold,
            run.state,
            f"{run.epoch}/{run.epochs}" if run.epochs else "",
            "" if run.dice is None else f"{run.dice:.3f}",
            "" if run.seconds_left is None else format_duration(run.seconds_left),
            run.job,
        ]
        for run in runs
    ]
    header = ["Model", "Fold", "State", "Epoch", "Dice", "Time left", "Job" if any(run.job for run in runs) else ""]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in runs).items())
    lines = [*aligned([header, *rows]), "", f"Runs: {counts}."] if runs else ["No run has begun."]
    lines += [f"{r.model} fold {r.fold} failed: {r.cause}\n  Its log is {r.log}" for r in runs if r.state == "failed"]
    lines += [
        f"Job {r.job} ended before its run did. Its log is {r.log}" for r in runs if r.state == "stopped" and r.job
    ]
    return "\n".join([*lines, *_other_steps(workspace, jobs)])


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _open(folder: Path) -> Workspace:
    if not (workspace := Workspace.open(folder)).logs.is_dir():
        raise MMSCAError(f"{folder} is not a study. Name the folder that mmsca study was given with -o.")
    return workspace


def _current_state(state: State | None, fold: Fold, jobs: dict[str, str], *, locked: bool) -> State:
    """Infer a run's actual state: a killed process cannot record its end, and nnUNetv2_train records nothing."""
    if state and state.job in jobs and state.phase not in ("failed", "finished"):
        phases: dict[str, Phase] = {"RUNNING": "running", UNKNOWN: "unknown"}
        return replace(state, phase=phases.get(jobs[state.job], "waiting"))
    if state and (state.phase == "failed" or (state.is_active and locked and not state.job)):
        return state
    recorded = state.phase == "finished" and fold.path.exists() if state else fold.set_aside_loss() is not None
    validates = state.validates if state and state.validates is not None else not _is_only_trained(fold.model)
    done = fold.is_finished or (recorded and not validates and not fold.validation.exists())
    return replace(state or State("stopped"), phase="finished" if done else "stopped")


def _is_only_trained(model: ModelFolder) -> bool:
    """Return whether the model needs no validation, as a pre-training or a candidate in a grid."""
    return model.trainer == PRETRAINER or (model.exists and bool(model.setting("set_aside")))


def _status(workspace: Workspace, fold: Fold, state: State) -> RunStatus:
    epochs, record = list(fold.epochs().values()), fold.record()
    total = state.epochs or (record.schedule.num_epochs if record else 0)
    summary, trained = fold.summary(), fold.is_trained
    recent = [epoch["seconds"] for epoch in epochs[-RECENT_EPOCHS:] if not trained and state.phase != "finished"]
    pseudo_dice = epochs[-1].get("dice") if epochs else None
    return RunStatus(
        model=fold.model.name,
        fold=str(fold.name),
        state="validating" if state.phase == "running" and trained else state.phase,
        epoch=len(epochs),
        epochs=total,
        dice=summary["foreground_mean"]["Dice"] if summary else pseudo_dice,
        seconds_left=statistics.median(recent) * (total - len(epochs)) if recent else None,
        job=state.job,
        cause=state.cause,
        log=log_of(workspace, fold.run_name, state),
    )


def _other_steps(workspace: Workspace, jobs: dict[str, str]) -> list[str]:
    lines = []
    for job, step in recorded_jobs(workspace).items():
        if step in (PREPROCESSING_JOB, REPORT_JOB):
            state = jobs.get(job, "ended").lower()
            lines.append(f"The {step} is job {job}: {state}. Its log is {workspace.job_log(job)}")
    report = workspace.report / "report.html"
    return [*lines, f"The latest report is {report}"] if report.exists() else lines
