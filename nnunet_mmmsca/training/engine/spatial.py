"""Where a patch lies in its case, and resampling it there.

nnU-Net crops a box larger than the patch, then rotates and scales about its centre. These functions give the same
patch, but read only the voxels that it needs. Everything has three axes; a 2D patch is one slice thick.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_mmmsca.training.engine.store import Box

OUTSIDE = -1  # nnU-Net's label beyond the case and beyond its non-zero mask.
LABELS_AT_ONCE = 8


@dataclass(frozen=True)
class Placement:
    """Patch voxel `p` lies at `origin + matrix @ p` within `box`. Without a matrix the patch is a plain crop."""

    box: Box
    origin: np.ndarray
    matrix: np.ndarray | None
    patch: tuple[int, ...]


def place(
    shape: Sequence[int], *, start: Sequence[int], end: Sequence[int], patch: Sequence[int], matrix: np.ndarray | None
) -> Placement:
    """Centre the patch in nnU-Net's larger box, which runs from `start` to `end` and may overhang the case."""
    first, last, size = np.array(start, int), np.array(end, int), np.array(patch)
    if matrix is None:
        origin = first + (last - first) // 2 - size // 2
        low, high = origin, origin + size
    else:
        centre, half = (first + last - 1) / 2, (size - 1) / 2
        origin, reach = centre - matrix @ half, np.abs(matrix) @ half
        low, high = np.floor(centre - reach).astype(int), np.ceil(centre + reach).astype(int) + 1
    low, high = np.maximum(np.maximum(low, first), 0), np.minimum(np.minimum(high, last), shape)
    return Placement(tuple(map(slice, low.tolist(), high.tolist())), origin - low, matrix, tuple(patch))


def resample(image: Tensor, labels: Tensor, placement: Placement, *, values: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The patch from the contents of its box. `values` lists the labels that may be in there, `OUTSIDE` apart."""
    image, labels = image.float(), labels.short()
    if placement.matrix is None:
        before = (-placement.origin).tolist()
        sides = [(b, size - b - have) for b, size, have in zip(before, placement.patch, image.shape[1:], strict=True)]
        padding = [amount for side in reversed(sides) for amount in side]
        return functional.pad(image, padding), functional.pad(labels, padding, value=OUTSIDE)
    grid = _grid(placement.origin, placement.matrix, placement.patch, like=image)
    return _sample(image, grid), _likeliest_label(labels, grid, values)


def _grid(origin: np.ndarray, matrix: np.ndarray, patch: Sequence[int], *, like: Tensor) -> Tensor:
    """Built on the device from plain numbers, in `grid_sample`'s convention: last axis first, from -1 to 1."""
    z, y, x = (torch.arange(size, dtype=like.dtype, device=like.device) for size in patch)
    coordinates = []
    for offset, row, size in zip(origin, matrix, like.shape[1:], strict=True):
        a, b, c = (2 * row / size).tolist()
        coordinates.append((a * z + float((2 * offset + 1) / size - 1))[:, None, None] + b * y[:, None] + c * x)
    return torch.stack(coordinates[::-1], dim=-1)


def _sample(channels: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(channels[None], grid[None], align_corners=False)[0]


def _likeliest_label(labels: Tensor, grid: Tensor, values: Sequence[int]) -> Tensor:
    """Interpolate each label's mask and take the largest. `OUTSIDE` has whatever weight the others leave."""
    best, total = torch.zeros_like(grid[..., 0]), torch.zeros_like(grid[..., 0])
    result = torch.full_like(best, OUTSIDE, dtype=labels.dtype)
    for start in range(0, len(values), LABELS_AT_ONCE):
        some = values[start : start + LABELS_AT_ONCE]
        for value, weight in zip(some, _sample(torch.cat([labels == v for v in some]).float(), grid), strict=True):
            result.masked_fill_(weight > best, value)
            best, total = torch.maximum(best, weight), total.add_(weight)
    return result.masked_fill_(1 - total > best, OUTSIDE)[None]
