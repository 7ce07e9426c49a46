"""The tables of the paper's experiments. Each has rows only if the comparison holds its models."""

from collections.abc import Sequence

import pandas as pd

from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.evaluation.paired import paired_difference
from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.report.models import Model
from nnunet_mmmsca.report.summary import points
from nnunet_mmmsca.report.tables import Table, fixed
from nnunet_mmmsca.training.families import ABLATION, CONTROL, FULL, RIVALS


def ablation(comparison: Comparison) -> Table:
    names = _by_trainer(comparison, list(ABLATION))
    shown = names if names.keys() > {CONTROL, FULL} else {}
    rows = [
        [name, ABLATION[trainer], *fixed(comparison.by_case(name, "dice").mean())]
        + [against(comparison, name, names[other], among=len(names)) for other in (CONTROL, FULL)]
        for trainer, name in shown.items()
    ]
    return Table(
        "Ablation",
        "Differences are in points of mean Dice, with intervals that hold 95% across their column.",
        ["Model", "Additions", *comparison.regions, MEAN, "Against none", "Against all"],
        rows,
        text_columns=2,
    )


def rivals(comparison: Comparison) -> Table:
    names = _by_trainer(comparison, [FULL, *RIVALS])
    shown = [model.name for model in _peers(comparison) if FULL in names and len(names) > 1]
    rows = []
    for name in shown:
        size, hd95 = comparison.sizes[name], comparison.by_case(name, "hd95")[MEAN].mean()
        counts = [f"{size[0] / 1e6:.1f}", f"{size[1] / 1e9:,.1f}"] if size else ["", ""]
        gap = against(comparison, name, names[FULL], among=len(shown))
        rows.append([name, *counts, *fixed(comparison.by_case(name, "dice").mean()), f"{hd95:.1f}", gap])
    return Table(
        "Rivals",
        "Dice, the mean HD95 over regions, and the difference in points of mean Dice, with intervals that hold 95% "
        "across the table. One schedule may suit some networks better than others.",
        ["Model", "Parameters (M)", "GFLOPs", *comparison.regions, MEAN, "HD95 (mm)", f"Against {FULL}"],
        rows,
    )


def seeds(comparison: Comparison) -> Table:
    rows = []
    if "seed" in comparison.runs:
        runs = comparison.runs[comparison.runs["region"].isin(comparison.averaged)]
        for name, own in runs.groupby("model", sort=False):
            means = own.groupby("seed", dropna=False)["dice"].mean()
            spread = f"{100 * means.std():.2f}" if len(means) > 1 else ""
            rows.append([str(name), ", ".join(fixed(means)), *fixed([means.mean()]), spread])
    return Table(
        "Spread between seeds",
        "Mean Dice of each repetition of the whole cross-validation. The standard deviation is in points.",
        ["Model", "By seed", MEAN, "Standard deviation"],
        rows,
        text_columns=2,
    )


def grid(losses: pd.DataFrame) -> Table:
    """`losses` has a row for each model, setting and fold."""
    keys = ["model", "optimizer", "rate", "batch"]
    groups = sorted(losses.groupby(keys), key=lambda group: (group[0][0], group[1]["loss"].mean()))
    return Table(
        "Grid of settings",
        "The loss on patients set aside from each fold's training cases, best first. The model in this report is, for "
        "each fold, the setting with that fold's lowest loss, so no choice saw the cases that it is scored on. "
        "A loss of inf means that a run diverged.",
        ["Model", "Optimiser", "Rate", "Batch", "Mean loss", "Chosen in folds"],
        [
            [*map(str, key), *fixed([own["loss"].mean()], 4), ", ".join(map(str, own["fold"][own["chosen"]]))]
            for key, own in groups
        ],
        text_columns=2,
    )


def test(scores: pd.DataFrame, cases: pd.DataFrame) -> Table:
    """`cases` has the `set`, `patient` and `seen` of each case, and `scores` the rows of the unseen ones."""
    rows = []
    for label, own in cases.groupby("set"):
        counts = [str((~own["seen"]).sum()), str(own["seen"].sum())]
        if own["seen"].all():
            rows.append(
                [str(label), "No score: every patient was seen in training", *counts, *[""] * (len(REGIONS) + 2)]
            )
            continue
        tumour = scores[(scores["set"] == label) & scores["region"].isin(REGIONS)]
        models = dict(list(tumour.groupby("model", sort=False)))
        by_seed = {name: each.pivot_table("dice", "case", "folder") for name, each in models.items()}
        baseline, ensembles = next(iter(models)), own.assign(fold=0)  # A seed's folds are one ensemble.
        for name, each in models.items():
            dice = each.groupby("region")["dice"].mean()[list(REGIONS)]
            found = name != baseline and paired_difference(
                by_seed[name], by_seed[baseline], ensembles, comparisons=len(models) - 1
            )
            rows.append([str(label), str(name), *counts, *fixed([*dice, dice.mean()]), points(found) if found else ""])
    return Table(
        "Test sets",
        "Dice in WT, TC and ET, and their mean, of each model's ensemble of the folds above, "
        "tiled and without post-processing. Cases of a patient in "
        "the cross-validation are left out. An interval needs at least two seeds of both models. "
        "test.csv has every measure.",
        ["Edition", "Model", "Cases", "Left out", *REGIONS, MEAN, "Against the baseline"],
        rows,
        text_columns=2,
    )


def _peers(comparison: Comparison) -> list[Model]:
    """Those that had the most labels and no pre-training."""
    most = max(model.label_fraction for model in comparison.models)
    return [model for model in comparison.models if model.label_fraction == most and not model.setting("pretrained")]


def _by_trainer(comparison: Comparison, trainers: Sequence[str]) -> dict[str, str]:
    """The name of each trainer's first model among the peers."""
    first = {model.folder.name.partition("__")[0]: model.name for model in reversed(_peers(comparison))}
    return {trainer: first[trainer] for trainer in trainers if trainer in first}


def against(comparison: Comparison, name: str, other: str, *, among: int) -> str:
    if name == other:
        return ""
    return points(comparison.difference(name, other, comparisons=among - 1))
