"""DeepMind's area-weighted surface distances, which the official BraTS scorer uses.

The `surface-distance` package transforms whole volumes. Searching among the surface elements alone gives the same
distances, and its table still supplies their areas.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnunet_mmmsca.brats.volumes import bounding_box

Spacing = tuple[float, ...]

MISSED_HD95_MM = 374.0  # BraTS's penalty: the diagonal of its 240 × 240 × 155 mm volume.
TOLERANCE_MM = 1.0

_areas = functools.lru_cache(create_table_neighbour_code_to_surface_area)


@dataclass(frozen=True)
class SurfaceScores:
    hd95: float
    surface_dice: float


def surface_scores(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing) -> SurfaceScores:
    """HD95 in the worse direction, and the share of both surfaces that lies within `TOLERANCE_MM` of the other."""
    present = bool(reference.any()), bool(prediction.any())
    if not all(present):
        return SurfaceScores(MISSED_HD95_MM, 0.0) if any(present) else SurfaceScores(0.0, 1.0)
    (first, first_areas), (second, second_areas) = _surface(reference, spacing), _surface(prediction, spacing)
    directions = (_nearest(first, second), first_areas), (_nearest(second, first), second_areas)
    close = sum(areas[distances <= TOLERANCE_MM + 1e-9].sum() for distances, areas in directions)
    return SurfaceScores(
        hd95=max(_percentile_95(*direction) for direction in directions),
        surface_dice=float(close / (first_areas.sum() + second_areas.sum())),
    )


def _surface(mask: np.ndarray, spacing: Spacing) -> tuple[np.ndarray, np.ndarray]:
    """An element lies at each voxel corner whose eight voxels differ. Those eight bits say what area it has."""
    box = bounding_box(mask)
    codes = np.pad(mask[box], 1).view(np.uint8)
    codes = codes[:, :, :-1] * 2 + codes[:, :, 1:]
    codes = codes[:, :-1] * 4 + codes[:, 1:]
    codes = codes[:-1] * 16 + codes[1:]
    where = np.flatnonzero((codes != 0) & (codes != 255))
    corners = np.stack(np.unravel_index(where, codes.shape), axis=1) + [side.start for side in box]
    return corners * spacing, _areas(spacing)[codes.ravel()[where]]


def _nearest(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return KDTree(others, leafsize=32, balanced_tree=False, compact_nodes=False).query(points)[0]


def _percentile_95(distances: np.ndarray, areas: np.ndarray) -> float:
    order = np.argsort(distances)
    share = np.cumsum(areas[order]) / areas.sum()
    return float(distances[order[np.searchsorted(share, 0.95)]])
