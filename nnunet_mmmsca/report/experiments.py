"""The tables and figures of the experiments. Each is empty unless the comparison holds that experiment's models."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from nnunet_mmmsca.brats.editions import CHANNELS, REGIONS, SUBSETS
from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.report.figures import RenderedFigure, add_legend, make_panels, model_colours
from nnunet_mmmsca.scoring.cross_validation import CrossValidation
from nnunet_mmmsca.scoring.statistics import format_difference, paired_difference
from nnunet_mmmsca.training.names import ABLATION, CONTROL, FULL_MODEL, RIVALS
from nnunet_mmmsca.utils.tables import Table, format_numbers

_ALL_SEQUENCES = " ".join(CHANNELS)
_COLUMNS = ["case", "sequences", "region", "dice"]


def ablation(comparison: Comparison) -> Table:
    names = _by_trainer(comparison, list(ABLATION))
    listed = names if names.keys() > {CONTROL, FULL_MODEL} else {}
    rows = [
        [name, ABLATION[trainer], *format_numbers(comparison.by_case(name, "dice").mean())]
        + [_difference_cell(comparison, name, names[other], among=len(names)) for other in (CONTROL, FULL_MODEL)]
        for trainer, name in listed.items()
    ]
    return Table(
        "Ablation",
        "Differences are in points of mean Dice, with intervals that hold 95% across their column.",
        ["Model", "Additions", *comparison.regions, MEAN, "Against none", "Against all"],
        rows,
        text_columns=2,
    )


def rivals(comparison: Comparison) -> Table:
    names = _by_trainer(comparison, [FULL_MODEL, *RIVALS])
    listed = [model.name for model in _fully_supervised(comparison) if FULL_MODEL in names and len(names) > 1]
    rows = []
    for name in listed:
        size, hd95 = comparison.sizes[name], comparison.by_case(name, "hd95")[MEAN].mean()
        counts = [f"{size[0] / 1e6:.1f}", f"{size[1] / 1e9:,.1f}"] if size else ["", ""]
        gap = _difference_cell(comparison, name, names[FULL_MODEL], among=len(listed))
        rows.append([name, *counts, *format_numbers(comparison.by_case(name, "dice").mean()), f"{hd95:.1f}", gap])
    return Table(
        "Rivals",
        "Dice, the mean HD95 over regions, and the difference in points of mean Dice, with intervals that hold 95% "
        "across the table. One schedule may suit some networks better than others.",
        ["Model", "Parameters (M)", "GFLOPs", *comparison.regions, MEAN, "HD95 (mm)", f"Against {FULL_MODEL}"],
        rows,
    )


def seeds(comparison: Comparison) -> Table:
    rows = []
    if "seed" in comparison.runs:
        runs = comparison.runs[comparison.runs["region"].isin(comparison.mean_regions)]
        for name, scores in runs.groupby("model", sort=False):
            means = scores.groupby("seed", dropna=False)["dice"].mean()
            spread = f"{100 * means.std():.2f}" if len(means) > 1 else ""
            rows.append([str(name), ", ".join(format_numbers(means)), *format_numbers([means.mean()]), spread])
    return Table(
        "Spread between seeds",
        "Mean Dice of each repetition of the whole cross-validation. The standard deviation is in points.",
        ["Model", "By seed", MEAN, "Standard deviation"],
        rows,
        text_columns=2,
    )


def grid(losses: pd.DataFrame) -> Table:
    """Tabulate a grid search. `losses` has a row for each model, setting and fold."""
    keys = ["model", "optimizer", "rate", "batch"]
    groups = sorted(losses.groupby(keys), key=lambda group: (group[0][0], group[1]["loss"].mean()))
    return Table(
        "Grid of settings",
        "The loss on patients set aside from each fold's training cases, best first. The model in this report is, for "
        "each fold, the setting with that fold's lowest loss, so no choice saw the cases that it is scored on. "
        "A loss of inf means that a run diverged.",
        ["Model", "Optimiser", "Rate", "Batch", "Mean loss", "Chosen in folds"],
        [
            [
                *map(str, key),
                *format_numbers([runs["loss"].mean()], 4),
                ", ".join(map(str, runs["fold"][runs["chosen"]])),
            ]
            for key, runs in groups
        ],
        text_columns=2,
    )


def test_sets(scores: pd.DataFrame, cases: pd.DataFrame, regions: Sequence[str]) -> Table:
    """Tabulate the test sets. `cases` has each case's `set`, `patient` and `seen`; `scores` has the unseen cases."""
    rows, sets = [], dict(list(cases.groupby("set")))
    if scores["set"].nunique() > 1:
        sets["All"] = cases
    for label, set_cases in sets.items():
        counts = [str((~set_cases["seen"]).sum()), str(set_cases["seen"].sum())]
        if set_cases["seen"].all():
            rows.append(
                [str(label), "No score: every patient was seen in training", *counts, *[""] * (len(regions) + 2)]
            )
            continue
        tumour = scores[scores["case"].isin(set_cases.index) & scores["region"].isin(regions)]
        models = dict(list(tumour.groupby("model", sort=False)))
        by_seed = {name: model_rows.pivot_table("dice", "case", "folder") for name, model_rows in models.items()}
        baseline, ensembles = next(iter(models)), set_cases.assign(fold=0)  # A seed's folds are one ensemble.
        for name, model_rows in models.items():
            dice = model_rows.groupby("region")["dice"].mean()[list(regions)]
            difference = None
            if name != baseline:
                difference = paired_difference(by_seed[name], by_seed[baseline], ensembles, comparisons=len(models) - 1)
            rows.append(
                [
                    str(label),
                    str(name),
                    *counts,
                    *format_numbers([*dice, dice.mean()]),
                    format_difference(difference) if difference else "",
                ]
            )
    return Table(
        "Test sets",
        "Dice in each region, and their mean, of each model's ensemble of the folds above, "
        "tiled and without post-processing. Cases of a patient in "
        "the cross-validation are left out. An interval needs at least two seeds of both models. "
        "test.csv has every measure.",
        ["Edition", "Model", "Cases", "Left out", *regions, MEAN, "Against the baseline"],
        rows,
        text_columns=2,
    )


