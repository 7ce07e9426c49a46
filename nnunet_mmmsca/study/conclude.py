"""From a study's finished runs to its report."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunetv2.ensembling.ensemble import ensemble_crossvalidations

from nnunet_mmmsca.files import atomic_folder, read_whole_json, write_json
from nnunet_mmmsca.output_files import OutputFiles
from nnunet_mmmsca.report import experiments
from nnunet_mmmsca.report.compare import Extra, render_report
from nnunet_mmmsca.report.comparison import Comparison, gather
from nnunet_mmmsca.scoring.subsets import validation_digest
from nnunet_mmmsca.study import grid, prepare
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.testing import TestSet, score_test_set
from nnunet_mmmsca.study.workspace import Workspace

log = logging.getLogger(__name__)


def conclude(
    experiment: Experiment,
    options: StudyOptions,
    runs: list[Run],
    winners: list[Run],
    test: TestSet | None,
    record: Mapping[str, Any],
    *,
    device: str,
) -> Path:
    workspace, folds = runs[0].workspace, sorted({int(run.fold) for run in runs})
    models = _models(experiment, runs, winners)
    comparison, extras = _compare(workspace, models, folds, options), []
    if winners:
        losses = grid.losses(runs, winners)
        extras.append(Extra("grid.csv", losses, [experiments.grid(losses)]))
    if test:
        scores = score_test_set(test, comparison, workspace, device=device)
        extras.append(Extra("test.csv", scores, [experiments.test(scores, test.table)]))
    log.info("The models, for mmsca predict -m:%s", "".join(f"\n  {model}" for model in models))
    OutputFiles(workspace.report / "cases.csv", move_others=True).write(
        render_report(comparison, extras, record=record)
    )
    return workspace.report / "report.html"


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
                thresholds, reason = trials.choose(comparison.cases)
                thresholds.store(model.folder)
                log.info("Post-processing of %s: %s (%s).", name, thresholds, reason)
    return comparison


def _ensemble(workspace: Workspace, models: list[Path], folds: list[int]) -> Path:
    """nnU-Net's mean of the models' probabilities. It is made anew if a fold has been validated again."""
    names = "___".join(model.name for model in models)
    folder = workspace.results / "ensembles" / f"ensemble___{names}___{'_'.join(map(str, folds))}"[:255]
    made_from = [validation_digest(model / f"fold_{fold}") for model in models for fold in folds]
    if read_whole_json(folder / "made_from.json") == made_from:
        return folder
    (folder / "made_from.json").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as staged, workspace.quietly():
        ensemble_crossvalidations(list(map(str, models)), str(staged), folds, prepare.processes())
        write_json(staged / "made_from.json", made_from)
    return folder
