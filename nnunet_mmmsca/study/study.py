"""A whole head-to-head: convert, plan, preprocess, train, compare."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.errors import MMSCAError, listed, raise_if_any
from nnunet_mmmsca.files import atomic_folder, read_json
from nnunet_mmmsca.study import grid, prepare, slurm
from nnunet_mmmsca.study.cluster import Cluster, forget_jobs, job_name, live_jobs
from nnunet_mmmsca.study.conclude import conclude
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.cost import seconds_per_pass
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.planning import list_runs
from nnunet_mmmsca.study.process import failure
from nnunet_mmmsca.study.record import write_record
from nnunet_mmmsca.study.runner import run_here
from nnunet_mmmsca.study.runs import Run, still_to_do
from nnunet_mmmsca.study.states import State, close_states, read_states
from nnunet_mmmsca.study.status import in_words
from nnunet_mmmsca.study.testing import TestSet, find_test_set
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.families import RIVALS
from nnunet_mmmsca.training.lookup import build_network, find_trainer
from nnunet_mmmsca.training.schedule import named_schedule, require_one_schedule

log = logging.getLogger(__name__)

DEMO_CASES = 15
JOB_PATIENCE = 600  # Seconds for which the last job waits for the command that submitted it.


@dataclass(frozen=True)
class _Study:
    workspace: Workspace
    options: StudyOptions
    experiment: Experiment
    runs: list[Run]
    test: TestSet | None
    record: dict[str, Any]


def run_study(sources: Sequence[Path], output: Path, options: StudyOptions) -> Path:
    """Run whatever is not finished under `output`, and return the path of `report.html`.

    nnU-Net spawns processes, so a script must call this under `if __name__ == "__main__":`.

    Example:
        run_study([Path("MICCAI_BraTS2020_TrainingData")], Path("study"), StudyOptions(preset="small"))
    """
    device = choose_device(options.device)
    with _opened(sources, output, options) as study:
        forget_jobs(study.workspace)
        if pending := still_to_do(study.runs):
            log.info("%s, on %s, with -c %s.", _to_do(pending, study.runs), device, study.experiment.name)
            if device != "cuda" and not options.preset:
                _announce_duration(study, pending, device=device)
            prepare.preprocess_once(study.workspace, study.experiment)
        return _report(study, run_here(pending, device=device, side_by_side=bool(options.preset)), device=device)


def submit_study(sources: Sequence[Path], output: Path, options: StudyOptions, cluster: Cluster) -> Path:
    """Convert and plan here, leave the rest to Slurm, and return the path that `report.html` will have.

    Example:
        submit_study([Path("MICCAI_BraTS2020_TrainingData")], Path("study"), StudyOptions(), Cluster(partition="gpu"))
    """
    slurm.require_slurm()
    device = options.device or "cuda"  # A login node has no GPU to find.
    with _opened(sources, output, options) as study:
        workspace, pending = study.workspace, still_to_do(study.runs)
        ready = not pending or prepare.is_preprocessed(workspace, study.experiment)
        count = slurm.submit(
            workspace,
            pending,
            cluster,
            device=device,
            first=None if ready else partial(prepare.preprocess_once, workspace, study.experiment),
            last=partial(_report_after_jobs, sources, workspace.root, replace(options, device=device), Path.cwd()),
        )
    log.info("%s. Submitted %d jobs.", _to_do(pending, study.runs), count)
    log.info("mmsca status follows them, and scancel --name %s stops them.", job_name(workspace))
    return workspace.report / "report.html"


def demo_source(output: Path) -> Path:
    """Phantoms for a study in `output`, generated on first use."""
    source = output / "phantoms"
    if not source.exists():
        with atomic_folder(source) as staged:
            write_phantoms(staged, count=DEMO_CASES)
    return source


@contextmanager
def _opened(
    sources: Sequence[Path], output: Path, options: StudyOptions, *, last_job: bool = False
) -> Iterator[_Study]:
    """Converted, planned and claimed."""
    prepare.find_planner(options.planner)
    for name in options.trainers:
        find_trainer(name)
    workspace = Workspace(output.absolute())
    opened = partial(open_sources, output=workspace.root, ignore=workspace.own_folders)
    with workspace.claimed(patience=JOB_PATIENCE if last_job else 1), ExitStack() as archives:
        if not last_job and (jobs := live_jobs(workspace)):
            raise MMSCAError(f"Another study is running in {workspace.root}, as Slurm's jobs {listed(jobs)}.")
        workspace.remove_leftovers()
        close_states(workspace)
        pooled, tested = (archives.enter_context(opened(paths)) for paths in (sources, options.test))
        prepare.convert_once(workspace, pooled, options)
        if (test := find_test_set(workspace, pooled, tested, options)) is None:
            archives.close()
        experiment = prepare.plan_once(workspace, options)
        runs = list_runs(workspace, experiment, options)
        for name in {run.trainer for run in runs if not run.finished} & set(RIVALS):  # A missing extra or a 2D plan.
            dataset = read_json(workspace.raw / "dataset.json")
            build_network(find_trainer(name), experiment.plans, experiment.configuration, dataset)
        for name in {run.trainer for run in runs if not run.finished}:
            require_one_schedule(name, named_schedule(name), experiment.configuration.configuration)
        yield _Study(workspace, options, experiment, runs, test, write_record(workspace, runs, options))


def _report_after_jobs(sources: Sequence[Path], output: Path, options: StudyOptions, folder: Path) -> None:
    os.chdir(folder)  # Where the command's relative paths start.
    with _opened(sources, output, options, last_job=True) as study:
        states = read_states(study.workspace)
        failures = [failure(run, states.get(run.name, State("stopped"))) for run in still_to_do(study.runs)]
        print(_report(study, failures, device=choose_device(options.device)))


def _report(study: _Study, failures: list[str], *, device: str) -> Path:
    """After a failure, the report has the folds that every model has finished."""
    runs = _in_whole_folds(study.runs)
    winners = grid.choose(runs)
    failures = failures + run_here(still_to_do(winners), device=device, side_by_side=bool(study.options.preset))
    folds = {run.fold for run in runs} - {run.fold for run in winners if not run.finished}
    runs, winners = ([run for run in each if run.fold in folds] for each in (runs, winners))
    advice = "The same command tries again."
    if not runs:
        raise_if_any(failures or ["No fold was finished by every model."], advice=advice)
    report = conclude(study.experiment, study.options, runs, winners, study.test, study.record, device=device)
    raise_if_any(failures, advice=f"{advice} {report} has only the folds that every model finished.")
    return report


def _in_whole_folds(runs: list[Run]) -> list[Run]:
    unfinished = {run.fold for run in runs if not run.finished}
    return [run for run in runs if run.fold not in unfinished]


def _to_do(pending: list[Run], runs: list[Run]) -> str:
    return f"{len(pending)} of {len({*runs, *pending})} runs to do"


def _announce_duration(study: _Study, runs: list[Run], *, device: str) -> None:
    log.info("Timing a training step of each network.")
    dataset, networks = read_json(study.workspace.raw / "dataset.json"), {run.network for run in runs}
    speed = {name: seconds_per_pass(name, study.experiment, dataset, device=device) for name in networks}
    log.warning(
        "Without a GPU this study will take about %s. Ctrl-C stops it; --preset small makes it fit a CPU.",
        in_words(sum(run.work * speed[run.network] for run in runs)),
    )
