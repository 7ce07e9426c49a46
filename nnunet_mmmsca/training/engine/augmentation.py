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


STOCK_TRANSFORMS = {
    ContrastTransform: "contrast",
    GammaTransform: "gamma",
    GaussianBlurTransform: "Gaussian blur",
    GaussianNoiseTransform: "Gaussian noise",
    MirrorTransform: "mirroring",
    MultiplicativeBrightnessTransform: "brightness",
    SimulateLowResolutionTransform: "simulated low resolution",
}


@dataclass
class Augmentation:
    """nnU-Net's augmentation pipeline, split into stages. Every probability and range is read from its transforms."""

    spatial: SpatialTransform | None = None
    per_sample: tuple[BasicTransform, ...] = ()
    masked_channels: Sequence[int] = ()
    regions: Sequence[Sequence[int]] = ()
    scales: Sequence[Sequence[float]] = ()

    @classmethod
    def of(cls, pipeline: ComposeTransforms) -> Augmentation:
        """Read a pipeline in nnU-Net's order, and refuse a transform that the engine would drop or move."""
        augmentation, last_stage = cls(), 0
        for transform in pipeline.transforms:
            stage = _stage_of(transform)
            if stage < last_stage or (isinstance(transform, SpatialTransform) and augmentation.spatial):
                raise MMSCAError(
                    f"The engine cannot run {type(transform).__name__} at that place in the pipeline. Put it between "
                    "the spatial transform and the masking, or override get_training_transforms."
                )
            last_stage = stage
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
            elif stage == _PER_SAMPLE:
                augmentation.per_sample += (transform,)
            elif isinstance(transform, RemoveLabelTransform) and (transform.label_value, transform.set_to) != (-1, 0):
                raise MMSCAError("The engine removes only the label -1. Override get_training_transforms for others.")
        return augmentation

    @property
    def transforms(self) -> list[BasicTransform]:
        """The transforms of `per_sample`, without the wrappers that decide whether they apply."""
        return [each.transform if isinstance(each, RandomTransform) else each for each in self.per_sample]

    def describe(self) -> str:
        """Return the transforms' names in words."""
        spatial = {"rotation": self.spatial.p_rotation, "scaling": self.spatial.p_scaling} if self.spatial else {}
        names = [STOCK_TRANSFORMS.get(kind, kind.__name__) for kind in map(type, self.transforms)]
        return ", ".join(dict.fromkeys([*(name for name, chance in spatial.items() if chance), *names]))

    def draw_matrix(self) -> np.ndarray | None:
        """Draw a rotation and scaling, or None. For 2D and for thick slices it leaves the first axis alone."""
        if self.spatial is None:
            return None
        affine = self.spatial.get_parameters(image=torch.empty(1, *self.spatial.patch_size))["affine"]
        if affine is None:
            return None
        matrix = np.eye(3)
        matrix[-len(affine) :, -len(affine) :] = affine
        return matrix

    def mask(self, images: Tensor, labels: Tensor) -> None:
        """Zero each channel outside the mask within which it was normalised, where augmentation may add signal."""
        outside = labels[:, 0] < 0
        for channel in self.masked_channels:
            images[:, channel].masked_fill_(outside, 0)

    def targets(self, labels: Tensor) -> Tensor | list[Tensor]:
        """Return a batch's targets for the loss: labels or one mask per region, at each supervised scale."""
        target = labels.clamp_min(0)
        if self.regions:
            masks = [functools.reduce(operator.or_, (target == value for value in region)) for region in self.regions]
            target = torch.cat(masks, dim=1)
        return [_downsample(target, scale) for scale in self.scales] if self.scales else target


def _stage_of(transform: BasicTransform) -> int:
    return next((stage for stage, kinds in enumerate(_STAGES) if isinstance(transform, kinds)), _PER_SAMPLE)


def with_transforms(pipeline: ComposeTransforms, extra: Sequence[BasicTransform]) -> ComposeTransforms:
    """Return the pipeline with `extra` after its own augmentations, and before it masks and makes the targets."""
    steps = pipeline.transforms
    place = next((index for index, step in enumerate(steps) if _stage_of(step) > _PER_SAMPLE), len(steps))
    return ComposeTransforms([*steps[:place], *extra, *steps[place:]])


