"""Scoring several cross-validated models on the same cases, which gives the data for a report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.editions import REGIONS, TISSUES
from nnunet_mmmsca.brats.scoring_rules import RULES, ScoringRule
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.postprocessing.learning import ThresholdScores
from nnunet_mmmsca.scoring.cross_validation import CrossValidation
from nnunet_mmmsca.scoring.pairs import score_pairs
from nnunet_mmmsca.scoring.statistics import Difference, paired_difference
from nnunet_mmmsca.utils.cache import Cache, cache_beside

log = logging.getLogger(__name__)

MEAN = "Mean"


@dataclass(frozen=True)
class Comparison:
    """The scores of several models on the same cases. Dictionaries are by model name, the baseline first.

    Attributes:
        repeats: Each model's cross-validation for every seed.
        runs: The rows of `cases.csv`.
        curves: The first seed's precision-recall curves.
        sizes: The parameters and FLOPs.
        trials: The scores of post-processing for every seed.
    """

    repeats: dict[str, list[CrossValidation]]
    runs: pd.DataFrame
    curves: dict[str, pd.DataFrame]
    sizes: dict[str, Sequence[int] | None]
    trials: dict[str, list[ThresholdScores]]

    @property
    def models(self) -> list[CrossValidation]:
        """The cross-validation of each model's first seed."""
        return [first for first, *_ in self.repeats.values()]

    @property
    def baseline(self) -> CrossValidation:
        return self.models[0]

    @property
    def folds(self) -> Sequence[int]:
        return self.baseline.folds

    @property
    def cases(self) -> pd.DataFrame:
        return self.baseline.cases

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The scores by model, case and region, averaged over the seeds."""
        if "seed" not in self.runs:
            return self.runs
        return (
            self.runs.drop(columns=["seed", "rule"])
            .groupby(["model", "fold", "case", "region"], sort=False, as_index=False)
            .mean()
        )

    @property
    def names(self) -> list[str]:
        return list(self.repeats)

    @cached_property
    def regions(self) -> list[str]:
        """The scored regions: WT, TC, ET and any RC or CC, or another dataset's own labels."""
        return [name for name in self.scores["region"].unique() if not (self.is_brats and name in TISSUES)]

    @property
    def is_brats(self) -> bool:
        return self.baseline.scheme.is_brats

    @cached_property
    def rules(self) -> list[ScoringRule]:
        """The scoring rules in use. A pooled dataset may have several."""
        return [RULES[name] for name in self.runs["rule"].unique()]

    @property
    def penalties(self) -> str:
        """The HD95 of a region that is absent from only one mask."""
        return " or ".join(dict.fromkeys(rule.penalty_text for rule in self.rules))

    @cached_property
    def mean_regions(self) -> list[str]:
        """The regions that enter a mean. Most cases have no cavity or cyst, and would score 1 for those."""
        return list(REGIONS) if self.is_brats else self.regions

    def by_case(self, name: str, measure: str) -> pd.DataFrame:
        """Return one row per case, in the order of `cases`, with a column for each region and one for their mean."""
        rows = self.scores[self.scores["model"] == name]
        wide = rows.pivot(index="case", columns="region", values=measure).loc[self.cases.index, self.regions]
        return pd.concat([wide, wide[self.mean_regions].mean(axis=1).rename(MEAN)], axis=1)

    @cached_property
    def gains(self) -> dict[str, pd.DataFrame]:
        """Each other model's Dice minus the baseline's, case by case."""
        baseline, *others = self.names
        return {name: self.by_case(name, "dice") - self.by_case(baseline, "dice") for name in others}

    def training_hours(self, name: str) -> float:
        """Return the mean training time of one fold, or NaN without logs."""
        return self.repeats[name][0].history.groupby("fold")["hours"].max().mean()

    def by_seed(self, name: str, regions: Sequence[str]) -> pd.DataFrame:
        """Return each case's mean Dice over these regions, with a column for each seed."""
        rows = self.runs[(self.runs["model"] == name) & self.runs["region"].isin(regions)]
        seeds = rows["seed"].fillna(-1) if "seed" in rows else pd.Series(0, rows.index)
        return rows.groupby(["case", seeds])["dice"].mean().unstack()

    def difference(self, name: str, other: str, *, comparisons: int, region: str | None = None) -> Difference:
        scores, other_scores = (self.by_seed(each, [region] if region else self.mean_regions) for each in (name, other))
        return paired_difference(scores, other_scores, self.cases, comparisons=comparisons)

    @cached_property
    def differences(self) -> dict[str, list[Difference]]:
        """Each other model's difference from the baseline: one for each region, then one for their mean."""
        against = partial(self.difference, other=self.names[0], comparisons=len(self.gains))
        return {name: [against(name, region=region) for region in (*self.regions, None)] for name in self.gains}


def score_models(models: Sequence[CrossValidation], output: Path, *, seeds: bool = False) -> Comparison:
    """Score every prediction. The report's folder, `output`, keeps a cache. With `seeds`, each row has its seed."""
    repeats: dict[str, list[CrossValidation]] = {}
    trials: dict[str, list[ThresholdScores]] = {}
    tables, curves, fold_of = [], {}, models[0].cases["fold"]
    with cache_beside(output / "cases.csv") as cache:
        for model in models:
            scores = score_pairs(pairs := list(model.pairs.values()), cache, title=f"Scoring {model.name}")
            model.require_same_references(scores.cases.set_index(["case", "region"])["reference_voxels"].to_dict())
            keys = pd.DataFrame({"model": model.name, "fold": scores.cases["case"].map(fold_of)})
            tables.append(
                pd.concat([keys.assign(seed=model.folder.setting("seed")) if seeds else keys, scores.cases], axis=1)
            )
            if model.name not in repeats and scores.curves is not None:
                curves[model.name] = scores.curves
            repeats.setdefault(model.name, []).append(model)
            tried = ThresholdScores.of(pairs, cache, title=f"Post-processing {model.name}")
            trials.setdefault(model.name, []).append(tried)
        sizes = {name: _size(first.folder, cache) for name, (first, *_) in repeats.items()}
    return Comparison(repeats, pd.concat(tables, ignore_index=True), curves, sizes, trials)


def _size(model: ModelFolder, cache: Cache) -> Sequence[int] | None:
    if model.setting("patch_size") is None or not model.plans_name:
        return None

    def count() -> tuple[int, int]:
        from nnunet_mmmsca.training.lookup import network_size  # Importing torch takes longer than a cached report.

        return network_size(model.trainer, model.plans, model.configuration_name, model.dataset)

    try:
        return cache.get((model.name, model.plans["configurations"], model.dataset), count)
    except Exception as error:  # Other people's trainers can fail in any way, and the scores do not depend on this.
        log.warning("The size of %s is left out: %s", model.trainer, error)
        return None
