"""Paired differences between two models."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

RESAMPLES = 10_000


@dataclass(frozen=True)
class Difference:
    """`low` and `high` are NaN with fewer than two patients."""

    mean: float
    low: float
    high: float


def paired_difference(differences: pd.Series, patients: pd.Series) -> Difference:
    """The mean over cases, with a 95% percentile bootstrap interval. A patient's scans are resampled together."""
    totals, counts = differences.groupby(patients).agg(["sum", "size"]).to_numpy().T
    if len(totals) < 2:
        return Difference(float(differences.mean()), np.nan, np.nan)
    random = np.random.default_rng(0)
    draws = (random.integers(len(totals), size=len(totals)) for _ in range(RESAMPLES))
    low, high = np.quantile([totals[draw].sum() / counts[draw].sum() for draw in draws], [0.025, 0.975])
    return Difference(float(differences.mean()), float(low), float(high))
