"""Every score of one case."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_mmmsca.brats.editions import LesionRule
from nnunet_mmmsca.brats.labels import BRATS_REGIONS, TISSUES, Regions, Tissue
from nnunet_mmmsca.brats.volumes import bounding_box
from nnunet_mmmsca.evaluation.lesions import lesion_scores
from nnunet_mmmsca.evaluation.overlap import overlap_scores, region_mask
from nnunet_mmmsca.evaluation.probabilities import Histogram, cross_entropy, histogram
from nnunet_mmmsca.evaluation.surface import Spacing, surface_scores

COLUMNS = [
    *("dice", "iou", "precision", "sensitivity", "specificity", "hd95", "surface_dice"),
    *("lesion_dice", "lesion_hd95", "lesions_found", "lesions_missed", "lesions_false"),
    *("reference_voxels", "predicted_voxels", "reference_ml", "predicted_ml"),
    *("accuracy", "mean_iou", "cross_entropy"),
]


@dataclass(frozen=True)
class CaseScores:
    """Each row is one region's. The measures of the whole case are repeated in every row."""

    rows: list[dict[str, Any]]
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
    of_case: dict[str, float] = {}
    histograms: dict[str, Histogram] = {}
    if probabilities is not None:
        of_case["cross_entropy"], histograms = _probability_scores(probabilities, reference, annotated, regions)
    box = bounding_box((reference | prediction) != 0)
    reference, prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])
    of_case |= _class_scores(reference, prediction, regions, voxels=voxels)
    rows = []
    for name, values in regions.items():
        true, predicted = region_mask(reference, values), region_mask(prediction, values)
        row = overlap_scores(true, predicted, voxels=voxels)
        row |= {f"{side}_ml": row[f"{side}_voxels"] * math.prod(spacing) / 1000 for side in ("reference", "predicted")}
        if name not in TISSUES:
            row |= vars(surface_scores(true, predicted, spacing)) | lesion_scores(true, predicted, spacing, rule)
        rows.append({"region": name, **row, **of_case})
    return CaseScores(rows, histograms)


def _class_scores(reference: np.ndarray, prediction: np.ndarray, regions: Regions, *, voxels: int) -> dict[str, float]:
    """The paper's accuracy and mean IoU, over the classes with the background."""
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
