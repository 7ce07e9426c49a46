"""The phantoms, plans and untrained models that a benchmark uses when it is given none."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from nnunet_mmmsca.brats.editions import BRATS_SHAPE
from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study import prepare
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.lookup import find_trainer, planned_network
from nnunet_mmmsca.utils.files import write_json

log = logging.getLogger(__name__)


def plan_on_phantoms(workspace: Workspace, options: StudyOptions) -> Experiment:
    """Generate, convert and plan phantoms of BraTS size. The caller must hold the workspace's lock."""
    log.info("Generating %d cases of BraTS size.", FOLDS)
    write_phantoms(workspace.root / "phantoms", count=FOLDS, shape=BRATS_SHAPE)
    prepare.convert_once(workspace, [read_source(workspace.root / "phantoms")], options)
    return prepare.plan_once(workspace, options)


def write_untrained(workspace: Workspace, experiment: Experiment, trainer: str, folds: Sequence[str]) -> Path:
    """Write a model folder with random weights, which do not affect timing, and return its path."""
    plans, dataset = experiment.plans, experiment.dataset
    model = ModelFolder.named(workspace.root, trainer, plans.plans_name, experiment.name)
    for fold in map(model.fold, folds):
        fold.path.mkdir(parents=True, exist_ok=True)
        checkpoint = {
            "network_weights": planned_network(
                find_trainer(trainer), plans, experiment.configuration, dataset
            ).state_dict(),
            "init_args": {"configuration": experiment.name},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": (0, 1, 2),
        }
        torch.save(checkpoint, fold.checkpoint())
    write_json(model.plans_file, plans.plans)
    write_json(model.dataset_file, dataset)
    return model.path
