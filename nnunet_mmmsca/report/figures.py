"""The report's plots. Each is None when there is nothing to draw."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.report.drawing import Picture, add_legend, colours, panels

_DECADES = [0, 1, 10, 100, 1000]


def dice_against_time(comparison: Comparison) -> Picture | None:
    minutes = {name: 60 * hours for name in comparison.names if (hours := comparison.training_hours(name)) > 0}
    if len(minutes) < 2:
        return None
    figure, (panel,) = panels([""], height=3)
    colour = colours(comparison.names)
    for name, taken in minutes.items():
        scores = comparison.by_seed(name, comparison.averaged)
        runs = scores.groupby(comparison.cases["fold"]).mean().to_numpy().ravel()
        panel.plot([taken] * len(runs), runs, ".", color=colour[name], alpha=0.4)
        panel.plot(taken, scores.mean(axis=None), "D", color=colour[name], markersize=7)
    panel.set(xlabel="Minutes of training a fold", ylabel="Mean Dice", xlim=(0, 1.1 * max(minutes.values())))
    add_legend(figure, {name: colour[name] for name in minutes})
    caption = (
        "A diamond is a model's mean, and a dot one run's. Times are the sums of the logged epochs, without the final "
        "validation, and can be compared only if the runs had the same hardware to themselves."
    )
    return Picture.of(figure, "dice_against_time", "Dice against training time", caption)


def paired_differences(comparison: Comparison) -> Picture | None:
    if not comparison.gains:
        return None
    figure, axes = panels([MEAN, *comparison.regions], height=3)
    colour, count = colours(comparison.names), len(comparison.regions)
    for panel, column in zip(axes, (count, *range(count)), strict=True):
        panel.axhline(0, color="black", linewidth=0.6)
        for place, (name, gains) in enumerate(comparison.gains.items()):
            difference = comparison.differences[name][column]
            _swarm(panel, place - 0.12, 100 * gains.iloc[:, column], colour[name])
            panel.vlines(place + 0.22, 100 * difference.low, 100 * difference.high, color=colour[name], linewidth=2)
            panel.plot(place + 0.22, 100 * difference.mean, "D", color=colour[name], markersize=5)
        panel.set(xticks=[], xlim=(-0.5, len(comparison.gains) - 0.5))
    axes[0].set_yscale("symlog", linthresh=10, linscale=0.8)
    reach = max(6, 130 * max(gains.abs().max(axis=None) for gains in comparison.gains.values()))
    axes[0].set_yticks(ticks := [-100, -30, -10, -5, 0, 5, 10, 30, 100], [str(t).replace("-", "−") for t in ticks])
    axes[0].set(ylabel="Difference (Dice points)", ylim=(-reach, reach))
    add_legend(figure, {name: colour[name] for name in comparison.gains})
    caption = (
        f"Each dot is one case's Dice minus {comparison.names[0]}'s. The diamond is their mean, with its interval. "
        "The axis is logarithmic beyond 10 points."
    )
    return Picture.of(figure, "paired_differences", "Paired differences", caption)


def dice_distribution(comparison: Comparison) -> Picture:
    figure, first = _distribution(comparison, "dice")
    first.set(ylabel="Dice", ylim=(-0.03, 1.03))
    return Picture.of(
        figure, "dice", "Distribution of Dice", "Each dot is a case. Boxes show the median and quartiles."
    )


def hd95_distribution(comparison: Comparison) -> Picture:
    figure, first = _distribution(comparison, "hd95")
    first.set_yscale("symlog", linthresh=1, linscale=0.3)
    first.set_yticks(ticks := [0, 1, 3, 10, 30, 100, 374], map(str, ticks))
    first.set(ylabel="HD95 (mm)", ylim=(-0.3, 500))
    caption = "On a logarithmic axis. A case at 374 mm lacks the region in one of its two masks."
    return Picture.of(figure, "hd95", "Distribution of HD95", caption)


def dice_against_size(comparison: Comparison) -> Picture:
    figure, axes = panels(comparison.regions)
    for name, colour in colours(comparison.names).items():
        volumes, dice = comparison.by_case(name, "reference_ml"), comparison.by_case(name, "dice")
        for panel, region in zip(axes, comparison.regions, strict=True):
            panel.plot(volumes[region], dice[region], "o", color=colour, markersize=3, alpha=0.6, markeredgewidth=0)
    for panel in axes:
        panel.set_xscale("symlog", linthresh=1, linscale=0.4)
        panel.set_xticks(_DECADES, map(str, _DECADES))
        panel.set(xlabel="Reference volume (ml)", xlim=(-0.2, max(1000, panel.dataLim.xmax)), ylim=(-0.03, 1.03))
    axes[0].set_ylabel("Dice")
    add_legend(figure, colours(comparison.names))
    return Picture.of(figure, "dice_against_size", "Dice against tumour size", "Each dot is one case and model.")


def learning_curves(comparison: Comparison) -> Picture | None:
    plots = {
        "Training loss": ("epoch", "training_loss"),
        "Dice by epoch": ("epoch", "dice"),
        "Dice by time": ("hours", "dice"),
    }
    caption = "The mean over folds. This Dice is nnU-Net's pseudo Dice, of each epoch's validation patches."
    figure = _over_training(comparison, plots)
    return Picture.of(figure, "learning_curves", "Learning curves", caption) if figure else None


def precision_and_recall_by_epoch(comparison: Comparison) -> Picture | None:
    figure = _over_training(comparison, {"Precision": ("epoch", "precision"), "Recall": ("epoch", "recall")})
    caption = "Of each epoch's validation patches: the mean over regions and folds, for the trainers that log them."
    return (
        Picture.of(figure, "precision_recall_by_epoch", "Precision and recall over the epochs", caption)
        if figure
        else None
    )


def precision_recall_curves(comparison: Comparison) -> Picture | None:
    if not comparison.curves:
        return None
    figure, axes = panels(comparison.regions)
    colour = colours(comparison.names)
    for panel, region in zip(axes, comparison.regions, strict=True):
        for name, curves in comparison.curves.items():
            curve = curves[(curves["region"] == region) & (curves["threshold"] > 0)]
            panel.plot(curve["recall"], curve["precision"], color=colour[name])
        panel.set(xlabel="Recall", xlim=(0, 1.02), ylim=(0, 1.02))
    axes[0].set_ylabel("Precision")
    add_legend(figure, {name: colour[name] for name in comparison.curves})
    caption = (
        "Of the voxels of all cases together, at thresholds from 0.01 to 0.99, for the models that saved probabilities."
    )
    return Picture.of(figure, "precision_recall", "Precision-recall curves", caption)


def _swarm(panel: Axes, place: float, values: pd.Series, colour: str) -> None:
    jitter = np.random.default_rng(0).uniform(-0.16, 0.16, len(values))
    panel.plot(place + jitter, values, "o", color=colour, markersize=3, alpha=0.45, markeredgewidth=0)


def _distribution(comparison: Comparison, measure: str) -> tuple[Figure, Axes]:
    figure, axes = panels(comparison.regions)
    for place, (name, colour) in enumerate(colours(comparison.names).items()):
        scores, line = comparison.by_case(name, measure), {"color": colour, "linewidth": 1.2}
        for panel, region in zip(axes, comparison.regions, strict=True):
            _swarm(panel, place, scores[region], colour)
            hidden = {"linewidth": 0}
            panel.boxplot(
                scores[region],
                positions=[place],
                widths=0.6,
                showfliers=False,
                showcaps=False,
                boxprops=line,
                medianprops=line,
                whiskerprops=hidden,
            )
            panel.set_xticks([])
    add_legend(figure, colours(comparison.names))
    return figure, axes[0]


def _over_training(comparison: Comparison, plots: dict[str, tuple[str, str]]) -> Figure | None:
    columns = [column for pair in plots.values() for column in pair]
    logged = {name: table for name, table in comparison.histories.items() if table[columns].notna().any().all()}
    if not logged:
        return None
    figure, axes = panels(list(plots), share=False)
    colour = colours(comparison.names)
    for panel, (x, y) in zip(axes, plots.values(), strict=True):
        for name, history in logged.items():
            means = history.groupby("epoch", as_index=False).mean()
            panel.plot(means[x], means[y], color=colour[name], marker="." if len(means) < 30 else "", linewidth=1.2)
        panel.set_xlabel("Epoch" if x == "epoch" else "Hours of training")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=x == "epoch"))
    add_legend(figure, {name: colour[name] for name in logged})
    return figure
