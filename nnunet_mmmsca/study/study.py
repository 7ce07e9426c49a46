"""A whole head-to-head: convert, plan, preprocess, train, compare."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from nnunetv2.ensembling.ensemble import ensemble_crossvalidations

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.files import atomic_folder, read_json
from nnunet_mmmsca.parallel import usable_cores
from nnunet_mmmsca.report.compare import write_report
from nnunet_mmmsca.report.comparison import gather
from nnunet_mmmsca.study import prepare
from nnunet_mmmsca.study.cost import Cost, in_words, seconds_per_pass
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runner import Runner
from nnunet_mmmsca.study.runs import Run, list_runs
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.lookup import find_trainer

log = logging.getLogger(__name__)

DEMO_CASES = 15
MAX_CPU_JOBS = 4


def run_study(sources: Sequence[Path], output: Path, options: StudyOptions) -> Path:
    """Run whatever is not finished under `output`, and return the path of `report.html`.

    nnU-Net spawns processes, so a script must call this under `if __name__ == "__main__":`.

    Example:
        run_study([Path("MICCAI_BraTS2020_TrainingData")], Path("study"), StudyOptions(preset="small"))
    """
    device = choose_device(options.device)
    prepare.find_planner(options.planner)
    for name in options.trainers:
        find_trainer(name)
    workspace = Workspace(output.absolute())
    with workspace.claimed():
        with open_sources(sources, output=workspace.root, ignore=workspace.nnunet_folders) as opened:
            prepare.convert_once(workspace, opened, options)
        experiment = prepare.plan_once(workspace, options)
        runs = list_runs(workspace, experiment, options)
        if pending := [run for run in runs if not run.finished]:
            log.info("%d of %d runs to do, on %s, with -c %s.", len(pending), len(runs), device, experiment.name)
            if device != "cuda" and not options.preset:
                _announce_duration(workspace, experiment, pending, device=device)
            prepare.preprocess_once(workspace, experiment)
            # Small networks run faster side by side than sharing each step. Full-size ones need the memory.
            jobs = min(usable_cores(), len(pending), MAX_CPU_JOBS) if device == "cpu" and options.preset else 1
            Runner(Cost.of(experiment), logs=workspace.logs, device=device, jobs=jobs).run(pending)
        models = list(dict.fromkeys(run.model for run in runs))
        folds = sorted({run.fold for run in runs})
        if options.ensemble:
            models.append(_ensemble(workspace, models, folds))
        comparison = gather(models, workspace.root / "report", reference=None, folds=folds)
        for model in comparison.models:
            if not model.is_ensemble and model.folds.keys() == set(folds):  # Fewer folds never overrule more.
                comparison.trials[model.name].best().store(model.folder)
        return write_report(comparison, workspace.root / "report")


def demo_source(output: Path) -> Path:
    """Phantoms for a study in `output`, generated on first use."""
    source = output / "phantoms"
    if not source.exists():
        with atomic_folder(source) as staged:
            write_phantoms(staged, count=DEMO_CASES)
    return source


def _announce_duration(workspace: Workspace, experiment: prepare.Experiment, runs: list[Run], *, device: str) -> None:
    log.info("Timing a training step of each network.")
    dataset, cost = read_json(workspace.raw / "dataset.json"), Cost.of(experiment)
    speed = {
        name: seconds_per_pass(find_trainer(name), experiment, dataset, device=device)
        for name in {run.trainer for run in runs}
    }
    log.warning(
        "Without a GPU this study will take about %s. Ctrl-C stops it; --preset small makes it fit a CPU.",
        in_words(sum(cost.of_run(run) * speed[run.trainer] for run in runs)),
    )


def _ensemble(workspace: Workspace, models: list[Path], folds: list[int]) -> Path:
    """nnU-Net's mean of the models' probabilities. It is made anew each time, because a fold may have been redone."""
    names = "___".join(model.name for model in models)
    folder = workspace.results / "ensembles" / f"ensemble___{names}___{'_'.join(map(str, folds))}"[:255]
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as staged, workspace.quietly():
        ensemble_crossvalidations(list(map(str, models)), str(staged), folds, prepare.PROCESSES)
    return folder
