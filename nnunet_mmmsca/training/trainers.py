"""The classes that `nnUNetv2_train -tr` finds."""

import time
from pathlib import Path
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mmmsca.files import atomic_file
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.unet import MMSCAUNet
from nnunet_mmmsca.training.schedule import follow_planned_schedule

__all__ = ["MMSCATrainer", "MMSCATrainer_noGAF", "MMSCATrainer_noMSCA", "MMSCATrainer_noMSCA_noGAF", "StockTrainer"]

SECONDS_BETWEEN_CHECKPOINTS = 120


class StockTrainer(nnUNetTrainer):
    """The baseline: `nnUNetTrainer`, except that it reads its schedule from the plans and saves safely."""

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net records this exact signature)
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        follow_planned_schedule(self)
        self._saved_at = time.monotonic()

    def on_epoch_end(self) -> None:
        due = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        self.save_every = 1 if due else 50
        super().on_epoch_end()
        if due:
            self._saved_at = time.monotonic()

    def save_checkpoint(self, filename: str) -> None:
        if self.local_rank == 0 and not self.disable_checkpointing:
            with atomic_file(Path(filename)) as partial:
                super().save_checkpoint(str(partial))


class MMSCATrainer(StockTrainer):
    """The paper's network with nnU-Net's own recipe."""

    msca = True
    gaf = True

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        return MMSCAUNet(
            UNetPlan.from_architecture(configuration_manager.configuration["architecture"]),
            in_channels=num_input_channels,
            out_channels=num_output_channels,
            msca=cls.msca,
            gaf=cls.gaf,
            deep_supervision=enable_deep_supervision,
        )


class MMSCATrainer_noMSCA(MMSCATrainer):
    """Stems and GAF."""

    msca = False


class MMSCATrainer_noGAF(MMSCATrainer):
    """Stems and MSCA, with concatenated skips."""

    gaf = False


class MMSCATrainer_noMSCA_noGAF(MMSCATrainer):
    """Stems alone."""

    msca = False
    gaf = False
