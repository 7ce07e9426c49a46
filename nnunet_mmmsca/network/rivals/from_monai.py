"""U-Net++, Attention U-Net and Swin UNETR, as MONAI has them, sized from the plans."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.plan import UNetPlan


def attention_unet(plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> nn.Module:
    strides = [tuple(stride) for stride in plan.strides[1:]]
    return _nets().AttentionUnet(3, in_channels, out_channels, channels=plan.widths, strides=strides)


class UNetPlusPlus(nn.Module):
    """MONAI's has five levels whatever the plan. Its four nested outputs are averaged."""

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> None:
        super().__init__()
        widths = [plan.widths[min(level, len(plan.widths) - 1)] for level in (0, 1, 2, 3, 4, 0)]
        self.network = _nets().BasicUNetPlusPlus(3, in_channels, out_channels, widths, deep_supervision=True)

    def forward(self, image: Tensor) -> Tensor:
        return _cropped(torch.stack(self.network(_padded(image, at_least=32))).mean(dim=0), like=image)


class SwinUNETR(nn.Module):
    """A planned width of 32 gives 48 features.

    MONAI's own forward pass wants multiples of 32, which would make a patch of 40³ four times as large. Its
    transformer takes any size, so here each upsampling is cropped to its skip instead.
    """

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> None:
        super().__init__()
        with torch.device("cpu"):  # Its constructor reads a tensor's values, which a meta tensor lacks.
            self.network = _nets().SwinUNETR(in_channels, out_channels, feature_size=12 * max(1, plan.widths[0] // 8))

    def forward(self, image: Tensor) -> Tensor:
        net, padded = self.network, _padded(image, at_least=34)
        *hidden, deep, deepest = net.swinViT(padded, net.normalize)
        encoders = (net.encoder1, net.encoder2, net.encoder3, net.encoder4)
        skips = [*(encoder(each) for encoder, each in zip(encoders, (padded, *hidden), strict=True)), deep]
        features = net.encoder10(deepest)
        for level in range(5, 0, -1):
            block, skip = getattr(net, f"decoder{level}"), skips[level - 1]
            features = block.conv_block(torch.cat((_cropped(block.transp_conv(features), like=skip), skip), dim=1))
        return _cropped(net.out(features), like=image)


def _nets() -> Any:
    try:
        import einops  # noqa: F401 (MONAI would miss it only in the first forward pass)
        from monai.networks import nets
    except ImportError as error:
        raise MMSCAError(
            f"This network needs {error.name}. Install it with: pip install 'nnunet-mmmsca[monai]'"
        ) from error
    return nets


def _padded(image: Tensor, *, at_least: int) -> Tensor:
    """So that the deepest level has more than one voxel to normalise."""
    extra = [max(0, at_least - size) for size in image.shape[2:]]
    return functional.pad(image, [side for more in extra[::-1] for side in (0, more)]) if any(extra) else image


def _cropped(features: Tensor, *, like: Tensor) -> Tensor:
    depth, height, width = like.shape[2:]
    return features[..., :depth, :height, :width]
