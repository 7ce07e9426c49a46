"""nnU-Net's augmentation, run on the training device without waiting for it.

nnU-Net crops a box larger than the patch, then rotates and scales about its centre. The spatial functions here give
the same patch, but read only the voxels that it needs. Everything has three axes; a 2D patch is one slice thick.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from torch import Tensor
from torch.nn import functional

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.utils.files import JsonObject

Box = tuple[slice, ...]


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


OUTSIDE = -1  # nnU-Net's label beyond the case and beyond its non-zero mask.
LABELS_AT_ONCE = 8


_OF_NNUNET = (
    ContrastTransform,
    GammaTransform,
    GaussianBlurTransform,
    GaussianNoiseTransform,
    MirrorTransform,
    MultiplicativeBrightnessTransform,
    SimulateLowResolutionTransform,
)


@dataclass
class Augmentation:
    """Every probability and range is read from nnU-Net's own transforms; none is restated."""

    spatial: SpatialTransform | None = None
    per_sample: tuple[BasicTransform, ...] = ()
    masked_channels: Sequence[int] = ()
    regions: Sequence[Sequence[int]] = ()
    scales: Sequence[Sequence[float]] = ()

    @classmethod
    def of(cls, pipeline: ComposeTransforms) -> Augmentation:
        """The engine takes the steps in nnU-Net's order, and refuses a transform that it would drop or move."""
        augmentation, stage = cls(), 0
        for transform in pipeline.transforms:
            own = next((number for number, kinds in enumerate(_STAGES) if isinstance(transform, kinds)), _PER_SAMPLE)
            if own < stage or (isinstance(transform, SpatialTransform) and augmentation.spatial):
                raise MMSCAError(
                    f"The engine cannot run {type(transform).__name__} at that place in the pipeline. Put it between "
                    "the spatial transform and the masking, or override get_training_transforms."
                )
            stage = own
            if isinstance(transform, SpatialTransform):
                # Only its parameters are used. A patch of two voxels spares it building a full grid.
                augmentation.spatial = copy.copy(transform)
                augmentation.spatial.patch_size = (2,) * len(transform.patch_size)
            elif isinstance(transform, MaskImageTransform):
                augmentation.masked_channels = transform.apply_to_channels
            elif isinstance(transform, ConvertSegmentationToRegionsTransform):
                augmentation.regions = [region.int().tolist() for region in transform.regions]
            elif isinstance(transform, DownsampleSegForDSTransform):
                augmentation.scales = transform.ds_scales
            elif own == _PER_SAMPLE:
                augmentation.per_sample += (transform,)
            elif isinstance(transform, RemoveLabelTransform) and (transform.label_value, transform.set_to) != (-1, 0):
                raise MMSCAError("The engine removes only the label -1. Override get_training_transforms for others.")
        return augmentation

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


@dataclass(frozen=True)
class PatchLocation:
    """Patch voxel `p` lies at `origin + matrix @ p` within `box`. Without a matrix the patch is a plain crop."""

    box: Box
    origin: np.ndarray
    matrix: np.ndarray | None
    patch: tuple[int, ...]


def locate_patch(
    shape: Sequence[int], *, start: Sequence[int], end: Sequence[int], patch: Sequence[int], matrix: np.ndarray | None
) -> PatchLocation:
    """Centre the patch in nnU-Net's larger box, which runs from `start` to `end` and may overhang the case."""
    first, last, size = np.array(start, int), np.array(end, int), np.array(patch)
    if matrix is None:
        origin = first + (last - first) // 2 - size // 2
        low, high = origin, origin + size
    else:
        centre, half = (first + last - 1) / 2, (size - 1) / 2
        origin, reach = centre - matrix @ half, np.abs(matrix) @ half
        low, high = np.floor(centre - reach).astype(int), np.ceil(centre + reach).astype(int) + 1
    low, high = np.maximum(np.maximum(low, first), 0), np.minimum(np.minimum(high, last), shape)
    return PatchLocation(tuple(map(slice, low.tolist(), high.tolist())), origin - low, matrix, tuple(patch))


