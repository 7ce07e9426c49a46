"""Multi-scale contextual aggregation (MSCA)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.plan import BlockStyle

POOL_FACTORS = (2, 4)


class MSCA(nn.Module):
    """`Y = concat(P1(F), P2(F), P3(F))` at a small, a medium and the global scale, fused as `act(F + W·Y)`.

    No norm stands between `Y` and the activation: InstanceNorm would subtract the global branch exactly,
    because that is constant over space.
    """

    def __init__(self, style: BlockStyle, *, width: int, kernel: Sequence[int]) -> None:
        super().__init__()
        branch_width = max(1, width // 4)

        def projection() -> nn.Module:
            return nn.Sequential(style.conv_op(width, branch_width, 1), style.activation())

        # nnU-Net plans a kernel of 1 along an axis whose voxels are still much thicker than the others.
        windows = [[factor if size > 1 else 1 for size in kernel] for factor in POOL_FACTORS]
        self.branches = nn.ModuleList(
            [*(PooledBranch(projection(), window) for window in windows), GlobalBranch(projection())]
        )
        self.fuse = style.conv_op(len(self.branches) * branch_width, width, 1)
        self.activation = style.activation()

    def forward(self, features: Tensor) -> Tensor:
        context = torch.cat([branch(features) for branch in self.branches], dim=1)
        return self.activation(features + self.fuse(context))


class PooledBranch(nn.Module):
    """Averages over fixed windows, projects, and interpolates back. Any input size works."""

    def __init__(self, project: nn.Module, window: Sequence[int]) -> None:
        super().__init__()
        self.project = project
        self.window = tuple(window)

    def forward(self, features: Tensor) -> Tensor:
        shape = features.shape[2:]
        window = [min(factor, size) for factor, size in zip(self.window, shape, strict=True)]
        pool, mode = (functional.avg_pool2d, "bilinear") if len(shape) == 2 else (functional.avg_pool3d, "trilinear")
        coarse = self.project(pool(features, window, ceil_mode=True))
        # A last, partial window is upsampled whole and then cut off, so that every window stays in its place.
        covered = [count * factor for count, factor in zip(coarse.shape[2:], window, strict=True)]
        inside = (slice(None), slice(None), *map(slice, shape))
        if not torch.compiler.is_compiling():
            return functional.interpolate(coarse, covered, mode=mode)[inside]
        for axis, factor in enumerate(window, start=2):
            coarse = upsample_linearly(coarse, factor, axis)
        return coarse[inside]


def upsample_linearly(features: Tensor, factor: int, axis: int) -> Tensor:
    """Interpolate along one axis as a fixed filter. Compiled, `interpolate` needs atomic adds for its gradient."""
    size, shape = features.shape[axis], (factor, *[1] * (features.ndim - axis - 1))
    padded = torch.cat([features.narrow(axis, 0, 1), features, features.narrow(axis, size - 1, 1)], dim=axis)
    before, own, after = (padded.narrow(axis, start, size).unsqueeze(axis + 1) for start in range(3))
    offsets = ((torch.arange(factor, device=features.device) + 0.5) / factor - 0.5).to(features.dtype).view(shape)
    return (own + (before - own) * (-offsets).relu() + (after - own) * offsets.relu()).flatten(axis, axis + 1)


class GlobalBranch(nn.Module):
    """Averages over the whole input, projects, and repeats the result at every voxel."""

    def __init__(self, project: nn.Module) -> None:
        super().__init__()
        self.project = project

    def forward(self, features: Tensor) -> Tensor:
        mean = features.mean(dim=tuple(range(2, features.ndim)), keepdim=True)
        return self.project(mean).expand(-1, -1, *features.shape[2:])
