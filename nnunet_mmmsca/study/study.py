"""A whole head-to-head: convert, plan, preprocess, train, compare."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from nnunetv2.ensembling.ensemble import ensemble_crossvalidations

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.files import atomic_folder, read_json
from nnunet_mmmsca.report import experiments
from nnunet_mmmsca.report.compare import Extra, write_report
from nnunet_mmmsca.report.comparison import Comparison, gather
from nnunet_mmmsca.study import grid, prepare
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.cost import in_words, seconds_per_pass
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runner import Runner
from nnunet_mmmsca.study.runs import Run, list_pretrainings, list_runs
from nnunet_mmmsca.study.testing import find_test_set, score_test_set
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.families import RIVALS
from nnunet_mmmsca.training.lookup import build_network, find_trainer

log = logging.getLogger(__name__)

DEMO_CASES = 15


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
    opened = partial(open_sources, output=workspace.root, ignore=workspace.own_folders)
    with workspace.claimed(), ExitStack() as archives:
        pooled, tested = (archives.enter_context(opened(paths)) for paths in (sources, options.test))
        prepare.convert_once(workspace, pooled, options)
        if (test := find_test_set(workspace, pooled, tested, options)) is None:
            archives.close()
        experiment = prepare.plan_once(workspace, options)
        runs = list_runs(workspace, experiment, options)
        for stage in (list_pretrainings(runs), runs):
            _train(workspace, experiment, stage, device=device, preset=options.preset)
        winners = grid.choose(runs)
        _train(workspace, experiment, winners, device=device, preset=options.preset)
        comparison = _compare(
            workspace, _models(experiment, runs, winners), sorted({int(run.fold) for run in runs}), options
        )
        extras = []
        if winners:
            losses = grid.losses(runs, winners)
            extras.append(Extra("grid.csv", losses, [experiments.grid(losses)]))
        if test:
            scores = score_test_set(test, comparison, workspace, device=device)
            extras.append(Extra("test.csv", scores, [experiments.test(scores, test.table)]))
        return write_report(comparison, workspace.report, extras)


def _train(workspace: Workspace, experiment: Experiment, runs: list[Run], *, device: str, preset: str | None) -> None:
    if not (pending := [run for run in runs if not run.finished]):
        return
    dataset = read_json(workspace.raw / "dataset.json")
    for name in {run.trainer for run in pending} & set(RIVALS):  # A missing extra or a 2D plan, before any run starts.
        build_network(find_trainer(name), experiment.plans, experiment.configuration, dataset)
    log.info("%d of %d runs to do, on %s, with -c %s.", len(pending), len(runs), device, experiment.name)
    if device != "cuda" and not preset:
        _announce_duration(experiment, dataset, pending, device=device)
    prepare.preprocess_once(workspace, experiment)
    Runner(logs=workspace.logs, device=device, side_by_side=bool(preset)).run(pending)


def _models(experiment: Experiment, runs: list[Run], winners: list[Run]) -> list[Path]:
    models: list[Path] = []
    for trainer in dict.fromkeys(run.trainer for run in runs):
        own = {run.variant.suffix: run.model for run in runs if run.trainer == trainer}
        won = [run for run in winners if run.trainer == trainer]
        models += [grid.gather_winners(won, experiment, grid=list(own))] if won else own.values()
    return models


def _compare(workspace: Workspace, models: list[Path], folds: list[int], options: StudyOptions) -> Comparison:
    """Also stores each model's thresholds, unless it has more folds than were asked for."""
    ensemble = [_ensemble(workspace, models, folds)] if options.ensemble else []
    comparison = gather(models + ensemble, workspace.report, reference=None, folds=folds, seeds=len(options.seeds) > 1)
    for name, repeats in comparison.repeats.items():
        for model, trials in zip(repeats, comparison.trials[name], strict=True):
            if not model.is_ensemble and model.folds.keys() == set(folds):
                trials.best().store(model.folder)
    return comparison


def demo_source(output: Path) -> Path:
    """Phantoms for a study in `output`, generated on first use."""
    source = output / "phantoms"
    if not source.exists():
        with atomic_folder(source) as staged:
            write_phantoms(staged, count=DEMO_CASES)
    return source


def _announce_duration(experiment: Experiment, dataset: dict[str, Any], runs: list[Run], *, device: str) -> None:
    log.info("Timing a training step of each network.")
    speed = {name: seconds_per_pass(name, experiment, dataset, device=device) for name in {run.network for run in runs}}
    log.warning(
        "Without a GPU this study will take about %s. Ctrl-C stops it; --preset small makes it fit a CPU.",
        in_words(sum(run.work * speed[run.network] for run in runs)),
    )


def _ensemble(workspace: Workspace, models: list[Path], folds: list[int]) -> Path:
    """nnU-Net's mean of the models' probabilities. It is made anew each time, because a fold may have been redone."""
    names = "___".join(model.name for model in models)
    folder = workspace.results / "ensembles" / f"ensemble___{names}___{'_'.join(map(str, folds))}"[:255]
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as staged, workspace.quietly():
        ensemble_crossvalidations(list(map(str, models)), str(staged), folds, prepare.PROCESSES)
    return folder
