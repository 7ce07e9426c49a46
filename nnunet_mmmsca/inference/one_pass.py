"""One-pass inference: a U-Net takes a whole volume of any size, and normalises it as its tiles would be.

A whole brain holds more background than the patches that a network was trained on, which shifts the statistics of
every InstanceNorm. So each norm takes its statistics within each of nnU-Net's tiles, and every voxel gets the blend of
those tiles' normalisations, in which the nearest tiles weigh most.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from dynamic_network_architectures.building_blocks.regularization import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.msca import GlobalBranch
from nnunet_mmmsca.network.paper import PaperUNet
from nnunet_mmmsca.network.unet import MMSCAUNet

# The sigma of a tile's Gaussian weight, as a share of its edge. nnU-Net's 1/8 would leave seams in the feature maps.
SIGMA = 1 / 2
CPU_CHUNK = 2**18  # Values whose float32 copy stays in a core's cache.
_NEED_TILES = (nn.GroupNorm, nn.LayerNorm, SqueezeExcite)  # They too average over space, and are not wrapped here.


def takes_any_size(network: nn.Module) -> bool:
    known = type(network) in (PlainConvUNet, ResidualEncoderUNet, MMSCAUNet, PaperUNet)
    return known and not any(isinstance(layer, _NEED_TILES) for layer in network.modules())


@dataclass(frozen=True)
class Axis:
    """The tiles along one axis. Both matrices have a row for each tile and a column for each voxel."""

    covered: Tensor
    weights: Tensor

    @classmethod
    def of(cls, size: int, starts: Sequence[int], edge: int) -> Axis:
        """Build the matrices for tiles at `starts`. They are made symmetric, because all mirrorings share them."""
        offsets = torch.arange(size) - torch.tensor(starts)[:, None]
        covered = ((offsets >= 0) & (offsets < edge)).float()
        weights = torch.softmax(-0.5 * ((offsets - (edge - 1) / 2) / (SIGMA * edge)) ** 2, dim=0)
        return cls(*(matrix + matrix.flip(0, 1) for matrix in (covered, weights)))

    def pooled(self, stride: int) -> Axis:
        return Axis(*(functional.avg_pool1d(matrix, stride, ceil_mode=True) for matrix in (self.covered, self.weights)))


class _Level:
    """The tiles on one of a U-Net's grids. A CPU works through a few slices at a time, which stay in its cache."""

    def __init__(self, axes: Sequence[Axis], above: tuple[int, ...], device: torch.device) -> None:
        self.above = above
        means = [axis.covered / axis.covered.sum(dim=1, keepdim=True) for axis in axes]
        blends = [axis.weights / axis.weights.sum(dim=0) for axis in axes]
        self._mean_along, self._mean_within = means[0].to(device), functools.reduce(torch.kron, means[1:]).to(device)
        self._blend_along, self._blend_within = (
            blends[0].T.to(device),
            functools.reduce(torch.kron, blends[1:]).T.to(device),
        )

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 mean and variance, by sample, tile along the first axis, tile in a slice, and channel."""
        sums = []
        with torch.autocast(features.device.type, enabled=False):
            for slices in _in_chunks(features):
                values = slices.float()
                sums.append(torch.stack([self._mean_within @ values, self._mean_within @ values.square()]))
            mean, square = torch.einsum("tz,mbzsc->mbtsc", self._mean_along, torch.cat(sums, dim=2))
        return mean, (square - mean.square()).clamp_min_(0)

    def transform_(self, features: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Scale and shift each voxel in place by its blend of per-tile values, laid out as `moments` returns them."""
        if scale.shape[1:3] == (1, 1):
            shape = (*features.shape[:2], *[1] * (features.ndim - 2))
            return torch.addcmul(
                *(shift.view(shape).to(features), features, scale.view(shape).to(features)), out=features
            )
        with torch.autocast(features.device.type, enabled=False):
            chunks = _in_chunks(features)
            by_slice = torch.einsum("zt,mbtsc->mbzsc", self._blend_along, torch.stack([scale, shift]))
            for slices, (scales, shifts) in zip(chunks, by_slice.split(chunks[0].shape[1], dim=2), strict=True):
                torch.addcmul(self._blend_within @ shifts, slices, self._blend_within @ scales, out=slices)
        return features


