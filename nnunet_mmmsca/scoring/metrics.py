"""Segmentation metrics of one case: overlap, surface distance, lesion-wise scores and probability scores."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cc3d
import numpy as np
import pandas as pd
from scipy.ndimage import find_objects
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnunet_mmmsca.brats.editions import BRATS_REGIONS, TISSUES, LesionRule, Regions, Tissue
from nnunet_mmmsca.brats.volumes import bounding_box
from nnunet_mmmsca.utils.files import JsonObject

Spacing = tuple[float, ...]

MISSED_HD95_MM = 374.0  # BraTS's penalty: the diagonal of its 240 × 240 × 155 mm volume.
TOLERANCE_MM = 1.0

_areas = functools.lru_cache(create_table_neighbour_code_to_surface_area)


LesionMatch = tuple[np.ndarray, np.ndarray]  # A lesion and what was predicted for it, within a box around both.


BINS = 100
SMALLEST_PROBABILITY = 1e-7

Histogram = list[list[int]]  # Voxels in each bin of probability: those outside a region, then those inside.


SCORE_COLUMNS = [
    *("dice", "iou", "precision", "sensitivity", "specificity", "hd95", "surface_dice"),
    *("lesion_dice", "lesion_hd95", "lesions_found", "lesions_missed", "lesions_false"),
    *("reference_voxels", "predicted_voxels", "reference_ml", "predicted_ml"),
    *("accuracy", "mean_iou", "cross_entropy"),
]


def overlap_scores(reference: np.ndarray, prediction: np.ndarray, *, voxels: int) -> dict[str, float]:
    """Return the overlap metrics of two masks. `voxels` counts the full volume, of which the masks may be a crop.

    As in BraTS, a region that is absent from both masks scores 1, and one that is absent from only one scores 0.
    """
    true, predicted, both = (int(np.count_nonzero(mask)) for mask in (reference, prediction, reference & prediction))
    either = true + predicted - both

    def ratio(part: int, total: int) -> float:
        return part / total if total else float(not either)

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
    masks = {
        name: [region_mask(labels, values) for labels in (reference, prediction)] for name, values in regions.items()
    }
    return {name: overlap_scores(*pair, voxels=reference.size)["dice"] for name, pair in masks.items()}


def region_mask(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    mask = np.zeros_like(labels, bool)
    for value in values:  # For a few values this is several times as fast as np.isin.
        mask |= labels == int(value)
    return mask


@dataclass(frozen=True)
class SurfaceScores:
    hd95: float
    surface_dice: float


def surface_scores(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing) -> SurfaceScores:
    """Return HD95 in the worse direction, and the share of both surfaces within `TOLERANCE_MM` of the other."""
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
    """Return the surface elements' positions and areas: one at each corner whose eight voxels (its code) differ."""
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


def lesion_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: LesionRule
) -> dict[str, float]:
    matches, false_lesions = _match_lesions(reference, prediction, spacing, rule)
    total, found = len(matches) + false_lesions, sum(bool(match.any()) for _, match in matches)
    hd95 = sum(surface_scores(lesion, match, spacing).hd95 for lesion, match in matches)
    return {
        "lesion_dice": _mean_dice(matches, false_lesions),
        "lesion_hd95": (hd95 + false_lesions * MISSED_HD95_MM) / total if total else 0.0,
        "lesions_found": found,
        "lesions_missed": len(matches) - found,
        "lesions_false": false_lesions,
    }


def lesion_dice(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: LesionRule) -> float:
    return _mean_dice(*_match_lesions(reference, prediction, spacing, rule))


def _mean_dice(matches: list[LesionMatch], false_lesions: int) -> float:
    dice = [overlap_scores(lesion, match, voxels=lesion.size)["dice"] for lesion, match in matches]
    return sum(dice) / (len(dice) + false_lesions) if dice or false_lesions else 1.0


def _match_lesions(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: LesionRule
) -> tuple[list[LesionMatch], int]:
    """Match each reference lesion to the predicted components that touch its dilated mask, and count the rest.

    A lesion that is too small is left out with whatever matched it. Any other component is a false lesion.
    """
    zones = cc3d.connected_components(dilate(reference, rule.dilations), connectivity=26)
    components, count = cc3d.connected_components(prediction, connectivity=26, return_N=True)
    matched, matches, boxes = np.zeros(count + 1, bool), [], find_objects(components)
    for number, zone_box in enumerate(find_objects(zones), start=1):
        zone = zones[zone_box] == number
        touching = np.unique(components[zone_box][zone & prediction[zone_box]])
        matched[touching] = True
        if np.count_nonzero(zone & reference[zone_box]) * math.prod(spacing) > rule.ignored_up_to_mm3:
            box = _enclosing_box([zone_box, *(boxes[component - 1] for component in touching)])
            lesion = (zones[box] == number) & reference[box]
            matches.append((lesion, np.isin(np.arange(count + 1), touching)[components[box]]))
    return matches, int(count - matched.sum())


