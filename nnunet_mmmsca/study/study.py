"""`mmsca study`: convert, plan, preprocess, train and compare, on this machine or on Slurm."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.errors import raise_if_any
from nnunet_mmmsca.report.compare import Results
from nnunet_mmmsca.study import prepare, slurm
from nnunet_mmmsca.study.cluster import Cluster, forget_jobs, job_name
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.prepare import Study, StudyData, open_study
from nnunet_mmmsca.study.results import choose_winners, write_report
from nnunet_mmmsca.study.runner import describe_failure, run_locally
from nnunet_mmmsca.study.runs import Run, pending_runs, seconds_per_pass
from nnunet_mmmsca.study.status import State, format_duration, read_states
from nnunet_mmmsca.training.devices import choose_device
from nnunet_mmmsca.utils.files import PathLike, as_paths, atomic_folder

log = logging.getLogger(__name__)

DEMO_CASES = 15


def run_study(
    sources: PathLike | Sequence[PathLike] | int, output: PathLike, options: StudyOptions | None = None
) -> Results:
    """Train and compare models by cross-validation. A rerun does only what is not finished.

    nnU-Net spawns processes, so a script must call this under `if __name__ == "__main__":`.

    Args:
        sources: BraTS downloads, or the ID of a dataset in nnU-Net's own folders.
        output: The study's folder.
        options: The trainers, folds, seeds and so on.

    Example:
        results = run_study(502, "study", StudyOptions(trainers=["StockTrainer", "my_trainers.py:MyTrainer"]))
        print(results.summary)
    """
    options = options or StudyOptions()
    device = choose_device(options.device)
    with open_study(_as_data(sources), Path(output), options) as study:
        forget_jobs(study.workspace)
        if pending := pending_runs(study.runs):
            log.info("%s, on %s, with -c %s.", _to_do(pending, study.runs), device, study.experiment.name)
            if device != "cuda" and not options.preset:
                _announce_duration(study, pending, device=device)
            prepare.preprocess_once(study.workspace, study.experiment)
        return _report(study, run_locally(pending, device=device, side_by_side=bool(options.preset)), device=device)


def _as_data(sources: PathLike | Sequence[PathLike] | int) -> StudyData:
    return sources if isinstance(sources, int) else as_paths(sources)


def submit_study(
    sources: PathLike | Sequence[PathLike] | int, output: PathLike, options: StudyOptions, cluster: Cluster
) -> Path:
    """Convert and plan here, leave the rest to Slurm, and return the path that `report.html` will have.

    Example:
        submit_study([Path("MICCAI_BraTS2020_TrainingData")], Path("study"), StudyOptions(), Cluster(partition="gpu"))
    """
    slurm.require_slurm()
    device = options.device or "cuda"  # A login node has no GPU to find.
    with open_study(data := _as_data(sources), Path(output), options) as study:
        workspace, pending = study.workspace, pending_runs(study.runs)
        ready = not pending or prepare.is_preprocessed(workspace, study.experiment)
        count = slurm.submit(
            workspace,
            pending,
            cluster,
            device=device,
            first=None if ready else partial(prepare.preprocess_once, workspace, study.experiment),
            last=partial(_report_after_jobs, data, workspace.root, replace(options, device=device), Path.cwd()),
        )
    log.info("%s. Submitted %d jobs.", _to_do(pending, study.runs), count)
    log.info("mmsca status follows them, and scancel --name %s stops them.", job_name(workspace))
    return workspace.report / "report.html"


def demo_source(output: Path) -> Path:
    """Return the folder of phantoms for a demo study in `output`, generating them on first use."""
    source = output / "phantoms"
    if not source.exists():
        with atomic_folder(source) as staged:
            write_phantoms(staged, count=DEMO_CASES)
    return source


def _report_after_jobs(data: StudyData, output: Path, options: StudyOptions, folder: Path) -> None:
    os.chdir(folder)  # Where the command's relative paths start.
    with open_study(data, output, options, last_job=True) as study:
        states = read_states(study.workspace)
        failures = [describe_failure(run, states.get(run.name, State("stopped"))) for run in pending_runs(study.runs)]
        print(_report(study, failures, device=choose_device(options.device)))


def _report(study: Study, failures: list[str], *, device: str) -> Results:
    """Validate a grid's winners, and report the folds that every model has finished. Then raise any failures."""
    runs = _in_complete_folds(study.runs, study.runs)
    winners = choose_winners(runs)
    failures = failures + run_locally(pending_runs(winners), device=device, side_by_side=bool(study.options.preset))
    runs, winners = _in_complete_folds(runs, winners), _in_complete_folds(winners, winners)
    advice = "The same command tries again."
    if not runs:
        raise_if_any(failures or ["No fold was finished by every model."], advice=advice)
    report = write_report(replace(study, runs=runs), winners, device=device)
    raise_if_any(failures, advice=f"{advice} {report} has only the folds that every model finished.")
    return report


def _in_complete_folds(runs: list[Run], needed: list[Run]) -> list[Run]:
    """Return the runs of the folds in which every `needed` run is done."""
    incomplete = {run.fold.name for run in needed if not run.is_done}
    return [run for run in runs if run.fold.name not in incomplete]


def _to_do(pending: list[Run], runs: list[Run]) -> str:
    return f"{len(pending)} of {len({*runs, *pending})} runs to do"


def _announce_duration(study: Study, runs: list[Run], *, device: str) -> None:
    log.info("Timing a training step of each network.")
    networks = {run: run.config.pretrains or run.model.trainer for run in runs}
    speed = {name: seconds_per_pass(name, study.experiment, device=device) for name in set(networks.values())}
    log.warning(
        "Without a GPU this study will take about %s. Ctrl-C stops it; --preset small makes it fit a CPU.",
        format_duration(sum(run.work * speed[networks[run]] for run in runs)),
    )