def _in_chunks(features: Tensor) -> tuple[Tensor, ...]:
    """Split the features into views, each indexed by sample, slice, voxel and channel."""
    rows = features.movedim(1, -1).view(len(features), features.shape[2], -1, features.shape[1])
    return rows.split(max(1, CPU_CHUNK // rows[:, 0].numel()) if features.is_cpu else rows.shape[1], dim=1)


class Tiling:
    """Where nnU-Net's tiles would lie on each grid of a U-Net, for the input that is about to pass through it."""

    def __init__(self, strides: Sequence[Sequence[int]]) -> None:
        self._strides = strides
        self._levels: dict[tuple[int, ...], _Level] = {}

    def set(self, axes: Sequence[Axis], device: torch.device) -> None:
        self._levels = {}
        for stride in self._strides:
            above, axes = _shape(axes), [axis.pooled(step) for axis, step in zip(axes, stride, strict=True)]
            self._levels[_shape(axes)] = _Level(axes, above, device)

    def level_of(self, features: Tensor) -> _Level:
        return self._levels[features.shape[2:]]


def _shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.covered.shape[1] for axis in axes)


class _TiledNorm(nn.Module):
    """InstanceNorm with per-tile statistics. It works in place: only the norm reads its convolution's output."""

    def __init__(self, norm: nn.InstanceNorm2d | nn.InstanceNorm3d, tiling: Tiling) -> None:
        super().__init__()
        self.norm, self.tiling = norm, tiling

    def forward(self, features: Tensor) -> Tensor:
        level, features = self.tiling.level_of(features), _channels_last(features)
        mean, variance = level.moments(features)
        weight, bias = (self.norm.weight, self.norm.bias) if self.norm.affine else (1, 0)
        scale = weight * (variance + self.norm.eps).rsqrt()
        return level.transform_(features, scale, bias - mean * scale)


class _TiledGlobalBranch(nn.Module):
    def __init__(self, branch: GlobalBranch, tiling: Tiling) -> None:
        super().__init__()
        self.project, self.tiling = branch.project, tiling

    def forward(self, features: Tensor) -> Tensor:
        level = self.tiling.level_of(features)
        mean, _ = level.moments(_channels_last(features))
        points = mean.reshape(-1, mean.shape[-1], *[1] * (features.ndim - 2)).to(features.dtype)
        context = self.project(points).reshape(*mean.shape[:-1], -1).float()
        empty = features.new_zeros(len(features), *features.shape[2:], context.shape[-1]).movedim(-1, 1)
        return level.transform_(empty, context, context)


def _channels_last(features: Tensor) -> Tensor:
    return features.movedim(1, -1).contiguous().movedim(-1, 1)


class _CroppedUpsampling(nn.Module):
    """An upsampling cropped to the skip. Halving rounds an odd size up, so doubling gives one voxel too many."""

    def __init__(self, upsample: nn.Module, tiling: Tiling) -> None:
        super().__init__()
        self.upsample, self.tiling = upsample, tiling

    def forward(self, features: Tensor) -> Tensor:
        return self.upsample(features)[(..., *map(slice, self.tiling.level_of(features).above))]


def wrap_for_one_pass(network: nn.Module, tiling: Tiling) -> None:
    """Wrap the layers that depend on the input's size. With a single tile, the function is unchanged."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d) and not layer.track_running_stats:
                setattr(parent, name, _TiledNorm(layer, tiling))
            elif isinstance(layer, GlobalBranch):
                setattr(parent, name, _TiledGlobalBranch(layer, tiling))
            elif isinstance(layer, nn.ConvTranspose2d | nn.ConvTranspose3d):
                setattr(parent, name, _CroppedUpsampling(layer, tiling))
            elif isinstance(layer, nn.AvgPool2d | nn.AvgPool3d):  # A residual block's shortcut.
                layer.ceil_mode = True
