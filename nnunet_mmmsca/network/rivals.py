"""The networks that the paper compares MM-MSCA-AF with. Each maps a patch to one tensor of logits."""

import math
from types import ModuleType

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.plan import BlockStyle, UNetPlan

PYRAMID_BINS = (1, 2, 3, 6)
TRANSBTS_LEVELS, TRANSBTS_WIDTH, TRANSBTS_LAYERS, TRANSBTS_HEADS = 4, 512, 4, 8


def hca(plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> nn.Module:
    return _UNetWithBottleneck(
        PyramidPooling(plan.style, plan.widths[-1]), plan, len(plan.widths), in_channels, out_channels
    )


def transbts(plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> nn.Module:
    levels = min(TRANSBTS_LEVELS, len(plan.widths))
    tokens = math.prod(patch) // math.prod(map(math.prod, plan.strides[:levels]))
    return _UNetWithBottleneck(Transformer(plan.widths[levels - 1], tokens), plan, levels, in_channels, out_channels)


class PyramidPooling(nn.Module):
    """Pooling over grids of several sizes, upsampled and fused with the features. It has no attention."""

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
    """A transformer with a token and a learnt position per voxel, so it takes only the patch size it was built for."""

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


class _UNetWithBottleneck(nn.Module):
    """The first levels of the planned U-Net, with two plain convolutions each, around the given bottleneck."""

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


def attention_unet(plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> nn.Module:
    strides = [tuple(stride) for stride in plan.strides[1:]]
    return _monai_networks().AttentionUnet(3, in_channels, out_channels, channels=plan.widths, strides=strides)


class UNetPlusPlus(nn.Module):
    """MONAI's UNet++, which has five levels whatever the plan. Its four nested outputs are averaged."""

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> None:
        super().__init__()
        widths = [plan.widths[min(level, len(plan.widths) - 1)] for level in (0, 1, 2, 3, 4, 0)]
        self.network = _monai_networks().BasicUNetPlusPlus(3, in_channels, out_channels, widths, deep_supervision=True)
        for name, block in self.network.named_children():
            if name.startswith("upcat"):
                setattr(self.network, name, _UpCat(block.upsample, block.convs))

    def forward(self, image: Tensor) -> Tensor:
        return _cropped(torch.stack(self.network(_padded(image, at_least=32))).mean(dim=0), like=image)


class _UpCat(nn.Module):
    """MONAI's block of that name, without the call to `torch.jit.isinstance` that breaks the compiler's graph."""

    def __init__(self, upsample: nn.Module, convs: nn.Module) -> None:
        super().__init__()
        self.upsample, self.convs = upsample, convs

    def forward(self, below: Tensor, skips: Tensor) -> Tensor:
        features = self.upsample(below)
        lacking = [want - have for want, have in zip(skips.shape[:1:-1], features.shape[:1:-1], strict=True)]
        if any(lacking):
            features = functional.pad(features, [side for count in lacking for side in (0, count)], "replicate")
        return self.convs(torch.cat([skips, features], dim=1))


class SwinUNETR(nn.Module):
    """MONAI's Swin UNETR, with a feature size of 48 for a planned width of 32.

    MONAI's own forward pass needs multiples of 32, which would make a patch of 40³ four times as large. Its
    transformer takes any size, so here each upsampling is cropped to its skip instead.
    """

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> None:
        super().__init__()
        with torch.device("cpu"):  # Its constructor reads a tensor's values, which a meta tensor lacks.
            self.network = _monai_networks().SwinUNETR(
                in_channels, out_channels, feature_size=12 * max(1, plan.widths[0] // 8)
            )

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


def _monai_networks() -> ModuleType:
    try:
        import einops  # noqa: F401 (MONAI would miss it only in the first forward pass)
        from monai.networks import nets
    except ModuleNotFoundError as error:
        raise MMSCAError(
            f"This network needs {error.name}. Install it with: pip install 'nnunet-mmmsca[monai]'"
        ) from error
    return nets


def _padded(image: Tensor, *, at_least: int) -> Tensor:
    """Pad each axis to `at_least`, so that the deepest level has more than one voxel to normalise."""
    extra = [max(0, at_least - size) for size in image.shape[2:]]
    return functional.pad(image, [side for more in extra[::-1] for side in (0, more)]) if any(extra) else image


def _cropped(features: Tensor, *, like: Tensor) -> Tensor:
    depth, height, width = like.shape[2:]
    return features[..., :depth, :height, :width]


class SegNet(nn.Module):
    """SegNet with the planned widths and pooling, batch norm, ReLU, and three convolutions from the third level on."""

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, patch: list[int]) -> None:
        super().__init__()

        def convs(level: int, widths: tuple[int, int]) -> nn.Module:
            depth, (before, after) = 2 if level < 2 else 3, widths
            outputs = [plan.widths[level]] * (depth - 1) + [after]
            kernel = list(plan.kernels[level])
            return StackedConvBlocks(
                depth, nn.Conv3d, before, outputs, kernel, 1, norm_op=nn.BatchNorm3d, nonlin=nn.ReLU
            )

        self.windows = [tuple(stride) for stride in plan.strides[1:]]
        steps = list(zip((in_channels, *plan.widths), plan.widths, strict=False))
        self.encoder = nn.ModuleList(convs(level, widths) for level, widths in enumerate(steps))
        self.decoder = nn.ModuleList(
            convs(level, (width, plan.widths[max(0, level - 1)])) for level, width in enumerate(plan.widths)
        )
        self.head = nn.Conv3d(plan.widths[0], out_channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        features, maxima = self.encoder[0](image), []
        for stage, window in zip(self.encoder[1:], self.windows, strict=True):
            features, positions = functional.max_pool3d(features, window, return_indices=True)
            features = stage(features)
            maxima.append(positions)
        for level in range(len(self.windows), 0, -1):
            features = functional.max_unpool3d(
                self.decoder[level](features), maxima[level - 1], self.windows[level - 1]
            )
        return self.head(self.decoder[0](features))