def _fully_supervised(comparison: Comparison) -> list[CrossValidation]:
    """Return the models that had the most labels and no pre-training."""
    most = max(model.label_fraction for model in comparison.models)
    return [
        model for model in comparison.models if model.label_fraction == most and not model.folder.setting("pretrained")
    ]


def _by_trainer(comparison: Comparison, trainers: Sequence[str]) -> dict[str, str]:
    """Return the name of each trainer's first model among those of `_fully_supervised`."""
    first = {model.folder.trainer: model.name for model in reversed(_fully_supervised(comparison))}
    return {trainer: first[trainer] for trainer in trainers if trainer in first}


def _difference_cell(comparison: Comparison, name: str, other: str, *, among: int) -> str:
    if name == other:
        return ""
    return format_difference(comparison.difference(name, other, comparisons=among - 1))


def few_labels(comparison: Comparison) -> Table:
    models = _label_budgets(comparison)
    named = {(each.trainer, each.share, each.pretrained): each.name for each in models.itertuples()}
    baselines = [
        {name: other for key, name in named.items() if (other := named.get(baseline_key(*key))) not in (None, name)}
        for baseline_key in (lambda t, share, _: (t, share, False), lambda t, _, pretrained: (t, 1, pretrained))
    ]
    rows = [
        [str(trainer), "pre-trained" if pretrained else "from scratch", _percent(share)]
        + format_numbers(comparison.by_case(name, "dice").mean())
        + [_difference_cell(comparison, name, each.get(name, name), among=len(each) + 1) for each in baselines]
        for (trainer, share, pretrained), name in named.items()
    ]
    return Table(
        "Few labels",
        "Each model had the labels of that share of a fold's training patients, and the same schedule. Pre-training "
        "saw all of the fold's training scans and no label. Intervals hold 95% across their column.",
        ["Model", "Start", "Labels", *comparison.regions, MEAN, "Against from scratch", "Against all labels"],
        rows,
        text_columns=2,
    )


