"""The classes that `nnUNetv2_train -tr` finds. Each declares its network, its loss and its recipe."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, distributed, nn
from torch.nn import functional

from nnunet_mmmsca.brats.editions import REGIONS
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.paper import PaperUNet
from nnunet_mmmsca.network.rivals import SegNet, SwinUNETR, UNetPlusPlus, attention_unet, hca, transbts
from nnunet_mmmsca.network.unet import MMSCAUNet
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.devices import autocast
from nnunet_mmmsca.training.engine.trainer import EngineTrainer, NetworkSpec
from nnunet_mmmsca.training.resumable import Batch, ResumableTrainer
from nnunet_mmmsca.utils.files import JsonObject

__all__ = [
    "AttentionUNetTrainer",
    "FastUNetTrainer",
    "HCATrainer",
    "MMSCATrainer",
    "MMSCATrainer_fast",
    "MMSCATrainer_noGAF",
    "MMSCATrainer_noMSCA",
    "MMSCATrainer_noMSCA_noGAF",
    "MMSCATrainer_paper",
    "MMSCATrainer_robust",
    "SegNetTrainer",
    "StockTrainer",
    "SwinUNETRTrainer",
    "TransBTSTrainer",
    "UNetPlusPlusTrainer",
]


COMPLETE_SHARE = 0.5  # The share of patches that keep every sequence that their case has.


PAPER_BATCH, MIN_UPDATES = 16, 1800
FITTING_BATCHES = 100
VALUES_PER_BATCH = 20_000  # For each channel's equalising curve.


_FOR_TRANSFORMERS = RunConfig(optimizer="adamw", initial_lr=3e-4)


class StockTrainer(ResumableTrainer):
    """The baseline: `nnUNetTrainer`, except that it reads its schedule from the plans and saves safely."""


class FastUNetTrainer(EngineTrainer):
    """nnU-Net's own network on our engine: the control that separates architecture from engine."""


class MMSCATrainer(EngineTrainer):
    """The paper's network with nnU-Net's own recipe."""

    msca = True
    gaf = True
    stand_ins = False

    @classmethod
    def build_network(cls, spec: NetworkSpec) -> nn.Module:
        return MMSCAUNet(
            spec.plan,
            in_channels=spec.in_channels,
            out_channels=spec.out_channels,
            msca=cls.msca,
            gaf=cls.gaf,
            stand_ins=cls.stand_ins,
            deep_supervision=spec.deep_supervision,
        )


class MMSCATrainer_fast(MMSCATrainer):
    """The paper's network, trained with Muon for a quarter of the configuration's steps."""

    defaults = RunConfig(optimizer="muon")
    share_of_steps = 0.25


class MMSCATrainer_robust(MMSCATrainer):
    """MM-MSCA-AF trained with sequences dropped at random, so that it segments from any subset of them.

    An absent sequence is all zeros, which nnU-Net's preprocessing keeps and its augmentation does not.
    """

    stand_ins = True

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        present = present_sequences(batch, self)
        kept = [each if np.random.random() < COMPLETE_SHARE else draw_subset(each) for each in present]
        return super().train_step(batch | {"data": zero_other_sequences(batch["data"], kept)})


class MMSCATrainer_noMSCA(MMSCATrainer):
    """The ablation with stems and GAF."""

    msca = False


class MMSCATrainer_noGAF(MMSCATrainer):
    """The ablation with stems and MSCA, and concatenated skips."""

    gaf = False


class MMSCATrainer_noMSCA_noGAF(MMSCATrainer):
    """The ablation with stems alone."""

    msca = False
    gaf = False


def present_sequences(batch: Batch, trainer: nnUNetTrainer) -> list[np.ndarray]:
    """Return, for each sample, whether its case has each sequence."""
    return [_present(trainer.dataset_class, trainer.preprocessed_dataset_folder, case) for case in batch["keys"]]


