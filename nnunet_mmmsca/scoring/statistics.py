"""Paired statistics. The unit is the trained run, because two runs of one model differ on all their patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05
EQUIVALENCE_MARGIN = 0.005  # Half a Dice point.
MAX_SEEDS = 20

Verdict = Literal["better", "worse", "equivalent", "undecided"]
type CaseValues = pd.Series | pd.DataFrame  # By case, with a column for each seed if there are several.


@dataclass(frozen=True)
class Difference:
    """A mean difference. `low`, `high` and `p` are NaN when there are too few runs or patients for an interval."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    seeds_to_settle: int | None = None  # Seeds per model that would probably give a verdict.

    @property
    def verdict(self) -> Verdict:
        if self.low >= -EQUIVALENCE_MARGIN and self.high <= EQUIVALENCE_MARGIN:
            return "equivalent"
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "undecided"


@dataclass(frozen=True)
class _Variance:
    """The variance of a mean, with the degrees of freedom of its estimate."""

    value: float
    freedom: float

    def __add__(self, other: "_Variance") -> "_Variance":
        """Add two variances, with the Welch-Satterthwaite approximation of the degrees of freedom."""
        total, spread = self.value + other.value, self.value**2 / self.freedom + other.value**2 / other.freedom
        return _Variance(total, total**2 / spread if spread else self.freedom + other.freedom)

    def around(self, mean: float, *, comparisons: int = 1) -> Difference:
        error = math.sqrt(self.value)
        half_width = float(stats.t.ppf(1 - ALPHA / comparisons / 2, self.freedom)) * error
        p = 2 * float(stats.t.sf(abs(mean) / error, self.freedom)) if error else float(not mean)
        return Difference(mean, mean - half_width, mean + half_width, p)


def paired_difference(ours: CaseValues, theirs: CaseValues, cases: pd.DataFrame, *, comparisons: int = 1) -> Difference:
    """Return the mean paired difference over cases, with a 95% interval corrected for `comparisons` (Bonferroni).

    `cases` has the `fold` and the `patient` of each case. One seed gives a t-interval on the folds' means. With more,
    the variances between each fold's seeds and between the patients are added, which has more degrees of freedom.

    A Dice of NaN is a region that was rightly left out. It counts as 1 if any run scored that case.
    """
    models = [pd.DataFrame(scores) for scores in (ours, theirs)]
    models = [scores.reindex(models[0].index.union(models[1].index)) for scores in models]
    scored = models[0].notna().any(axis=1) | models[1].notna().any(axis=1)
    models = [scores[scored].fillna(1) for scores in models]
    gain = models[0].mean(axis=1) - models[1].mean(axis=1)
    folds, patients = (cases[column][gain.index] for column in ("fold", "patient"))
    mean, seeds, fold_count = float(gain.mean()), min(len(scores.columns) for scores in models), folds.nunique()
    # With too few patients, even a gain in every one of them would not be significant in a sign test.
    if fold_count * seeds < 2 or 0.5 ** patients.nunique() > ALPHA / comparisons / 2:
        return Difference(mean)
    between_patients = _between(gain, patients)
    total = between_folds = _between(gain, folds) if fold_count > 1 else _Variance(0, 1)
    if seeds > 1:
        parts = _between_seeds(models[0], folds) + _between_seeds(models[1], folds) + between_patients
        total = _Variance(max(parts.value, between_folds.value), parts.freedom)
    difference = total.around(mean, comparisons=comparisons)
    if seeds > 1:
        per_seed, irreducible = (total.value - between_patients.value) * seeds, between_patients
    else:  # Half of the patients' variance is taken to be noise of the runs, which one seed cannot show.
        per_seed, irreducible = total.value, replace(between_patients, value=between_patients.value / 2)
    for seed_count in range(seeds + 1, MAX_SEEDS + 1) if difference.verdict == "undecided" else ():
        expected = _Variance(per_seed / seed_count, 2 * fold_count * (seed_count - 1)) + irreducible
        if expected.around(mean, comparisons=comparisons).verdict != "undecided":
            return replace(difference, seeds_to_settle=seed_count)
    return difference


def mean_interval(values: pd.Series, units: pd.Series, *, comparisons: int = 1) -> Difference:
    """Return a t-interval for the mean of `values`, treating only values of different `units` as independent."""
    if units.nunique() < 2:
        return Difference(float(values.mean()))
    return _between(values, units).around(float(values.mean()), comparisons=comparisons)


def _between(values: pd.Series, groups: pd.Series) -> _Variance:
    """Return the cluster-robust variance of the mean. For equal groups it is that of the mean of the group means."""
    residuals = (values - values.mean()).groupby(groups).sum() / len(values)
    return _Variance(float((residuals**2).sum()) * len(residuals) / (len(residuals) - 1), len(residuals) - 1)


def _between_seeds(scores: pd.DataFrame, folds: pd.Series) -> _Variance:
    shares = scores.groupby(folds).sum() / len(scores)  # What each run adds to the mean.
    return _Variance(float(shares.var(axis=1).sum()) / len(shares.columns), shares.size - len(shares))


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def mean_ranks(scores: pd.DataFrame, *, overlap: str, distance: str) -> pd.Series:
    """As in BraTS, rank the models in every case, region and measure, then average. Tied models share their ranks."""
    groups = scores.groupby(["case", "region"])
    ranks = (groups[overlap].rank(ascending=False, na_option="top") + groups[distance].rank(na_option="top")) / 2
    return ranks.groupby(scores["model"], sort=False).mean()


def format_difference(difference: Difference, unit: str = "") -> str:
    low, high = np.clip([difference.low, difference.high], -1, 1)  # A t-interval on two runs can pass what Dice can.
    interval = f" ({format_points(low)} to {format_points(high)})"
    return format_points(difference.mean) + unit + ("" if math.isnan(difference.low) else interval)


def format_points(dice: float) -> str:
    return "" if math.isnan(dice) else f"{100 * dice:+.2f}".replace("-", "−")
