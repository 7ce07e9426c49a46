"""`mmsca adapt`: fine-tuning a trained model on a few cases from a new site."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nnunet_mmmsca.brats.cases import Case, Found, find_labelled
from nnunet_mmmsca.brats.checks import require_prepared
from nnunet_mmmsca.brats.labels import Tissue
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.errors import MMSCAError, listed, raise_if_any
from nnunet_mmmsca.files import atomic_file, write_json
from nnunet_mmmsca.inference.model import Model
from nnunet_mmmsca.study import side
from nnunet_mmmsca.study.planning import plan_run
from nnunet_mmmsca.study.runner import run_here
from nnunet_mmmsca.study.runs import still_to_do
from nnunet_mmmsca.study.variants import Variant
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import same_network
from nnunet_mmmsca.training.paper import MMSCATrainer_paper
from nnunet_mmmsca.training.schedule import Schedule

log = logging.getLogger(__name__)

MOST_EPOCHS = 20
RATE_SHARE = 0.1  # Of the rate with which the model's own training began.
NNUNET_RATE = 1e-2


def adapt(
    sources: Sequence[Path],
    model: Path,
    output: Path,
    *,
    folds: Sequence[int | str] | None = None,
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
    side.require_free(output)
    device, loaded = choose_device(device), Model.load(model, folds=folds, checkpoint="checkpoint_final.pth")
    with open_sources(sources, output=output.absolute().parent, ignore=[side.scratch_for(output)]) as opened:
        found = find_cases(opened, loaded, ConversionOptions(editions=editions, label_maps=label_maps))
        return train_on(found.cases, loaded, output, device=device, epochs=epochs, allow_unprepared=allow_unprepared)


def find_cases(sources: Sequence[Source], model: Model, options: ConversionOptions) -> Found:
    side.require_named_sequences(model)
    partly = model.is_robust or len(model.channels) < 4
    found = find_labelled(sources, replace(options, allow_missing=partly)).for_training()
    raise_if_any(list(found.problems.values()))
    if not found.cases:
        raise MMSCAError("The sources hold no case with a mask, and adapting needs them.")
    if left_out := [*found.unlabelled, *found.held_out]:
        log.warning("Leaving out %d cases that have no mask or are held out: %s.", len(left_out), listed(left_out))
    return found


def train_on(
    cases: Sequence[Case],
    model: Model,
    output: Path,
    *,
    device: str,
    epochs: int | None = None,
    afresh: bool = False,
    allow_unprepared: bool = False,
) -> Path:
    """`afresh` gives the control: the same network from random weights, with the model's whole schedule and rate."""
    trainer, entries = _trainer(model), {} if afresh else _recipe(model, epochs)
    scratch = side.side_experiment(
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
        write_json(workspace.preprocessed / "splits_final.json", [{"train": names, "val": names}] * count)
        planned, runs = plan_run(workspace, experiment, trainer, Variant()), []
        for fold, network in zip(model.folds, model.networks, strict=True):
            with atomic_file(weights := workspace.root / f"fold_{fold}.pth") as file:
                torch.save(network.state_dict(), file)
            runs.append(replace(planned, fold=fold, weights=None if afresh else weights))
        log.info("Training %d folds on %d cases, for %d epochs each.", len(runs), len(cases), planned.cost.epochs)
        raise_if_any(run_here(still_to_do(runs), device=device))
        for best in planned.model.glob("fold_*/checkpoint_best.pth"):  # It was judged on the training cases.
            best.unlink()
        planned.model.replace(output)
    return output


def _trainer(model: Model) -> str:
    """nnU-Net's own network goes on our engine."""
    if issubclass(model.trainer, MMSCATrainer_paper):
        raise MMSCAError("The paper's recipe fits its equalisation and class weights anew, and cannot be adapted.")
    if issubclass(model.trainer, EngineTrainer):
        return model.trainer.__name__
    if name := same_network(model.trainer):
        return name
    raise MMSCAError(f"Only our networks and nnU-Net's own can be adapted, not that of {model.trainer.__name__}.")


def _recipe(model: Model, epochs: int | None) -> dict[str, float]:
    configuration = model.configuration.configuration
    if epochs is None:
        epochs = min(MOST_EPOCHS, max(1, Schedule.from_configuration(configuration).num_epochs // 3))
    rate = model.trainer.settings_in(configuration).initial_lr if issubclass(model.trainer, EngineTrainer) else None
    return {"num_epochs": Schedule(epochs).num_epochs, "initial_lr": RATE_SHARE * (rate or NNUNET_RATE)}


def _save(model: Model, case: Case, stem: Path, *, allow_unprepared: bool) -> None:
    scan, tissues = read_labelled(case)
    require_prepared(scan, allow=allow_unprepared)
    if (missing := [name for name in model.channels if name not in scan]) and not model.is_robust:
        raise MMSCAError(f"{case.name} lacks {', '.join(missing)}, which the model needs.")
    value_of = {tissue: value for value, tissue in sorted(model.scheme.labels.items(), reverse=True)}
    model.save(scan, np.array([value_of.get(tissue, 0) for tissue in Tissue], np.uint8)[tissues], stem)
