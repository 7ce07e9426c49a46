"""Trains and validates one fold in a process of its own, from wherever it stopped.

These are the steps of `nnUNetv2_train --c`, with two differences: any trainer, `nnUNetTrainer` too, is given the
schedule in the plans, and a CPU run keeps to its share of the cores.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnunet_mmmsca.errors import DivergedError
from nnunet_mmmsca.files import write_json
from nnunet_mmmsca.study.workspace import DATASET
from nnunet_mmmsca.training.engine.memory import keep_freed_memory
from nnunet_mmmsca.training.schedule import follow_planned_schedule
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE


def train_fold(model: Path, fold: int, *, device: str, threads: int, save_probabilities: bool, validate: bool) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    name, plans, configuration = model.name.split("__")
    trainer = get_trainer_from_args(DATASET, configuration, fold, name, plans, True, torch.device(device))
    follow_planned_schedule(trainer)
    if device == "cpu":
        keep_freed_memory(trainer.configuration_manager, bytes_per_value=4)
    trained = Path(trainer.output_folder, "checkpoint_final.pth").exists()
    maybe_load_checkpoint(trainer, continue_training=not trained, validation_only=trained)
    try:
        if not trained:
            trainer.run_training()
    except DivergedError:
        if validate:
            raise
        write_json(Path(trainer.output_folder, SET_ASIDE_FILE), {"loss": None})  # A grid may well hold such settings.
    if not validate:
        return
    Path(trainer.output_folder, "validation", "summary.json").unlink(missing_ok=True)  # It marks the fold as finished.
    trainer.perform_actual_validation(save_probabilities)


def _stop_with_the_study() -> None:
    """Otherwise a rerun could train the same fold beside this process."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_study, daemon=True).start()
    model, fold, device, threads, *flags = sys.argv[1:]
    train_fold(
        Path(model),
        int(fold),
        device=device,
        threads=int(threads),
        save_probabilities="--npz" in flags,
        validate="--unvalidated" not in flags,
    )
