"""Self-supervised pre-training of a network, without labels."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.pretext import PretextLoss, PretextNetwork
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule
from nnunet_mmmsca.training.engine.trainer import EngineTrainer, NetworkSpec
from nnunet_mmmsca.training.lookup import find_trainer, trainer_with_same_network
from nnunet_mmmsca.training.resumable import Batch
from nnunet_mmmsca.training.trainers import draw_subset, present_sequences, zero_other_sequences
from nnunet_mmmsca.utils.files import JsonObject

BLOCKS = 8  # Along each axis of a patch.
HIDDEN_SHARE = 0.5
SELF_TRAINING_ADVICE = (
    "With few labels, pre-training scored lower than training from scratch in our trials, and self-training higher. "
    "docs/scarce-data.md has its commands."
)


class Pretrainer(EngineTrainer):
    """A trainer that reads only a fold's training scans: neither their labels nor its validation cases."""

    deep_supervision = False

    def initialize(self) -> None:
        self.oversample_foreground_percent, self.num_val_iterations_per_epoch = 0.0, 0
        super().initialize()

    @classmethod
    def build_network(cls, spec: NetworkSpec) -> nn.Module:
        trainer = find_trainer(spec.configuration.configuration["pretrains"])
        unet = trainer.build_network(replace(spec, out_channels=spec.in_channels))
        return PretextNetwork(unet, conv=spec.plan.style.conv_op, widths=spec.plan.widths)

    @classmethod
    def config_from_plans(cls, configuration: JsonObject) -> RunConfig:
        """Take only the seed. The other settings are for the training that follows."""
        return RunConfig(seed=configuration.get("seed"))

    def build_loss(self) -> nn.Module:
        return PretextLoss()

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on two views of each patch. The second is mirrored, so that patch edges do not reveal a position."""
        present = present_sequences(batch, self)
        images, subsets = zero_other_sequences(batch["data"], present), list(map(draw_subset, present))
        views = torch.cat([_with_blocks_hidden(images), zero_other_sequences(images, subsets).flip(-1)])
        return super().train_step({"data": views, "target": [images]})

    def on_validation_epoch_end(self, val_outputs: list[JsonObject]) -> None:
        """Do nothing, because pre-training has no validation."""

    def on_epoch_end(self) -> None:
        seconds = time.time() - self.logger.get_value("epoch_start_timestamps", step=-1)
        self.print_to_log_file("train_loss", np.round(self.logger.get_value("train_losses", step=-1), 4))
        self.print_to_log_file(f"Epoch time: {seconds:.2f} s")
        self.current_epoch += 1


def require_pretrainable(trainer: str) -> str:
    """Return the trainer whose pre-trained weights fit this one's network, or raise an error if there is none."""
    if network := trainer_with_same_network(find_trainer(trainer)):
        return network
    raise MMSCAError(f"Only MM-MSCA-AF, its ablations and nnU-Net's U-Net can be pre-trained, not that of {trainer}.")


def pretraining_epochs(configuration: ConfigurationManager) -> int:
    return math.ceil(Schedule.from_plans(configuration.configuration).num_epochs / 2)


def _with_blocks_hidden(images: Tensor) -> Tensor:
    visible = torch.rand(len(images), 1, *[BLOCKS] * (images.ndim - 2), device=images.device) >= HIDDEN_SHARE
    return images * functional.interpolate(visible.to(images.dtype), images.shape[2:])
