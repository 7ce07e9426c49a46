"""The masks of the best, the median and the worst case, drawn on their scans."""

import math
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure, SubFigure

from nnunet_mmmsca.brats.masks import Mask
from nnunet_mmmsca.brats.volumes import LPS, Volume, bounding_box
from nnunet_mmmsca.inference.overlay import draw_slice, tissue_colours
from nnunet_mmmsca.report.comparison import Comparison
from nnunet_mmmsca.report.drawing import WIDTH_INCHES, Picture, add_legend
from nnunet_mmmsca.report.references import find_image


def overlays(comparison: Comparison) -> Picture:
    dice = pd.DataFrame({name: comparison.by_case(name, "dice").iloc[:, -1] for name in comparison.names})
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
        "tumour, on FLAIR where there is one." + ("" if all(scans) else " The scans were not found in nnUNet_raw.")
    )
    if (scheme := comparison.pairs[comparison.names[0]][order[0]].reference.scheme).is_brats:
        add_legend(figure, tissue_colours(cavity=scheme.has_cavity))
    return Picture.of(figure, "overlays", "Best, median and worst case", caption)


def _draw_case(row: SubFigure, comparison: Comparison, case: str, rank: str, dice: pd.Series) -> bool:
    """Returns whether the scan was found."""
    reference = comparison.pairs[comparison.names[0]][case].reference
    titles = ["Reference", *(f"{textwrap.fill(name, 22)}\nDice {score:.2f}" for name, score in dice.items())]
    masks = [reference, *(pairs[case].prediction for pairs in comparison.pairs.values())]
    grid, labels = _read(reference.path), [_labels(mask) for mask in masks]
    path = find_image(comparison.models[0], case, reference)
    scan = _read(path).voxels if path else None
    found = scan is not None and scan.shape == grid.voxels.shape
    background = scan if scan is not None and found else np.zeros(grid.voxels.shape, np.uint8)
    level = int(np.count_nonzero(labels[0], axis=(0, 1)).argmax())
    x, y, _ = bounding_box((background != 0) | np.any(labels, axis=0))
    row.suptitle(f"{rank}: {case}", x=0.01, ha="left", fontsize=10, fontweight="bold")
    panels = list(row.subplots(*_layout(len(masks))).flat)
    for unused in panels[len(masks) :]:
        unused.remove()
    for panel, title, each in zip(panels, titles, labels, strict=False):
        draw_slice(panel, background[x, y, level].T, each[x, y, level].T, aspect=grid.spacing[1] / grid.spacing[0])
        panel.set_title(title, fontsize=8)
    return found


def _layout(panels: int) -> tuple[int, int]:
    """Rows and columns. More than five titles in a row would run into each other."""
    rows = math.ceil(panels / 5)
    return rows, math.ceil(panels / rows)


def _read(path: Path) -> Volume:
    return Volume.read(path).oriented_like(LPS)  # The patient's right on the left, and the front at the top.


def _labels(mask: Mask) -> np.ndarray:
    labels = _read(mask.path).relabelled(mask.scheme.labels, scheme=mask.scheme.name)
    return np.where(labels == mask.scheme.ignored, 0, labels) if mask.scheme.ignored else labels
