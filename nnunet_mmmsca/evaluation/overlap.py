"""Measures of overlap, from voxel counts."""

from collections.abc import Mapping, Sequence

import numpy as np


def overlap_scores(reference: np.ndarray, prediction: np.ndarray, *, voxels: int) -> dict[str, float]:
    """`voxels` counts the whole volume, of which the masks may be a crop.

    As in BraTS, a region that is absent from both masks scores 1, and one that is absent from only one scores 0.
    """
    true, predicted, both = (int(np.count_nonzero(mask)) for mask in (reference, prediction, reference & prediction))
    either = true + predicted - both

    def ratio(part: int, whole: int) -> float:
        return part / whole if whole else float(not either)

    return {
        "dice": ratio(2 * both, true + predicted),
        "iou": ratio(both, either),
        "precision": ratio(both, predicted),
        "sensitivity": ratio(both, true),
        "specificity": (voxels - either) / (voxels - true) if voxels > true else 1.0,
        "reference_voxels": true,
        "predicted_voxels": predicted,
    }


def dice_by_region(
    reference: np.ndarray, prediction: np.ndarray, regions: Mapping[str, Sequence[int]]
) -> dict[str, float]:
    masks = {name: [region_mask(each, values) for each in (reference, prediction)] for name, values in regions.items()}
    return {name: overlap_scores(*pair, voxels=reference.size)["dice"] for name, pair in masks.items()}


def region_mask(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    mask = np.zeros_like(labels, bool)
    for value in values:  # For a few values this is several times as fast as np.isin.
        mask |= labels == int(value)
    return mask
