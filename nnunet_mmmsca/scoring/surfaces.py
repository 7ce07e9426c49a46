"""Distances between the surfaces of two masks: HD95 and surface Dice."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnunet_mmmsca.brats.scoring_rules import ScoringRule
from nnunet_mmmsca.brats.volumes import bounding_box

Spacing = tuple[float, ...]

TOLERANCES_MM = (1.0, 0.5)
_ROUNDING = 1e-9
_areas = functools.lru_cache(create_table_neighbour_code_to_surface_area)


@dataclass(frozen=True)
class SurfaceScores:
    hd95: float
    surface_dice: float
    surface_dice_05: float


def surface_scores(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: ScoringRule) -> SurfaceScores:
    """Compare the surfaces of two masks, neither of which is empty."""
    box = bounding_box(reference | prediction)
    masks = [np.pad(mask[box], 1) for mask in (reference, prediction)]
    if rule.surfaces == "voxels":
        directions = _distances([_border(mask) for mask in masks], spacing)
        tolerances = [tolerance * min(spacing) for tolerance in TOLERANCES_MM]
        return SurfaceScores(float(np.percentile(np.hstack(directions), 95)), *_mean_shares(directions, tolerances))
    codes = [_corner_codes(mask) for mask in masks]
    surfaces = [(each != 0) & (each != 255) for each in codes]
    areas = [_areas(spacing)[each[surface]] for each, surface in zip(codes, surfaces, strict=True)]
    directions = _distances(surfaces, spacing)
    hd95 = max(map(_weighted_percentile_95, directions, areas))
    if rule.surfaces == "both":
        nearby = _distances([_border(mask) for mask in masks], spacing, limit=max(TOLERANCES_MM))
        return SurfaceScores(hd95, *_mean_shares(nearby, TOLERANCES_MM))
    distances, weights = np.hstack(directions), np.hstack(areas)
    shares = [float(weights[distances <= each + _ROUNDING].sum() / weights.sum()) for each in TOLERANCES_MM]
    return SurfaceScores(hd95, *shares)


def _corner_codes(padded: np.ndarray) -> np.ndarray:
    """Return a byte for each corner, of its eight voxels. Where they differ, DeepMind puts a surface element."""
    codes = padded.view(np.uint8)
    codes = codes[:, :, :-1] * 2 + codes[:, :, 1:]
    codes = codes[:, :-1] * 4 + codes[:, 1:]
    return codes[:-1] * 16 + codes[1:]


def _border(padded: np.ndarray) -> np.ndarray:
    """Return the voxels of a mask that share a face with the background."""
    inner = padded[1:-1, 1:-1, 1:-1]
    enclosed = padded[2:, 1:-1, 1:-1] & padded[:-2, 1:-1, 1:-1] & padded[1:-1, 2:, 1:-1] & padded[1:-1, :-2, 1:-1]
    return inner & ~(enclosed & padded[1:-1, 1:-1, 2:] & padded[1:-1, 1:-1, :-2])


def _distances(surfaces: Sequence[np.ndarray], spacing: Spacing, *, limit: float = np.inf) -> list[np.ndarray]:
    """Return the distance from each point of one surface to the other, in both directions. Beyond `limit` it is inf."""
    indices = [np.flatnonzero(surface) for surface in surfaces]
    points = [np.stack(np.unravel_index(each, surfaces[0].shape), axis=1) * spacing for each in indices]
    directions = []
    for own, other in ((0, 1), (1, 0)):
        distances, apart = np.zeros(len(indices[own])), ~surfaces[other].ravel()[indices[own]]
        tree = KDTree(points[other], leafsize=32, balanced_tree=False, compact_nodes=False)
        distances[apart] = tree.query(points[own][apart], distance_upper_bound=limit + 2 * _ROUNDING)[0]
        directions.append(distances)
    return directions


def _mean_shares(directions: list[np.ndarray], tolerances: Sequence[float]) -> list[float]:
    return [float(np.mean([np.mean(each <= limit + _ROUNDING) for each in directions])) for limit in tolerances]


def _weighted_percentile_95(distances: np.ndarray, areas: np.ndarray) -> float:
    order = np.argsort(distances)
    share = np.cumsum(areas[order]) / areas.sum()
    return float(distances[order[np.searchsorted(share, 0.95)]])
