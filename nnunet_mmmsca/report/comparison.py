"""Everything that a report is made from."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.labels import CAVITY, REGIONS, TISSUES
from nnunet_mmmsca.brats.masks import Mask
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.cache import Cache, cache_beside
from nnunet_mmmsca.evaluation.paired import Difference, paired_difference
from nnunet_mmmsca.report.history import read_history
from nnunet_mmmsca.report.models import Model, Prediction, read_models, shared_folds
from nnunet_mmmsca.report.references import describe_cases, find_references, require_same_references
from nnunet_mmmsca.scoring.pairs import Pair, score_pairs
from nnunet_mmmsca.scoring.thresholds import Trials

log = logging.getLogger(__name__)

MEAN = "Mean"


@dataclass(frozen=True)
class Comparison:
    """Dictionaries are by model name, the baseline first."""

    models: Sequence[Model]
    folds: Sequence[int]
    cases: pd.DataFrame  # By case: fold, patient, edition, grade.
    pairs: dict[str, dict[str, Pair]]
    runs: pd.DataFrame  # What cases.csv holds.
    curves: dict[str, pd.DataFrame]
    histories: dict[str, pd.DataFrame]
    sizes: dict[str, Sequence[int] | None]
    trials: dict[str, list[Trials]]  # Of post-processing, for each repeat. Empty unless the labels are BraTS's.
    repeats: dict[str, list[Model]]  # Each model with its other seeds. Pairs, curves and histories are the first's.

    @cached_property
    def scores(self) -> pd.DataFrame:
        """By model, case and region: the mean over seeds."""
        if "seed" not in self.runs:
            return self.runs
        return (
            self.runs.drop(columns="seed")
            .groupby(["model", "fold", "case", "region"], sort=False, as_index=False)
            .mean()
        )

    @property
    def names(self) -> list[str]:
        return [model.name for model in self.models]

    @cached_property
    def regions(self) -> list[str]:
        """WT, TC, ET and any RC, or another dataset's own labels."""
        return [region for region in self.scores["region"].unique() if region not in TISSUES]

    @cached_property
    def averaged(self) -> list[str]:
        """The regions in a mean. A cavity is no tumour, and would score 1 in every case from before treatment."""
        return list(REGIONS) if self.regions == [*REGIONS, *CAVITY] else self.regions

    def by_case(self, name: str, measure: str) -> pd.DataFrame:
        """One row per case, in the order of `cases`, with a column for each region and one for their mean."""
        own = self.scores[self.scores["model"] == name]
        wide = own.pivot(index="case", columns="region", values=measure).loc[self.cases.index, self.regions]
        return pd.concat([wide, wide[self.averaged].mean(axis=1).rename(MEAN)], axis=1)

    @cached_property
    def gains(self) -> dict[str, pd.DataFrame]:
        """Each other model's Dice minus the baseline's, case by case."""
        baseline, *others = self.names
        return {name: self.by_case(name, "dice") - self.by_case(baseline, "dice") for name in others}

    def training_hours(self, name: str) -> float:
        """Of one fold, on average. NaN without logs."""
        return self.histories[name].groupby("fold")["hours"].max().mean()

    def by_seed(self, name: str, regions: Sequence[str]) -> pd.DataFrame:
        """Each case's mean Dice over these regions, with a column for each seed."""
        own = self.runs[(self.runs["model"] == name) & self.runs["region"].isin(regions)]
        seeds = own["seed"].fillna(-1) if "seed" in own else pd.Series(0, own.index)
        return own.groupby(["case", seeds])["dice"].mean().unstack()

    def difference(self, name: str, other: str, *, comparisons: int, region: str | None = None) -> Difference:
        ours, theirs = (self.by_seed(each, [region] if region else self.averaged) for each in (name, other))
        return paired_difference(ours, theirs, self.cases, comparisons=comparisons)

    @cached_property
    def differences(self) -> dict[str, list[Difference]]:
        """From the baseline: for each region, and last for their mean."""
        against = partial(self.difference, other=self.names[0], comparisons=len(self.gains))
        return {name: [against(name, region=region) for region in (*self.regions, None)] for name in self.gains}