def label_efficiency(comparison: Comparison) -> RenderedFigure | None:
    models = _label_budgets(comparison)
    if len(shares := sorted(set(models["share"]))) < 2:
        return None
    figure, axes = make_panels(columns := [MEAN, *comparison.regions])
    lines = models.groupby(models["trainer"] + models["pretrained"].map({True: ", pre-trained", False: ""}), sort=False)
    colour = model_colours([str(label) for label, _ in lines])
    for label, group in lines:
        dice = pd.DataFrame(
            {m.share: comparison.by_case(m.name, "dice").mean() for m in group.itertuples()}
        ).T.sort_index()
        for panel, column in zip(axes, columns, strict=True):
            panel.plot(dice[column], "o-", color=colour[str(label)], markersize=4, linewidth=1.2)
    for panel in axes:
        panel.set(xscale="log", xlabel="Share of the labels")
        panel.set_xticks(shares, map(_percent, shares))
        panel.minorticks_off()
    axes[0].set_ylabel("Dice")
    add_legend(figure, colour)
    return RenderedFigure.of(
        figure, "label_efficiency", "Label efficiency", "The mean over cases. The table has intervals."
    )


def _label_budgets(comparison: Comparison) -> pd.DataFrame:
    """Return each model's label fraction and pre-training, or no rows if none had fewer labels or was pre-trained."""
    kinds = {model.name: model.folder.without("label_fraction", "pretrained") for model in comparison.models}
    uses = Counter({kind.name: kind.trainer for kind in kinds.values()}.values())
    labels = {name: kind.trainer if uses[kind.trainer] == 1 else kind.name for name, kind in kinds.items()}
    models = pd.DataFrame(
        {
            "name": model.name,
            "trainer": labels[model.name],
            "share": model.label_fraction,
            "pretrained": bool(model.folder.setting("pretrained")),
        }
        for model in comparison.models
        if not model.folder.is_ensemble
    )
    return models if (models["share"] < 1).any() or models["pretrained"].any() else models[:0]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def gather_subsets(comparison: Comparison) -> pd.DataFrame | None:
    """Return the subset scores, averaged over seeds, of the models that have them for every fold and seed."""
    rows = []
    for name, repeats in comparison.repeats.items():
        by_fold = [fold.subset_scores() for model in repeats for fold in model.fold_folders]
        rows += [] if None in by_fold else [(name, *row) for scores in by_fold for row in scores or ()]
    table = pd.DataFrame(rows, columns=["model", *_COLUMNS])
    return table.groupby(["model", *_COLUMNS[:-1]], sort=False, as_index=False).mean() if rows else None


def missing_sequences(scores: pd.DataFrame, cases: pd.DataFrame) -> list[Table]:
    dice = {
        str(name): rows.pivot_table("dice", ["sequences", "case"], "region")[list(REGIONS)]
        for name, rows in scores.groupby("model", sort=False)
    }
    return [_mean_over_subsets(dice, cases), _by_subset(dice)]


def _mean_over_subsets(dice: dict[str, pd.DataFrame], cases: pd.DataFrame) -> Table:
    by_case = {name: table.groupby("case").mean().mean(axis=1) for name, table in dice.items()}
    baseline, rows = next(iter(dice)), []
    for name, table in dice.items():
        mean, complete = by_case[name].mean(), table.loc[_ALL_SEQUENCES].mean(axis=None)
        pair = by_case[name], by_case[baseline]
        against = (
            "" if name == baseline else format_difference(paired_difference(*pair, cases, comparisons=len(dice) - 1))
        )
        share = f"{mean / complete:.1%}" if complete else ""
        rows.append([name, *format_numbers([*table.mean(), mean, complete]), share, against])
    return Table(
        "Missing sequences",
        f"Dice averaged over the {len(SUBSETS)} subsets of the sequences, on {len(by_case[baseline])} cases that "
        "have all four. Every model is given zeros for an absent one, and is tiled, without mirroring or "
        "post-processing.",
        ["Model", *REGIONS, MEAN, "With all four", "Share of that", f"Against {baseline}"],
        rows,
    )


def _by_subset(dice: dict[str, pd.DataFrame]) -> Table:
    means = {name: table.groupby("sequences").mean() for name, table in dice.items()}
    return Table(
        "Dice by subset",
        f"Each cell holds {' / '.join(REGIONS)}. subsets.csv has every case.",
        ["Sequences", *means],
        [[subset, *(" / ".join(format_numbers(table.loc[subset])) for table in means.values())] for subset in SUBSETS],
    )
