"""nnU-Net's augmentation pipeline, taken apart so that the engine can run it."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from torch import Tensor

from nnunet_mmmsca.errors import MMSCAError

# In the order in which they run. Any other transform is applied to each sample, after the spatial ones.
_STAGES: tuple[tuple[type, ...], ...] = (
    (Convert3DTo2DTransform, SpatialTransform, Convert2DTo3DTransform),
    (),
    (MaskImageTransform,),
    (RemoveLabelTransform,),
    (ConvertSegmentationToRegionsTransform,),
    (DownsampleSegForDSTransform,),
)
_PER_SAMPLE = 1


@dataclass
class Recipe:
    """Every probability and range is read from nnU-Net's own transforms; none is restated."""

    spatial: SpatialTransform | None = None
    per_sample: tuple[BasicTransform, ...] = ()
    masked_channels: Sequence[int] = ()
    regions: Sequence[Sequence[int]] = ()
    scales: Sequence[Sequence[float]] = ()

    @classmethod
    def of(cls, pipeline: ComposeTransforms) -> Recipe:
        """The engine takes the steps in nnU-Net's order, and refuses a transform that it would drop or move."""
        recipe, stage = cls(), 0
        for transform in pipeline.transforms:
            own = next((number for number, kinds in enumerate(_STAGES) if isinstance(transform, kinds)), _PER_SAMPLE)
            if own < stage or (isinstance(transform, SpatialTransform) and recipe.spatial):
                raise MMSCAError(
                    f"The engine cannot run {type(transform).__name__} at that place in the pipeline. Put it between "
                    "the spatial transform and the masking, or override get_training_transforms."
                )
            stage = own
            if isinstance(transform, SpatialTransform):
                # Only its parameters are used. A patch of two voxels spares it building a full grid.
                recipe.spatial = copy.copy(transform)
                recipe.spatial.patch_size = (2,) * len(transform.patch_size)
            elif isinstance(transform, MaskImageTransform):
                recipe.masked_channels = transform.apply_to_channels
            elif isinstance(transform, ConvertSegmentationToRegionsTransform):
                recipe.regions = [region.int().tolist() for region in transform.regions]
            elif isinstance(transform, DownsampleSegForDSTransform):
                recipe.scales = transform.ds_scales
            elif own == _PER_SAMPLE:
                recipe.per_sample += (transform,)
            elif isinstance(transform, RemoveLabelTransform) and (transform.label_value, transform.set_to) != (-1, 0):
                raise MMSCAError("The engine removes only the label -1. Override get_training_transforms for others.")
        return recipe

    def draw_matrix(self) -> np.ndarray | None:
        """A rotation and scaling, or None. For 2D and for thick slices it leaves the first axis alone."""
        if self.spatial is None:
            return None
        affine = self.spatial.get_parameters(image=torch.empty(1, *self.spatial.patch_size))["affine"]
        if affine is None:
            return None
        matrix = np.eye(3)
        matrix[-len(affine) :, -len(affine) :] = affine
        return matrix

    def mask(self, images: Tensor, labels: Tensor) -> None:
        """Augmentation must not put signal outside the mask within which a channel was normalised."""
        outside = labels[:, 0] < 0
        for channel in self.masked_channels:
            images[:, channel].masked_fill_(outside, 0)

    def targets(self, labels: Tensor) -> Tensor | list[Tensor]:
        """What the loss expects for a batch: labels or one mask per region, at each supervised scale."""
        target = labels.clamp_min(0)
        if self.regions:
            masks = [functools.reduce(operator.or_, (target == value for value in region)) for region in self.regions]
            target = torch.cat(masks, dim=1)
        return [_downsample(target, scale) for scale in self.scales] if self.scales else target


def _downsample(target: Tensor, scale: Sequence[float]) -> Tensor:
    """Equals nnU-Net's `nearest-exact` interpolation, because the strides divide the patch."""
    steps = [round(1 / factor) for factor in scale]
    return target[(slice(None), slice(None), *(slice(step // 2, None, step) for step in steps))].contiguous()
