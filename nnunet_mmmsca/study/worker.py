"""Trains and validates one fold in a process of its own, from wherever it stopped.

These are the steps of `nnUNetv2_train --c`, with two differences: any trainer, `nnUNetTrainer` too, is given the
schedule in the plans, and a CPU run keeps to its share of the cores.
"""

from typing import Any

import torch
from filelock import FileLock
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_mmmsca.brats.masks import Mask
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.errors import DivergedError, MMSCAError
from nnunet_mmmsca.files import read_json, write_json
from nnunet_mmmsca.machine import record_setup
from nnunet_mmmsca.scoring.probabilities import keep_piece_probabilities
from nnunet_mmmsca.study.runs import Run, is_validated
from nnunet_mmmsca.study.subsets import score_subsets
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.engine.memory import keep_freed_memory
from nnunet_mmmsca.training.families import PRETRAINER
from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.training.pretraining import Pretrainer
from nnunet_mmmsca.training.schedule import follow_planned_schedule
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE
from nnunet_mmmsca.training.trust import read_checkpoint

LOCK_SECONDS = 600  # The worker of a study that was killed may still be saving.


def finish(run: Run, *, device: str, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    workspace = run.workspace
    with FileLock(workspace.logs / f"{run.name}.lock", timeout=LOCK_SECONDS), workspace.entered():
        if not run.finished and (run.needs_validation or not run.trained):
            _train_and_validate(run, _make_trainer(run, workspace, device))
        if run.needs_subsets:
            score_subsets(run.model, run.fold, run.validation_cases, raw=workspace.raw, device=device)


def _make_trainer(run: Run, workspace: Workspace, device: str) -> Any:
    name, plans, configuration = run.model.name.split("__")
    kind: Any = Pretrainer if name == PRETRAINER else find_trainer(name)
    trainer = kind(
        plans=read_json(workspace.preprocessed / f"{plans}.json") | {"continue_training": True},
        configuration=configuration,
        fold=run.fold,
        dataset_json=read_json(workspace.preprocessed / "dataset.json"),
        device=torch.device(device),
    )
    if not workspace.preprocessed_mark(trainer.configuration_manager.data_identifier).exists():
        raise MMSCAError("The preprocessing has not finished.")
    follow_planned_schedule(trainer)
    if device == "cpu":
        keep_freed_memory(trainer.configuration_manager, bytes_per_value=4)
    return trainer


def _train_and_validate(run: Run, trainer: Any) -> None:
    if any(run.folder.glob("checkpoint_*.pth")):
        maybe_load_checkpoint(trainer, continue_training=not run.trained, validation_only=run.trained)
    elif run.pretraining:
        if not run.pretraining.trained:
            raise MMSCAError(f"It starts from {run.pretraining}, which has not finished.")
        maybe_load_checkpoint(trainer, False, False, pretrained_weights_file=str(run.pretraining.checkpoint))
    elif run.weights:
        trainer.initialize()
        trainer.plain_network.load_state_dict(read_checkpoint(run.weights))
    try:
        if not run.trained:
            record_setup(run.folder, device=trainer.device.type)
            trainer.run_training()
    except DivergedError:
        if not run.candidate:
            raise
        write_json(run.folder / SET_ASIDE_FILE, {"loss": None})  # A grid may well hold such settings.
    if run.needs_validation:
        (run.folder / "validation" / "summary.json").unlink(missing_ok=True)  # It marks the fold as finished.
        trainer.perform_actual_validation(True)
        _keep_for_postprocessing(run, trainer.dataset_json)
    if run.needs_validation:
        lacking = "the probabilities" if is_validated(run.folder) else "validation/summary.json"
        raise MMSCAError(f"{run.trainer} ended without writing {lacking}, which a study needs.")


def _keep_for_postprocessing(run: Run, dataset: dict[str, Any]) -> None:
    """Whole probabilities take tens of megabytes a case, so they stay only for an ensemble."""
    for case in () if run.save_probabilities else run.validation_cases:
        mask = run.folder / "validation" / (case + dataset["file_ending"])
        keep_piece_probabilities(Mask(mask, Scheme.of_predictions(dataset)))
        for suffix in (".npz", ".pkl"):
            mask.with_name(case + suffix).unlink(missing_ok=True)
