"""The report's figures. Each is None when there is nothing to draw."""

from __future__ import annotations

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.volumes import LPS, Volume, bounding_box
from nnunet_mmmsca.inference.overlay import draw_slice, label_colours
from nnunet_mmmsca.report.comparison import MEAN, Comparison

WIDTH_INCHES = 8.5
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A name may hold dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "mmsca",
    "pdf.fonttype": 42,
}
# Grey for the baseline, then Okabe and Ito's colours, which colour-blind readers can tell apart, then some spares.
_COLOURS = (
    "#555555",
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#882255",
    "#999933",
    "#332288",
    "#44aa99",
    "#aa4499",
)


_DECADES = [0, 1, 10, 100, 1000]


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes

    @classmethod
    def of(cls, figure: Figure, name: str, title: str, caption: str) -> RenderedFigure:
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # Laying out is most of the work, and has been done.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return cls(name, title, caption, svg.getvalue(), pdf.getvalue())

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


def figure_style() -> AbstractContextManager[None]:
    """Return a context in which neither the user's matplotlibrc nor nnU-Net's plots affect the style."""
    return matplotlib.style.context(["default", STYLE])


def model_colours(names: Sequence[str]) -> dict[str, str]:
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}


def make_panels(titles: Sequence[str], *, height: float = 2.7, share: bool = True) -> tuple[Figure, list[Axes]]:
    """Create a figure with one panel per title, at most four in a row."""
    columns = min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(WIDTH_INCHES, height * rows))
    axes = list(figure.subplots(rows, columns, squeeze=False, sharey=share).flat)
    for unused in axes[len(titles) :]:
        unused.remove()
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(title)
    return figure, axes[: len(titles)]


def add_legend(figure: Figure, entries: dict[str, str]) -> None:
    handles = [Line2D([], [], color=colour, linewidth=3) for colour in entries.values()]
    figure.legend(handles, list(entries), loc="outside lower left", ncols=4 if max(map(len, entries)) < 28 else 1)


def dice_against_time(comparison: Comparison) -> RenderedFigure | None:
    minutes = {name: 60 * hours for name in comparison.names if (hours := comparison.training_hours(name)) > 0}
    if len(minutes) < 2:
        return None
    figure, (panel,) = make_panels([""], height=3)
    colour = model_colours(comparison.names)
    for name, duration in minutes.items():
        scores = comparison.by_seed(name, comparison.mean_regions)
        runs = scores.groupby(comparison.cases["fold"]).mean().to_numpy().ravel()
        panel.plot([duration] * len(runs), runs, ".", color=colour[name], alpha=0.4)
        panel.plot(duration, scores.mean(axis=None), "D", color=colour[name], markersize=7)
    panel.set(xlabel="Minutes of training a fold", ylabel="Mean Dice", xlim=(0, 1.1 * max(minutes.values())))
    add_legend(figure, {name: colour[name] for name in minutes})
    caption = (
        "A diamond is a model's mean, and a dot one run's. Times are the sums of the logged epochs, without the final "
        "validation, and can be compared only if the runs had the same hardware to themselves."
    )
    return RenderedFigure.of(figure, "dice_against_time", "Dice against training time", caption)


def paired_differences(comparison: Comparison) -> RenderedFigure | None:
    if not comparison.gains:
        return None
    figure, axes = make_panels([MEAN, *comparison.regions], height=3)
    colour, count = model_colours(comparison.names), len(comparison.regions)
    for panel, column in zip(axes, (count, *range(count)), strict=True):
        panel.axhline(0, color="black", linewidth=0.6)
        for position, (name, gains) in enumerate(comparison.gains.items()):
            difference = comparison.differences[name][column]
            _swarm(panel, position - 0.12, 100 * gains.iloc[:, column], colour[name])
            panel.vlines(position + 0.22, 100 * difference.low, 100 * difference.high, color=colour[name], linewidth=2)
            panel.plot(position + 0.22, 100 * difference.mean, "D", color=colour[name], markersize=5)
        panel.set(xticks=[], xlim=(-0.5, len(comparison.gains) - 0.5))
    axes[0].set_yscale("symlog", linthresh=10, linscale=0.8)
    limit = max(6, 130 * max(gains.abs().max(axis=None) for gains in comparison.gains.values()))
    axes[0].set_yticks(ticks := [-100, -30, -10, -5, 0, 5, 10, 30, 100], [str(t).replace("-", "−") for t in ticks])
    axes[0].set(ylabel="Difference (Dice points)", ylim=(-limit, limit))
    add_legend(figure, {name: colour[name] for name in comparison.gains})
    caption = (
        f"Each dot is one case's Dice minus {comparison.names[0]}'s. The diamond is their mean, with its interval. "
        "The axis is logarithmic beyond 10 points."
    )
    return RenderedFigure.of(figure, "paired_differences", "Paired differences", caption)


