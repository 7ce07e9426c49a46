"""Paired statistics. The unit is the patient, whose scans stay together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05
EQUIVALENCE_MARGIN = 0.005  # Half a Dice point.
RESAMPLES = 10_000
_AT_ONCE = 500

Verdict = Literal["better", "worse", "equivalent", "undecided"]


@dataclass(frozen=True)
class Difference:
    """`low` and `high` are NaN when there are too few patients for an interval."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.low >= -EQUIVALENCE_MARGIN and self.high <= EQUIVALENCE_MARGIN:
            return "equivalent"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "undecided"


def paired_difference(differences: pd.Series, patients: pd.Series, *, comparisons: int = 1) -> Difference:
    """The mean over cases, with a bootstrap interval that holds 95% across all `comparisons` (Bonferroni)."""
    totals, counts = differences.groupby(patients).agg(["sum", "size"]).to_numpy().T
    n, tail = len(totals), ALPHA / comparisons / 2
    if 0.5**n > tail:  # Even if every patient went one way, that would be likelier than this by chance.
        return Difference(float(differences.mean()), math.nan, math.nan)
    # Plain percentiles are too narrow in small samples. This widens them as Student's t widens a normal interval.
    tail = stats.norm.cdf(stats.t.ppf(tail, n - 1) * math.sqrt(n / (n - 1)))
    random = np.random.default_rng(0)
    draws = (random.integers(n, size=(_AT_ONCE, n)) for _ in range(RESAMPLES // _AT_ONCE))
    means = np.concatenate([totals[draw].sum(axis=1) / counts[draw].sum(axis=1) for draw in draws])
    return Difference(float(differences.mean()), *np.quantile(means, [tail, 1 - tail]).tolist())


def wilcoxon(differences: pd.Series, patients: pd.Series) -> float:
    """The two-sided p-value of the signed-rank test on each patient's mean difference."""
    per_patient = differences.groupby(patients).mean()
    return float(stats.wilcoxon(per_patient).pvalue) if per_patient.any() else 1.0


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def mean_ranks(scores: pd.DataFrame, *, overlap: str, distance: str) -> pd.Series:
    """As in BraTS, rank the models in every case, region and measure, then average. Tied models share their ranks."""
    groups = scores.groupby(["case", "region"])
    ranks = (groups[overlap].rank(ascending=False) + groups[distance].rank()) / 2
    return ranks.groupby(scores["model"], sort=False).mean()
