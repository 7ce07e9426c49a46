"""Drawing a mask on its scan."""

import io
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunet_mmmsca.brats.editions import Tissue
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.volumes import LPS, Scan, bounding_box

_COLOURS = ("#56b4e9", "#d55e00", "#f0e442", "#009e73", "#cc79a7", "#0072b2", "#e69f00")  # For labels from 1 up.
# In LPS, by the axis that is cut: the view's name, and the side of the patient on its left.
_VIEWS = {2: ("Axial", "R"), 1: ("Coronal", "R"), 0: ("Sagittal", "A")}


def label_colours(scheme: LabelScheme) -> dict[str, str]:
    """Return the colour of each label, by name. A region is named for the values that no smaller one has."""
    if scheme.is_brats:
        tissues = sorted({tissue for region in scheme.regions.values() for tissue in region})
        names = {tissue: Tissue(tissue).name.capitalize() for tissue in tissues}
    else:
        by_size = sorted(scheme.regions.items(), key=lambda region: -len(region[1]))
        names = {value: name for name, values in by_size for value in values}
    return {name: _COLOURS[(value - 1) % len(_COLOURS)] for value, name in sorted(names.items())}


def draw_slice(panel: Axes, scan: np.ndarray, labels: np.ndarray, *, aspect: float) -> None:
    colours = to_rgba_array(list(_COLOURS), alpha=0.6)[(labels.astype(int) - 1) % len(_COLOURS)]
    colours[labels == 0] = 0
    low = float(scan.min())
    brightest = max(float(np.percentile(scan, 99.7)), low + 1e-6)
    panel.imshow(scan, cmap="gray", vmin=low, vmax=brightest, aspect=aspect, interpolation="none")
    panel.imshow(colours, aspect=aspect, interpolation="none")
    panel.set_axis_off()


def overlay_png(scans: Scan, labels: np.ndarray, *, title: str, scheme: LabelScheme) -> bytes:
    """Return a PNG of the slice with the most foreground in each plane: of each scan, without the mask and with it."""
    labels = replace(next(iter(scans.values())), voxels=labels).oriented_like(LPS).voxels
    scans = {name: scan.oriented_like(LPS) for name, scan in scans.items()}
    grid = next(iter(scans.values()))
    box = bounding_box(grid.voxels != 0)
    figure = Figure(figsize=(4.5 * len(scans) + 1, 8.4), facecolor="black", layout="constrained")
    for row, (axis, (view, left)) in zip(figure.subplots(3, 2 * len(scans)), _VIEWS.items(), strict=True):
        across, down = (other for other in range(3) if other != axis)
        level = np.count_nonzero((labels if labels.any() else grid.voxels)[box], axis=(across, down)).argmax()
        for panels, (name, scan) in zip(row.reshape(-1, 2), scans.items(), strict=True):
            plane, mask = (each[box].take(level, axis).T[:: 1 if axis == 2 else -1] for each in (scan.voxels, labels))
            for panel, overlay in zip(panels, (0 * mask, mask), strict=True):
                draw_slice(panel, plane, overlay, aspect=grid.spacing[down] / grid.spacing[across])
                panel.text(0, 0.98, left, color="white", va="top", transform=panel.transAxes)
            panels[0].set_title(f"{name}, {view.lower()}", color="white", fontsize=10, parse_math=False)
    figure.suptitle(f"{title}\nFor research only", color="white", fontsize=11, parse_math=False)
    handles = [Patch(color=colour, label=name) for name, colour in label_colours(scheme).items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, labelcolor="white")
    figure.savefig(file := io.BytesIO(), format="png", dpi=100, facecolor="black", metadata={"Title": title})
    return file.getvalue()
