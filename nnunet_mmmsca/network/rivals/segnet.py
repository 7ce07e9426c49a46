"""SegNet: the decoder gets no features from the encoder, only the positions of its maxima."""

from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.plan import UNetPlan


class SegNet(nn.Module):
    """The planned widths and pooling, with batch norm and ReLU, and three convolutions from the third level on."""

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