@functools.cache
def _present(dataset_class: type[nnUNetBaseDataset], folder: str, case: str) -> np.ndarray:
    """Return which sequences a case has. The middle slice usually tells, which saves decoding the rest."""
    image = dataset_class(folder, [case]).load_case(case)[0]
    middle = image[:, image.shape[1] // 2]
    return np.array([plane.any() or image[channel].any() for channel, plane in enumerate(middle)])


def draw_subset(present: np.ndarray) -> np.ndarray:
    """Draw a non-empty proper subset of the present sequences, uniformly. A single sequence is kept."""
    while present.sum() > 1:
        subset = present & (np.random.random(len(present)) < 0.5)
        if 0 < subset.sum() < present.sum():
            return subset
    return present


def zero_other_sequences(images: Tensor, kept: Sequence[np.ndarray]) -> Tensor:
    """Zero the sequences that are not in `kept`. Later channels, which hold a cascade's first segmentation, stay."""
    mask = torch.ones(images.shape[:2], dtype=images.dtype)
    mask[:, : len(kept[0])] = torch.from_numpy(np.array(kept))
    return images * mask.to(images.device, non_blocking=True).view(*mask.shape, *[1] * (images.ndim - 2))


class WeightedCrossEntropy(nn.Module):
    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = weights  # A view of the network's buffer, so that it follows fitting and loading.

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss. torch would divide by the batch's weights, which vary between batches and ranks."""
        classes = len(self.weights)
        losses = functional.cross_entropy(logits[:, :classes], target[:, 0].long(), self.weights, reduction="none")
        return losses.mean() / classes


class MMSCATrainer_paper(MMSCATrainer):
    """The paper's network with the paper's recipe, on the same data, folds and number of patches as the others."""

    defaults = RunConfig(optimizer="adamw", initial_lr=1e-3, set_aside=0.1, patience=20)
    max_epochs = 200

    @classmethod
    def config_from_plans(cls, configuration: JsonObject) -> RunConfig:
        """Shrink the default batch if the schedule would otherwise have too few updates, as a preset's has."""
        config = super().config_from_plans(configuration)
        if "patches_per_update" in configuration:
            return config
        largest = max(1, Schedule.from_plans(configuration).steps // MIN_UPDATES) * configuration["batch_size"]
        return replace(config, patches_per_update=min(PAPER_BATCH, largest))

    @classmethod
    def build_network(cls, spec: NetworkSpec) -> nn.Module:
        return PaperUNet(
            spec.plan,
            in_channels=spec.in_channels,
            out_channels=spec.out_channels,
            deep_supervision=spec.deep_supervision,
        )

    @property
    def plain_network(self) -> PaperUNet:
        return cast(PaperUNet, super().plain_network)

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

    def build_loss(self) -> nn.Module:
        weights = self.plain_network.fitted("class_weights")[: self.label_manager.all_labels[-1] + 1]
        return DeepSupervisionWrapper(WeightedCrossEntropy(weights), super().build_loss().weight_factors)

    def adapt_transforms(self, pipeline: ComposeTransforms) -> ComposeTransforms:
        """Keep only nnU-Net's mirroring, rotation, brightness and contrast. The target stays a label map."""
        kept = []
        for step in pipeline.transforms:
            if isinstance(step, SpatialTransform):
                step.p_scaling = 0
            if isinstance(step, RandomTransform):
                if isinstance(step.transform, MultiplicativeBrightnessTransform | ContrastTransform):
                    kept.append(step)
            elif not isinstance(step, ConvertSegmentationToRegionsTransform):
                kept.append(step)
        return ComposeTransforms(kept)

    def oversampled_labels(self) -> Sequence[int]:
        """Return the labels of necrosis and enhancing tumour or, for a dataset other than BraTS, every label."""
        scheme = LabelScheme.of_dataset(self.dataset_json)
        return [
            value
            for value, tissue in scheme.labels.items()
            if value and (tissue in REGIONS["TC"] or not scheme.is_brats)
        ]

    def resume_state(self) -> JsonObject:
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
        """Fit the class weights and equalising curves to training patches as the loss and the network see them."""
        network, batches = self.plain_network, self.fixed_batches(training=True)
        weights = network.fitted("class_weights")
        counts, samples = torch.zeros_like(weights), []
        for batch in itertools.islice(batches, min(FITTING_BATCHES, self.num_epochs * self.num_iterations_per_epoch)):
            counts += batch["target"][0].flatten().long().bincount(minlength=len(counts))
            channels = zip(network.denoise(batch["data"]).unbind(1), batch["data"].unbind(1), strict=True)
            inside = [denoised[raw != 0] for denoised, raw in channels]
            samples.append([values[:: 1 + len(values) // VALUES_PER_BATCH].clone() for values in inside])
        upstream.close_loader(batches)
        if self.is_ddp:  # nnU-Net gives the oversampled patches to the last ranks.
            distributed.all_reduce(counts)
        network.fit_curves([torch.cat(channel) for channel in zip(*samples, strict=True)])
        weights.copy_(counts.sum() / torch.where(counts > 0, counts, counts[counts > 0].min()))
        self.print_to_log_file("Class weights", [round(weight, 1) for weight in weights.tolist()])

    def validation_step(self, batch: Batch) -> JsonObject:
        """Count TP, FP and FN as nnU-Net does, from the outputs that its predictor would get."""
        batch, labels = self._on_device(batch), self.label_manager
        with autocast(self.device):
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


class RivalTrainer(EngineTrainer):
    """A trainer for one of the paper's comparison networks, with nnU-Net's data, augmentation and loss."""

    deep_supervision = False
    rival: Callable[..., nn.Module]

    @classmethod
    def build_network(cls, spec: NetworkSpec) -> nn.Module:
        if len(patch := spec.configuration.patch_size) != 3:
            raise MMSCAError(f"{cls.__name__} supports only 3D plans, and the patch is {patch}. Use -c 3d_fullres.")
        return cls.rival(spec.plan, in_channels=spec.in_channels, out_channels=spec.out_channels, patch=patch)


class UNetPlusPlusTrainer(RivalTrainer):
    rival = UNetPlusPlus


class AttentionUNetTrainer(RivalTrainer):
    rival = staticmethod(attention_unet)


class SegNetTrainer(RivalTrainer):
    rival = SegNet


class HCATrainer(RivalTrainer):
    rival = staticmethod(hca)


class SwinUNETRTrainer(RivalTrainer):
    rival = SwinUNETR
    defaults = _FOR_TRANSFORMERS


class TransBTSTrainer(RivalTrainer):
    rival = staticmethod(transbts)
    defaults = _FOR_TRANSFORMERS
