"""A convolutional extractor for each modality."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.plan import BlockStyle


class ModalityStems(nn.Module):
    """Divides `width` among the input channels, rounding up. Each has filters of its own.

    With 4 modalities and a width of 32, output channels 0-7 see only the first modality, 8-15 the second, and so on.
    """

    def __init__(self, style: BlockStyle, *, modalities: int, width: int, kernel: Sequence[int]) -> None:
        super().__init__()
        self.width = modalities * math.ceil(width / modalities)
        self.block = ConvDropoutNormReLU(
            input_channels=modalities,
            output_channels=self.width,
            kernel_size=list(kernel),
            stride=[1] * len(kernel),
            **vars(style) | {"conv_op": partial(style.conv_op, groups=modalities)},
        )

    def forward(self, image: Tensor) -> Tensor:
        features = self.convolve(image)
        for layer in list(self.block.all_modules)[1:]:
            features = layer(features)
        return features

    def convolve(self, image: Tensor) -> Tensor:
        conv, apply = self.block.conv, functional.conv2d if image.ndim == 4 else functional.conv3d
        return apply(image, _block_diagonal(conv.weight, conv.groups), conv.bias, padding=conv.padding)


class StandInStems(ModalityStems):
    """Where a modality is all zeros, its stem reads the other modalities through a second set of filters."""

    def __init__(self, style: BlockStyle, *, modalities: int, width: int, kernel: Sequence[int]) -> None:
        super().__init__(style, modalities=modalities, width=width, kernel=kernel)
        conv: Any = style.conv_op
        self.stand_in = conv(modalities, self.width, kernel, padding=self.block.conv.padding, bias=False)

    def convolve(self, image: Tensor) -> Tensor:
        absent = ~image.any(dim=tuple(range(2, image.ndim)), keepdim=True)
        out = super().convolve(image)
        return out.addcmul(self.stand_in(image), absent.repeat_interleave(self.width // image.shape[1], dim=1).to(out))


def _block_diagonal(weight: Tensor, groups: int) -> Tensor:
    """Expand a grouped convolution's weight to a dense one with zeros between the modalities, which runs faster."""
    mask = torch.eye(groups, dtype=weight.dtype, device=weight.device).repeat_interleave(len(weight) // groups, dim=0)
    return weight * mask.view(*mask.shape, *[1] * (weight.ndim - 2))
