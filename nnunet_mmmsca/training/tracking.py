"""Logging to TensorBoard, through the list of loggers in which nnU-Net keeps its own for Weights & Biases."""

import os
from pathlib import Path

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject

VARIABLE = "nnUNet_tensorboard_enabled"


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise MMSCAError(f"{VARIABLE} needs TensorBoard: pip install 'nnunet-mmmsca[tensorboard]'") from error
        self._writer = SummaryWriter(folder)

    def update_config(self, config: JsonObject) -> None:
        self._writer.add_text("config", str(config))

    def log(self, key: str, value: float, step: int) -> None:
        if not key.endswith("_timestamps"):
            self._writer.add_scalar(key, value, step)
            self._writer.flush()

    def log_summary(self, key: str, value: float) -> None:
        self.log(key, value, 0)


def add_tensorboard(trainer: nnUNetTrainer) -> None:
    """Give any trainer a TensorBoard logger, if the user has asked for one and it has none yet."""
    loggers, wanted = trainer.logger.loggers, os.environ.get(VARIABLE, "").lower() in ("1", "true")
    if wanted and trainer.local_rank == 0 and not any(isinstance(each, TensorBoardLogger) for each in loggers):
        loggers.append(TensorBoardLogger(Path(trainer.output_folder, "tensorboard")))