def dice_distribution(comparison: Comparison) -> RenderedFigure:
    figure, first = _distribution(comparison, "dice")
    first.set(ylabel="Dice", ylim=(-0.03, 1.03))
    return RenderedFigure.of(
        figure, "dice", "Distribution of Dice", "Each dot is a case. Boxes show the median and quartiles."
    )


def hd95_distribution(comparison: Comparison) -> RenderedFigure:
    figure, first = _distribution(comparison, "hd95")
    first.set_yscale("symlog", linthresh=1, linscale=0.3)
    first.set_yticks(ticks := [0, 1, 3, 10, 30, 100, 374], map(str, ticks))
    first.set(ylabel="HD95 (mm)", ylim=(-0.3, 500))
    caption = f"On a logarithmic axis. A region that is absent from only one mask counts {comparison.penalties}."
    return RenderedFigure.of(figure, "hd95", "Distribution of HD95", caption)


def dice_against_size(comparison: Comparison) -> RenderedFigure:
    figure, axes = make_panels(comparison.regions)
    for name, colour in model_colours(comparison.names).items():
        volumes, dice = comparison.by_case(name, "reference_ml"), comparison.by_case(name, "dice")
        for panel, region in zip(axes, comparison.regions, strict=True):
            panel.plot(volumes[region], dice[region], "o", color=colour, markersize=3, alpha=0.6, markeredgewidth=0)
    for panel in axes:
        panel.set_xscale("symlog", linthresh=1, linscale=0.4)
        panel.set_xticks(_DECADES, map(str, _DECADES))
        panel.set(xlabel="Reference volume (ml)", xlim=(-0.2, max(1000, panel.dataLim.xmax)), ylim=(-0.03, 1.03))
    axes[0].set_ylabel("Dice")
    add_legend(figure, model_colours(comparison.names))
    return RenderedFigure.of(figure, "dice_against_size", "Dice against size", "Each dot is one case and model.")


def learning_curves(comparison: Comparison) -> RenderedFigure | None:
    plots = {
        "Training loss": ("epoch", "training_loss"),
        "Dice by epoch": ("epoch", "dice"),
        "Dice by time": ("hours", "dice"),
    }
    caption = "The mean over folds. This Dice is nnU-Net's pseudo Dice, of each epoch's validation patches."
    figure = _over_training(comparison, plots)
    return RenderedFigure.of(figure, "learning_curves", "Learning curves", caption) if figure else None


def precision_and_recall_by_epoch(comparison: Comparison) -> RenderedFigure | None:
    figure = _over_training(comparison, {"Precision": ("epoch", "precision"), "Recall": ("epoch", "recall")})
    caption = "Of each epoch's validation patches: the mean over regions and folds, for the trainers that log them."
    return (
        RenderedFigure.of(figure, "precision_recall_by_epoch", "Precision and recall over the epochs", caption)
        if figure
        else None
    )


def precision_recall_curves(comparison: Comparison) -> RenderedFigure | None:
    if not comparison.curves:
        return None
    figure, axes = make_panels(comparison.regions)
    colour = model_colours(comparison.names)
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
    return RenderedFigure.of(figure, "precision_recall", "Precision-recall curves", caption)


def _swarm(panel: Axes, position: float, values: pd.Series, colour: str) -> None:
    jitter = np.random.default_rng(0).uniform(-0.16, 0.16, len(values))
    panel.plot(position + jitter, values, "o", color=colour, markersize=3, alpha=0.45, markeredgewidth=0)


def _distribution(comparison: Comparison, measure: str) -> tuple[Figure, Axes]:
    figure, axes = make_panels(comparison.regions)
    for position, (name, colour) in enumerate(model_colours(comparison.names).items()):
        scores, line = comparison.by_case(name, measure), {"color": colour, "linewidth": 1.2}
        for panel, region in zip(axes, comparison.regions, strict=True):
            _swarm(panel, position, scores[region], colour)
            hidden = {"linewidth": 0}
            panel.boxplot(
                scores[region].dropna(),
                positions=[position],
                widths=0.6,
                showfliers=False,
                showcaps=False,
                boxprops=line,
                medianprops=line,
                whiskerprops=hidden,
            )
            panel.set_xticks([])
    add_legend(figure, model_colours(comparison.names))
    return figure, axes[0]


