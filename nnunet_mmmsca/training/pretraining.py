"""Pre-training a network without labels."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.pretext import PretextLoss, PretextNetwork
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import find_trainer, same_network
from nnunet_mmmsca.training.robust import draw_part, keep, sequences_in
from nnunet_mmmsca.training.safe import Batch
from nnunet_mmmsca.training.schedule import Schedule
from nnunet_mmmsca.training.settings import Settings

BLOCKS = 8  # Along each axis of a patch.
HIDDEN_SHARE = 0.5


class Pretrainer(EngineTrainer):
    """Reads a fold's training scans, and neither their labels nor its validation cases."""

    def initialize(self) -> None:
        self.enable_deep_supervision, self.oversample_foreground_percent = False, 0.0
        self.num_val_iterations_per_epoch, self._label_fraction = 0, 1
        super().initialize()

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        configuration = configuration_manager.configuration
        plan = UNetPlan.from_architecture(configuration["architecture"])
        unet = find_trainer(configuration["pretrains"]).build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_input_channels, False
        )
        return PretextNetwork(unet, conv=plan.style.conv_op, widths=plan.widths)

    @classmethod
    def settings_in(cls, configuration: Mapping[str, Any]) -> Settings:
        """Those in the plans are for the training that follows."""
        return Settings()

    def planned_loss(self) -> nn.Module:
        return PretextLoss()

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """The second view is mirrored, so that the patch's edges do not give a place away."""
        present = sequences_in(batch, self)
        images, parts = keep(batch["data"], present), list(map(draw_part, present))
        views = torch.cat([_with_blocks_hidden(images), keep(images, parts).flip(-1)])
        return super().train_step({"data": views, "target": [images]})

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Any]]) -> None:
        """There is nothing to validate."""

    def on_epoch_end(self) -> None:
        seconds = time.time() - self.logger.get_value("epoch_start_timestamps", step=-1)
        self.print_to_log_file("train_loss", np.round(self.logger.get_value("train_losses", step=-1), 4))
        self.print_to_log_file(f"Epoch time: {seconds:.2f} s")
        self.current_epoch += 1


def require_pretrainable(trainer: str) -> str:
    """The trainer whose pre-training serves this one."""
    if network := same_network(find_trainer(trainer)):
        return network
    raise MMSCAError(f"Only MM-MSCA-AF, its ablations and nnU-Net's U-Net can be pre-trained, not that of {trainer}.")


def pretraining_epochs(configuration: ConfigurationManager) -> int:
    return math.ceil(Schedule.from_configuration(configuration.configuration).num_epochs / 2)


def _with_blocks_hidden(images: Tensor) -> Tensor:
    shown = torch.rand(len(images), 1, *[BLOCKS] * (images.ndim - 2), device=images.device) >= HIDDEN_SHARE
    return images * functional.interpolate(shown.to(images.dtype), images.shape[2:])
