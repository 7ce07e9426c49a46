"""Segmentation metrics of one case: overlap, surface distance, lesion-wise scores and probability scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_mmmsca.brats.editions import BRATS_REGIONS, REGIONS, TISSUES, Regions, Tissue
from nnunet_mmmsca.brats.scoring_rules import GLIOMA_2023, ScoringRule
from nnunet_mmmsca.scoring.lesions import LesionFinder, Lesions, box_around, match_lesions, region_mask
from nnunet_mmmsca.scoring.surfaces import Spacing, SurfaceScores, surface_scores
from nnunet_mmmsca.utils.files import JsonObject

BINS = 100
SMALLEST_PROBABILITY = 1e-7

Histogram = list[list[int]]  # Voxels in each bin of probability: those outside a region, then those inside.


SCORE_COLUMNS = [
    *("dice", "iou", "precision", "sensitivity", "specificity", "hd95", "surface_dice"),
    *("lesion_dice", "lesion_hd95", "lesions_found", "lesions_missed", "lesions_false"),
    *("reference_voxels", "predicted_voxels", "reference_ml", "predicted_ml"),
    *("accuracy", "mean_iou", "cross_entropy"),
    *("surface_dice_05", "lesion_surface_dice", "lesion_surface_dice_05", "rule"),
]
_UNDEFINED_IF_ABSENT = ("dice", "iou", "precision", "sensitivity")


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
    rule: ScoringRule = GLIOMA_2023,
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
    penalty = rule.penalty or math.hypot(*reference.shape)
    box = box_around((reference | prediction) != 0, rule.max_dilations if rule.joined_by else 0)
    reference, prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])
    case_scores |= _class_scores(reference, prediction, regions, voxels=voxels)
    rows, voxel_mm3 = [], math.prod(spacing)
    find_true = LesionFinder(reference, regions, rule, voxel_mm3=voxel_mm3, predicted=False)
    find_predicted = LesionFinder(prediction, regions, rule, voxel_mm3=voxel_mm3, predicted=True)
    for name, values in regions.items():
        row = overlap_scores(region_mask(reference, values), region_mask(prediction, values), voxels=voxels)
        volumes = {f"{kind}_voxels": row[f"{kind}_voxels"] for kind in ("reference", "predicted")}
        volumes |= {name.replace("voxels", "ml"): count * voxel_mm3 / 1000 for name, count in volumes.items()}
        if rule.scores_tissues or name not in TISSUES or not regions.keys() >= REGIONS.keys():
            true, predicted = find_true(name), find_predicted(name)
            if rule.prediction_filter:
                row = overlap_scores(true.mask, predicted.mask, voxels=voxels)
            row |= _whole_region_scores(true.mask, predicted.mask, spacing, rule, penalty)
            row |= _lesion_scores(true, predicted, spacing, rule.for_region(name), penalty)
        rows.append({"region": name, **row, **volumes, **case_scores, "rule": rule.name})
    return CaseScores(rows, histograms)


def _whole_region_scores(
    true: np.ndarray, predicted: np.ndarray, spacing: Spacing, rule: ScoringRule, penalty: float
) -> dict[str, float]:
    """Return the surface scores, and NaN for any score that the rule leaves undefined."""
    if (true & predicted).any() if rule.one_to_one else true.any() and predicted.any():
        in_voxels = rule.surfaces == "voxels"  # That scorer is given the spacing only for single lesions.
        scores = surface_scores(true, predicted, (1.0,) * len(spacing) if in_voxels else spacing, rule)
    elif true.any() or predicted.any():
        scores = SurfaceScores(penalty, 0, 0)
    elif rule.one_to_one:
        return dict.fromkeys((*_UNDEFINED_IF_ABSENT, *vars(SurfaceScores(0, 0, 0))), math.nan)
    else:
        scores = SurfaceScores(0, 1, 1)
    return vars(scores)


def _lesion_scores(
    true: Lesions, predicted: Lesions, spacing: Spacing, rule: ScoringRule, penalty: float
) -> dict[str, float]:
    matches = match_lesions(true, predicted, rule, voxel_mm3=math.prod(spacing))
    as_scored = spacing[::-1] if rule.surfaces == "voxels" else spacing  # That scorer reverses the axes, not the sizes.
    surfaces = [surface_scores(*pair, as_scored, rule) for pair in matches.pairs]
    return {
        "lesion_dice": matches.dice,
        "lesion_hd95": matches.mean([each.hd95 for each in surfaces], worst=penalty, best=0),
        "lesion_surface_dice": matches.mean([each.surface_dice for each in surfaces], worst=0, best=1),
        "lesion_surface_dice_05": matches.mean([each.surface_dice_05 for each in surfaces], worst=0, best=1),
        "lesions_found": matches.found,
        "lesions_missed": matches.missed,
        "lesions_false": matches.false,
    }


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
