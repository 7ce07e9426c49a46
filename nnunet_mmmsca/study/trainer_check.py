"""`mmsca doctor -tr`: checking that a trainer does what nnU-Net and a study expect of it, on phantoms."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.errors import MMSCAError, as_user_error
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.prepare import open_study, preprocess_once
from nnunet_mmmsca.study.runner import run_locally
from nnunet_mmmsca.study.runs import list_runs
from nnunet_mmmsca.training.lookup import find_trainer

PATCH = [64, 64, 64]  # Large enough for networks with five halvings.
SCHEDULE = {"num_epochs": 1, "num_iterations_per_epoch": 2, "num_val_iterations_per_epoch": 1}


def check_trainer(trainer: str) -> Iterator[str]:
    """Yield each check as it passes, and raise an error that says what is wrong with the first that fails."""
    options = StudyOptions(trainers=[trainer], preset="tiny", folds=[0], device="cpu")
    (name,) = options.trainers
    with tempfile.TemporaryDirectory(prefix="mmsca-doctor-") as scratch:
        write_phantoms(phantoms := Path(scratch, "phantoms"), count=FOLDS)
        with open_study([phantoms], Path(scratch, "study"), options) as study:
            yield "nnU-Net finds it."
            experiment = study.experiment.with_entries("check", SCHEDULE | {"patch_size": PATCH})
            _check_network(find_trainer(name), experiment)
            yield "Its network gives logits of the right shape, with deep supervision and without."
            preprocess_once(study.workspace, experiment)
            (run,) = list_runs(study.workspace, experiment, options)
            if run_locally([run], device="cpu"):
                log = study.workspace.log(run.name).read_text("utf-8").splitlines()
                raise MMSCAError("\n".join([f"{name} failed in training or validation. Its log ends:", *log[-20:]]))
            yield "It trains, saves and validates."
            Segmenter(run.model.path, device="cpu", mirror=False)(min(phantoms.iterdir()))
            yield "Its checkpoint loads and predicts."


def _check_network(trainer: type[nnUNetTrainer], experiment: Experiment) -> None:
    channels = len(experiment.dataset["channel_names"])
    heads = experiment.plans.get_label_manager(experiment.dataset).num_segmentation_heads
    supervised = getattr(trainer, "deep_supervision", None)
    expected = (1, heads, *PATCH)
    for deep in (False, True) if supervised else (False,):
        try:
            network = trainer.build_network_architecture(
                experiment.plans, experiment.configuration, channels, heads, deep
            )
            with torch.no_grad():
                output = network.eval()(torch.zeros(1, channels, *PATCH))
        except Exception as error:
            raise as_user_error(error, f"Building and running the network of {trainer.__name__}") from error
        if deep and (isinstance(output, Tensor) or not hasattr(getattr(network, "decoder", None), "deep_supervision")):
            raise MMSCAError(
                f"For deep supervision, the network of {trainer.__name__} must return a list of logits, and have "
                "decoder.deep_supervision to switch that off. Or set deep_supervision = False in the trainer."
            )
        if not deep and getattr(output, "shape", None) != expected:
            given = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise MMSCAError(f"The network of {trainer.__name__} returns {given}, not logits of shape {expected}.")