def dilate(mask: np.ndarray, times: int) -> np.ndarray:
    """Dilate by the 18-neighbourhood (a 3 × 3 square in each plane), using shifts, which are far faster than SciPy."""
    box = tuple(slice(max(0, side.start - times), side.stop + times) for side in bounding_box(mask))
    grown = mask[box]
    for _ in range(times):
        along_x = _dilate_along(grown, 0)
        grown = _dilate_along(along_x, 1) | _dilate_along(along_x | _dilate_along(grown, 1), 2)
    result = np.zeros_like(mask)
    result[box] = grown
    return result


def _dilate_along(mask: np.ndarray, axis: int) -> np.ndarray:
    result = mask.copy()
    source, target = mask.swapaxes(0, axis), result.swapaxes(0, axis)
    target[1:] |= source[:-1]
    target[:-1] |= source[1:]
    return result


def _enclosing_box(boxes: list[tuple[slice, ...]]) -> tuple[slice, ...]:
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))


def cross_entropy(probabilities: np.ndarray, reference: np.ndarray) -> float:
    """Return the cross-entropy in nats, averaged over the voxels."""
    true_class = np.take_along_axis(probabilities, reference[None], axis=0)
    return float(-np.log(true_class.clip(SMALLEST_PROBABILITY, 1)).mean(dtype=np.float64))


def histogram(probability: np.ndarray, inside: np.ndarray) -> Histogram:
    bins = (probability * BINS).astype(np.uint8).clip(0, BINS - 1) + inside * np.uint8(BINS)
    return np.bincount(bins.ravel(), minlength=2 * BINS).reshape(2, BINS).tolist()


def precision_recall(histograms: Sequence[Histogram]) -> pd.DataFrame:
    """Return the precision-recall curve over all cases' voxels. A voxel at or above a threshold is positive."""
    false, true = np.sum(histograms, axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    counts = pd.DataFrame({"threshold": np.arange(BINS) / BINS, "true": true, "positive": true + false})
    curve = counts.assign(precision=counts["true"] / counts["positive"], recall=counts["true"] / true[0])
    return curve[["threshold", "precision", "recall"]].dropna()


@dataclass(frozen=True)
class CaseScores:
    """The scores of one case, with one row per region. Whole-case metrics are repeated in every row."""

    rows: list[JsonObject]
    histograms: dict[str, Histogram]


def score_case(
    reference: np.ndarray,
    prediction: np.ndarray,
    *,
    spacing: Spacing,
    regions: Regions = BRATS_REGIONS,
    rule: LesionRule = LesionRule(),  # noqa: B008 (frozen)
    annotated: np.ndarray | None = None,
    probabilities: np.ndarray | None = None,
) -> CaseScores:
    """Score two maps of `Tissue` values, or of whatever values `regions` names. Only `annotated` voxels count."""
    voxels = reference.size
    if annotated is not None:
        reference, prediction, voxels = reference * annotated, prediction * annotated, int(np.count_nonzero(annotated))
    case_scores: dict[str, float] = {}
    histograms: dict[str, Histogram] = {}
    if probabilities is not None:
        case_scores["cross_entropy"], histograms = _probability_scores(probabilities, reference, annotated, regions)
    box = bounding_box((reference | prediction) != 0)
    reference, prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])
    case_scores |= _class_scores(reference, prediction, regions, voxels=voxels)
    rows = []
    for name, values in regions.items():
        true, predicted = region_mask(reference, values), region_mask(prediction, values)
        row = overlap_scores(true, predicted, voxels=voxels)
        row |= {f"{kind}_ml": row[f"{kind}_voxels"] * math.prod(spacing) / 1000 for kind in ("reference", "predicted")}
        if name not in TISSUES:
            row |= vars(surface_scores(true, predicted, spacing)) | lesion_scores(true, predicted, spacing, rule)
        rows.append({"region": name, **row, **case_scores})
    return CaseScores(rows, histograms)


def _class_scores(reference: np.ndarray, prediction: np.ndarray, regions: Regions, *, voxels: int) -> dict[str, float]:
    """Return the paper's accuracy and mean IoU, over all classes including the background."""
    values = sorted({value for region in regions.values() for value in region})
    ious = [overlap_scores(reference == value, prediction == value, voxels=voxels)["iou"] for value in values]
    true, predicted = reference != Tissue.BACKGROUND.value, prediction != Tissue.BACKGROUND.value
    either, both = (voxels - np.count_nonzero(mask) for mask in (true & predicted, true | predicted))
    return {
        "accuracy": 1 - np.count_nonzero(reference != prediction) / max(voxels, 1),
        "mean_iou": float(np.mean([both / either if either else 1.0, *ious])),
    }


def _probability_scores(
    probabilities: np.ndarray, reference: np.ndarray, annotated: np.ndarray | None, regions: Regions
) -> tuple[float, dict[str, Histogram]]:
    if annotated is not None:
        probabilities, reference = probabilities[:, annotated], reference[annotated]
    histograms = {
        name: histogram(np.add.reduce([probabilities[value] for value in values]), region_mask(reference, values))
        for name, values in regions.items()
    }
    return cross_entropy(probabilities, reference), histograms