def _downsample(target: Tensor, scale: Sequence[float]) -> Tensor:
    """Downsample by striding, which equals nnU-Net's `nearest-exact` because the strides divide the patch."""
    steps = [round(1 / factor) for factor in scale]
    return target[(slice(None), slice(None), *(slice(step // 2, None, step) for step in steps))].contiguous()


@dataclass(frozen=True)
class PatchLocation:
    """A patch's place: voxel `p` lies at `origin + matrix @ p` within `box`. Without a matrix it is a plain crop."""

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
    """Crop or resample the patch from its box. `values` lists the labels that may occur, apart from `OUTSIDE`."""
    image, labels = image.float(), labels.short()
    if location.matrix is None:
        before = (-location.origin).tolist()
        sides = [(b, size - b - have) for b, size, have in zip(before, location.patch, image.shape[1:], strict=True)]
        padding = [amount for side in reversed(sides) for amount in side]
        return functional.pad(image, padding), functional.pad(labels, padding, value=OUTSIDE)
    grid = _grid(location.origin, location.matrix, location.patch, like=image)
    return sample_grid(image, grid), likeliest_label(labels, grid, values)


def _grid(origin: np.ndarray, matrix: np.ndarray, patch: Sequence[int], *, like: Tensor) -> Tensor:
    """Build the sampling grid on the device from plain numbers. `grid_sample` has the last axis first, -1 to 1."""
    z, y, x = (torch.arange(size, dtype=like.dtype, device=like.device) for size in patch)
    coordinates = []
    for offset, row, size in zip(origin, matrix, like.shape[1:], strict=True):
        a, b, c = (2 * row / size).tolist()
        coordinates.append((a * z + float((2 * offset + 1) / size - 1))[:, None, None] + b * y[:, None] + c * x)
    return torch.stack(coordinates[::-1], dim=-1)


def sample_grid(channels: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(channels[None], grid[None], align_corners=False)[0]


def likeliest_label(labels: Tensor, grid: Tensor, values: Sequence[int]) -> Tensor:
    """Interpolate each label's mask and take the largest. `OUTSIDE` has whatever weight the others leave."""
    best, total = torch.zeros_like(grid[..., 0]), torch.zeros_like(grid[..., 0])
    result = torch.full_like(best, OUTSIDE, dtype=labels.dtype)
    for start in range(0, len(values), LABELS_AT_ONCE):
        chunk = values[start : start + LABELS_AT_ONCE]
        for value, weight in zip(
            chunk, sample_grid(torch.cat([labels == v for v in chunk]).float(), grid), strict=True
        ):
            result.masked_fill_(weight > best, value)
            best, total = torch.maximum(best, weight), total.add_(weight)
    return result.masked_fill_(1 - total > best, OUTSIDE)[None]


def augment(image: Tensor, labels: Tensor, transforms: Sequence[BasicTransform]) -> tuple[Tensor, Tensor]:
    """Apply the transforms. They draw parameters on their image's device, so they get a placeholder on the host."""
    placeholder = torch.empty(()).expand(image.shape)
    sample = {"image": image, "segmentation": labels}
    for transform in transforms:
        if isinstance(transform, RandomTransform):
            if not transform.get_parameters()["apply_transform"]:
                continue
            transform = transform.transform
        if type(transform) not in STOCK_TRANSFORMS:  # It may need the real image to choose its parameters.
            sample = transform(**sample)
            continue
        parameters = transform.get_parameters(image=placeholder)
        if isinstance(transform, GaussianNoiseTransform):  # These two build tensors on the host when applied.
            _add_noise(sample["image"], parameters)
        elif isinstance(transform, GaussianBlurTransform):
            _blur(sample["image"], parameters)
        else:
            sample = transform.apply(sample, **parameters)
    return sample["image"], sample["segmentation"]


def _add_noise(image: Tensor, parameters: JsonObject) -> None:
    """Add Gaussian noise in place, of one strength in all channels as nnU-Net does."""
    image += torch.empty_like(image).normal_(std=parameters["sigmas"])


def _blur(image: Tensor, parameters: JsonObject) -> None:
    channels = parameters["apply_to_channel"].nonzero().flatten().tolist()
    for channel, sigmas in zip(channels, parameters["sigmas"], strict=True):
        blurred = image[channel : channel + 1]
        for axis, sigma in enumerate(sigmas, start=1):
            blurred = _convolve(blurred, upstream.gaussian_kernel(sigma), axis)
        image[channel : channel + 1] = blurred


def _convolve(image: Tensor, weights: Sequence[float], axis: int) -> Tensor:
    """Convolve along an axis by summing shifted copies, which for one channel is much faster than a layer."""
    padding = [len(weights) // 2 if each == axis else 0 for each in range(image.ndim - 1, 0, -1) for _ in range(2)]
    padded, result = functional.pad(image, padding, mode="reflect"), torch.zeros_like(image)
    for shift, weight in enumerate(weights):
        result.add_(padded.narrow(axis, shift, image.shape[axis]), alpha=weight)
    return result