def resample_patch(
    image: Tensor, labels: Tensor, location: PatchLocation, *, values: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The patch from the contents of its box. `values` lists the labels that may be in there, `OUTSIDE` apart."""
    image, labels = image.float(), labels.short()
    if location.matrix is None:
        before = (-location.origin).tolist()
        sides = [(b, size - b - have) for b, size, have in zip(before, location.patch, image.shape[1:], strict=True)]
        padding = [amount for side in reversed(sides) for amount in side]
        return functional.pad(image, padding), functional.pad(labels, padding, value=OUTSIDE)
    grid = _grid(location.origin, location.matrix, location.patch, like=image)
    return _sample(image, grid), _likeliest_label(labels, grid, values)


def _grid(origin: np.ndarray, matrix: np.ndarray, patch: Sequence[int], *, like: Tensor) -> Tensor:
    """Built on the device from plain numbers, in `grid_sample`'s convention: last axis first, from -1 to 1."""
    z, y, x = (torch.arange(size, dtype=like.dtype, device=like.device) for size in patch)
    coordinates = []
    for offset, row, size in zip(origin, matrix, like.shape[1:], strict=True):
        a, b, c = (2 * row / size).tolist()
        coordinates.append((a * z + float((2 * offset + 1) / size - 1))[:, None, None] + b * y[:, None] + c * x)
    return torch.stack(coordinates[::-1], dim=-1)


def _sample(channels: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(channels[None], grid[None], align_corners=False)[0]


def _likeliest_label(labels: Tensor, grid: Tensor, values: Sequence[int]) -> Tensor:
    """Interpolate each label's mask and take the largest. `OUTSIDE` has whatever weight the others leave."""
    best, total = torch.zeros_like(grid[..., 0]), torch.zeros_like(grid[..., 0])
    result = torch.full_like(best, OUTSIDE, dtype=labels.dtype)
    for start in range(0, len(values), LABELS_AT_ONCE):
        some = values[start : start + LABELS_AT_ONCE]
        for value, weight in zip(some, _sample(torch.cat([labels == v for v in some]).float(), grid), strict=True):
            result.masked_fill_(weight > best, value)
            best, total = torch.maximum(best, weight), total.add_(weight)
    return result.masked_fill_(1 - total > best, OUTSIDE)[None]


def augment(image: Tensor, labels: Tensor, transforms: Sequence[BasicTransform]) -> tuple[Tensor, Tensor]:
    """A transform draws its parameters on the device of the image that it is shown, so it is shown one on the host."""
    stand_in = torch.empty(()).expand(image.shape)
    sample = {"image": image, "segmentation": labels}
    for transform in transforms:
        if isinstance(transform, RandomTransform):
            if not transform.get_parameters()["apply_transform"]:
                continue
            transform = transform.transform
        if type(transform) not in _OF_NNUNET:  # It may need the real image to choose its parameters.
            sample = transform(**sample)
            continue
        parameters = transform.get_parameters(image=stand_in)
        if isinstance(transform, GaussianNoiseTransform):  # These two build tensors on the host when applied.
            _add_noise(sample["image"], parameters)
        elif isinstance(transform, GaussianBlurTransform):
            _blur(sample["image"], parameters)
        else:
            sample = transform.apply(sample, **parameters)
    return sample["image"], sample["segmentation"]


def _add_noise(image: Tensor, parameters: JsonObject) -> None:
    """nnU-Net adds noise of one strength to all channels."""
    image += torch.empty_like(image).normal_(std=parameters["sigmas"])


def _blur(image: Tensor, parameters: JsonObject) -> None:
    channels = parameters["apply_to_channel"].nonzero().flatten().tolist()
    for channel, sigmas in zip(channels, parameters["sigmas"], strict=True):
        blurred = image[channel : channel + 1]
        for axis, sigma in enumerate(sigmas, start=1):
            blurred = _convolve(blurred, upstream.gaussian_kernel(sigma), axis)
        image[channel : channel + 1] = blurred


def _convolve(image: Tensor, weights: Sequence[float], axis: int) -> Tensor:
    """A sum of shifted copies, which for one channel is much faster than a convolution layer."""
    padding = [len(weights) // 2 if each == axis else 0 for each in range(image.ndim - 1, 0, -1) for _ in range(2)]
    padded, result = functional.pad(image, padding, mode="reflect"), torch.zeros_like(image)
    for shift, weight in enumerate(weights):
        result.add_(padded.narrow(axis, shift, image.shape[axis]), alpha=weight)
    return result
