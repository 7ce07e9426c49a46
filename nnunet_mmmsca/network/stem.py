"""A convolutional extractor for each modality."""

import math
from collections.abc import Sequence
from functools import partial

from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn

from nnunet_mmmsca.network.plan import BlockStyle


class ModalityStems(nn.Module):
    """Divides `width` among the input channels, rounding up. A grouped convolution keeps them apart.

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
        return self.block(image)
