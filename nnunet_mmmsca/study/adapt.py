"""`mmsca adapt`: fine-tuning a trained model on a few cases from a new site."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nnunet_mmmsca.brats.cases import Case, FoundCases, find_labelled
from nnunet_mmmsca.brats.editions import values_by_tissue
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.scans import read_labelled, require_prepared_case
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.errors import MMSCAError, format_names, raise_if_any
from nnunet_mmmsca.inference.model import TrainedModel
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule
from nnunet_mmmsca.nnunet.folders import BEST_CHECKPOINT, FoldName
from nnunet_mmmsca.study.runner import run_locally
from nnunet_mmmsca.study.runs import pending_runs, plan_run
from nnunet_mmmsca.study.scratch import require_free_output, require_named_sequences, scratch_experiment, scratch_for
from nnunet_mmmsca.training.devices import choose_device
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import trainer_with_same_network
from nnunet_mmmsca.training.trainers import MMSCATrainer_paper
from nnunet_mmmsca.utils.files import atomic_file, write_json

log = logging.getLogger(__name__)

MAX_EPOCHS = 20
LR_FACTOR = 0.1  # The fine-tuning learning rate, as a share of the model's initial learning rate.
NNUNET_LR = 1e-2


def adapt(
    sources: Sequence[Path],
    model: Path,
    output: Path,
    *,
    folds: Sequence[FoldName] | None = None,
    epochs: int | None = None,
    device: str | None = None,
    editions: Sequence[str] = (),
    label_maps: Sequence[str] = (),
    allow_unprepared: bool = False,
) -> Path:
    """Write a model folder whose folds are those of `model`, each trained further on the cases in `sources`.

    Example:
        adapt([Path("our_five_cases")], Path("MMSCATrainer__nnUNetPlans__3d_fullres"), Path("our_model"))
    """
    require_free_output(output)
    device, loaded = choose_device(device), TrainedModel.load(model, folds=folds)
    with open_sources(sources, output=output.absolute().parent, ignore=[scratch_for(output)]) as opened:
        found = find_cases(opened, loaded, ConversionOptions(editions=editions, label_maps=label_maps))
        return train_on(found.cases, loaded, output, device=device, epochs=epochs, allow_unprepared=allow_unprepared)


def find_cases(sources: Sequence[Source], model: TrainedModel, options: ConversionOptions) -> FoundCases:
    require_named_sequences(model)
    if not model.is_brats:
        raise MMSCAError(f"Only a model of BraTS's tissues can be adapted, and this one has {model.scheme.describe()}.")
    allow_missing = model.is_robust or len(model.channels) < 4
    found = find_labelled(sources, replace(options, allow_missing=allow_missing)).for_training()
    raise_if_any(list(found.problems.values()))
    if not found.cases:
        raise MMSCAError(found.why_no_mask())
    if others := [case.name for case in found.cases if case.as_is]:
        raise MMSCAError(f"The masks of {format_names(others, limit=3)} do not have BraTS's tissues.")
    if left_out := [*found.unlabelled, *found.held_out]:
        log.warning(
            "Leaving out %d cases that have no mask or are held out: %s.", len(left_out), format_names(left_out)
        )
    return found


def train_on(
    cases: Sequence[Case],
    model: TrainedModel,
    output: Path,
    *,
    device: str,
    epochs: int | None = None,
    from_scratch: bool = False,
    allow_unprepared: bool = False,
) -> Path:
    """Fine-tune each fold. `from_scratch` trains the control instead: random weights and the model's full recipe."""
    trainer, entries = _trainer(model), {} if from_scratch else _recipe(model, epochs)
    scratch = scratch_experiment(
        output,
        model,
        cases,
        partial(_save, model, allow_unprepared=allow_unprepared),
        name="adapted",
        entries=entries,
        origin=model.digest,
    )
    with scratch as (workspace, experiment):
        names = [case.name for case in cases]
        count = 1 + max((fold for fold in model.folds if isinstance(fold, int)), default=0)
        write_json(experiment.splits_file, [{"train": names, "val": names}] * count)
        planned, runs = plan_run(workspace, experiment, trainer, RunConfig()), []
        for fold, network in zip(model.folds, model.networks, strict=True):
            with atomic_file(weights := workspace.root / f"weights_{fold}.pth") as file:
                torch.save(network.state_dict(), file)
            runs.append(replace(planned.in_fold(fold), weights=None if from_scratch else weights))
        log.info("Training %d folds on %d cases, for %d epochs each.", len(runs), len(cases), planned.cost.epochs)
        raise_if_any(run_locally(pending_runs(runs), device=device))
        for run in runs:
            run.fold.checkpoint(BEST_CHECKPOINT).unlink(missing_ok=True)  # It was chosen on the training cases.
        planned.model.path.replace(output)
    return output


def _trainer(model: TrainedModel) -> str:
    """Return the name of the trainer to fine-tune with. nnU-Net's own network is trained on our engine."""
    if issubclass(model.trainer, MMSCATrainer_paper):
        raise MMSCAError("The paper's recipe fits its equalisation and class weights anew, and cannot be adapted.")
    if issubclass(model.trainer, EngineTrainer):
        return model.trainer.__name__
    if name := trainer_with_same_network(model.trainer):
        return name
    raise MMSCAError(f"Only our networks and nnU-Net's own can be adapted, not that of {model.trainer.__name__}.")


def _recipe(model: TrainedModel, epochs: int | None) -> dict[str, float]:
    configuration = model.configuration.configuration
    if epochs is None:
        epochs = min(MAX_EPOCHS, max(1, Schedule.from_plans(configuration).num_epochs // 3))
    rate = (
        model.trainer.config_from_plans(configuration).initial_lr if issubclass(model.trainer, EngineTrainer) else None
    )
    return {"num_epochs": Schedule(epochs).num_epochs, "initial_lr": LR_FACTOR * (rate or NNUNET_LR)}


def _save(model: TrainedModel, case: Case, stem: Path, *, allow_unprepared: bool) -> None:
    scan, tissues = read_labelled(case)
    require_prepared_case(case, scan, allow=allow_unprepared)
    if (missing := [name for name in model.channels if name not in scan]) and not model.is_robust:
        raise MMSCAError(f"{case.name} lacks {', '.join(missing)}, which the model needs.")
    model.save(scan, np.array(values_by_tissue(model.scheme.labels), np.uint8)[tissues], stem)
