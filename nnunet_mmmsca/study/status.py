"""`mmsca status`: how far each run of a study is. It reads only logs, so it needs no torch."""

import logging
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_whole_json
from nnunet_mmmsca.study.cluster import live_jobs, recorded_jobs
from nnunet_mmmsca.study.runs import is_validated
from nnunet_mmmsca.study.states import Phase, State, log_of, read_states
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.families import PRETRAINER
from nnunet_mmmsca.training.logs import read_epochs
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE

log = logging.getLogger(__name__)

RECENT_EPOCHS = 5
UNKNOWN = "unknown"  # A job's state while Slurm does not answer.


@dataclass(frozen=True)
class RunStatus:
    model: str
    fold: str
    state: str  # waiting, running, validating, stopped, failed, finished or unknown
    epoch: int  # The number that have ended.
    epochs: int
    dice: float | None  # nnU-Net's mean over the validation cases once there is one, and until then its pseudo Dice.
    seconds_left: float | None  # Of training.
    job: str
    cause: str
    log: Path


def read_status(folder: Path) -> list[RunStatus]:
    """Every run that was begun or asked for in a study's folder.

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
    states, claimed = read_states(workspace), workspace.is_claimed
    begun = [fold for fold in workspace.results.glob("*__*__*/fold_*") if not fold.is_symlink()]
    result = []
    for name in sorted(states.keys() | {f"{fold.parent.name}__{fold.name}" for fold in begun}):
        model, _, fold = name.rpartition("__fold_")
        own = workspace.results / model / f"fold_{fold}"
        state = _settled(states.get(name), own, jobs, claimed=claimed)
        result.append(_status(workspace, name, own, state))
    return result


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
            "" if run.seconds_left is None else in_words(run.seconds_left),
            run.job,
        ]
        for run in runs
    ]
    header = ["Model", "Fold", "State", "Epoch", "Dice", "Time left", "Job" * any(run.job for run in runs)]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in runs).items())
    lines = [*_aligned([header, *rows]), "", f"Runs: {counts}."] if runs else ["No run has begun."]
    lines += [f"{r.model} fold {r.fold} failed: {r.cause}\n  Its log is {r.log}" for r in runs if r.state == "failed"]
    lines += [
        f"Job {r.job} ended before its run did. Its log is {r.log}" for r in runs if r.state == "stopped" and r.job
    ]
    return "\n".join([*lines, *_other_steps(workspace, jobs)])


def in_words(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _open(folder: Path) -> Workspace:
    if not (workspace := Workspace(folder.absolute())).logs.is_dir():
        raise MMSCAError(f"{folder} is not a study. Name the folder that mmsca study was given with -o.")
    return workspace


def _settled(state: State | None, fold: Path, jobs: dict[str, str], *, claimed: bool) -> State:
    """A process that was killed could not record its end, and nnUNetv2_train records nothing."""
    if state and state.job in jobs and state.phase not in ("failed", "finished"):
        phases: dict[str, Phase] = {"RUNNING": "running", UNKNOWN: "unknown"}
        return replace(state, phase=phases.get(jobs[state.job], "waiting"))
    if state and (state.phase == "failed" or (state.is_open and claimed and not state.job)):
        return state
    recorded = state.phase == "finished" and fold.exists() if state else (fold / SET_ASIDE_FILE).exists()
    only_trained = fold.parent.name.startswith(f"{PRETRAINER}__") or "_aside" in fold.parent.name  # Or of a grid.
    validates = state.validates if state and state.validates is not None else not only_trained
    done = is_validated(fold) or (recorded and not validates and not (fold / "validation").exists())
    return replace(state or State("stopped"), phase="finished" if done else "stopped")


def _status(workspace: Workspace, name: str, fold: Path, state: State) -> RunStatus:
    epochs = list(read_epochs(fold).values())
    total = state.epochs or int((read_whole_json(fold / "debug.json") or {}).get("num_epochs", 0))
    summary, trained = read_whole_json(fold / "validation" / "summary.json"), (fold / "checkpoint_final.pth").exists()
    recent = [epoch["seconds"] for epoch in epochs[-RECENT_EPOCHS:] if not trained and state.phase != "finished"]
    return RunStatus(
        model=fold.parent.name,
        fold=fold.name.removeprefix("fold_"),
        state="validating" if state.phase == "running" and trained else state.phase,
        epoch=len(epochs),
        epochs=total,
        dice=summary["foreground_mean"]["Dice"] if summary else epochs[-1].get("dice") if epochs else None,
        seconds_left=statistics.median(recent) * (total - len(epochs)) if recent else None,
        job=state.job,
        cause=state.cause,
        log=log_of(workspace, name, state),
    )


def _other_steps(workspace: Workspace, jobs: dict[str, str]) -> list[str]:
    lines = []
    for job, step in recorded_jobs(workspace).items():
        if "__fold_" not in step:
            state = jobs.get(job, "ended").lower()
            lines.append(f"The {step} is job {job}: {state}. Its log is {workspace.job_log(job)}")
    report = workspace.report / "report.html"
    return lines + [f"The latest report is {report}"] * report.exists()


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
