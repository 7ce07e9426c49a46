"""Choosing a grid's winners, ensembling, and writing the report of a study's finished runs.

A grid's winner is chosen fold by fold, on patients set aside from that fold's training cases. Those patients are
reported by another fold, so a single choice for all folds would have seen them.
"""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
from nnunetv2.ensembling.ensemble import ensemble_crossvalidations

from nnunet_mmmsca import discovery
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import BEST_OF
from nnunet_mmmsca.nnunet.folders import Fold, FoldName, ModelFolder
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.report import experiments
from nnunet_mmmsca.report.compare import ExtraResults, Results, announce, render_report
from nnunet_mmmsca.report.comparison import Comparison, score_models
from nnunet_mmmsca.scoring.cross_validation import read_cross_validations, renamed
from nnunet_mmmsca.study.prepare import Study, process_count
from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.test_set import score_test_set
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.utils.cache import file_digest, format_1_digest
from nnunet_mmmsca.utils.files import atomic_folder, read_json, read_json_if_complete, write_json
from nnunet_mmmsca.utils.output_files import OutputFiles

log = logging.getLogger(__name__)


def write_report(study: Study, winners: list[Run], *, device: str) -> Results:
    """Score the study's runs, which must all be done. The report is written before the test sets, and again after."""
    workspace, models = study.workspace, _models(study, winners)
    comparison, extras = _compare(study, models), []
    if winners:
        losses = _grid_losses(study.runs, winners)
        extras.append(ExtraResults("grid.csv", losses, [experiments.grid(losses)]))

    def write() -> None:
        files = render_report(comparison, extras, record=study.record)
        OutputFiles(workspace.report / "cases.csv", move_others=True).write(files)

    log.info("The models, for mmsca predict -m:%s", "".join(f"\n  {model.path}" for model in models))
    if study.options.trainer_files:
        log.info("To predict with your own trainers, set %s=%s", discovery.VARIABLE, workspace.trainers)
    write()
    if study.test:
        scores = score_test_set(study.test, comparison, workspace, device=device)
        table = experiments.test_sets(scores, study.test.table, comparison.mean_regions)
        extras.append(ExtraResults("test.csv", scores, [table]))
        write()
    return announce(comparison, workspace.report)


def _models(study: Study, winners: list[Run]) -> list[ModelFolder]:
    models: list[ModelFolder] = []
    for trainer in study.options.trainers:
        by_suffix = {run.config.suffix: run.model for run in study.runs if run.model.trainer == trainer}
        won = [run for run in winners if run.model.trainer == trainer]
        models += [_gather_winners(won, study.experiment, grid=list(by_suffix))] if won else by_suffix.values()
    return models


def _compare(study: Study, models: list[ModelFolder]) -> Comparison:
    """Score the models, and store each one's thresholds unless it has more folds than were asked for."""
    folds, seeds = sorted({int(run.fold.name) for run in study.runs}), len(study.options.seeds) > 1
    ensemble = [_ensemble(study.workspace, models, folds)] if study.options.ensemble else []
    validated = read_cross_validations(
        [model.path for model in models + ensemble], folds=folds, seeds=seeds, rule=study.options.rule
    )
    shown = dict(zip(study.options.trainers, study.options.names, strict=False))
    trainer_of = {model.name: model.folder.trainer for model in validated}
    validated = renamed(validated, {name: name.replace(t, shown.get(t, t), 1) for name, t in trainer_of.items()})
    comparison = score_models(validated, study.workspace.report, seeds=seeds)
    for name, repeats in comparison.repeats.items():
        for model, trials in zip(repeats, comparison.trials[name], strict=True):
            if not model.folder.is_ensemble and model.finished.keys() == set(folds):
                thresholds, reason = trials.choose(comparison.cases)
                thresholds.store(model.folder)
                log.info("Post-processing of %s: %s (%s).", name, thresholds, reason)
    return comparison


def _ensemble(workspace: Workspace, models: list[ModelFolder], folds: list[int]) -> ModelFolder:
    """Have nnU-Net average the models' probabilities, unless it has done so since any fold was last validated."""
    ensemble = ModelFolder.of_ensemble(workspace.results, models, folds)
    made_from = [file_digest(model.fold(fold).summary_file) for model in models for fold in folds]
    if read_json_if_complete(record := ensemble.path / "made_from.json") != made_from:
        record.unlink(missing_ok=True)
        shutil.rmtree(ensemble.path, ignore_errors=True)
        with atomic_folder(ensemble.path) as staged, workspace.output_to_log(), upstream.thread_pools():
            ensemble_crossvalidations([str(model.path) for model in models], str(staged), folds, process_count())
            write_json(staged / record.name, made_from)
    return ensemble


def choose_winners(runs: Sequence[Run]) -> list[Run]:
    """Return the candidate with the lowest loss, for each trainer and fold of a grid."""
    candidates: dict[tuple[str, FoldName], list[Run]] = {}
    for run in runs:
        if run.candidate:
            candidates.setdefault((run.model.trainer, run.fold.name), []).append(run)
    winners = [min(group, key=_loss) for group in candidates.values()]
    if diverged := [run for run in winners if _loss(run) == math.inf]:
        raise MMSCAError(f"Every setting of {diverged[0].model.trainer} diverged in fold {diverged[0].fold.name}.")
    return [replace(run, candidate=False) for run in winners]


def _loss(run: Run) -> float:
    if (loss := run.fold.set_aside_loss()) is None:
        raise MMSCAError(f"{run.fold.path} has lost its loss on the set-aside patients. Remove it to train it again.")
    return loss


def _grid_losses(runs: Sequence[Run], winners: Sequence[Run]) -> pd.DataFrame:
    won = {run.fold for run in winners}
    return pd.DataFrame(
        {
            "model": run.model.trainer,
            "optimizer": run.config.optimizer or "",
            "rate": str(run.config.initial_lr or ""),
            "batch": str(run.config.patches_per_update or ""),
            "fold": run.fold.name,
            "loss": _loss(run),
            "chosen": run.fold in won,
        }
        for run in runs
        if run.candidate
    )


def _gather_winners(winners: Sequence[Run], experiment: Experiment, *, grid: Sequence[str]) -> ModelFolder:
    """Make a model whose folds are copies of one trainer's winners. `grid` has the suffixes that competed."""
    name = f"{experiment.name}{BEST_OF}{len(grid)}_{format_1_digest(str(sorted(grid)))[:6]}"
    first, plans = winners[0].model, read_json(experiment.file)
    model = ModelFolder.named(first.path.parent, first.trainer, first.plans_name, name)
    plans["configurations"][name] = {"inherits_from": experiment.name}
    if not model.path.exists():
        with atomic_folder(model.path) as staged:
            write_json(ModelFolder(staged).plans_file, plans)
            for file in ("dataset.json", "dataset_fingerprint.json"):
                shutil.copyfile(first.path / file, staged / file)
    for run in winners:
        if (fold := model.fold(run.fold.name)).path.is_symlink():  # As in format 1.
            fold.path.unlink()
        if fold.summary() != run.fold.summary() or _file_names(fold) != _file_names(run.fold):
            shutil.rmtree(fold.path, ignore_errors=True)
            with atomic_folder(fold.path) as staged:
                shutil.copytree(run.fold.path, staged, dirs_exist_ok=True)
    return model


def _file_names(fold: Fold) -> set[str]:
    return {path.name for path in fold.path.rglob("*")}
