"""Paired statistics. The unit is the trained run, because two runs of one model differ on all their patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05
EQUIVALENCE_MARGIN = 0.005  # Half a Dice point.
MOST_SEEDS = 20

Verdict = Literal["better", "worse", "equivalent", "undecided"]
CaseValues: TypeAlias = pd.Series | pd.DataFrame  # By case, with a column for each seed if there are several.


@dataclass(frozen=True)
class Difference:
    """`low`, `high` and `p` are NaN when there are too few runs or patients for an interval."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    seeds_to_settle: int | None = None  # Of each model, if so many would probably give a verdict.

    @property
    def verdict(self) -> Verdict:
        if self.low >= -EQUIVALENCE_MARGIN and self.high <= EQUIVALENCE_MARGIN:
            return "equivalent"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "undecided"


@dataclass(frozen=True)
class _Variance:
    """Of a mean, with the degrees of freedom of its estimate."""

    value: float
    freedom: float

    def __add__(self, other: "_Variance") -> "_Variance":
        """Welch and Satterthwaite's approximation."""
        total, spread = self.value + other.value, self.value**2 / self.freedom + other.value**2 / other.freedom
        return _Variance(total, total**2 / spread if spread else self.freedom + other.freedom)

    def around(self, mean: float, *, comparisons: int = 1) -> Difference:
        error = math.sqrt(self.value)
        reach = float(stats.t.ppf(1 - ALPHA / comparisons / 2, self.freedom)) * error
        p = 2 * float(stats.t.sf(abs(mean) / error, self.freedom)) if error else float(not mean)
        return Difference(mean, mean - reach, mean + reach, p)


def paired_difference(ours: CaseValues, theirs: CaseValues, cases: pd.DataFrame, *, comparisons: int = 1) -> Difference:
    """The mean over cases, with an interval that holds 95% across all `comparisons` (Bonferroni).

    `cases` has the `fold` and the `patient` of each. With one seed it is a t-interval on the folds' means. With more,
    the variances between each fold's seeds and between the patients are added, which has more degrees of freedom.
    """
    models = [pd.DataFrame(each) for each in (ours, theirs)]
    gain = models[0].mean(axis=1) - models[1].mean(axis=1)
    folds, patients = (cases[column][gain.index] for column in ("fold", "patient"))
    mean, seeds, count = float(gain.mean()), min(len(each.columns) for each in models), folds.nunique()
    # Below some number of patients, even a unanimous result would be likelier than the level by chance.
    if count * seeds < 2 or 0.5 ** patients.nunique() > ALPHA / comparisons / 2:
        return Difference(mean)
    of_patients = _between(gain, patients)
    total = between_folds = _between(gain, folds) if count > 1 else _Variance(0, 1)
    if seeds > 1:
        parts = _between_seeds(models[0], folds) + _between_seeds(models[1], folds) + of_patients
        total = _Variance(max(parts.value, between_folds.value), parts.freedom)
    found = total.around(mean, comparisons=comparisons)
    if seeds > 1:
        of_one_seed, lasting = (total.value - of_patients.value) * seeds, of_patients
    else:  # Half of the patients' variance is taken to be noise of the runs, which one seed cannot show.
        of_one_seed, lasting = total.value, replace(of_patients, value=of_patients.value / 2)
    for more in range(seeds + 1, MOST_SEEDS + 1) if found.verdict == "undecided" else ():
        expected = _Variance(of_one_seed / more, 2 * count * (more - 1)) + lasting
        if expected.around(mean, comparisons=comparisons).verdict != "undecided":
            return replace(found, seeds_to_settle=more)
    return found


def mean_interval(values: pd.Series, units: pd.Series, *, comparisons: int = 1) -> Difference:
    """A t-interval for the mean of `values`, of which only different `units` are independent."""
    if units.nunique() < 2:
        return Difference(float(values.mean()))
    return _between(values, units).around(float(values.mean()), comparisons=comparisons)


def _between(values: pd.Series, groups: pd.Series) -> _Variance:
    """The cluster-robust variance of the mean. For groups of one size it is that of their means' mean."""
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
    ranks = (groups[overlap].rank(ascending=False) + groups[distance].rank()) / 2
    return ranks.groupby(scores["model"], sort=False).mean()


def format_difference(difference: Difference, unit: str = "") -> str:
    interval = f" ({format_points(difference.low)} to {format_points(difference.high)})"
    return format_points(difference.mean) + unit + ("" if math.isnan(difference.low) else interval)


def format_points(dice: float) -> str:
    return f"{100 * dice:+.2f}".replace("-", "−")
