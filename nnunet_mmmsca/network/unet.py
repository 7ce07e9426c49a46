"""The U-Net that joins the modality stems, MSCA and GAF."""

from collections.abc import Sequence

import torch
from dynamic_network_architectures.building_blocks.helper import get_matching_convtransp
from dynamic_network_architectures.building_blocks.plain_conv_encoder import PlainConvEncoder
from dynamic_network_architectures.building_blocks.residual_encoders import ResidualEncoder
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from dynamic_network_architectures.initialization.weight_init import InitWeights_He, init_last_bn_before_add_to_0
from torch import Tensor, nn

from nnunet_mmmsca.network.gaf import GAF, Concatenation
from nnunet_mmmsca.network.msca import MSCA
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.stem import ModalityStems, StandInStems

INITIAL_CONTEXT_SCALE = 0.1


class MMSCAUNet(nn.Module):
    """MM-MSCA-AF in the shape that nnU-Net planned.

    Example:
        plan = UNetPlan.from_architecture(plans["configurations"]["3d_fullres"]["architecture"])
        logits = MMSCAUNet(plan, in_channels=4, out_channels=3)(torch.zeros(1, 4, 128, 128, 128))
    """

    def __init__(
        self,
        plan: UNetPlan,
        *,
        in_channels: int,
        out_channels: int,
        msca: bool = True,
        gaf: bool = True,
        stand_ins: bool = False,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(plan, in_channels=in_channels, msca=msca, stand_ins=stand_ins)
        self.decoder = Decoder(plan, out_channels=out_channels, gaf=gaf, deep_supervision=deep_supervision)
        self.apply(_initialise)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        return self.decoder(self.encoder(image))


class MMSCANet(MMSCAUNet):
    """MM-MSCA-AF without plans, in MONAI's manner. The defaults give the network that nnU-Net plans for BraTS.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The modalities. Each gets a stem of its own.
        out_channels: The classes or regions.
        channels: The width of each level, from the top down.
        strides: The stride from each level to the next, 2 by default. The input's size is a multiple of their product.
        deep_supervision: Whether it returns the logits of each level of the decoder, the finest first.

    Example:
        MMSCANet(spatial_dims=3, in_channels=4, out_channels=3, channels=(16, 32, 64))(torch.zeros(1, 4, 32, 32, 32))
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int] = (32, 64, 128, 256, 320, 320),
        strides: Sequence[int | Sequence[int]] | None = None,
        *,
        deep_supervision: bool = False,
    ) -> None:
        options = {
            "n_stages": len(channels),
            "features_per_stage": channels,
            "kernel_sizes": 3,
            "strides": [1, *(strides or [2] * (len(channels) - 1))],
            "n_conv_per_stage": 2,
            "n_conv_per_stage_decoder": 2,
            "conv_op": f"torch.nn.Conv{spatial_dims}d",
            "conv_bias": True,
            "norm_op": f"torch.nn.InstanceNorm{spatial_dims}d",
            "norm_op_kwargs": {"affine": True},
            "nonlin": nn.LeakyReLU,
            "nonlin_kwargs": {"inplace": True},
        }
        architecture = {
            "network_class_name": "dynamic_network_architectures.PlainConvUNet",
            "arch_kwargs": options,
            "_kw_requires_import": ["conv_op", "norm_op"],
        }
        plan = UNetPlan.from_architecture(architecture)
        super().__init__(plan, in_channels=in_channels, out_channels=out_channels, deep_supervision=deep_supervision)


class Encoder(nn.Module):
    """The planned encoder, with the stems as its first convolution and MSCA after each stage below the first."""

    def __init__(self, plan: UNetPlan, *, in_channels: int, msca: bool, stand_ins: bool) -> None:
        super().__init__()
        stems = StandInStems if stand_ins else ModalityStems
        self.stems = stems(plan.style, modalities=in_channels, width=plan.widths[0], kernel=plan.kernels[0])
        self.stages = _planned_stages(plan, in_channels=self.stems.width)
        self.contexts = nn.ModuleList(
            MSCA(plan.style, width=width, kernel=kernel) if msca and level > 0 else nn.Identity()
            for level, (width, kernel) in enumerate(zip(plan.widths, plan.kernels, strict=True))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        features, skips = self.stems(image), []
        for stage, context in zip(self.stages, self.contexts, strict=True):
            features = context(stage(features))
            skips.append(features)
        return skips


class Decoder(nn.Module):
    """The decoder. By name, nnU-Net switches `deep_supervision` and leaves `seg_layers` out of pretrained weights."""

    def __init__(self, plan: UNetPlan, *, out_channels: int, gaf: bool, deep_supervision: bool) -> None:
        super().__init__()
        levels = range(len(plan.widths) - 2, -1, -1)
        self.deep_supervision = deep_supervision
        self.stages = nn.ModuleList(
            DecoderStage(plan, level=level, depth=depth, gaf=gaf)
            for level, depth in zip(levels, plan.decoder_depths, strict=True)
        )
        self.seg_layers = nn.ModuleList(plan.style.conv_op(plan.widths[level], out_channels, 1) for level in levels)

    def forward(self, skips: Sequence[Tensor]) -> Tensor | list[Tensor]:
        features, outputs = skips[-1], []
        for stage, head, skip in zip(self.stages, self.seg_layers, skips[-2::-1], strict=True):
            features = stage(features, skip)
            if self.deep_supervision:
                outputs.append(head(features))
        return outputs[::-1] if self.deep_supervision else self.seg_layers[-1](features)


class DecoderStage(nn.Module):
    """Upsamples the level below, fuses it with this level's skip, and convolves."""

    def __init__(self, plan: UNetPlan, *, level: int, depth: int, gaf: bool) -> None:
        super().__init__()
        style, width, stride = plan.style, plan.widths[level], plan.strides[level + 1]
        transposed = get_matching_convtransp(conv_op=style.conv_op)
        self.upsample = transposed(plan.widths[level + 1], width, stride, stride, bias=style.conv_bias)
        self.fuse = GAF(style.conv_op, width=width) if gaf else Concatenation(width=width)
        self.convs = StackedConvBlocks(
            num_convs=depth,
            input_channels=self.fuse.width,
            output_channels=width,
            kernel_size=plan.kernels[level],
            initial_stride=1,
            **vars(style),
        )

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        return self.convs(self.fuse(skip, self.upsample(below)))


def _planned_stages(plan: UNetPlan, *, in_channels: int) -> nn.Sequential:
    """Build the planned stages minus the first convolution. At least one stays at full resolution to mix the stems."""
    shared = vars(plan.style) | {
        "input_channels": in_channels,
        "n_stages": len(plan.widths),
        "features_per_stage": plan.widths,
        "kernel_sizes": plan.kernels,
        "strides": plan.strides,
    }
    if plan.residual:
        return ResidualEncoder(n_blocks_per_stage=plan.encoder_depths, disable_default_stem=True, **shared).stages
    first, *others = plan.encoder_depths
    return PlainConvEncoder(n_conv_per_stage=[max(1, first - 1), *others], **shared).stages


@torch.no_grad()
def _initialise(module: nn.Module) -> None:
    """Initialise as nnU-Net does. MSCA is a residual branch, so it starts small. `apply` visits children first."""
    InitWeights_He(1e-2)(module)
    init_last_bn_before_add_to_0(module)
    if isinstance(module, MSCA):
        module.fuse.weight *= INITIAL_CONTEXT_SCALE
