"""The paper's recipe."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, distributed, nn
from torch.nn import functional

from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.paper import PaperUNet
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.training.engine import arithmetic
from nnunet_mmmsca.training.judged import JudgedTrainer
from nnunet_mmmsca.training.safe import Batch, close_loader
from nnunet_mmmsca.training.settings import Settings

FITTING_BATCHES = 100
VALUES_PER_BATCH = 20_000  # For each channel's equalising curve.


class WeightedCrossEntropy(nn.Module):
    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = weights  # A view of the network's buffer, so that it follows fitting and loading.

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """torch would divide by this batch's own weights, which differ between accumulated batches and ranks."""
        classes = len(self.weights)
        losses = functional.cross_entropy(logits[:, :classes], target[:, 0].long(), self.weights, reduction="none")
        return losses.mean() / classes


class MMSCATrainer_paper(JudgedTrainer):
    """The paper's network with the paper's recipe, on the same data, folds and number of patches as the others."""

    defaults = Settings(optimizer="adamw", initial_lr=1e-3, patches_per_update=16, set_aside=0.1, patience=20)
    most_epochs = 200

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        return PaperUNet(
            UNetPlan.from_architecture(configuration_manager.configuration["architecture"]),
            in_channels=num_input_channels,
            out_channels=num_output_channels,
            deep_supervision=enable_deep_supervision,
        )

    def initialize(self) -> None:
        labels = self.label_manager
        if labels.has_ignore_label or labels.all_labels[-1] > labels.num_segmentation_heads:
            raise MMSCAError(
                "The paper's recipe needs a dataset without an ignore label, and no more labels than regions."
            )
        if "NoNormalization" in self.configuration_manager.normalization_schemes:
            raise MMSCAError(
                "The paper's recipe equalises standardised images, and these plans leave some as they are."
            )
        self.oversample_foreground_percent = 0.5
        super().initialize()
        outputs = labels.foreground_regions if labels.has_regions else labels.all_labels
        self.plain_network.set_outputs([np.ravel(each).tolist() for each in outputs], regions=labels.has_regions)

    def planned_loss(self) -> nn.Module:
        weights = self.plain_network.fitted("class_weights")[: self.label_manager.all_labels[-1] + 1]
        return DeepSupervisionWrapper(WeightedCrossEntropy(weights), super().planned_loss().weight_factors)

    def adapt_transforms(self, pipeline: ComposeTransforms) -> ComposeTransforms:
        """Of nnU-Net's, the flips, rotations, brightness and contrast. The target stays a map of labels."""
        kept = []
        for step in pipeline.transforms:
            if isinstance(step, SpatialTransform):
                step.p_scaling = 0
            if isinstance(step, RandomTransform):
                kept += [step] * isinstance(step.transform, MultiplicativeBrightnessTransform | ContrastTransform)
            elif not isinstance(step, ConvertSegmentationToRegionsTransform):
                kept.append(step)
        return ComposeTransforms(kept)

    def oversampled_labels(self) -> Sequence[int]:
        """Necrosis and enhancing tumour or, for a dataset other than BraTS, every label."""
        scheme = Scheme.of_dataset(self.dataset_json)
        return [
            value
            for value, tissue in scheme.labels.items()
            if value and (tissue in REGIONS["TC"] or not scheme.is_brats)
        ]

    def resume_state(self) -> dict[str, Any]:
        return super().resume_state() | {"steps_per_epoch": self.num_iterations_per_epoch}

    def load_checkpoint(self, filename: str) -> None:
        super().load_checkpoint(filename)
        if (self._resumed or {}).get("steps_per_epoch") != self.num_iterations_per_epoch:
            raise MMSCAError(
                f"The plans now give epochs of another length than {filename} had. Use a new configuration."
            )

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._resumed is None:
            self._fit()

    @torch.no_grad()
    def _fit(self) -> None:
        """The class weights and the equalising curves, from training patches as the loss and the network see them."""
        network, batches = self.plain_network, self.fixed_batches(training=True)
        weights = network.fitted("class_weights")
        counts, samples = torch.zeros_like(weights), []
        for batch in itertools.islice(batches, min(FITTING_BATCHES, self.num_epochs * self.num_iterations_per_epoch)):
            counts += batch["target"][0].flatten().long().bincount(minlength=len(counts))
            channels = zip(network.denoise(batch["data"]).unbind(1), batch["data"].unbind(1), strict=True)
            inside = [denoised[raw != 0] for denoised, raw in channels]
            samples.append([values[:: 1 + len(values) // VALUES_PER_BATCH].clone() for values in inside])
        close_loader(batches)
        if self.is_ddp:  # nnU-Net gives the oversampled patches to the last ranks.
            distributed.all_reduce(counts)
        network.fit_curves([torch.cat(channel) for channel in zip(*samples, strict=True)])
        weights.copy_(counts.sum() / torch.where(counts > 0, counts, counts[counts > 0].min()))
        self.print_to_log_file("Class weights", [round(weight, 1) for weight in weights.tolist()])

    def validation_step(self, batch: Batch) -> dict[str, Any]:
        """Counts as nnU-Net's does, from the outputs that its predictor would get."""
        batch, labels = self._prepared(batch), self.label_manager
        with arithmetic.autocast(self.device):
            logits = self.network(batch["data"])
            loss = self.loss(logits, batch["target"])
        outputs, target = self.plain_network.outputs(logits[0]), batch["target"][0][:, 0]
        if labels.has_regions:
            members, predicted = labels.foreground_regions, outputs > 0
        else:
            members, winner = labels.foreground_labels, outputs.argmax(dim=1)
            predicted = torch.stack([winner == int(label) for label in members], dim=1)
        true = torch.stack([torch.isin(target, target.new_tensor(np.ravel(each))) for each in members], dim=1)
        masks = {"tp_hard": predicted & true, "fp_hard": predicted & ~true, "fn_hard": ~predicted & true}
        counts = {key: mask.transpose(0, 1).flatten(1).sum(dim=1).cpu().numpy() for key, mask in masks.items()}
        return {"loss": loss.cpu().numpy()} | counts
