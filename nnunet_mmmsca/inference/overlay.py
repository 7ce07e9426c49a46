"""Drawing a mask on its scan."""

import io
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunet_mmmsca.brats.volumes import LPS, Volume, bounding_box

# In the order of Tissue.
_COLOURS = {"Oedema": "#56b4e9", "Necrosis": "#d55e00", "Enhancing": "#f0e442", "Cavity": "#009e73"}
# In LPS, by the axis that is cut: the view's name, and the side of the patient on its left.
_VIEWS = {2: ("Axial", "R"), 1: ("Coronal", "R"), 0: ("Sagittal", "A")}


def tissue_colours(*, cavity: bool) -> dict[str, str]:
    return {name: colour for name, colour in _COLOURS.items() if cavity or name != "Cavity"}


def draw_slice(panel: Axes, scan: np.ndarray, labels: np.ndarray, *, aspect: float) -> None:
    colours = to_rgba_array(list(_COLOURS.values()), alpha=0.6)[(labels.astype(int) - 1) % len(_COLOURS)]
    colours[labels == 0] = 0
    low = float(scan.min())
    brightest = max(float(np.percentile(scan, 99.7)), low + 1e-6)
    panel.imshow(scan, cmap="gray", vmin=low, vmax=brightest, aspect=aspect, interpolation="none")
    panel.imshow(colours, aspect=aspect, interpolation="none")
    panel.set_axis_off()


def overlay_png(scan: Volume, tissues: np.ndarray, *, title: str, cavity: bool) -> bytes:
    """Return a PNG of the slice with the most tumour in each of the three planes, without the mask and with it."""
    scan, labels = scan.oriented_like(LPS), replace(scan, voxels=tissues).oriented_like(LPS).voxels
    box = bounding_box(scan.voxels != 0)
    voxels, labels = scan.voxels[box], labels[box]
    figure = Figure(figsize=(9, 6.8), facecolor="black", layout="constrained")
    for column, (axis, (view, left)) in zip(figure.subplots(2, 3).T, _VIEWS.items(), strict=True):
        across, down = (other for other in range(3) if other != axis)
        level = np.count_nonzero(labels if labels.any() else voxels, axis=(across, down)).argmax()
        plane, mask = (each.take(level, axis).T[:: 1 if axis == 2 else -1] for each in (voxels, labels))
        for panel, overlay in zip(column, (0 * mask, mask), strict=True):
            draw_slice(panel, plane, overlay, aspect=scan.spacing[down] / scan.spacing[across])
            panel.text(0, 0.98, left, color="white", va="top", transform=panel.transAxes)
        column[0].set_title(view, color="white", fontsize=10)
    figure.suptitle(title, color="white", parse_math=False)
    handles = [Patch(color=colour, label=name) for name, colour in tissue_colours(cavity=cavity).items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, labelcolor="white")
    figure.savefig(file := io.BytesIO(), format="png", dpi=100, facecolor="black")
    return file.getvalue()