def _over_training(comparison: Comparison, plots: dict[str, tuple[str, str]]) -> Figure | None:
    columns = [column for pair in plots.values() for column in pair]
    logged = {m.name: m.history for m in comparison.models if m.history[columns].notna().any().all()}
    if not logged:
        return None
    figure, axes = make_panels(list(plots), share=False)
    colour = model_colours(comparison.names)
    for panel, (x, y) in zip(axes, plots.values(), strict=True):
        for name, history in logged.items():
            means = history.groupby("epoch", as_index=False).mean()
            panel.plot(means[x], means[y], color=colour[name], marker="." if len(means) < 30 else "", linewidth=1.2)
        panel.set_xlabel("Epoch" if x == "epoch" else "Hours of training")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=x == "epoch"))
    add_legend(figure, {name: colour[name] for name in logged})
    return figure


def overlays(comparison: Comparison) -> RenderedFigure:
    dice = pd.DataFrame({name: comparison.by_case(name, "dice").iloc[:, -1] for name in comparison.names}).fillna(1)
    order = dice.mean(axis=1).sort_values(ascending=False, kind="stable").index
    chosen = {"Best": order[0], "Median": order[len(order) // 2], "Worst": order[-1]}
    rows, columns = _layout(1 + len(comparison.names))
    figure = Figure(figsize=(WIDTH_INCHES, 3 * rows * min(2.3, 1.25 * WIDTH_INCHES / columns) + 0.6))
    scans = [
        _draw_case(row, comparison, case, rank, dice.loc[case])
        for row, (rank, case) in zip(figure.subfigures(3, squeeze=False).flat, chosen.items(), strict=True)
    ]
    caption = (
        "Cases are ranked by their mean Dice over regions and models. Shown is the axial slice with the most reference "
        "foreground, on FLAIR or else the first channel."
        + ("" if all(scans) else " The scans were not found in nnUNet_raw.")
    )
    add_legend(figure, label_colours(comparison.baseline.references[order[0]].scheme))
    return RenderedFigure.of(figure, "overlays", "Best, median and worst case", caption)


def _draw_case(row: SubFigure, comparison: Comparison, case: str, rank: str, dice: pd.Series) -> bool:
    """Draw one case's reference and predictions, and return whether its scan was found."""
    reference = comparison.baseline.references[case]
    titles = ["Reference", *(f"{textwrap.fill(name, 22)}\nDice {score:.2f}" for name, score in dice.items())]
    masks = [reference, *(model.pairs[case].prediction for model in comparison.models)]
    grid, labels = _read(reference.path), [_labels(mask) for mask in masks]
    path = comparison.baseline.find_image(case)
    scan = _read(path).voxels if path else None
    has_scan = scan is not None and scan.shape == grid.voxels.shape
    background = scan if scan is not None and has_scan else np.zeros(grid.voxels.shape, np.uint8)
    z = int(np.count_nonzero(labels[0], axis=(0, 1)).argmax())
    x, y, _ = bounding_box((background != 0) | np.any(labels, axis=0))
    row.suptitle(f"{rank}: {case}", x=0.01, ha="left", fontsize=10, fontweight="bold")
    panels = list(row.subplots(*_layout(len(masks))).flat)
    for unused in panels[len(masks) :]:
        unused.remove()
    for panel, title, label_map in zip(panels, titles, labels, strict=False):
        draw_slice(panel, background[x, y, z].T, label_map[x, y, z].T, aspect=grid.spacing[1] / grid.spacing[0])
        panel.set_title(title, fontsize=8)
    return has_scan


def _layout(panels: int) -> tuple[int, int]:
    """Return the numbers of rows and columns. More than five titles in a row would overlap."""
    rows = math.ceil(panels / 5)
    return rows, math.ceil(panels / rows)


def _read(path: Path) -> Volume:
    return Volume.read(path).oriented_like(LPS)  # The patient's right on the left, and the front at the top.


def _labels(mask: Mask) -> np.ndarray:
    labels = _read(mask.path).relabelled(mask.scheme.labels, scheme=mask.scheme.name)
    return np.where(labels == mask.scheme.ignored, 0, labels) if mask.scheme.ignored else labels