def gather(
    folders: Sequence[Path], output: Path, *, reference: Path | None, folds: Sequence[int] | None, seeds: bool = False
) -> Comparison:
    """What has been scored is remembered in the report's folder, `output`."""
    repeats = _repeats(folders) if seeds else {model.name: [model] for model in read_models(folders)}
    models = [first for first, *_ in repeats.values()]
    folds = shared_folds([model for each in repeats.values() for model in each], folds)
    references = find_references(models[0], models[0].predictions(folds), reference)
    fold_of = {case: fold for fold in folds for case in models[0].folds[fold]}
    pairs: dict[str, dict[str, Pair]] = {}
    trials: dict[str, list[Trials]] = {}
    tables, curves = [], {}
    with cache_beside(output / "cases.csv") as cache:
        for model in (model for each in repeats.values() for model in each):
            own = pair_up(model, predictions := model.predictions(folds), references)
            scores = score_pairs(list(own.values()), cache, title=f"Scoring {model.name}")
            voxels = scores.cases.set_index(["case", "region"])["reference_voxels"].to_dict()
            require_same_references(model, predictions, voxels, references)
            keys = {"model": model.name, "fold": scores.cases["case"].map(fold_of)}
            tables.append(
                pd.concat(
                    [pd.DataFrame(keys | ({"seed": model.setting("seed")} if seeds else {})), scores.cases], axis=1
                )
            )
            if pairs.setdefault(model.name, own) is own and scores.curves is not None:
                curves[model.name] = scores.curves
            if Scheme.of_dataset(model.dataset).is_brats:
                tried = Trials.of(list(own.values()), cache, title=f"Post-processing {model.name}")
                trials.setdefault(model.name, []).append(tried)
        sizes = {model.name: _size(model, cache) for model in models}
    return Comparison(
        models,
        folds,
        cases=describe_cases(models[0], references).assign(fold=pd.Series(fold_of)),
        pairs=pairs,
        runs=pd.concat(tables, ignore_index=True),
        curves=curves,
        histories={model.name: read_history(model, folds) for model in models},
        sizes=sizes,
        trials=trials,
        repeats=repeats,
    )


def _repeats(folders: Sequence[Path]) -> dict[str, list[Model]]:
    """Folders whose names differ only in a final `_seedN` are one model."""
    groups: dict[str, list[Path]] = {}
    for folder in dict.fromkeys(folder.absolute() for folder in folders):
        groups.setdefault(re.sub(r"_seed\d+$", "", str(folder)), []).append(folder)
    firsts = read_models([first for first, *_ in groups.values()])
    return {
        first.name: [first, *(replace(read_models([other])[0], name=first.name) for other in others)]
        for first, (_, *others) in zip(firsts, groups.values(), strict=True)
    }


def pair_up(model: Model, predictions: Mapping[str, Prediction], references: Mapping[str, Mask]) -> dict[str, Pair]:
    scheme = Scheme.of_predictions(model.dataset)
    return {case: Pair(case, references[case], Mask(each.path, scheme)) for case, each in predictions.items()}


def _size(model: Model, cache: Cache) -> Sequence[int] | None:
    if model.is_ensemble or model.setting("patch_size") is None or "__" not in model.folder.name:
        return None
    trainer, *_, configuration = model.folder.name.split("__")

    def count() -> tuple[int, int]:
        from nnunet_mmmsca.training.size import network_size  # Importing torch takes longer than a cached report.

        return network_size(trainer, model.plans, configuration, model.dataset)

    try:
        return cache.get((model.folder.name, model.plans["configurations"], model.dataset), count)
    except Exception as error:  # Other people's trainers can fail in any way, and the scores do not depend on this.
        log.warning("The size of %s is left out: %s", model.name, error)
        return None
