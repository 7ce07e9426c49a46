"""Measures of predicted probabilities. These hold one map per `Tissue`, which sum to 1."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

BINS = 100
SMALLEST_PROBABILITY = 1e-7

Histogram = list[list[int]]  # Voxels in each bin of probability: those outside a region, then those inside.


def cross_entropy(probabilities: np.ndarray, reference: np.ndarray) -> float:
    """In nats, averaged over the voxels."""
    of_truth = np.take_along_axis(probabilities, reference[None], axis=0)
    return float(-np.log(of_truth.clip(SMALLEST_PROBABILITY, 1)).mean(dtype=np.float64))


def histogram(probability: np.ndarray, inside: np.ndarray) -> Histogram:
    bins = (probability * BINS).astype(np.uint8).clip(0, BINS - 1) + inside * np.uint8(BINS)
    return np.bincount(bins.ravel(), minlength=2 * BINS).reshape(2, BINS).tolist()


def precision_recall(histograms: Sequence[Histogram]) -> pd.DataFrame:
    """Of the voxels of all cases together, counting those at or above each threshold as positive."""
    false, true = np.sum(histograms, axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    counts = pd.DataFrame({"threshold": np.arange(BINS) / BINS, "true": true, "positive": true + false})
    curve = counts.assign(precision=counts["true"] / counts["positive"], recall=counts["true"] / true[0])
    return curve[["threshold", "precision", "recall"]].dropna()
