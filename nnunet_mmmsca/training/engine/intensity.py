"""nnU-Net's own intensity and mirroring transforms, run on any device without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform, _build_kernel
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from torch import Tensor
from torch.nn import functional

_OF_NNUNET = (
    ContrastTransform,
    GammaTransform,
    GaussianBlurTransform,
    GaussianNoiseTransform,
    MirrorTransform,
    MultiplicativeBrightnessTransform,
    SimulateLowResolutionTransform,
)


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


def _add_noise(image: Tensor, parameters: dict[str, Any]) -> None:
    """nnU-Net adds noise of one strength to all channels."""
    image += torch.empty_like(image).normal_(std=parameters["sigmas"])


def _blur(image: Tensor, parameters: dict[str, Any]) -> None:
    channels = parameters["apply_to_channel"].nonzero().flatten().tolist()
    for channel, sigmas in zip(channels, parameters["sigmas"], strict=True):
        blurred = image[channel : channel + 1]
        for axis, sigma in enumerate(sigmas, start=1):
            blurred = _convolve(blurred, _build_kernel(sigma, truncate=6).tolist(), axis)
        image[channel : channel + 1] = blurred


def _convolve(image: Tensor, weights: Sequence[float], axis: int) -> Tensor:
    """A sum of shifted copies, which for one channel is much faster than a convolution layer."""
    padding = [len(weights) // 2 * (each == axis) for each in range(image.ndim - 1, 0, -1) for _ in range(2)]
    padded, result = functional.pad(image, padding, mode="reflect"), torch.zeros_like(image)
    for shift, weight in enumerate(weights):
        result.add_(padded.narrow(axis, shift, image.shape[axis]), alpha=weight)
    return result
