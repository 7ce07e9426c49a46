"""HCA and TransBTS: U-Nets that differ from the planned one at its lowest level."""

import math

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.plan import BlockStyle, UNetPlan

PYRAMID_BINS = (1, 2, 3, 6)
TRANSBTS_LEVELS, TRANSBTS_WIDTH, TRANSBTS_LAYERS, TRANSBTS_HEADS = 4, 512, 4, 8


def hca(plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> nn.Module:
    return _UNetAround(PyramidPooling(plan.style, plan.widths[-1]), plan, len(plan.widths), in_channels, out_channels)


def transbts(plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> nn.Module:
    levels = min(TRANSBTS_LEVELS, len(plan.widths))
    tokens = math.prod(patch) // math.prod(map(math.prod, plan.strides[:levels]))
    return _UNetAround(Transformer(plan.widths[levels - 1], tokens), plan, levels, in_channels, out_channels)


class PyramidPooling(nn.Module):
    """Averages over grids of several sizes, and fuses the upsampled results with the features. It has no attention."""

    def __init__(self, style: BlockStyle, width: int) -> None:
        super().__init__()
        part = max(1, width // len(PYRAMID_BINS))
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Conv3d(width, part, 1), style.activation()) for _ in PYRAMID_BINS
        )
        # No norm follows, because InstanceNorm would subtract the bin that covers everything.
        self.fuse = nn.Sequential(nn.Conv3d(width + part * len(PYRAMID_BINS), width, 1), style.activation())

    def forward(self, features: Tensor) -> Tensor:
        pooled = [
            functional.interpolate(
                project(functional.adaptive_avg_pool3d(features, bins)), features.shape[2:], mode="trilinear"
            )
            for bins, project in zip(PYRAMID_BINS, self.projections, strict=True)
        ]
        return self.fuse(torch.cat([features, *pooled], dim=1))


class Transformer(nn.Module):
    """Every voxel is a token with a learnt position, so it takes only the patch size that it was built for."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        inner = min(TRANSBTS_WIDTH, 4 * TRANSBTS_HEADS * math.ceil(width / TRANSBTS_HEADS))
        self.embed, self.project = nn.Conv3d(width, inner, 3, padding=1), nn.Conv3d(inner, width, 3, padding=1)
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, inner))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    inner, TRANSBTS_HEADS, 4 * inner, activation="gelu", batch_first=True, norm_first=True
                )
                for _ in range(TRANSBTS_LAYERS)
            ),
            nn.LayerNorm(inner),
        )

    def forward(self, features: Tensor) -> Tensor:
        embedded = self.embed(features).movedim(1, -1)
        tokens = self.layers(embedded.flatten(1, -2) + self.positions)
        return self.project(tokens.view(embedded.shape).movedim(-1, 1))


class _UNetAround(nn.Module):
    """The first levels of the planned U-Net, with two plain convolutions each."""

    def __init__(self, bottleneck: nn.Module, plan: UNetPlan, levels: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        unet = PlainConvUNet(
            input_channels=in_channels,
            n_stages=levels,
            features_per_stage=plan.widths[:levels],
            kernel_sizes=plan.kernels[:levels],
            strides=plan.strides[:levels],
            n_conv_per_stage=2,
            num_classes=out_channels,
            n_conv_per_stage_decoder=2,
            **vars(plan.style),
        )
        unet.apply(unet.initialize)
        del unet.decoder.seg_layers[:-1]  # Without deep supervision they would have no gradient, which stops DDP.
        self.encoder, self.bottleneck, self.decoder = unet.encoder, bottleneck, unet.decoder

    def forward(self, image: Tensor) -> Tensor:
        *skips, lowest = self.encoder(image)
        return self.decoder([*skips, self.bottleneck(lowest)])
