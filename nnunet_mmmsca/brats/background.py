"""Making the background of a scan exactly zero.

nnU-Net takes every other voxel for brain, and normalises over those. So a background that was shifted by z-scoring,
or that rings after spline interpolation, would change every intensity that the network sees.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import cc3d
import numpy as np

from nnunet_mmmsca.brats.volumes import Scan, Volume

FAINT, EDGE = 0.1, 0.35  # Of the brain's typical intensity. A blurred edge crosses the second where it was.
MOST_FAINT_VOXELS = 0.05  # For each voxel of brain. A clean scan has some, where the brain only partly fills them.
MOST_NAN_IN_BRAIN = 0.01
SPECK_MM3 = 1000
_SAMPLE = np.s_[::3, ::3, ::3]


def without_nan_background(volume: Volume) -> Volume:
    """Unchanged if the NaNs do not reach the volume's faces, or are holes in the brain too."""
    missing = np.isnan(volume.voxels)
    brain = _filled(~missing & (volume.voxels != 0))
    at_faces = any(missing.take([0, -1], axis).any() for axis in range(3))
    if not (at_faces and np.count_nonzero(missing & brain) < MOST_NAN_IN_BRAIN * np.count_nonzero(brain)):
        return volume
    return _with(volume, np.where(missing, 0, volume.voxels))


def with_zero_background(scan: Scan) -> Scan:
    """A sequence whose background is zero already stays as it is."""
    scan = {channel: _without_offset(volume) for channel, volume in scan.items()}
    samples = [volume.voxels[_SAMPLE] for volume in scan.values()]
    levels = [_typical_intensity(sample) for sample in samples]
    bright = _brighter(samples, [FAINT * level for level in levels])
    haloed = [_has_halo(sample, bright) for sample in samples]
    if not any(haloed):
        return scan
    limits = [EDGE * level if halo else 0 for level, halo in zip(levels, haloed, strict=True)]
    speck = max(1, round(SPECK_MM3 / math.prod(next(iter(scan.values())).spacing)))
    brain = _filled(cc3d.dust(_brighter([volume.voxels for volume in scan.values()], limits), speck, connectivity=6))
    return {
        channel: _with(volume, volume.voxels * brain) if brain.any() and _has_halo(volume.voxels, brain) else volume
        for channel, volume in scan.items()
    }


def _without_offset(volume: Volume) -> Volume:
    """No brain reaches the corners of its volume. Zeros there may be padding around another constant."""
    corners = np.sort(volume.voxels[np.ix_(*[[0, -1]] * 3)], axis=None)
    if offset := corners[len(corners) // 2]:
        return _with(volume, np.subtract(volume.voxels, offset, dtype=np.float32))
    sample = volume.voxels[_SAMPLE]
    values, counts = np.unique(sample[sample != 0], return_counts=True)
    if counts.max(initial=0) <= counts.sum() / 2 or len(values) < 2:
        return volume
    return _with(volume, np.subtract(volume.voxels, values[counts.argmax()], dtype=np.float32) * (volume.voxels != 0))


def _typical_intensity(voxels: np.ndarray) -> float:
    """The mean magnitude, weighted by itself, so that any amount of dark background hardly counts."""
    magnitudes = np.abs(voxels[voxels != 0], dtype=float)
    return float((magnitudes**2).sum() / magnitudes.sum()) if magnitudes.size else 0


def _brighter(images: Iterable[np.ndarray], limits: Iterable[float]) -> np.ndarray:
    return np.logical_or.reduce([np.abs(image) > limit for image, limit in zip(images, limits, strict=True)])


def _has_halo(voxels: np.ndarray, brain: np.ndarray) -> bool:
    return bool(np.count_nonzero((voxels != 0) & ~brain) > MOST_FAINT_VOXELS * np.count_nonzero(brain))


def _filled(mask: np.ndarray) -> np.ndarray:
    """With its holes. SciPy's `binary_fill_holes` takes several times as long."""
    pieces = cc3d.connected_components(np.pad(~mask, 1, constant_values=True), connectivity=6)
    return pieces[1:-1, 1:-1, 1:-1] != pieces[0, 0, 0]


def _with(volume: Volume, voxels: np.ndarray) -> Volume:
    return replace(volume, voxels=voxels, verbatim=False)
