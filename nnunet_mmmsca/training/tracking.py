"""A run's loggers: nnU-Net's progress plot, and TensorBoard beside its logger for Weights & Biases."""

import os
import time
from pathlib import Path

from nnunetv2.training.logging.nnunet_logger import LocalLogger
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject

VARIABLE = "nnUNet_tensorboard_enabled"
SECONDS_BETWEEN_PLOTS = 60


class RarelyPlottingLogger(LocalLogger):
    """A logger that rarely redraws `progress.png`, which is slow enough to matter when an epoch takes seconds."""

    plotted_at: float | None = None

    def plot_progress_png(self, output_folder: str) -> None:
        if self.plotted_at is None or time.monotonic() - self.plotted_at >= SECONDS_BETWEEN_PLOTS:
            super().plot_progress_png(output_folder)
            self.plotted_at = time.monotonic()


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
